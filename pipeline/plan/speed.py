"""Roughly how long a setting takes. It only has to rank settings, so the rates are round ones."""

import math
from collections.abc import Sequence

import numpy as np

from pipeline.core.geometry import Grid, Shape, ceil_div
from pipeline.plan.memory import pixels, with_halo
from pipeline.plan.model import Problem, Setting

# Seconds for a byte on one core.
_DECODE = 1 / 0.7e9
_ENCODE = 1 / 0.4e9
_COPY = 1 / 2e9
# Seconds for a pixel, and for a byte that crosses the bus or the network.
_CPU_FILTER = 1 / 0.15e9
_GPU_FILTER = 1 / 100e9
_BUS = 1 / 25e9
_NETWORK = 1 / 0.5e9
# Seconds of Python, which more cores do not shorten.
_TASK = 4e-3  # in the client and the scheduler
_GRAPH_KEY = 0.1e-3  # in the client
_TILE = 2e-3  # in a worker
_PIECE = 1e-3  # in a worker, to take one to a GPU and back
_LOCKSTEP = 1.2  # workers that share a window wait for each other
_AS_FAST = 1.03
# A tile is also the step of progress, and what a lost worker costs. So each doubling beyond this
# many bytes has to earn its keep: more so if it leaves few tiles, and less among many workers.
_HANDY_TILE, _BURDEN = {"cpu": 2**27, "gpu": 2**29}, 0.02


def first_as_fast(problem: Problem, settings: Sequence[Setting]) -> Setting:
    """The first that is about as fast as any."""
    if len(settings) == 1:
        return settings[0]
    times = [seconds(problem, setting) for setting in settings]
    return next(s for s, time in zip(settings, times, strict=True) if time <= _AS_FAST * min(times))


def seconds(problem: Problem, setting: Setting) -> float:
    chain, resources = problem.chain, problem.resources
    counts = setting.tiling.counts
    tiles, tile = math.prod(counts), pixels(chain, setting.tile)
    workers = min(resources.workers, tiles)
    source, result = chain.source.itemsize, chain.dtype.itemsize
    block = with_halo(chain, setting.tile)
    joined = sum(count > 1 for count in setting.window)

    if problem.read_chunk:
        decodes = math.prod(decodes_along(problem, setting, axis) for axis in range(len(counts)))
        on_cores = tile * source * _DECODE * decodes
    else:  # rows that are whole can be taken where they lie
        cut = [axis for axis, count in enumerate(counts) if count > 1]
        slab = not cut or math.prod(map(min, setting.tile[: cut[-1]], chain.shape)) == 1
        on_cores = 0 if slab else block * source * _COPY
    if problem.write_chunk:
        on_cores += tile * result * (_COPY if setting.nvcomp else _ENCODE)
    unit = setting.grain if resources.device == "cpu" else setting.part
    filtered = tile * with_halo(chain, unit) / pixels(chain, unit)
    serial = _TILE * (1 + joined)
    if resources.device == "cpu":
        on_cores += filtered * _CPU_FILTER + bool(joined) * block * source * _COPY
        jobs = ceil_div(pixels(chain, setting.part), pixels(chain, setting.grain))
    else:
        serial += filtered * _GPU_FILTER + block * source * _BUS
        jobs = ceil_div(tile, math.prod(map(min, setting.write_piece, setting.part)))
        serial += jobs * _PIECE * bool(problem.write_chunk)
    tasks = 1 + bool(joined)
    shared = joined and workers > 1 and not setting.private
    if shared:
        tasks += 3**joined - 1  # a face from each neighbour, at worst
        serial += (block - tile) * source * _NETWORK
    on_cores /= min(setting.threads, setting.lanes * jobs)

    # What one lane or part waits for, another can do in the meantime.
    at_once = setting.lanes * (1 if joined else ceil_div(tile, pixels(chain, setting.part)))
    full = _overlapped(on_cores, serial) if at_once > 1 else on_cores + serial
    mean = full * math.prod(chain.shape) / (tiles * tile)
    working = max(ceil_div(tiles, workers) * mean, full) + full / 32 * (1 - 1 / workers)
    graph = (3**joined if joined else 0) * _GRAPH_KEY
    scheduling = tiles * (tasks * _TASK + graph)
    if shared:
        working *= _LOCKSTEP
    elif setting.private:  # the last worker starts late, and some end by taking others' tiles
        window = math.prod(setting.window)
        windows = math.prod(map(ceil_div, counts, setting.window))
        working += workers * (window * graph + 16 * _TASK)
        working += (-windows % workers) / workers * window * mean / 4
    doublings = max(math.log2(tile * max(source, result) / _HANDY_TILE[resources.device]), 0)
    if problem.read_chunk is None and problem.write_chunk is None and resources.device == "gpu":
        doublings = 0  # it is over in a moment
    burden = _BURDEN * doublings * (1 + 4 / tiles) / math.sqrt(resources.workers)
    return _overlapped(working, scheduling) * (1 + burden)


def _overlapped(one: float, other: float) -> float:
    return max(one, other) + min(one, other) / 4


def decodes_along(problem: Problem, setting: Setting, axis: int) -> float:
    """An estimate that takes no time. Only at a window's border is the halo read from the input."""
    chain, window = problem.chain, setting.window[axis]
    tile, count = setting.tiling.usual[axis], setting.tiling.counts[axis]
    if count == 1:
        return 1
    chunk, halo = problem.read_chunk[axis] if problem.read_chunk else 1, chain.halo[axis]
    on_line = math.gcd(tile, chunk) / chunk  # the share of cuts that part no chunk
    borders = ceil_div(count, window) - 1 + chain.periodic[axis]
    extra = (count - 1) * (1 - on_line)
    extra += borders * 2 * (on_line * ceil_div(halo, chunk) + (1 - on_line) * halo / chunk)
    return 1 + extra / ceil_div(chain.shape[axis], chunk)


def reads_per_chunk(problem: Problem, grid: Grid, window: Shape, chunk: Shape) -> float:
    """The exact mean. With chunks of one pixel and windows of one tile, it counts the halos."""
    chain, mean = problem.chain, 1.0
    for axis, lengths in enumerate(grid.lengths):
        if len(lengths) == 1:
            continue
        length, halo, step = chain.shape[axis], chain.halo[axis], chunk[axis]
        stops = np.cumsum(lengths)
        starts, place = stops - lengths, np.arange(len(lengths)) % window[axis]
        starts -= halo * (place == 0)
        stops += halo * ((place == window[axis] - 1) | (stops == length))
        touched = ceil_div(np.minimum(stops, length), step) - np.maximum(starts, 0) // step
        total, chunks = int(touched.sum()), ceil_div(length, step)
        if chain.periodic[axis]:
            total += ceil_div(halo, step) + chunks - (length - halo) // step
        mean *= total / chunks
    return mean
