"""The ops that combine several pixels into one: along a whole axis, or in boxes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends import Counts, Device, binning, projection
from pipeline.core.axes import CHANNEL
from pipeline.core.content import Channel
from pipeline.core.dtypes import Array, DType, working_float
from pipeline.core.geometry import Box, Shape, ceil_div, shape_of, size_of
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.graph import alpha, metadata, results
from pipeline.graph.blank import Blank
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.metadata import chunks
from pipeline.graph.node import Node, Op
from pipeline.graph.resample import by_space_axis
from pipeline.graph.selecting import with_channels
from pipeline.steps import geometry

_SELECTING = "max", "min", "low-median"
_EFFECTS = {"sum": "sum", "mean": "mean", "median": "mean"}


@dataclass(frozen=True)
class Combining(Op):
    method: str
    source: DType
    passed: DType
    has_holes: bool
    keeps_grid = False

    @staticmethod
    def fields_for(method: str, spec: ImageSpec) -> tuple[str, DType, DType, bool]:
        kinds = {channel.kind for channel in spec.content.channels}
        if method == "median" and ("labels" in kinds or kinds == {"mask"}):
            method = "low-median"  # the mean of two labels would be a third
        if method not in _SELECTING and "labels" in kinds:
            raise InvalidValueError(
                f"the {method} would mix the image's values, which are labels. Use max, min or "
                "median. If they are measurements, give --categorical no (categorical=False in "
                "Python)."
            )
        work = working_float(np.result_type(spec.passed, spec.content.work))
        return method, spec.passed, spec.passed if method in _SELECTING else work, bool(spec.holes)

    def _complete(
        self, spec: ImageSpec, source: ImageSpec, channels: list[Channel], floats: tuple[str, ...]
    ) -> ImageSpec:
        """The methods in `floats` give the working float, and the others keep the dtype."""
        nodata = results.nodata_of(source)
        if self.method in floats:
            channels = [results.measured(self.passed)] * len(channels)
            if self.method == "sum" or source.content.is_thresholded:
                nodata = None  # The input's could be a valid result, such as a count of 0.
        elif self.method not in _SELECTING:
            changes: Any = {"kind": "intensity", "is_exact": False}
            channels = [each._replace(**changes) for each in channels]
        channels = [each._replace(is_filtered=True) for each in channels]
        effect = _EFFECTS.get(self.method, "selection")
        return results.computed(spec, [source], channels, self.passed, effect, nodata=nodata)

    def _blank(self, blank: Blank, shape: Shape) -> Blank | None:
        """Zeros and holes stay as they are."""
        is_kept = blank.value is not None and (blank.value == 0 or blank.value != blank.value)
        return Blank.constant(blank.value, self.passed, shape) if is_kept else None


@dataclass(frozen=True)
class Project(Combining):
    axis: int
    shape: Shape  # of the input

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        (spec,), channels = inputs, list(inputs[0].content.channels)
        if (letter := spec.axes[self.axis]) == CHANNEL:
            channels = [results.merged(channels)]
        result = metadata.after_projection(spec, letter)
        if "median" in self.method:  # A tile is at least one file of the output.
            result = chunks.capped(result)
        return self._complete(result, spec, channels, floats=("sum", "mean", "median"))

    def required(self, box: Box) -> tuple[Box, ...]:
        return ((*box[: self.axis], range(self.shape[self.axis]), *box[self.axis :]),)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        how = self.axis, self.method, self.passed
        return projection.project(inputs[0], *how, has_holes=self.has_holes), Counts()

    def memory(self, box: Box, device: Device) -> int:
        shape = shape_of(self.required(box)[0])
        scratch = projection.scratch_bytes(self.method, shape, self.axis, self.source, device)
        return scratch + size_of(box) * self.passed.itemsize

    def on_blank(self, blank: Blank, device: Device) -> Blank | None:
        return self._blank(blank, self.shape[: self.axis] + self.shape[self.axis + 1 :])

    def projector(self, box: Box, xp: Any) -> projection.Projector:
        """What computes `box` from slabs of the input, if the whole axis is too long to hold."""
        how = self.axis, self.method, self.source, self.passed, xp
        return projection.Projector(shape_of(self.required(box)[0]), *how, has_holes=self.has_holes)


@dataclass(frozen=True)
class Bin(Combining):
    factors: Shape
    shape: Shape  # of the input

    @property
    def _result_shape(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.factors))

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        (spec,) = inputs
        own = {a: factor for a, factor in zip(spec.axes, self.factors, strict=True) if factor > 1}
        factors, result = np.array(list(own.values()), float), spec
        if own:
            where = np.diag(factors), (factors - 1) / 2
            result = metadata.after_regrid(spec, "".join(own), *where, self._result_shape)
        return self._complete(result, spec, list(spec.content.channels), floats=("sum",))

    def required(self, box: Box) -> tuple[Box, ...]:
        spans = zip(box, self.factors, self.shape, strict=True)
        return (tuple(range(s.start * f, min(s.stop * f, length)) for s, f, length in spans),)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        how = self.factors, self.method, self.passed
        return binning.binned(inputs[0], *how, has_holes=self.has_holes), Counts()

    def memory(self, box: Box, device: Device) -> int:
        """The sums are float64, and a median works on a padded copy in another order."""
        return size_of(box) * (math.prod(self.factors) * (3 * self.passed.itemsize + 4) + 16)

    def on_blank(self, blank: Blank, device: Device) -> Blank | None:
        return self._blank(blank, self._result_shape)


def build_project(step: geometry.Project, image: Node, others: Mapping[str, Node]) -> Node:
    spec, letter = image.spec, image.spec.axis_names.letters(step.along, "along")
    if len(letter) > 1:
        raise InvalidValueError("along must be one axis. For several, project once for each.")
    if len(spec.axes) == 1:
        raise InvalidValueError("that would leave a single number. Use stats for that.")
    if not spec.length(letter):
        raise InvalidValueError(f"the image has no pixels along {letter}.")
    image = with_nan_holes(image)
    if letter == CHANNEL and spec.alpha == spec.length(CHANNEL) - 1:
        image = with_channels(image, range(spec.alpha or 0), keeps_axis=True)
    fields = Combining.fields_for(step.method, image.spec)
    op = Project(*fields, spec.axes.index(letter), image.spec.shape)
    return Node.of(op, image) if letter == CHANNEL else alpha.over_visible_pixels(op, image)


def build_bin(step: geometry.Bin, image: Node, others: Mapping[str, Node]) -> Node:
    spec, factors = (image := with_nan_holes(image)).spec, by_space_axis(step, "factor", image.spec)
    lengths = enumerate(spec.shape)
    each = tuple(max(min(factors.get(axis, 1), length), 1) for axis, length in lengths)
    op = Bin(*Combining.fields_for(step.method, spec), each, spec.shape)
    return alpha.over_visible_pixels(op, image)
