"""Adding steps to a graph, and finishing it for a job."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from pipeline.core import dtypes
from pipeline.core.chain import Stage
from pipeline.core.geometry import Selection
from pipeline.errors import InvalidValueError, suggest
from pipeline.formats import Source
from pipeline.graph import (
    by_statistic,
    calc,
    convert,
    deconvolution,
    local_thresholds,
    map_blocks,
    metadata,
    project,
    resample,
    ridges,
    selecting,
    stack,
)
from pipeline.graph.crop import Crop, read_index
from pipeline.graph.filter import Filter, fitted
from pipeline.graph.metadata import packing
from pipeline.graph.node import Applied, Node
from pipeline.graph.objects import building as objects
from pipeline.graph.read import OpenOptions, Read, origin
from pipeline.steps import Map, Step, check_count
from pipeline.steps.arithmetic import Formula
from pipeline.steps.selection import Keep, Slice, Use
from pipeline.steps.step import CURRENT, INPUT

# For each step that is no filter: what adds its op, given the step, its image and any others.
_BUILDERS: Mapping[str, Callable[[Any, Node, Mapping[str, Node]], Node]] = {
    **dict.fromkeys(("calc", "where", "isin"), calc.build),
    **dict.fromkeys(("normalize", "threshold"), by_statistic.build),
    **dict.fromkeys(("frangi", "sato"), ridges.build),
    **dict.fromkeys(("label", "fill_holes", "remove_small", "distance", "split"), objects.build),
    "threshold_local": local_thresholds.build,
    "deconvolve": deconvolution.build,
    "astype": convert.build,
    "crop": selecting.build_crop,
    "channel": selecting.build_channel,
    "stack": stack.build,
    "project": project.build_project,
    "bin": project.build_bin,
    "resample": resample.build_resample,
    "affine": resample.build_affine,
    "deskew": resample.build_deskew,
    "map": map_blocks.build,
}


def opened(source: Source, options: OpenOptions | None = None) -> Node:
    """Start a graph. The step that `unpack=True` asks for is not among those written."""
    read = Node.of(Read(source, options or OpenOptions()))
    step = packing.unpacking(read.spec) if origin(read).options.unpacks else None
    return Node.of(Filter.of(read.spec, [step]), read) if step else read


def with_steps(node: Node, steps: Sequence[Step], images: Mapping[str, Node] | None = None) -> Node:
    """Add steps, which may refer to `images` by their names."""
    if not steps:
        return node
    check_count(len(steps) + sum(map(_count, node.nodes)))
    named = {INPUT: node, **(images or {})}
    for are_filters, run in itertools.groupby(steps, lambda step: step.is_filter):
        if are_filters:
            node = _with_filters(node, list(run))
            continue
        for step in run:
            with step.prefix_errors():
                if isinstance(step, Keep):
                    named[step.name] = node
                elif isinstance(step, Use):
                    node = _called(step.name, named)
                elif isinstance(step, Slice):
                    node = with_crop(node, read_index(step.items, node.spec.shape, node.spec.axes))
                else:
                    node = _with_op(node, step, named | {CURRENT: node})
    return node


def _count(node: Node) -> int:
    return len(node.op.written) if isinstance(node.op, Filter) else node.applied is not None


def _with_filters(node: Node, steps: Sequence[Step]) -> Node:
    """They join the filters that come just before them, so that one halo serves all."""
    before = written = tuple[Step, ...]()
    if isinstance(node.op, Filter):
        before, written, node = node.op.steps, node.op.written, node.inputs[0]
    added = (fitted(step, node.spec) for step in steps)
    op = Filter.of(node.spec, (*before, *added), (*written, *steps))
    if origin(node).options.unpack is None:
        packing.check_unambiguous(op.steps, node.spec)
    return Node.of(op, node)


def _with_op(image: Node, step: Step, named: Mapping[str, Node]) -> Node:
    # In an expression, a name that is no image's may be a channel's.
    names = (n for n in step.names() if n in named or not isinstance(step, Formula))
    others = {name: _called(name, named) for name in names}
    ready = fitted(step, image.spec) if isinstance(step, Map) else step
    node = _BUILDERS[step.kind](ready, image, named if isinstance(step, Formula) else others)
    for each in node.sources[1:]:
        check_is_one(each, "open it once, and use it as the main input")
    others.pop(CURRENT, None)
    return dataclasses.replace(node, applied=Applied((step,), (ready,), image, others))


def _called(name: str, named: Mapping[str, Node]) -> Node:
    if name not in named:
        raise InvalidValueError(
            f"there is no image called {name!r}. {suggest(name, named)} An image gets a name from "
            f"--with {name}=PATH, or from the step keep:name={name}."
        )
    return named[name]


def with_crop(node: Node, selection: Selection) -> Node:
    """Add a slice that was written in brackets."""
    check_is_one(node, "use save, with no slice")
    result = selecting.with_selection(node, selection)
    if isinstance(result.op, Crop):
        return result
    step = Crop(selection, node.spec.axes).step
    return dataclasses.replace(result, applied=Applied((step,), (step,), node, {}))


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
    return dataclasses.replace(Node.of(op, _rounding(source, override)), applied=node.applied)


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


def check_is_one(node: Node, fix: str = "use save") -> None:
    """Refuse a plate or a series where only a single image will do."""
    if found := origin(node).source.collection:
        raise InvalidValueError(
            f"{found.folder} is a {found.kind} of images. To filter them all, {fix}. "
            f"Or name one, as in {found.folder / found.images[0]}"
        )
