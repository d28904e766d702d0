"""The rest of a setting, once its tile and route are given."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from pipeline.core.geometry import Shape, ceil_div, grown, round_up, shape_of
from pipeline.plan import batching, codecs, memory, speed
from pipeline.plan.model import Route, Setting, Tiling
from pipeline.plan.passes import Pass

# Sizes in pixels. Larger ones gain nothing on an H100 with 16 cores.
_GPU_SUB_TILE, _CPU_SUB_TILE, _CPU_BLOCK = 2**27, 2**25, 2**21
# With this many blocks for each thread, the threads end together and the progress bar moves evenly.
_BLOCKS_PER_THREAD, _SMALL_CPU_BLOCK, _STREAMED_CPU_BLOCK = 32, 2**18, 2**20
_BATCHES_PER_THREAD = 1.5  # that are being encoded, or wait for it
_SLAB_BYTES = 2**27
_HALOS_IN_A_SLAB, _HALOS_IN_A_SUB_TILE, _HALOS_IN_A_CPU_BLOCK = 2, 4, 8
_SHORTEST_ROW = 512  # of a CPU block; shorter ones vectorise badly
# A window's graph is built in well under a second, and its cross-section does not grow with the
# image.
_WINDOW_TILES, _WINDOW_TILES_PER_WORKER = 512, 16
_LARGEST_SECTION = 2**31  # bytes on a worker
_FEW_DECODES = 1.5  # of each chunk, along one axis


def fitting(pass_: Pass, tiling: Tiling, route: Route) -> Setting | None:
    """The fastest setting that fits. Fewer tiles at once leave room for a larger window."""
    found = []
    for choices in _settings(pass_, tiling, route):
        rank, setting = next(((n, s) for n, s in enumerate(choices) if _fits(pass_, s)), (0, None))
        if setting:
            found.append(_widened(pass_, setting) if route == "overlap" else setting)
            # With all its threads and its window at its largest, fewer tiles can gain nothing.
            if rank == 0 and (route != "overlap" or _fits(pass_, found[-1], times=2)):
                break
    found = [setting for setting in found if not setting.shares_no_halo] or found
    return speed.first_as_fast(pass_, found) if found else None


def leanest(pass_: Pass, tiling: Tiling) -> Setting:
    return [each for choices in _settings(pass_, tiling, "own-halo") for each in choices][-1]


def lean(pass_: Pass, setting: Setting) -> Setting:
    """What a pass goes on with once a GPU has run out of memory. Its tiles can then be split."""
    every = (each for choices in _settings(pass_, setting.tiling, "own-halo") for each in choices)
    by_cpu = next(each for each in every if not each.has_gpu_codecs)
    return dataclasses.replace(
        by_cpu,
        window=setting.window if pass_.by_dask else by_cpu.window,
        levels=0,
        tiles_at_once=setting.tiles_at_once,
        threads=min(setting.threads, by_cpu.threads),
    )


def _fits(pass_: Pass, setting: Setting, times: int = 1) -> bool:
    (host, device), resources = memory.projected(pass_, setting), pass_.resources
    return times * host <= resources.memory and times * device <= resources.device_memory


def _settings(pass_: Pass, tiling: Tiling, route: Route) -> Iterator[Iterator[Setting]]:
    """For each number of tiles at once, from the most to one, settings with ever fewer threads."""
    resources, tile = pass_.resources, tiling.largest
    cores, on_gpu, ones = resources.threads, resources.device == "gpu", (1,) * len(tile)
    is_whole = zip(tiling.usual, tiling.counts, pass_.shape, strict=True)
    levels = pass_.levels_within(tuple(own if count > 1 else n for own, count, n in is_whole))
    many = codecs.threads(pass_)
    large = batching.for_gpu_codecs(pass_, many) if on_gpu else 0
    sub_tile, cpu_block = _sub_tile_and_block(pass_, tile, levels, large)
    held, sources = dict(pass_.held(tile)), pass_.root.sources
    withins = [shape_of(held[node]) if node in held else node.spec.shape for node in sources]

    @functools.cache
    def sized(decodes: bool, encodes: bool) -> Setting:
        """`with_threads` sets how many tiles, sub-tiles and threads it has."""
        size = large if decodes or encodes else None
        reads = (
            batching.read_batch(pass_, *each, size) for each in zip(sources, withins, strict=True)
        )
        batches = tuple(reads), batching.write_batch(pass_, sub_tile, large if encodes else None)
        return Setting(
            route, ones, tiling, sub_tile, cpu_block, *batches, levels, 1, 1, 1, decodes, encodes
        )

    def with_threads(setting: Setting, tiles: int, threads: int) -> Setting:
        # A GPU is done with a sub-tile at once. If those are small, it takes several to give every
        # thread a batch to encode.
        writes = tiles * ceil_div(pass_.pixels(sub_tile), pass_.pixels(setting.write_batch))
        wanted = math.ceil(_BATCHES_PER_THREAD * threads / writes) if on_gpu and pass_.target else 0
        return dataclasses.replace(
            setting, tiles_at_once=tiles, sub_tiles_at_once=max(wanted, 2), threads=threads
        )

    # The GPU's codecs come first, if they are faster. The CPU's need less memory.
    by_gpu = codecs.gpu_decodes(pass_, many * large), codecs.gpu_encodes(pass_, many * large)
    choices = [(by_gpu, many)] * any(by_gpu) + [((False, False), n) for n in _halvings(cores)]
    within, each = (tile, sized(*by_gpu).write_batch) if on_gpu else (sub_tile, cpu_block)
    jobs = ceil_div(pass_.pixels(within) * (pass_.density if on_gpu else 1), pass_.pixels(each))
    per_worker = ceil_div(math.prod(tiling.counts), resources.workers)
    # Beside the tiles that fill the cores, one waits for the bus and one for its halo.
    waits = on_gpu + (route == "overlap" and (on_gpu or resources.workers > 1))
    at_once = min(ceil_div(choices[0][1], jobs) + 1 + waits, per_worker)
    at_once = min(at_once, 2) if pass_.staged else at_once  # inner passes run one at a time
    for count in _halvings(at_once) if at_once > 4 else range(at_once, 0, -1):
        yield (with_threads(sized(*each), count, threads) for each, threads in choices)


def _sub_tile_and_block(
    pass_: Pass, tile: Shape, levels: int, batch_bytes: int
) -> tuple[Shape, Shape]:
    """What is computed at a time, and the part of it that one core filters."""
    if speed.takes_whole_tiles(pass_):
        return tile, tile
    resources, itemsize = pass_.resources, pass_.dtype.itemsize
    unit, density = pass_.sub_tile_unit(levels), pass_.density
    per_pixel = max(pass_.scratch_bytes(pass_.shape) // pass_.pixels(pass_.shape), 1)

    def cut(within: Shape, unit: Shape, halos: int, size: int) -> Shape:
        least = [
            round_up(max(min(halos * halo, length), 1), step)
            for halo, length, step in zip(pass_.halo, within, unit, strict=True)
        ]
        return tuple(map(min, grown(least, within, size), within))

    if resources.device == "gpu":
        size = min(_GPU_SUB_TILE // density, resources.device_memory // (16 * per_pixel))
        # From memory to memory the link sets the pace, and thin slabs keep it busiest.
        in_slabs = not (pass_.target or (pass_.read_chunk and (pass_.is_inner or pass_.reduction)))
        halos = _HALOS_IN_A_SLAB if in_slabs else _HALOS_IN_A_SUB_TILE
        size = min(size, _SLAB_BYTES // itemsize) if in_slabs else size
        # If a batch can hold whole shards, it should. Threads that write to one file take turns.
        in_files = tuple(map(math.lcm, unit, pass_.target.unit)) if pass_.target else unit
        if (
            math.prod(in_files) * itemsize <= batch_bytes
            and math.prod(cut(tile, in_files, halos, 0)) <= size
        ):
            unit = in_files
        cpu_block = sub_tile = cut(tile, unit, halos, size)
    else:
        size = min(_CPU_SUB_TILE, resources.memory // (32 * itemsize)) // density
        sub_tile = cut(tile, unit, _HALOS_IN_A_SUB_TILE, size)
        size = min(_CPU_BLOCK // density, resources.memory // (4 * resources.threads * per_pixel))
        even = pass_.pixels(pass_.shape) // (
            _BLOCKS_PER_THREAD * resources.threads * resources.workers
        )
        size = min(
            size,
            _STREAMED_CPU_BLOCK if resources.stream else max(even, _SMALL_CPU_BLOCK // density),
        )
        row = (*(1,) * (len(tile) - 1), min(_SHORTEST_ROW, size + 1))
        cpu_block = cut(sub_tile, pass_.least_block or row, _HALOS_IN_A_CPU_BLOCK, size)
    return sub_tile, cpu_block


def _halvings(count: int) -> list[int]:
    return [count >> times for times in range(count.bit_length())]


def _widened(pass_: Pass, setting: Setting) -> Setting:
    """Double the window where that saves the most decoding, for as long as it fits."""
    workers, counts = pass_.resources.workers, setting.tiling.counts
    most = max(_WINDOW_TILES, _WINDOW_TILES_PER_WORKER * workers)
    tile_bytes = pass_.pixels(setting.tile) * pass_.input_bytes_per_pixel

    # The blocks of a Dask array may share tasks along any axis, so there a window takes in all.
    axes = [a for a, halo in enumerate(pass_.halo) if (halo and pass_.keeps_grid) or pass_.by_dask]
    while axes := [axis for axis in axes if setting.window[axis] < counts[axis]]:
        axis = max(axes, key=functools.partial(speed.decodes_along, pass_, setting))
        window = list(setting.window)
        window[axis] = min(2 * window[axis], counts[axis])
        wider = dataclasses.replace(setting, window=tuple(window))
        section = math.prod(window) // max(window) * tile_bytes
        is_small = pass_.by_dask or section <= max(_LARGEST_SECTION, tile_bytes) * workers
        # Among several workers, a second long axis makes tiles wait longer for their neighbours.
        # That can cost more than it saves, if there is little decoding left to save.
        is_second_axis = workers > 1 and not pass_.by_dask and window[axis] <= max(setting.window)
        saves_little = is_second_axis and speed.decodes_along(pass_, setting, axis) < _FEW_DECODES
        is_faster = not saves_little or speed.seconds(pass_, wider) < speed.seconds(pass_, setting)
        if math.prod(window) <= most and is_small and is_faster and _fits(pass_, wider):
            setting = wider
        else:
            axes.remove(axis)
    return setting
