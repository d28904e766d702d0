"""Roughly how long a setting takes. It only has to rank settings, so the rates are round ones."""

import math
from collections.abc import Sequence

import numpy as np

from pipeline.core.geometry import Grid, Shape, ceil_div, size_of
from pipeline.graph.evaluate import demands
from pipeline.plan.memory import lookahead
from pipeline.plan.model import Setting
from pipeline.plan.passes import Pass

# Seconds for a byte on one core.
_DECODE, _ENCODE, _COPY, _DOWNSAMPLE = 1 / 0.7e9, 1 / 0.4e9, 1 / 2e9, 1 / 0.4e9
_FILE = 1 / 3e9  # to read the file that holds it, for a GPU to decode
# Seconds for a pixel, and for a byte that crosses the bus or the network.
_CPU_FILTER, _GPU_FILTER = 1 / 0.15e9, 1 / 100e9
_BUS, _NETWORK = 1 / 25e9, 1 / 0.5e9
# Seconds of Python, which more cores do not shorten.
_TASK, _FACE = 4e-3, 1e-3  # in the client and the scheduler
_TILE = 2e-3  # in a worker
_BATCH = 1e-3  # in a worker, to take one to a GPU and back
_JOIN = 30e-3  # for which a GPU worker's tile waits while Dask joins its halo along one axis
_IDLE_ENDS = 15e-3  # that threads idle at the ends of a tile, with the large batches of GPU codecs
# Workers that share a window wait for each other: much if they have no tile to spare, and the more
# the earlier a block has to be placed.
_LOCKSTEP, _EARLY_PLACING = 0.2, 0.1
_AS_FAST = 1.03
_READ_JOB = 2**23  # bytes that one thread reads at a time
# A tile is also the step of progress, and what a lost worker costs. So each doubling beyond this
# many bytes has to earn its keep: more so if it leaves few tiles, and less among many workers.
_HANDY_TILE, _BURDEN = {"cpu": 2**27, "gpu": 2**29}, 0.02
_HANDY_WITH_GPU_CODECS = 8  # times as many, since such a tile is done that much sooner


def first_as_fast(pass_: Pass, settings: Sequence[Setting]) -> Setting:
    """The first setting that is about as fast as any."""
    if len(settings) == 1:
        return settings[0]
    times = [seconds(pass_, setting) for setting in settings]
    return next(s for s, time in zip(settings, times, strict=True) if time <= _AS_FAST * min(times))


def seconds(pass_: Pass, setting: Setting) -> float:
    resources, counts = pass_.resources, setting.tiling.counts
    tiles, tile = math.prod(counts), pass_.pixels(setting.tile)
    workers, joined = min(resources.workers, tiles), sum(count > 1 for count in setting.window)
    source, result = pass_.input_bytes_per_pixel, pass_.dtype.itemsize
    block = pass_.input_bytes(setting.tile)

    streamed = tile * source if pass_.keeps_grid else pass_.streamed_bytes(setting.tile)
    if pass_.read_chunk:
        if pass_.keeps_grid:
            axes = range(len(counts))
            decoded = streamed * math.prod(decodes_along(pass_, setting, axis) for axis in axes)
        else:
            decoded = pass_.decoded_bytes(setting.tiling.usual)
        on_cores = decoded * (_FILE if setting.gpu_decodes else _DECODE)
    else:  # rows that are whole can be taken where they lie
        cut = [axis for axis, count in enumerate(counts) if count > 1]
        is_slab = not cut or math.prod(map(min, setting.tile[: cut[-1]], pass_.shape)) == 1
        on_cores = 0 if is_slab else block * _COPY
    if pass_.target:
        on_cores += tile * result * (_COPY if setting.gpu_encodes else _ENCODE)
    if setting.levels < len(pass_.levels):  # a later pass reads the last level that this one makes
        on_cores += pass_.level_bytes(setting.tile, setting.levels) * (_DECODE + _DOWNSAMPLE)
    unit = setting.cpu_block if resources.device == "cpu" else setting.sub_tile
    filtered = tile * pass_.density * pass_.input_bytes(unit) / source / pass_.pixels(unit)
    if pass_.staged:
        filtered += streamed / pass_.root.sources[0].spec.dtype.itemsize
    filtered += tile * _further_effort(pass_, unit)
    serial = _TILE * (1 + joined)
    if resources.device == "cpu":
        on_cores += filtered * _CPU_FILTER + bool(joined) * block * _COPY
        jobs = ceil_div(pass_.pixels(setting.sub_tile), pass_.pixels(setting.cpu_block))
        jobs = setting.threads if takes_whole_tiles(pass_) else jobs
    else:
        serial += filtered * _GPU_FILTER + block * _BUS
        jobs = ceil_div(tile, math.prod(map(min, setting.write_batch, setting.sub_tile)))
        serial += jobs * _BATCH * bool(pass_.target)
    if not pass_.keeps_grid:  # A small result may have a large input, which keeps threads busy.
        jobs = max(jobs, ceil_div(round(streamed), _READ_JOB))
    is_shared = joined and workers > 1
    faces = max(block - tile * source, 0) * bool(is_shared)
    on_cores += faces * 2 * _COPY
    latency = 0.0  # of one tile from start to end, which only the other tiles in work can hide
    if joined and resources.device == "gpu" and not resources.is_local:
        latency = on_cores / min(setting.threads, jobs) + serial + joined * _JOIN
    on_cores /= min(setting.threads, resources.threads, setting.tiles_at_once * jobs)

    # What one tile or sub-tile waits for, another can do in the meantime.
    sub_tiles = 1 if joined else ceil_div(tile, pass_.pixels(setting.sub_tile))
    is_pipelined = setting.tiles_at_once * sub_tiles > 1
    full = _overlapped(on_cores, serial) if is_pipelined else on_cores + serial
    full = max(full, faces * _NETWORK, latency / setting.tiles_at_once)
    mean = full * math.prod(pass_.shape) / (tiles * tile)
    working = max(ceil_div(tiles, workers) * mean, full) + full / 32 * (1 - 1 / workers)
    if setting.has_gpu_codecs and not any(pass_.halo):  # A halo calls for large tiles by itself.
        working += ceil_div(tiles, workers) * _IDLE_ENDS
    if joined and setting.gpu_encodes:  # Nothing is written until the first tiles are joined.
        working += 2 * _JOIN
    if is_shared:  # the first tiles wait for their neighbours, and the last ones end unevenly
        early = (lookahead(setting.window) - 1) / (setting.tiles_at_once * workers)
        working *= 1 + _LOCKSTEP * (setting.tiles_at_once < 3) + _EARLY_PLACING * early
        working += full
    scheduling = tiles * (_TASK + bool(joined) * (_TASK + 3**joined * _FACE))
    is_quick = setting.gpu_encodes if pass_.target else setting.gpu_decodes
    handy = _HANDY_TILE[resources.device] * (_HANDY_WITH_GPU_CODECS if is_quick else 1)
    doublings = max(math.log2(max(streamed, tile * result) / handy), 0)
    if pass_.read_chunk is None and pass_.target is None and resources.device == "gpu":
        doublings = 0  # it is over in a moment
    burden = _BURDEN * doublings * (1 + 4 / tiles) / math.sqrt(resources.workers)
    return _overlapped(working, scheduling) * (1 + burden)


def computing(pass_: Pass, setting: Setting) -> float:
    """The part of `seconds` that goes to ops which take more than a small filter."""
    resources, tiles = pass_.resources, math.prod(setting.tiling.counts)
    share = ceil_div(tiles, resources.workers) / tiles
    each = _GPU_FILTER if resources.device == "gpu" else _CPU_FILTER / setting.threads
    return share * math.prod(pass_.shape) * _further_effort(pass_, setting.cpu_block) * each


def takes_whole_tiles(pass_: Pass) -> bool:
    return any(node.op.takes_whole_tiles for node in pass_.root.nodes)


def _further_effort(pass_: Pass, block: Shape) -> float:
    """For each pixel of a block, in small filters. An op is taken to work on half of its halo."""
    if all(node.op.effort <= 1 for node in pass_.root.nodes):
        return 0
    total, typical = 0.0, pass_.typical(block)
    for node, boxes in demands(pass_.root, typical).items():
        for box in boxes if node.op.effort > 1 else ():
            total += (node.op.effort - 1) * (size_of(box) + size_of(node.op.required(box)[0])) / 2
    return total / max(size_of(typical), 1)


def _overlapped(one: float, other: float) -> float:
    return max(one, other) + min(one, other) / 4


def decodes_along(pass_: Pass, setting: Setting, axis: int) -> float:
    """A quick estimate. Only at a window's border is the halo read from the input."""
    (offset, scale, _, chunk), halo = pass_.input_axes[axis], pass_.halo[axis]
    tile, count = setting.tiling.usual[axis] * scale, setting.tiling.counts[axis]
    if count == 1:
        return 1
    common = math.gcd(tile, chunk)
    on_line = common / chunk * (offset % common == 0)  # the share of cuts that part no chunk
    borders = ceil_div(count, setting.window[axis]) - 1 + pass_.wraps[axis]
    extra = (count - 1) * (1 - on_line)
    extra += borders * 2 * (on_line * ceil_div(halo, chunk) + (1 - on_line) * halo / chunk)
    return 1 + extra / ceil_div(pass_.shape[axis] * scale, chunk)


def rereading(pass_: Pass, grid: Grid, window: Shape) -> tuple[float, float]:
    """The halos as a share of the image, and how often a chunk is decoded, if there are chunks."""
    if pass_.keeps_grid:
        pixels = _reads_per_chunk(pass_, grid, (1,) * len(window), of_pixels=True)
        chunks = _reads_per_chunk(pass_, grid, window) if pass_.read_chunk else 0
        return pixels - 1, chunks
    tile, shape = (tuple(max(n, 1) for n in each) for each in (grid.largest, pass_.shape))
    tiles = pass_.pixels(shape) / pass_.pixels(tile)  # Here it is an estimate, from the middle one.
    pixels = tiles * pass_.streamed_bytes(tile) / max(pass_.streamed_bytes(shape), 1)
    chunks = tiles * pass_.decoded_bytes(tile) / max(pass_.decoded_bytes(shape), 1)
    return max(pixels - 1, 0), chunks * bool(pass_.read_chunk)


def _reads_per_chunk(pass_: Pass, grid: Grid, window: Shape, *, of_pixels: bool = False) -> float:
    """How often a chunk of the input is read, or with `of_pixels` a pixel. It is the exact mean."""
    mean = 1.0
    for axis, lengths in enumerate(grid.lengths):
        if len(lengths) == 1:
            continue
        (offset, scale, length, chunk), halo = pass_.input_axes[axis], pass_.halo[axis]
        step, edges = 1 if of_pixels else chunk, offset + scale * np.cumsum([0, *lengths])
        place = np.arange(len(lengths)) % window[axis]
        starts = np.maximum(edges[:-1] - halo * (place == 0), 0)
        is_last = (place == window[axis] - 1) | (edges[1:] == edges[-1])
        stops = np.minimum(edges[1:] + halo * is_last, length)
        total = int((ceil_div(stops, step) - starts // step).sum())
        if pass_.wraps[axis]:
            total += ceil_div(halo, step) + ceil_div(length, step) - (length - halo) // step
        mean *= total / int(ceil_div(stops[-1], step) - starts[0] // step)
    return mean
