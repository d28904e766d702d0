"""Choosing the tile and the route of one pass."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from pipeline.core.geometry import Grid, Shape, cut, grown, merge_thin, round_up
from pipeline.errors import TooLargeError
from pipeline.graph import Node
from pipeline.plan import memory, sizing, speed, staging
from pipeline.plan.model import PassPlan, Route, RouteChoice, Setting, Tiling
from pipeline.plan.passes import Pass
from pipeline.util.slots import recent_slots
from pipeline.util.text import shape_text, size_text

_ONE_TILE = 2**21  # pixels; an image up to this size is not worth cutting
_STREAMED_TILE = 2**24  # pixels
_LARGEST_TILE = {"cpu": 2**31, "gpu": 2**34}  # bytes; some seconds of work
_LARGEST_DASK_BLOCK = 2**27  # bytes; whoever holds the array may want only a little of it
_plans = recent_slots(64)


def plan_pass(pass_: Pass, route: RouteChoice = "auto", tile: Shape | None = None) -> PassPlan:
    """Tiles are whole files of the output, so that each file has one writer.

    They follow `tile` if there is one, else the blocks of a Dask input, else the planner's choice.
    """
    pass_ = pass_.up_to_stores()
    if not pass_.resources.stream:
        return _planned(pass_, route, tile)
    # The images of a stream have the same steps, so those of one shape and layout share a plan.
    known: list[PassPlan] = _plans(pass_.resources, route, tile, pass_.geometry)
    if not known:
        known.append(_planned(pass_, route, tile))
    if known[0].inner:  # those name nodes of another image's graph
        return _planned(pass_, route, tile)
    return dataclasses.replace(known[0], pass_=pass_)


def _planned(
    pass_: Pass, route: RouteChoice, tile: Shape | None, spared: Node | None = None
) -> PassPlan:
    """Plan a pass and any inner ones. The node `spared` is not to be staged again."""
    if pass_.keeps_grid or not all(pass_.shape):
        return _tiled(pass_, route, tile)
    least = tuple(map(round_up, tile, pass_.unit)) if tile else _starts(pass_)[-1]
    if not (keys := staging.to_stage(pass_, least, spared)):
        return _tiled(pass_, route, tile)
    outer = dataclasses.replace(pass_, staged=keys, resources=staging.halved(pass_.resources))
    plan = _tiled(outer, route, tile)
    inner = tuple(
        staging.plan_staged(
            outer, plan.setting.tile, lambda each, *rest: _planned(each, "own-halo", *rest)
        )
    )
    return dataclasses.replace(
        plan,
        pass_=dataclasses.replace(outer, resources=pass_.resources),
        memory=plan.memory + max((each.plan.memory for each in inner), default=0),
        device_memory=plan.device_memory + max((e.plan.device_memory for e in inner), default=0),
        inner=inner,
    )


def _tiled(pass_: Pass, route: RouteChoice, tile: Shape | None) -> PassPlan:
    routes = _routes(pass_) if route == "auto" else (route,)
    if tile is not None:
        grid = _grid(pass_, tuple(map(round_up, tile, pass_.unit)))
    elif pass_.source.blocks and pass_.keeps_grid and not (pass_.target or pass_.root.op.block):
        grid = _like_blocks(pass_, pass_.source.blocks)
    else:
        tile, chosen = _choose(pass_, routes)
        grid, routes = _grid(pass_, tile), (chosen,)

    usual = tuple(max(lengths[0], 1) for lengths in grid.lengths)
    tiling = Tiling(usual, tuple(max(length, 1) for length in grid.largest), grid.counts)
    settings = [each for route in routes if (each := sizing.fitting(pass_, tiling, route))]
    if not settings:
        raise _refusal(pass_, tiling)
    setting = speed.first_as_fast(pass_, settings)
    if setting.shares_no_halo and route == "auto" and not pass_.by_dask:
        setting = dataclasses.replace(setting, route="own-halo")
    if pass_.is_lazy:
        setting = dataclasses.replace(setting, window=grid.counts)
    overhead, decodes = speed.rereading(pass_, grid, setting.window)
    return PassPlan(pass_, grid, setting, overhead, decodes, *memory.projected(pass_, setting))


def _routes(pass_: Pass) -> tuple[Route, ...]:
    resources = pass_.resources
    if pass_.by_dask:
        return ("overlap",)
    # An array in memory has no decoding to save. Blocks cannot be joined across the GPUs of one
    # process. And a cluster grows only if it sees many tasks, whose blocks would not fit.
    is_split = resources.is_local and resources.workers > 1
    if pass_.read_chunk is None or is_split or resources.is_adaptive or resources.stream:
        return ("own-halo",)
    if not pass_.can_overlap:
        return ("own-halo",)
    return "overlap", "own-halo"


def _grid(pass_: Pass, tile: Shape) -> Grid:
    lengths = []
    for length, step, halo in zip(pass_.shape, tile, pass_.halo, strict=True):
        every = cut(length, round_up(max(halo, 1), step))
        lengths.append(every[:-2] + merge_thin(every[-2:], halo))
    return Grid(tuple(lengths))


def _like_blocks(pass_: Pass, blocks: Grid) -> Grid:
    """Tiles that are cut where the blocks of a Dask input are."""
    by_letter, lengths = dict(zip(pass_.root.sources[0].spec.axes, blocks.lengths, strict=True)), []
    axes = zip(pass_.root.spec.axes, pass_.input_axes, pass_.shape, pass_.halo, strict=True)
    for letter, axis, length, halo in axes:
        ends = (
            (end - axis.offset) // axis.scale for end in itertools.accumulate(by_letter[letter])
        )
        edges = [0, *(end for end in ends if 0 < end < length), length]
        lengths.append(merge_thin([b - a for a, b in itertools.pairwise(edges)], halo))
    return Grid(tuple(lengths))


def _choose(pass_: Pass, routes: Sequence[Route]) -> tuple[Shape, Route]:
    everything = tuple(max(length, 1) for length in pass_.shape)
    is_small = pass_.volume <= _ONE_TILE
    if is_small and sizing.fitting(pass_, _tiling(pass_, everything), routes[0]):
        return everything, routes[0]
    least, *suiting = _starts(pass_)
    if pass_.resources.stream:  # One thread does all the tiles, so they only serve the journal.
        wide = (round_up(max(n, 4 * halo), n) for n, halo in zip(least, pass_.halo, strict=True))
        tile = grown(tuple(wide), pass_.shape, _STREAMED_TILE // pass_.density)
        if sizing.fitting(pass_, _tiling(pass_, tile), routes[0]):
            return tile, routes[0]
    best = []
    for route in routes:
        seen: set[Shape] = set()
        starts = (start for start in suiting if _is_allowed(pass_, start))
        found = [each for start in starts for each in _doublings(pass_, start, route, seen)]
        if not any(each.threads >= pass_.resources.threads for each in found):
            found += _doublings(pass_, least, route, seen)  # memory is short
        if route == "overlap":
            found = [setting for setting in found if not setting.shares_no_halo] or found
        # Of those that are as fast, take the fewest faces to join, and then the least memory.
        found.sort(
            key=lambda s: (sum(n > 1 for n in s.window) or 1, sum(memory.projected(pass_, s)))
        )
        best += [speed.first_as_fast(pass_, found)] if found else []
    if not best:
        return least, routes[0]
    setting = speed.first_as_fast(pass_, best)
    return setting.tiling.usual, setting.route


def _starts(pass_: Pass) -> list[Shape]:
    """The smallest tile that will do, and then the smallest ones that suit the input."""
    shape, unit = pass_.shape, pass_.unit

    def covering(least: Sequence[int]) -> Shape:
        return tuple(
            round_up(max(min(max(halo, wanted), length), 1), step)
            for halo, wanted, length, step in zip(pass_.halo, least, shape, unit, strict=True)
        )

    chunk = pass_.read_chunk or unit
    suiting = covering(tuple(map(round_up, covering(unit), chunk)))  # whole chunks of the input
    # Slabs have few neighbours, and those of an array in memory are contiguous.
    slabs = [(*suiting[:axis], *shape[axis:]) for axis in range(1, len(unit))]
    if pass_.read_chunk is None:
        size = _ONE_TILE * pass_.pixels(shape) // pass_.volume
        suiting, *slabs = (grown(each, shape, size) for each in (suiting, *slabs))
    return [covering(unit), *map(covering, (*slabs, suiting))]


def _is_allowed(pass_: Pass, tile: Shape) -> bool:
    most = _LARGEST_DASK_BLOCK if pass_.by_dask else _LARGEST_TILE[pass_.resources.device]
    if not pass_.keeps_grid:
        held = pass_.streamed_bytes(tile) if pass_.by_dask else pass_.input_bytes(tile)
        return max(held, pass_.pixels(tile) * pass_.dtype.itemsize) <= most
    return pass_.pixels(tile) * max(pass_.input_bytes_per_pixel, pass_.dtype.itemsize) <= most


def _doublings(pass_: Pass, tile: Shape, route: Route, seen: set[Shape]) -> Iterator[Setting]:
    """Double the tile again and again, each time along the axis where that is best."""
    setting = sizing.fitting(pass_, _tiling(pass_, tile), route)
    while setting and setting.tiling.largest not in seen:
        seen.add(setting.tiling.largest)
        yield setting
        usual, counts = setting.tiling.usual, setting.tiling.counts
        options: list[Setting] = []
        for axis in reversed(range(len(usual))):
            tile = (*usual[:axis], 2 * usual[axis], *usual[axis + 1 :])
            if counts[axis] > 1 and _is_allowed(pass_, tile):
                options += filter(None, [sizing.fitting(pass_, _tiling(pass_, tile), route)])
        setting = min(options, key=lambda each: speed.seconds(pass_, each), default=None)


def _tiling(pass_: Pass, tile: Shape) -> Tiling:
    """The sizes that a `Grid` of this tile would have, without listing the tiles."""
    largest, counts = [], []
    for step, halo, length in zip(tile, pass_.halo, pass_.shape, strict=True):
        count, rest = divmod(length, step)
        joins = count and rest < halo
        largest.append(max(min(step + rest if joins else step, length), 1))
        counts.append(max(count + (rest > 0 and not joins), 1))
    return Tiling(tile, tuple(largest), tuple(counts))


def _refusal(pass_: Pass, tiling: Tiling) -> TooLargeError:
    resources, tile = pass_.resources, tiling.largest
    host, device = memory.projected(pass_, sizing.leanest(pass_, tiling))
    need, have, kind = host, resources.memory, "memory"
    if host <= resources.memory:
        need, have, kind = device, resources.device_memory, "GPU memory"
    return TooLargeError(
        f"A tile of {shape_text(tile)} with a halo of {shape_text(pass_.halo)} needs "
        f"{size_text(need)} of {kind}, but a worker may use {size_text(have)}. "
        "Use a smaller window, tile, chunks or shards, or allow more memory."
    )
