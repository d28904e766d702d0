"""From a graph to its passes, in the order in which they run."""

from collections.abc import Iterator, Sequence

from pipeline.core.geometry import Shape, round_up
from pipeline.errors import InvalidValueError
from pipeline.graph import Filter, Node, last_stage, lineage, texts
from pipeline.plan.iteration import plan_loops
from pipeline.plan.model import Plan, RouteChoice
from pipeline.plan.passes import Pass
from pipeline.plan.search import plan_pass
from pipeline.steps import derivative_unit
from pipeline.util.text import shape_text


def make_plan(
    graph: Node,
    pass_: Pass,
    route: RouteChoice = "auto",
    tile: Shape | None = None,
    dropped: Sequence[str] = (),
) -> Plan:
    """Plan the job for `graph`, whose fused form is the root of `pass_`.

    All nodes share that one pass, except where a reduction or an `iterate` needs earlier ones.
    """
    if pass_.by_dask and route == "own-halo":
        raise InvalidValueError("A Dask array gets its halos by the route overlap only.")
    reductions = []
    for node in pass_.root.nodes:
        if reduction := node.op.reduction:
            own = Pass(node.inputs[0], pass_.resources, reduction=reduction)
            is_alike = own.shape == pass_.shape
            reductions.append((node.key, plan_pass(own, route, tile if is_alike else None)))
    loops, last = plan_loops(pass_, route, tile)
    others = [*(loop.before.pass_.root for loop in loops), last.root]
    notes = [*graph.spec.metadata.notes, *_notes(graph, others)]
    notes += [f"The output drops: {'; '.join(dropped)}."] * bool(dropped)
    if tile and (target := pass_.target):
        lengths = zip(tile, target.unit, pass_.shape, strict=True)
        if any(own != round_up(own, unit) and own < n for own, unit, n in lengths):
            notes.append(f"Tiles are rounded up to whole files of {shape_text(target.unit)}.")
    main = plan_pass(last, route, tile)
    return Plan(tuple(notes), tuple(texts(graph)), main, tuple(loops), tuple(reductions))


def _notes(graph: Node, roots: Sequence[Node]) -> Iterator[str]:
    """What the plan says about the steps. `roots` are those of the passes outside loops."""
    spec, filters = graph.spec, [(n, n.op) for n in lineage(graph) if isinstance(n.op, Filter)]
    chains = (n.op.chain for root in roots for n in root.upstream if isinstance(n.op, Filter))
    if any(stage.sweeps for chain in chains for stage in chain.stages):
        yield "The sweeps cover only the slice and its halo, with no checkpoints and no history."
    if spec.holes and (holes := last_stage(graph).holes):
        yield spec.holes.described(holes.mark)
        if spec.content.has_new_holes:
            yield "A derivative is a hole wherever its window holds one."
    units = (derivative_unit(op.steps, node.spec.spacing) for node, op in filters)
    if unit := next(filter(None, units), None):
        yield f"Derivatives are per {unit.symbol}."
    if spec.alpha and spec.dtype != spec.content.origin:
        yield f"Alpha keeps the values that it has as {spec.content.origin}; none is rescaled."
