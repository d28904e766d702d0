"""Recompute a region of a result on the CPU, allowing for the rounding of another back end."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.core import primitives
from pipeline.core.dtypes import FLOAT64, Array, DType
from pipeline.core.geometry import Box
from pipeline.core.holes import neighbours
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.execution.small_boxes import with_grids
from pipeline.graph import Filter, Node, Op, finished, last_stage, with_steps
from pipeline.graph.calc import Calc
from pipeline.graph.evaluate import compute_box
from pipeline.graph.wide_blurs import has_wide_blur
from pipeline.graph.windowed import Windowed
from pipeline.outputs import found_values, provenance
from pipeline.outputs.provenance import Record
from pipeline.plan import fused
from pipeline.steps import GaussianStep, Step, Unpack
from pipeline.steps.selection import Crop

_TOLERANCE = 2e-5  # per step, since each of two back ends may be 1e-5 from the exact result
_RANDOM_TRIES = 3


@dataclass(frozen=True)
class Recomputation:
    input: Node
    steps: Sequence[Step]  # as stored in the record, so filters have their sizes in pixels
    dtype: DType
    same_back_end: bool
    others: Mapping[str, Node] = field(default_factory=dict)
    found: list[Record] = field(default_factory=list)  # the statistics, which are not found again

    @cached_property
    def graph(self) -> Node:
        return finished(with_steps(self.input, self.steps, self.others), self.dtype)

    def revisions(self) -> tuple[str, ...]:
        """Return how the release that wrote format 1 gave other pixels for these steps."""
        try:
            return provenance.revisions(self.graph)
        except InvalidValueError as error:
            return (f"Its steps are now refused: {error}",)

    def wrong(self, box: Box, found: Array) -> Array:
        """Return a mask of the pixels `found` in `box` that the steps cannot have produced."""
        root = self._runnable(self.graph)
        expected = compute_box(with_grids(root, box)[0], box)
        wrong = (found != expected) & ((found == found) | (expected == expected))
        filters = (node.op for node in self.graph.nodes if isinstance(node.op, Filter))
        by_fft = any(primitives.uses_fft(op.chain.primitives) for op in filters)
        is_exact = self.same_back_end and not by_fft and not has_wide_blur(root, fine=True)
        if not wrong.any() or is_exact:
            return wrong
        low, high = self._bounds(box)
        # A valid result that equalled the nodata value was moved to a neighbouring value.
        if (holes := last_stage(self.graph).holes) and holes.mark is not None:
            near, slack = np.isin(found, neighbours(holes.mark, self.dtype)), self.dtype.kind != "f"
            wrong &= ~(near & (low - slack <= holes.mark) & (holes.mark <= high + slack))
        with np.errstate(all="ignore"):
            if self.dtype.kind == "f":
                low, high = low.astype(self.dtype), high.astype(self.dtype)
            else:
                limits = np.iinfo(self.dtype)
                low, high = (np.clip(np.rint(end), limits.min, limits.max) for end in (low, high))
            return wrong & ~((found >= low) & (found <= high))

    def _runnable(self, graph: Node) -> Node:
        return fused(found_values.with_stated(graph, self.found)).rewritten(_unchecked)

    def _bounds(self, box: Box) -> tuple[Array, Array]:
        """The range of the unrounded result, if each step errs by as much as a back end may.

        Errors of one sign could cancel in a difference, so some random signs are tried as well.
        """
        apart = [each for step in self.steps for each in (step, Crop("..."))]  # none is fused
        node = with_steps(self.input, apart, self.others)
        last = Node.of(Filter.of(node.spec, (), (), FLOAT64), node)
        root, largest = with_grids(self._runnable(last).inputs[0], box)
        random, count = np.random.default_rng(0), len(root.nodes)
        tries = [np.ones(count), *random.uniform(-1, 1, (_RANDOM_TRIES, count))]

        def result(signs: Array) -> Array:
            sign = dict(zip((each.key for each in root.nodes), signs, strict=True))

            def erring(node: Node) -> Node:
                op = _Erring(node.op, node.spec, sign[node.key], largest.get(node.key))
                return node if node.op.is_reproducible else node.with_op(op)

            return compute_box(root.rewritten(erring), box).astype(FLOAT64)

        results = [result(signs) for each in tries for signs in (each, -each)]
        return np.fmin.reduce(results), np.fmax.reduce(results)


@dataclass(frozen=True, eq=False)
class _Erring(Op):
    """An op whose result is off by `sign` times the tolerance."""

    op: Op
    spec: ImageSpec
    sign: float
    largest: float | None  # for a wide blur, the largest magnitude that went into its grid

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return self.spec

    def required(self, box: Box) -> tuple[Box, ...]:
        return self.op.required(box)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        error = float(self.sign) * _TOLERANCE
        if isinstance(self.op, Calc):  # Its errors are relative, and may decide a comparison.
            inputs = tuple(
                each * (1 + error) if each.dtype.kind == "f" else each for each in inputs
            )
        if isinstance(self.op, Windowed):
            return self.op.extreme(error * _largest(inputs[0]), box, inputs[0]), Counts()
        result, counts = self.op.apply(box, device, *inputs)
        if result.dtype.kind != "f" or len(self.spec.masks) == len(self.spec.content.channels):
            return result, counts
        if isinstance(self.op, Calc):
            return result * (1 + error), counts
        size = self.largest or _largest(inputs[0], self._given) * self._gain
        return result + error * max(_largest(result), size), counts

    @property
    def _given(self) -> float | None:
        """The value of the holes in the input."""
        holes = self.op.chain.stages[0].holes if isinstance(self.op, Filter) else None
        return holes and holes.given

    @property
    def _gain(self) -> float:
        """How much the input counts. Stored values are exact, and units scale a derivative."""
        if not isinstance(self.op, Filter):
            return 1.0
        if any(isinstance(step, Unpack) for step in self.op.steps):
            return 0.0
        affine = (each for each in self.op.chain.primitives if isinstance(each, primitives.Affine))
        is_derivative = any(isinstance(step, GaussianStep) for step in self.op.steps)
        return max([1.0, *(abs(each.a) for each in affine if is_derivative)])


def _unchecked(node: Node) -> Node:
    """Turn off the checks on labels and 64-bit integers, which the job passed or never ran."""
    if not isinstance(op := node.op, Filter):
        return node
    stages = (dataclasses.replace(s, has_labels=False, keeps_wide=False) for s in op.chain.stages)
    chain = dataclasses.replace(op.chain, stages=tuple(stages))
    return node.with_op(dataclasses.replace(op, chain=chain))


def _largest(values: Array, nodata: float | None = None) -> float:
    sizes = np.abs(values.astype(FLOAT64))
    return float(sizes.max(where=np.isfinite(sizes) & (values != nodata), initial=0.0))
