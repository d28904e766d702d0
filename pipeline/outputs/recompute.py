"""Recompute a region of a result on the CPU, allowing for the rounding of another back end."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core import primitives
from pipeline.core.dtypes import FLOAT64, Array, DType
from pipeline.core.geometry import Box
from pipeline.core.holes import neighbours
from pipeline.errors import InvalidValueError
from pipeline.graph import Crop, Filter, Node, finished, last_stage
from pipeline.graph.evaluate import Block, demands, evaluate, read_blocks
from pipeline.outputs import provenance
from pipeline.plan import fused
from pipeline.steps import GaussianStep, Step, Unpack
from pipeline.steps.pointwise import Threshold

_TOLERANCE = 2e-5  # per step, since each of two back ends may be 1e-5 from the exact result


@dataclass(frozen=True)
class Recomputation:
    input: Node
    steps: Sequence[Step | Crop]  # as stored in the record, so with sizes in pixels
    dtype: DType
    same_back_end: bool

    def graph(self, steps: Sequence[Step | Crop], dtype: DType) -> Node:
        node = self.input
        for is_crop, run in itertools.groupby(steps, lambda each: isinstance(each, Crop)):
            ops: list[Any] = list(run)
            for op in ops if is_crop else [Filter.of(node.spec, ops)]:
                node = Node.of(op, node)
        return finished(node, dtype)

    def revisions(self) -> tuple[str, ...]:
        """Return how the release that wrote format 1 gave other pixels for these steps."""
        try:
            return provenance.revisions(self.graph(self.steps, self.dtype))
        except InvalidValueError as error:
            return (f"Its steps are now refused: {error}",)

    def wrong(self, box: Box, found: Array) -> Array:
        """Return a mask of the pixels `found` in `box` that the steps cannot have produced."""
        graph = self.graph(self.steps, self.dtype)
        blocks, holes = read_blocks(graph, box), last_stage(graph).holes
        filters = [node.op for node in graph.nodes if isinstance(node.op, Filter)]
        given = self.input.spec.nodata if holes and self.input.spec.nodata is not None else math.nan

        def result(steps: Sequence[Step | Crop], dtype: DType) -> Array:
            root = fused(self.graph(steps, dtype)).rewritten(_unchecked)
            return evaluate(root, box, blocks, "cpu")[0]

        expected = result(self.steps, self.dtype)
        wrong = (found != expected) & ((found == found) | (expected == expected))
        by_fft = any(
            isinstance(primitive, primitives.Correlation) and primitive.by_fft
            for op in filters
            for primitive in op.chain.primitives
        )
        if not wrong.any() or (self.same_back_end and not by_fft):
            return wrong

        # Propagate an error bound through the steps. At a threshold, run with the threshold lowered
        # and raised by that bound instead.
        error, size = 0.0, _largest_input(graph, box, blocks, given)
        axes = self.input.spec.axes
        lowered, raised = list(self.steps), list(self.steps)
        for number, step in enumerate(self.steps):
            if isinstance(step, Crop):
                axes = "".join(step.selection.of_axes(axes))
                continue
            before, size = size, _largest(result(self._up_to(number), FLOAT64), given)
            recipe = step.recipe(axes)
            if isinstance(step, Unpack):  # it starts from stored values, which are exact
                error = _TOLERANCE * size
                continue
            error *= max(_gain(recipe), step.channels is not None)
            if isinstance(step, Threshold):
                lowered[number] = dataclasses.replace(step, value=step.value - error)
                raised[number] = dataclasses.replace(step, value=step.value + error)
                error *= step.channels is not None
            elif not all(isinstance(primitive, primitives.Rank) for primitive in recipe):
                error += _TOLERANCE * max(before * _per_unit(step, recipe), size)
        ends = [result(steps, FLOAT64) for steps in (lowered, raised)]
        # A valid result that equalled the nodata value was moved to a neighbouring value.
        if holes and holes.mark is not None:
            near = np.isin(found, neighbours(holes.mark, self.dtype))
            wrong &= ~(near & (np.abs(ends[0] - holes.mark) <= error + (self.dtype.kind != "f")))
        with np.errstate(all="ignore"):
            low, high = np.minimum(*ends) - error, np.maximum(*ends) + error
            if self.dtype.kind == "f":
                return wrong & ~(
                    (found >= low.astype(self.dtype)) & (found <= high.astype(self.dtype))
                )
            limits = np.iinfo(self.dtype)
            low, high = (np.clip(np.rint(end), limits.min, limits.max) for end in (low, high))
            return wrong & ~((found >= low) & (found <= high))

    def _up_to(self, number: int) -> list[Step | Crop]:
        """Return the steps up to and including `number`, followed by only the later crops."""
        later = self.steps[number + 1 :]
        return [*self.steps[: number + 1], *(each for each in later if isinstance(each, Crop))]


def _unchecked(node: Node) -> Node:
    """Turn off the checks on labels and 64-bit integers, which the job passed or never ran."""
    if not isinstance(op := node.op, Filter):
        return node
    stages = (dataclasses.replace(s, has_labels=False, keeps_wide=False) for s in op.chain.stages)
    chain = dataclasses.replace(op.chain, stages=tuple(stages))
    return dataclasses.replace(node, op=dataclasses.replace(op, chain=chain))


def _largest_input(graph: Node, box: Box, blocks: Sequence[Block], nodata: float) -> float:
    """Return the largest magnitude among the valid pixels that `box` is computed from."""
    ((node, boxes), *_) = (
        (node, boxes)
        for node, boxes in demands(fused(graph), box).items()
        if isinstance(node.op, Filter)
    )
    needed = (node.op.required(each)[0] for each in boxes)
    return max(_largest(evaluate(node.inputs[0], b, blocks, "cpu")[0], nodata) for b in needed)


def _per_unit(step: Step, recipe: Sequence[primitives.Primitive]) -> float:
    """Return the factor that converts a derivative to physical units, and so scales its error."""
    scales = (
        abs(primitive.a)
        for primitive in primitives.nested(recipe)
        if isinstance(primitive, primitives.Affine)
    )
    return max([1.0, *scales]) if isinstance(step, GaussianStep) else 1.0


def _largest(values: Array, nodata: float) -> float:
    sizes = np.abs(values.astype(FLOAT64))
    return float(sizes.max(where=np.isfinite(sizes) & (values != nodata), initial=0.0))


def _gain(recipe: Sequence[primitives.Primitive]) -> float:
    """Return the largest factor by which the primitives can amplify an error in their input."""
    return math.prod(map(_own_gain, recipe))


def _own_gain(primitive: primitives.Primitive) -> float:
    if isinstance(primitive, primitives.Correlation):
        return float(np.abs(primitive.weights).sum())
    if isinstance(primitive, primitives.Combine):
        factors = primitive.factors or (1,) * len(primitive.branches)
        return sum(
            abs(f) * _gain(branch) for f, branch in zip(factors, primitive.branches, strict=True)
        )
    if isinstance(primitive, primitives.Bilateral):
        return 8.0  # an input error changes the weights as well as the values
    return abs(primitive.a) if isinstance(primitive, primitives.Affine) else 1.0
