"""A region of a result, made again on the CPU, and how far another back end may be from it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline import ops
from pipeline.backends import filter_part
from pipeline.dtypes import FLOAT64, Array, DType, working_float
from pipeline.filters import Content, Step, lower
from pipeline.filters.pointwise import Threshold
from pipeline.formats import Source
from pipeline.geometry import Box, cells, folded, shape_of, slices, within
from pipeline.holes import Nodata, neighbours
from pipeline.stages import Chain

_TOLERANCE = 2e-5  # of a step, since each of two back ends may be 1e-5 from the exact result


@dataclass(frozen=True)
class Recomputation:
    source: Source
    steps: Sequence[Step]
    axes: str
    dtype: DType
    same_back_end: bool
    nodata: Nodata | None = None
    content: Content | None = None  # of the input

    def wrong(self, box: Box, found: Array) -> Array:
        """Which of the pixels `found` in `box` the steps cannot have given."""
        chain = self._chain(self.steps, self.dtype)
        held, holes = chain.around(box), chain.stages[-1].holes
        block = self._read(held, is_marked=holes is not None)
        given = next((stage.holes.given for stage in chain.stages if stage.holes), math.nan)

        def result(steps: Sequence[Step], dtype: DType) -> Array:
            return filter_part(self._chain(steps, dtype), block, held, box, "cpu", count=False)[0]

        expected = result(self.steps, self.dtype)
        wrong = (found != expected) & ((found == found) | (expected == expected))
        by_fft = any(isinstance(op, ops.Correlation) and op.by_fft for op in chain.ops)
        if not wrong.any() or (self.same_back_end and not by_fft):
            return wrong

        # The error grows step by step. At a threshold, it moves the value either way instead.
        error, size = 0.0, _largest(block, given)
        lowered, raised = list(self.steps), list(self.steps)
        for number, step in enumerate(self.steps):
            before, size = size, _largest(result(self.steps[: number + 1], FLOAT64), given)
            recipe = step.recipe(self.axes)
            error *= max(_gain(recipe), step.channels is not None)
            if isinstance(step, Threshold):
                lowered[number] = dataclasses.replace(step, value=step.value - error)
                raised[number] = dataclasses.replace(step, value=step.value + error)
                error *= step.channels is not None
            elif not all(isinstance(op, ops.Rank) for op in recipe):
                error += _TOLERANCE * max(before, size)
        ends = [result(steps, FLOAT64) for steps in (lowered, raised)]
        if holes and holes.mark is not None:  # a value next to the mark may have been moved there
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

    def _chain(self, steps: Sequence[Step], dtype: DType) -> Chain:
        shape, source = self.source.shape, self.source.dtype
        stages = tuple(  # without the checks that the job has passed, or that it never had
            dataclasses.replace(stage, has_labels=False, keeps_wide=False)
            for stage in lower(steps, self.axes, shape, source, dtype, self.nodata, self.content)
        )
        is_masked = self.nodata and self.nodata.masked and stages[-1].holes
        return Chain(stages, shape, working_float(source) if is_masked else source)

    def _read(self, box: Box, *, is_marked: bool) -> Array:
        is_masked = is_marked and self.nodata and self.nodata.masked
        reader, shape = (
            (self.source.with_nan() if is_masked else self.source).reader,
            self.source.shape,
        )
        assert reader
        block = np.empty(shape_of(box), reader.dtype)
        for lap in cells(box, shape):
            reader.read(folded(lap, shape), block[slices(within(lap, box))])
        return block


def _largest(values: Array, nodata: float) -> float:
    sizes = np.abs(values.astype(FLOAT64))
    return float(sizes.max(where=np.isfinite(sizes) & (values != nodata), initial=0.0))


def _gain(recipe: Sequence[ops.Op]) -> float:
    """By how much primitives can enlarge an error in their input."""
    return math.prod(map(_own_gain, recipe))


def _own_gain(op: ops.Op) -> float:
    if isinstance(op, ops.Correlation):
        return float(np.abs(op.weights).sum())
    if isinstance(op, ops.Combine):
        factors = op.factors or (1,) * len(op.branches)
        return sum(abs(f) * _gain(branch) for f, branch in zip(factors, op.branches, strict=True))
    if isinstance(op, ops.Bilateral):
        return 8.0  # an error moves the weights as well as the values
    return abs(op.a) if isinstance(op, ops.Affine) else 1.0
