"""Everything else about a setting, once its tile and route are given."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from pipeline.core.geometry import Shape, ceil_div, grown, round_up
from pipeline.plan import memory, speed
from pipeline.plan.model import Problem, Route, Setting, Tiling

# Sizes in pixels, or in bytes for pieces. Larger ones gain nothing on an H100 with 16 cores.
_GPU_PART, _NVCOMP_PART, _CPU_PART, _GRAIN = 2**27, 2**28, 2**25, 2**21
_CPU_PIECE, _GPU_PIECE, _MEMORY_PIECE = 2**23, 2**25, 2**24
LARGE_CHUNK = 2**21  # bytes
_SLAB_BYTES = 2**27
_HALOS_IN_A_SLAB, _HALOS_IN_A_PART, _HALOS_IN_A_GRAIN = 2, 4, 8
_SHORTEST_ROW = 512  # of a grain; shorter ones vectorise badly
# A window's graph is built in well under a second, and its front does not grow with the image.
_WINDOW_TILES, _WINDOW_TILES_PER_WORKER = 512, 16
_LARGEST_FRONT = 2**31  # bytes on a worker
# nvCOMP takes chunks of up to 16 MB, and encodes as fast as some 50 cores. It needs large parts: a
# few dozen chunks take it no longer than one.
_NVCOMP_CHUNK, _NVCOMP_CORES, _NVCOMP_LEAST_BYTES = 16 * 10**6, 48, 2**27


def fitting(problem: Problem, tiling: Tiling, route: Route) -> Setting | None:
    """The fastest setting that fits in memory. Fewer lanes leave room for a larger window."""
    found = []
    for choices in _settings(problem, tiling, route):
        if setting := next((each for each in choices if fits(problem, each)), None):
            found += _with_windows(problem, setting) if route == "overlap" else [setting]
            # With all its threads and its window at its largest, fewer lanes can gain nothing.
            if setting is choices[0] and (route != "overlap" or _has_room(problem, found[-1])):
                break
    return speed.first_as_fast(problem, found) if found else None


def leanest(problem: Problem, tiling: Tiling) -> Setting:
    return list(_settings(problem, tiling, "own-halo"))[-1][-1]


def fits(problem: Problem, setting: Setting) -> bool:
    host, device = memory.projected(problem, setting)
    return host <= problem.resources.memory and device <= problem.resources.device_memory


def _has_room(problem: Problem, setting: Setting) -> bool:
    host, device = memory.projected(problem, setting)
    return 2 * host <= problem.resources.memory and 2 * device <= problem.resources.device_memory


def _settings(problem: Problem, tiling: Tiling, route: Route) -> Iterator[list[Setting]]:
    """For each number of lanes from the most to one, the settings from the most threads to one."""
    chain, resources, tile = problem.chain, problem.resources, tiling.largest
    cores, on_gpu = resources.threads, resources.device == "gpu"
    ones = (1,) * len(tile)
    chunk, per_pixel = problem.write_chunk or ones, memory.scratch_per_pixel(chain)

    def cut(within: Shape, unit: Shape, halos: int, size: int) -> Shape:
        least = [
            round_up(max(min(halos * halo, length), 1), step)
            for halo, length, step in zip(chain.halo, within, unit, strict=True)
        ]
        return tuple(map(min, grown(least, within, size), within))

    def piece(unit: Shape | None, within: Shape, itemsize: int) -> Shape:
        size = (_GPU_PIECE if on_gpu else _CPU_PIECE) if unit else _MEMORY_PIECE
        size = min(size, resources.memory // (16 * cores))
        if not (unit and on_gpu and math.prod(unit) * itemsize >= LARGE_CHUNK):
            return grown(unit or ones, within, size // itemsize)
        # A row of them goes to the GPU in one copy.
        counts = [length // step for length, step in zip(within, unit, strict=True)]
        axis = max(reversed(range(len(unit))), key=counts.__getitem__)
        size = min(_GPU_PIECE, resources.memory // (4 * cores))
        count = max(min(size // (math.prod(unit) * itemsize), counts[axis]), 1)
        return (*unit[:axis], count * unit[axis], *unit[axis + 1 :])

    nvcomp = _nvcomp_wins(problem)
    if on_gpu:
        size = min(
            _NVCOMP_PART if nvcomp else _GPU_PART, resources.device_memory // (16 * per_pixel)
        )
        # From memory to memory the link sets the pace, and thin slabs keep it busiest.
        halos = _HALOS_IN_A_PART if problem.write_chunk else _HALOS_IN_A_SLAB
        size = size if problem.write_chunk else min(size, _SLAB_BYTES // chain.dtype.itemsize)
        grain = part = cut(tile, chunk, halos, size)
    else:
        size = min(_CPU_PART, resources.memory // (32 * chain.dtype.itemsize))
        part = cut(tile, chunk, _HALOS_IN_A_PART, size)
        size = min(_GRAIN, resources.memory // (4 * cores * per_pixel))
        grain = cut(part, (*ones[1:], min(_SHORTEST_ROW, size + 1)), _HALOS_IN_A_GRAIN, size)
    with_halo = tuple(
        own + 2 * halo * (own < length)
        for own, halo, length in zip(tile, chain.halo, chain.shape, strict=True)
    )
    read_piece = piece(problem.read_chunk, with_halo, chain.source.itemsize)
    write_piece = piece(problem.write_chunk, part, chain.dtype.itemsize)

    jobs = ceil_div(
        memory.pixels(chain, tile if on_gpu else part),
        memory.pixels(chain, write_piece if on_gpu else grain),
    )
    per_worker = ceil_div(math.prod(tiling.counts), resources.workers)
    lanes = min(ceil_div(cores, jobs) + 1 + on_gpu + nvcomp, per_worker)
    sizes = route, ones, tiling, part, grain, read_piece, write_piece
    for count in _halvings(lanes) if lanes > 4 else range(lanes, 0, -1):
        yield [
            Setting(*sizes, count, fewer, encoder)
            for encoder in dict.fromkeys((nvcomp, False))
            for fewer in _halvings(cores)
        ]


def _halvings(count: int) -> list[int]:
    return [count >> times for times in range(count.bit_length())]


def _nvcomp_wins(problem: Problem) -> bool:
    chain, resources = problem.chain, problem.resources
    chunk = math.prod(problem.write_chunk or ()) * chain.dtype.itemsize
    return (
        resources.nvcomp
        and problem.plain_zstd
        and chunk <= _NVCOMP_CHUNK
        and chunk % 4 == 0
        and resources.threads <= _NVCOMP_CORES
        and math.prod(chain.shape) * chain.dtype.itemsize >= _NVCOMP_LEAST_BYTES
    )


def _with_windows(problem: Problem, setting: Setting) -> list[Setting]:
    if problem.resources.workers == 1 or problem.by_dask:
        return [_widened(problem, setting)]
    private = _widened(problem, dataclasses.replace(setting, private=True))
    return [private] * (math.prod(private.window) > 1) + [_widened(problem, setting)]


def _widened(problem: Problem, setting: Setting) -> Setting:
    """Double the window where that saves the most decoding, for as long as it fits."""
    chain, workers = problem.chain, memory.sharers(problem, setting)
    counts = setting.tiling.counts
    most = max(_WINDOW_TILES, _WINDOW_TILES_PER_WORKER * workers)
    if setting.private:  # one for each worker at least, and their graphs are built in turn
        most = min(math.prod(counts) // problem.resources.workers, most // 4)
    tile_bytes = memory.pixels(chain, setting.tile) * chain.source.itemsize

    # Nothing waits in a graph that Dask runs by itself, so there a window takes in any axis.
    axes = [axis for axis, halo in enumerate(chain.halo) if halo or problem.by_dask]
    while axes := [axis for axis in axes if setting.window[axis] < counts[axis]]:
        axis = max(axes, key=functools.partial(speed.decodes_along, problem, setting))
        window = list(setting.window)
        window[axis] = min(2 * window[axis], counts[axis])
        wider = dataclasses.replace(setting, window=tuple(window))
        section = math.prod(window) // max(window) * tile_bytes
        small = problem.by_dask or section <= max(_LARGEST_FRONT, tile_bytes) * workers
        if math.prod(window) <= most and small and fits(problem, wider):
            setting = wider
        else:
            axes.remove(axis)
    return setting
