"""A region of a result, made again on the CPU, and how far another back end may be from it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.backends import filter_part
from pipeline.core import primitives
from pipeline.core.chain import Chain
from pipeline.core.dtypes import FLOAT64, Array, DType, working_float
from pipeline.core.geometry import Box, cells, folded, shape_of, slices, within
from pipeline.core.holes import Nodata, neighbours
from pipeline.errors import InvalidValueError
from pipeline.formats import Source
from pipeline.steps import Content, GaussianStep, Step, lower, since_format_1
from pipeline.steps.pointwise import Threshold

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

    def revisions(self) -> tuple[str, ...]:
        """The ways in which the release that wrote format 1 gave other pixels for these steps."""
        try:
            stages = self._chain(self.steps, self.dtype).stages
        except InvalidValueError as error:
            return (f"Its steps are now refused: {error}",)
        return since_format_1(self.steps, self.axes, stages, self.source.dtype)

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
        by_fft = any(
            isinstance(primitive, primitives.Correlation) and primitive.by_fft
            for primitive in chain.primitives
        )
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
            elif not all(isinstance(primitive, primitives.Rank) for primitive in recipe):
                error += _TOLERANCE * max(before * _per_unit(step, recipe), size)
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


def _per_unit(step: Step, recipe: Sequence[primitives.Primitive]) -> float:
    """The factor that takes a derivative from pixels to its unit, and its rounding with it."""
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
    """By how much primitives can enlarge an error in their input."""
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
        return 8.0  # an error moves the weights as well as the values
    return abs(primitive.a) if isinstance(primitive, primitives.Affine) else 1.0
