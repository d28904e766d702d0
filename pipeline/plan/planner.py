"""From a graph to its passes, in the order in which they run."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import cast

from pipeline.core.geometry import Shape, round_up, size_of, whole
from pipeline.errors import InvalidValueError
from pipeline.formats import Source
from pipeline.graph import Filter, Node, Reduction, inputs, last_stage, texts
from pipeline.graph.evaluate import demands
from pipeline.graph.filter import iterates
from pipeline.graph.project import Project
from pipeline.graph.store import Store
from pipeline.graph.tabling import Tabling
from pipeline.plan import coarse_grids
from pipeline.plan.iteration import plan_loops
from pipeline.plan.model import PassPlan, Plan, RouteChoice
from pipeline.plan.passes import Pass, Target
from pipeline.plan.search import plan_pass
from pipeline.plan.stand_ins import PendingStore
from pipeline.plan.stores import with_stores
from pipeline.steps import derivative_unit
from pipeline.util.text import shape_text

_SHARE_FOR_A_PROJECTION = 4  # One that is kept may take a worker's memory divided by this.


def make_plan(
    graph: Node,
    pass_: Pass,
    route: RouteChoice = "auto",
    tile: Shape | None = None,
    dropped: Sequence[str] = (),
) -> Plan:
    """Plan the job for `graph`, whose fused form is the root of `pass_`.

    All nodes share that one pass, except where an `iterate`, a statistic, a wide blur, a step
    on objects or a projection that many tiles share needs earlier ones.
    """
    if pass_.by_dask and route == "own-halo":
        raise InvalidValueError("A Dask array gets its halos by the route overlap only.")
    pass_ = coarse_grids.with_coarse_grids(with_stores(pass_, tile))
    loops, last = plan_loops(pass_, route, tile)
    others = [*(loop.first.pass_.root for loop in loops), last.root]
    notes = [note for source in inputs(graph)[1:] for note in _of_input(source)]
    notes = [*graph.spec.metadata.notes, *notes, *_notes(graph, others)]
    notes += coarse_grids.notes(pass_.root)
    notes += [f"The output drops: {'; '.join(dropped)}."] * bool(dropped)
    if tile and (target := pass_.target):
        lengths = zip(tile, target.unit, pass_.shape, strict=True)
        if any(own != round_up(own, unit) and own < n for own, unit, n in lengths):
            notes.append(f"Tiles are rounded up to whole files of {shape_text(target.unit)}.")
        tile = tuple(map(round_up, tile, target.unit))  # also for the passes that write nothing
    earlier = _Earlier(pass_, route, tile)
    for loop in loops:
        earlier.add_needs(loop.first.pass_.root)
    if isinstance(table := last.reduction, Tabling):
        last = dataclasses.replace(_beside_a_table(last), reduction=earlier.limited(table))
    main = earlier.planned(last)
    return Plan(tuple(notes), tuple(texts(graph)), main, tuple(loops), earlier.plans)


@dataclasses.dataclass
class _Earlier:
    """Collects the passes that find what a node needs, by the key of that node."""

    main: Pass
    route: RouteChoice
    tile: Shape | None
    plans: dict[int, PassPlan] = dataclasses.field(default_factory=dict)

    def planned(self, pass_: Pass) -> PassPlan:
        pass_ = pass_.up_to_stores()
        while node := next(_shared_projections(pass_), None):
            if node.key not in self.plans:
                self.plans[node.key] = self._of(node)
            pass_ = pass_.keeping(node)
        self.add_needs(pass_.root)
        tile = self.tile if pass_.shape == self.main.shape else None
        return plan_pass(pass_, self.route, tile)

    def add_needs(self, root: Node) -> None:
        for node in (node for node in root.nodes if node.key not in self.plans):
            if reduction := node.op.reduction:
                self.plans[node.key] = self._of(node.op.reduced(*node.inputs), reduction)
            elif isinstance(node.op, PendingStore):
                self.plans[node.key] = self.planned(self._storing(node.op))

    def limited(self, table: Tabling) -> Tabling:
        return dataclasses.replace(table, memory=self.main.resources.memory)

    def _storing(self, pending: PendingStore) -> Pass:
        store, (root,) = cast(Store, pending.store.op), pending.store.inputs
        files = pending.reader.files if pending.reader else None
        target = Target(files.chunks, files.chunks, files.compressor) if files else None
        store = dataclasses.replace(store, table=store.table and self.limited(store.table))
        pass_ = Pass(root, self.main.resources, target, store=store)
        return _beside_a_table(pass_) if store.table else pass_

    def _of(self, root: Node, reduction: Reduction | None = None) -> PassPlan:
        return self.planned(Pass(root, self.main.resources, reduction=reduction))


def _beside_a_table(pass_: Pass) -> Pass:
    """Where the client also does the work, half of its memory is left for the growing table."""
    resources = pass_.resources
    memory = resources.memory // 2 if resources.is_local else resources.memory
    return dataclasses.replace(pass_, resources=dataclasses.replace(resources, memory=memory))


def _shared_projections(pass_: Pass) -> Iterator[Node]:
    """The projections to compute first and keep, since tiles all along their axis would redo them.

    An example is a median over time that is subtracted from every frame.
    """
    for node, boxes in reversed(demands(pass_.root, whole(pass_.shape)).items()):
        if isinstance(op := node.op, Project) and not pass_.is_lazy:
            letter, size = node.inputs[0].spec.axes[op.axis], math.prod(node.spec.shape)
            users = (each.spec for each in pass_.root.nodes if node in each.upstream)
            is_shared = any(spec.length(letter) > 1 for spec in users)
            fits = (
                size * node.spec.dtype.itemsize * _SHARE_FOR_A_PROJECTION <= pass_.resources.memory
            )
            if is_shared and fits and 2 * sum(map(size_of, boxes)) >= size:
                yield node


def _of_input(source: Source) -> Iterator[str]:
    return (f"{source.name or 'An input'}: {note}" for note in source.metadata.notes)


def _notes(graph: Node, roots: Sequence[Node]) -> Iterator[str]:
    """What the plan says about the steps. `roots` are those of the passes outside loops."""
    spec, filters = graph.spec, [(n, n.op) for n in graph.nodes if isinstance(n.op, Filter)]
    if any(iterates(node) for root in roots for node in root.upstream):
        yield "The sweeps cover only the slice and its halo, with no checkpoints and no history."
    yield from dict.fromkeys(note for node in graph.nodes for note in node.op.notes)
    if spec.holes and (holes := last_stage(graph).holes):
        yield spec.holes.described(holes.mark)
        steps = ((each, op.axes) for _, op in filters for s in op.steps for each in s.unrolled())
        if any(step.is_derivative(axes) for step, axes in steps):
            yield "A derivative is a hole wherever its window holds one."
    units = (derivative_unit(op.steps, node.spec.spacing) for node, op in filters)
    if unit := next(filter(None, units), None):
        yield f"Derivatives are per {unit.symbol}."
    if spec.alpha and spec.dtype != spec.content.origin:
        yield f"Alpha keeps the values that it has as {spec.content.origin}; none is rescaled."
