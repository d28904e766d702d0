"""Choosing how a deconvolution runs: in one pass, or as a loop whose tiles stay or are streamed.

In one pass, each tile does all the iterations with a halo that is deep enough for them. A loop has
a shallower halo, but has to exchange halos or store the estimate after each round.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import cast

from pipeline.core.geometry import Shape, ceil_div
from pipeline.errors import TooLargeError
from pipeline.graph import Filter, Node
from pipeline.graph.deconvolution import Deconvolve
from pipeline.plan import rounds, speed
from pipeline.plan.model import LoopPlan, PassPlan, RouteChoice
from pipeline.plan.passes import Pass
from pipeline.plan.search import plan_pass

_LONGEST_TILE = 60  # seconds of work that an interruption may cost, where a loop can save them
_LONGEST_ROUND = 10  # seconds, so that progress shows
_EXCHANGE = 0.05  # seconds that the scheduler takes for a round
_NOT_WORTH_A_LOOP = 1  # seconds of computing
_SMALL_OVERHEAD = 0.1  # of halos; shallower ones cannot gain much
_TILES_PER_WORKER = 1, 2, 4, 8
_STATES_IN_MEMORY = 4  # A job without a store needs room for so many in the client.


def plan_loop(
    node: Node, job: Pass, route: RouteChoice, tile: Shape | None, *, is_needed: bool
) -> tuple[list[LoopPlan], Pass]:
    """Return a loop for `node` and the pass that follows it, or else no loop and `job` itself."""
    op, own, single = cast(Deconvolve, node.op), rounds.into_state(node, job), None
    if not (is_needed or op.depth or op.checkpoint):
        with contextlib.suppress(TooLargeError):
            single = plan_pass(job, route, tile)
    if single and not _may_gain(node, single):
        return [], job
    state = rounds.state_node(own, own.dtype)
    loop = _Loop(op, own, state, route, tile if node.spec.shape == job.shape else None)
    try:
        plan, seconds = loop.fastest()
    except TooLargeError:
        if single is None:
            raise
        return [], job
    if single and not _is_too_long(single) and _seconds(node, single) <= seconds:
        return [], job
    if job.resources.stream:
        raise TooLargeError("A loop needs all the workers, so it cannot be part of a stream.")

    def change(each: Node) -> Node:
        if each.key == node.key:
            return Node(state.op, (), node.spec, node.key)
        if isinstance(each.op, Filter) and each.inputs[0].key == node.key:  # It is no new array.
            return each.with_op(dataclasses.replace(each.op, has_work=True))
        return each

    return [plan], job.rewritten(change)


def _repeats(node: Node, job: Pass) -> int:
    """How often a job without a loop computes `node`, since each statistic takes its own passes."""
    later = (each.op.reduction for each in job.root.nodes if node in each.upstream)
    return sum(each.passes for each in later if each) + (
        job.reduction.passes if job.reduction else 1
    )


def _seconds(node: Node, single: PassPlan) -> float:
    return _repeats(node, single.pass_) * speed.seconds(single.pass_, single.setting)


def _computing(plan: PassPlan) -> float:
    return speed.computing(plan.pass_, plan.setting)


def _is_too_long(single: PassPlan) -> bool:
    at_once = single.setting.tiles_at_once * single.pass_.resources.workers
    each = _computing(single) / ceil_div(single.grid.size, at_once)
    return bool(single.pass_.target) and each > _LONGEST_TILE


def _may_gain(node: Node, single: PassPlan) -> bool:
    job, size = single.pass_, math.prod(node.spec.shape) * node.spec.dtype.itemsize
    has_room = job.target or _STATES_IN_MEMORY * size <= job.resources.memory
    if not has_room or _computing(single) < _NOT_WORTH_A_LOOP:
        return False
    is_wasteful = single.halo_overhead > _SMALL_OVERHEAD or _repeats(node, job) > 1
    return is_wasteful or single.grid.size < job.resources.workers or _is_too_long(single)


@dataclasses.dataclass(frozen=True)
class _Loop:
    op: Deconvolve
    pass_: Pass
    state: Node
    route: RouteChoice
    tile: Shape | None

    def fastest(self) -> tuple[LoopPlan, float]:
        """The loop, and roughly how long it takes with the pass that copies its result."""
        resident = None if self.pass_.by_dask else next(self._resident(), None)
        try:
            streaming = min(self._streaming(), key=lambda each: self._seconds(each, streams=True))
        except TooLargeError:
            if resident is None:
                raise
            streaming = None
        seconds = self._seconds(streaming, streams=True) if streaming else math.inf
        if resident and (self.op.depth or self._seconds(resident, streams=False) <= seconds):
            seconds = self._seconds(resident, streams=False)
        else:
            resident = None
        return LoopPlan(self.op.sweeps, None, resident, streaming), seconds

    def _seconds(self, plan: PassPlan, *, streams: bool) -> float:
        count, computing = ceil_div(self.op.iterations, plan.sweeps), _computing(plan)
        moving = max(speed.seconds(plan.pass_, plan.setting) - computing, 0)
        total = computing * self.op.iterations / plan.sweeps + count * _EXCHANGE
        return total + moving * (1 + (count if streams else 1))

    def _round(self, depth: int) -> Pass:
        root = self.pass_.root
        round_ = Node(self.op.one_round(depth), (*root.inputs, self.state), root.spec, root.key)
        return dataclasses.replace(self.pass_, root=round_)

    @property
    def _deepest(self) -> int:
        op = self.op
        return min(op.depth or op.iterations, op.iterations, op.checkpoint or op.iterations)

    def _resident(self) -> Iterator[PassPlan]:
        """Smaller tiles need less room to work in, beside those that are kept."""
        slabs = (rounds.slab(self.op.sweeps, self.pass_, 1, n) for n in _TILES_PER_WORKER)
        for tile in [self.tile] if self.tile else dict.fromkeys(slabs):
            with contextlib.suppress(TooLargeError):
                plan = rounds.resident(self._round(self._deepest if self.op.depth else 1), tile)
                # A deeper halo pays only where it is a small part of the tile.
                by_halo = _SMALL_OVERHEAD / max(plan.halo_overhead, 1e-9)
                by_time = _LONGEST_ROUND / max(_computing(plan), 1e-9)
                depth = int(min(by_halo, by_time, self._deepest))
                if depth > plan.sweeps:
                    with contextlib.suppress(TooLargeError):
                        plan = rounds.resident(self._round(depth), tile)
                yield plan

    def _streaming(self) -> Iterator[PassPlan]:
        """Plans with ever deeper halos, for as long as those fit and can be faster."""
        depth, last = self._deepest if self.op.depth else 1, None
        while True:
            try:
                plan = plan_pass(self._round(depth), self.route, self.tile)
            except TooLargeError:
                if last is None:
                    raise
                return
            if last and _is_too_long(plan):
                return
            yield plan
            seconds = self._seconds(plan, streams=True)
            if depth == self._deepest or (last and seconds > last):
                return
            count = ceil_div(self.op.iterations, 2 * depth)
            depth, last = min(ceil_div(self.op.iterations, count), self._deepest), seconds
