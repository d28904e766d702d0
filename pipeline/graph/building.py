"""Adding steps and crops to a graph, and reading back what it consists of."""

import dataclasses
from collections.abc import Callable, Sequence

from numpy.typing import DTypeLike

from pipeline.core import dtypes
from pipeline.core.chain import Stage
from pipeline.core.geometry import Selection
from pipeline.errors import InvalidValueError
from pipeline.formats import Source
from pipeline.graph import metadata
from pipeline.graph.crop import Crop
from pipeline.graph.filter import Filter, fitted
from pipeline.graph.metadata import packing
from pipeline.graph.node import Node
from pipeline.graph.read import OpenOptions, Read
from pipeline.steps import Step, check_count, with_letters


def opened(source: Source, options: OpenOptions | None = None) -> Node:
    return _unpacked(Node.of(Read(source, options or OpenOptions())))


def _unpacked(read: Node) -> Node:
    """Start the chain with the step that `unpack=True` asks for. It is not among those written."""
    step = packing.unpacking(read.spec) if origin(read).options.unpacks else None
    return Node.of(Filter.of(read.spec, [step]), read) if step else read


def with_steps(node: Node, steps: Sequence[Step]) -> Node:
    """Add steps. They join the steps that come just before them, so that one halo serves all."""
    if not steps:
        return node
    check_count(len(steps) + (len(_parts(node, as_written=True)) if node.inputs else 0))
    before = written = tuple[Step, ...]()
    if isinstance(node.op, Filter):
        before, written, node = node.op.steps, node.op.written, node.inputs[0]
    added = (fitted(step, node.spec) for step in steps)
    op = Filter.of(node.spec, (*before, *added), (*written, *steps))
    if origin(node).options.unpack is None:
        packing.check_unambiguous(op.steps, node.spec)
    return Node.of(op, node)


def with_crop(node: Node, selection: Selection) -> Node:
    check_is_one(node, "use save, with no slice")
    return Node.of(Crop(selection, node.spec.axes), node)


def finished(node: Node, dtype: DTypeLike | None = None) -> Node:
    """The graph of a job's result, in which a last `Filter` rounds to `dtype` or to its own."""
    node = _rounding(node, None if dtype is None else dtypes.supported(dtype))
    spec = metadata.after_rounding(node.spec)
    return node if spec is node.spec else dataclasses.replace(node, spec=spec)


def _rounding(node: Node, override: dtypes.DType | None) -> Node:
    if last_filter(node) is None:
        return Node.of(Filter.of(node.spec, (), (), override), node)
    if override is None:
        return node
    (source,), op = node.inputs, node.op
    if isinstance(op, Filter):
        return Node.of(Filter.of(source.spec, op.steps, op.written, override), source)
    return Node.of(op, _rounding(source, override))


def last_filter(node: Node) -> Filter | None:
    """The steps that give the result its values. Only crops may follow them."""
    if isinstance(node.op, Crop):
        return last_filter(node.inputs[0])
    return node.op if isinstance(node.op, Filter) else None


def last_stage(node: Node) -> Stage:
    """The stage that rounds the result of a `finished` graph."""
    op = last_filter(node)
    assert op
    return op.chain.stages[-1]


def lineage(node: Node) -> list[Node]:
    """The nodes from the main input to `node`."""
    return [*lineage(node.inputs[0]), node] if node.inputs else [node]


def origin(node: Node) -> Read:
    """The op that reads the main input."""
    while node.inputs:
        node = node.inputs[0]
    assert isinstance(node.op, Read)
    return node.op


def texts(node: Node, *, as_written: bool = False) -> list[str]:
    """One text for each step and crop."""
    return list(map(str, _parts(node, as_written=as_written)))


def _parts(node: Node, *, as_written: bool = False) -> list[object]:
    parts: list[object] = []
    for op in (each.op for each in node.nodes if each.inputs):
        parts += (op.written if as_written else op.steps) if isinstance(op, Filter) else [op]
    return parts


def steps_on_input(node: Node) -> tuple[Step, ...]:
    """All the steps, as they would be written for the input without any crop."""
    steps: tuple[Step, ...] = ()
    for each in reversed(lineage(node)):
        if isinstance(op := each.op, Filter):
            steps = (*op.written, *steps)
        elif isinstance(op, Crop):
            steps = tuple(op.on_whole(with_letters(step, each.spec.axis_names)) for step in steps)
    return steps


def replayed(
    node: Node,
    source: Source | None = None,
    rewrite: Callable[[Sequence[Step]], Sequence[Step]] = tuple,
) -> Node:
    """The same crops and steps on another `source`, with the steps as `rewrite` changes them."""
    first, *others = lineage(node)
    result = opened(source, origin(node).options) if source else _unpacked(first)
    for op in (each.op for each in others):
        if isinstance(op, Filter):
            result = with_steps(result, rewrite(op.written))
        else:
            result = Node.of(op, result)
    return result


def first_image(node: Node) -> Node:
    """The graph for the first image of a plate or a series. Any other graph stays as it is."""
    source = origin(node).source
    return (
        replayed(node, dataclasses.replace(source, collection=None)) if source.collection else node
    )


def check_is_one(node: Node, fix: str = "use save") -> None:
    """Refuse a plate or a series where only a single image will do."""
    if found := origin(node).source.collection:
        raise InvalidValueError(
            f"{found.folder} is a {found.kind} of images. To filter them all, {fix}. "
            f"Or name one, as in {found.folder / found.images[0]}"
        )
