"""Choose the tile and the route."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from pipeline.core.chain import Chain
from pipeline.core.geometry import Grid, Shape, cut, grown, merge_thin, round_up
from pipeline.errors import TooLargeError
from pipeline.plan import memory, sizing, speed
from pipeline.plan.model import Plan, Problem, Route, RouteChoice, Setting, Tiling
from pipeline.util.text import shape_text, size_text

_ONE_TILE = 2**21  # pixels; an image up to this size is not worth cutting
_LARGEST_TILE = {"cpu": 2**31, "gpu": 2**34}  # bytes; some seconds of work
_LARGEST_DASK_BLOCK = 2**27  # bytes; whoever holds the array may want only a little of it


def make_plan(
    problem: Problem,
    *,
    axes: str,
    steps: Sequence[str],
    route: RouteChoice = "auto",
    tile: Shape | None = None,
    blocks: Grid | None = None,
    one_graph: bool = False,
    notes: Sequence[str] = (),
) -> Plan:
    """Tiles are whole files of the output, so that each file has one writer.

    They follow `tile` if there is one, else the input's own `blocks`, else the planner's choice.
    """
    chain = problem.chain
    ones = (1,) * len(chain.shape)
    unit = problem.write_unit or ones
    routes: tuple[Route, ...] = ("overlap", "own-halo") if route == "auto" else (route,)
    if route == "auto" and problem.by_dask:
        routes = ("overlap",)
    elif route == "auto" and problem.read_chunk is None:
        routes = ("own-halo",)  # there is no decoding to save

    def grid_of(tile: Shape) -> Grid:
        lengths = []
        for length, step, halo in zip(chain.shape, tile, chain.halo, strict=True):
            every = cut(length, round_up(max(halo, 1), step))
            lengths.append(every[:-2] + merge_thin(every[-2:], halo))
        return Grid(tuple(lengths))

    if tile is not None:
        whole_units = tuple(map(round_up, tile, unit))
        if any(a != b and a < n for a, b, n in zip(tile, whole_units, chain.shape, strict=True)):
            notes = (*notes, f"Tiles are rounded up to whole files of {shape_text(unit)}.")
        grid = grid_of(whole_units)
    elif blocks is not None:
        grid = Grid(tuple(map(merge_thin, blocks.lengths, chain.halo)))
    else:
        tile, chosen = _choose(problem, routes)
        grid, routes = grid_of(tile), (chosen,)

    usual = tuple(max(lengths[0], 1) for lengths in grid.lengths)
    tiling = Tiling(usual, tuple(max(length, 1) for length in grid.largest), grid.counts)
    settings = [each for route in routes if (each := sizing.fitting(problem, tiling, route))]
    if not settings:
        raise _refusal(problem, tiling)
    setting = speed.first_as_fast(problem, settings)
    if _is_alone(setting) and route == "auto" and not problem.by_dask:
        setting = dataclasses.replace(setting, route="own-halo")
    if one_graph:
        setting = dataclasses.replace(setting, window=grid.counts)
    host, device = memory.projected(problem, setting)
    window = setting.window
    read_chunk = problem.read_chunk
    return Plan(
        shape=chain.shape,
        dtype=chain.dtype,
        axes=axes,
        halo=chain.halo,
        halo_overhead=speed.reads_per_chunk(problem, grid, ones, ones) - 1,
        decodes=speed.reads_per_chunk(problem, grid, window, read_chunk) if read_chunk else 0,
        memory=host,
        device_memory=device,
        notes=tuple(notes),
        _steps=tuple(steps),
        _grid=grid,
        _problem=problem,
        _setting=setting,
    )


def _is_alone(setting: Setting) -> bool:
    """Whether there are several tiles, but none gets its halo from another."""
    return math.prod(setting.window) == 1 < math.prod(setting.tiling.counts)


def _choose(problem: Problem, routes: Sequence[Route]) -> tuple[Shape, Route]:
    chain = problem.chain
    everything = tuple(max(length, 1) for length in chain.shape)
    small = math.prod(chain.shape) <= _ONE_TILE
    if small and sizing.fitting(problem, _tiling(chain, everything), routes[0]):
        return everything, routes[0]
    least, *suiting = _starts(problem)
    best = []
    for route in routes:
        seen: set[Shape] = set()
        starts = (start for start in suiting if _is_allowed(problem, start))
        found = [each for start in starts for each in _doublings(problem, start, route, seen)]
        if not any(each.threads >= problem.resources.threads for each in found):
            found += _doublings(problem, least, route, seen)  # memory is short
        if route == "overlap":
            found = [setting for setting in found if not _is_alone(setting)] or found
        # Of those that are as fast: the fewest faces to join, and then the least memory.
        found.sort(
            key=lambda s: (sum(n > 1 for n in s.window) or 1, sum(memory.projected(problem, s)))
        )
        best += [speed.first_as_fast(problem, found)] if found else []
    if not best:
        return least, routes[0]
    setting = speed.first_as_fast(problem, best)
    return setting.tiling.usual, setting.route


def _starts(problem: Problem) -> list[Shape]:
    """The smallest tile that will do, and the smallest ones that suit the input."""
    chain = problem.chain
    unit = problem.write_unit or (1,) * len(chain.shape)

    def covering(least: Sequence[int]) -> Shape:
        return tuple(
            round_up(max(min(max(halo, wanted), length), 1), step)
            for halo, wanted, length, step in zip(chain.halo, least, chain.shape, unit, strict=True)
        )

    chunk = problem.read_chunk or unit
    suiting = covering(tuple(map(round_up, covering(unit), chunk)))  # whole chunks of the input
    # Slabs have few neighbours, and those of an array in memory are contiguous.
    slabs = [(*suiting[:axis], *chain.shape[axis:]) for axis in range(1, len(unit))]
    if problem.read_chunk is None:
        suiting = grown(suiting, chain.shape, _ONE_TILE)
        slabs = [grown(slab, chain.shape, _ONE_TILE) for slab in slabs]
    return [covering(unit), *map(covering, (*slabs, suiting))]


def _is_allowed(problem: Problem, tile: Shape) -> bool:
    chain = problem.chain
    most = _LARGEST_DASK_BLOCK if problem.by_dask else _LARGEST_TILE[problem.resources.device]
    return memory.pixels(chain, tile) * max(chain.source.itemsize, chain.dtype.itemsize) <= most


def _doublings(problem: Problem, tile: Shape, route: Route, seen: set[Shape]) -> Iterator[Setting]:
    """Double the tile again and again, each time along the axis where that is best."""
    chain = problem.chain
    setting = sizing.fitting(problem, _tiling(chain, tile), route)
    while setting and setting.tiling.largest not in seen:
        seen.add(setting.tiling.largest)
        yield setting
        usual, counts = setting.tiling.usual, setting.tiling.counts
        options: list[Setting] = []
        for axis in reversed(range(len(usual))):
            tile = (*usual[:axis], 2 * usual[axis], *usual[axis + 1 :])
            if counts[axis] > 1 and _is_allowed(problem, tile):
                options += filter(None, [sizing.fitting(problem, _tiling(chain, tile), route)])
        setting = min(options, key=lambda each: speed.seconds(problem, each), default=None)


def _tiling(chain: Chain, tile: Shape) -> Tiling:
    """As a `Grid` of this tile would have it, without listing the tiles."""
    largest, counts = [], []
    for step, halo, length in zip(tile, chain.halo, chain.shape, strict=True):
        count, rest = divmod(length, step)
        joins = count and rest < halo
        largest.append(max(min(step + rest if joins else step, length), 1))
        counts.append(max(count + (rest > 0 and not joins), 1))
    return Tiling(tile, tuple(largest), tuple(counts))


def _refusal(problem: Problem, tiling: Tiling) -> TooLargeError:
    resources, tile = problem.resources, tiling.largest
    host, device = memory.projected(problem, sizing.leanest(problem, tiling))
    need, have, kind = host, resources.memory, "memory"
    if host <= resources.memory:
        need, have, kind = device, resources.device_memory, "GPU memory"
    return TooLargeError(
        f"A tile of {shape_text(tile)} with a halo of {shape_text(problem.chain.halo)} needs "
        f"{size_text(need)} of {kind}, but a worker may use {size_text(have)}. "
        "Use a smaller window, tile, chunks or shards, or allow more memory."
    )
