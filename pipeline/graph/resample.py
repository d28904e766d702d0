"""The op for `resample`, `affine` and `deskew`: each pixel comes from a point of the input."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.backends.interpolation import Sampling, sample
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array, DType, namespace, working_float
from pipeline.core.geometry import Box, Shape, hull, size_of
from pipeline.core.holes import held
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError
from pipeline.graph import calc, metadata, results
from pipeline.graph.blank import Blank
from pipeline.graph.filter import Filter, fitted
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.node import Node, Op
from pipeline.steps import AxesStep, geometry, with_letters
from pipeline.steps.arithmetic import Where
from pipeline.steps.calibration import spacing_along
from pipeline.steps.convolution import Gaussian

Regrid = Callable[[ImageSpec], ImageSpec]  # gives the result's shape and geometry
_EFFECTS = {0: "selection", 1: "mean", 3: "overshoot"}
_MOST_AXES, _LONGEST, _LARGEST_SCALE = 3, 2**31, 50_000
_SLACK = 1e-9  # pixels, so that a length that is whole but for rounding gains no pixel


@dataclass(frozen=True, eq=False)
class Resample(Op):
    samplings: tuple[Sampling, ...]  # one for all channels, or one for each
    channel_axis: int
    shape: Shape
    work: DType
    passed: DType
    regrid: Regrid
    keeps_grid = False

    @property
    def _order(self) -> int:
        return max(each.order for each in self.samplings)

    @property
    def is_reproducible(self) -> bool:
        return self._order == 0

    @property
    def skips(self) -> Shape:
        first = self.samplings[0]
        steps = dict(zip(first.axes, np.abs(first.matrix).max(axis=1).tolist(), strict=True))
        return tuple(int(steps.get(axis, 1)) for axis in range(len(self.shape)))

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        (spec,), orders = inputs, itertools.cycle(each.order for each in self.samplings)
        channels = [
            each._replace(is_filtered=True, is_exact=each.is_exact and order == 0)
            for each, order in zip(spec.content.channels, orders, strict=False)
        ]
        if (outside := self.samplings[0].outside) == outside and outside not in (None, 0, 1):
            channels = [c._replace(kind="intensity") if c.kind == "mask" else c for c in channels]
        how = channels, self.passed, _EFFECTS[self._order]
        nodata = results.nodata_of(spec)
        nodata = None if nodata == outside else nodata  # It is a valid value now.
        return results.computed(self.regrid(spec), inputs, *how, nodata=nodata)

    def required(self, box: Box) -> tuple[Box, ...]:
        return (functools.reduce(hull, (each.required(box) for each in set(self.samplings))),)

    def constant_in(self, box: Box) -> float | None:
        values = {repr(each.outside) for each in self.samplings}
        is_outside = len(values) == 1 and not all(self.required(box)[0])
        return self.samplings[0].outside if is_outside else None

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        (block,), (needed,), axis = inputs, self.required(box), self.channel_axis
        if len(self.samplings) == 1:
            return sample(self.samplings[0], block, needed, box, self.work, self.passed), Counts()
        parts = []
        for sampling, run in itertools.groupby(box[axis], self.samplings.__getitem__):
            channels = list(run)
            own = (*box[:axis], range(channels[0], channels[-1] + 1), *box[axis + 1 :])
            parts.append(sample(sampling, block, needed, own, self.work, self.passed))
        return namespace(block).concatenate(parts, axis), Counts()

    def memory(self, box: Box, device: Device) -> int:
        joined = size_of(box) * self.passed.itemsize * (len(self.samplings) > 1)
        return joined + max(each.memory(box, self.work) for each in set(self.samplings))

    def rounded(self, dtype: DType) -> "Resample | None":
        """A linear interpolation stays within its input's range, so it has nothing to count."""
        (first, *others), is_integer = self.samplings, dtype.kind != "f" and dtype.itemsize < 8
        if others or first.order != 1 or not is_integer or held(first.outside or 0, dtype) is None:
            return None
        return dataclasses.replace(self, passed=dtype)

    def on_blank(self, blank: Blank, device: Device) -> Blank | None:
        is_zero = blank.value == 0 and not any(each.outside for each in self.samplings)
        return Blank.constant(0, self.passed, self.shape) if is_zero else None


def _resampled(
    image: Node,
    axes: Sequence[int],
    transform: tuple[Any, Any],
    lengths: Sequence[int],
    order: int,
    outside: float | None,
    regrid: Callable[..., ImageSpec] | None = None,
) -> Node:
    """`transform` is the matrix and the offset over `axes`, and `lengths` are the result's."""
    spec, (matrix, offset) = image.spec, transform
    if len(axes) > _MOST_AXES or CHANNEL in (letters := "".join(spec.axes[a] for a in axes)):
        raise InvalidValueError("along must be at most three axes, and cannot include c.")
    if not all(spec.shape) or max(lengths) > _LONGEST:
        raise InvalidValueError(f"the input is empty, or an axis would be over {_LONGEST:,} long.")
    new = dict(zip(axes, lengths, strict=True))
    shape = tuple(new.get(axis, length) for axis, length in enumerate(spec.shape))
    where = tuple(axes), tuple(map(tuple, matrix.tolist())), tuple(offset.tolist()), spec.shape
    samplings = [
        Sampling(*where, order * (channel.kind == "intensity"), outside, bool(spec.holes))
        for channel in spec.content.channels
    ]
    if spec.alpha and outside is not None:  # outside the input, the result is transparent
        samplings[spec.alpha] = dataclasses.replace(samplings[spec.alpha], outside=0.0)
    work = working_float(np.result_type(spec.passed, spec.content.work))
    is_exact = not any(s.order for s in samplings) and held(outside or 0, spec.passed) is not None
    regrid = regrid or functools.partial(
        metadata.after_regrid, letters=letters, matrix=matrix, offset=offset
    )
    op = Resample(
        tuple(samplings if len(set(samplings)) > 1 else samplings[:1]),
        spec.axes.find(CHANNEL),
        shape,
        work,
        spec.passed if is_exact else work,
        functools.partial(regrid, shape=shape),
    )
    return Node.of(op, image)


def _outside(spec: ImageSpec, cval: float | None = None) -> float:
    return cval if cval is not None else math.nan if spec.holes else 0.0


def by_space_axis(step: AxesStep, name: str, spec: ImageSpec) -> dict[int, Any]:
    """A parameter's value for each axis that it applies to. By name, it may apply to any but c."""
    given = getattr(lettered := with_letters(step, spec.axis_names), name)
    if isinstance(given, dict) and step.along is None:
        lettered = dataclasses.replace(lettered, along="".join(given))  # type: ignore[call-arg]
    assert isinstance(lettered, AxesStep)
    found: dict[int, Any] = lettered.spread(name, spec.axes, None)
    if spec.axes.find(CHANNEL) in found:
        raise InvalidValueError(f"{name} cannot apply to channels. Use project or calc for that.")
    # One value for all axes leaves out those of length one, so that a single plane stays one.
    is_each = isinstance(given, dict | tuple)
    return {a: v for a, v in found.items() if v is not None and (is_each or spec.shape[a] > 1)}


def _ratio(new: Length, old: Length) -> float:
    """A round number if it is one, and otherwise exact, so that the new spacing is as given."""
    exact = new.to(old.exponent) / old.value
    if not 1 / _LARGEST_SCALE < exact < _LARGEST_SCALE:
        raise InvalidValueError(f"spacing is {new}, but the image's pixels are {old}.")
    return new / old if math.isclose(new / old, exact, rel_tol=1e-14) else exact


def build_resample(step: geometry.Resample, image: Node, others: Mapping[str, Node]) -> Node:
    spec, scales, lengths = image.spec, dict[int, float](), dict[int, int]()
    for axis, given in by_space_axis(step, "factor" if step.factor else "spacing", spec).items():
        length, scale = spec.shape[axis], None
        if isinstance(given, Length):
            scale = _ratio(given, spacing_along(spec, spec.axes[axis], step, f"spacing is {given}"))
        lengths[axis] = max(round(length / scale if scale else length * given), 1)
        scales[axis] = scale or length / lengths[axis]
    first = next((axis for axis, letter in enumerate(spec.axes) if letter != CHANNEL), 0)
    scales = {axis: scale for axis, scale in scales.items() if scale != 1} or {first: 1.0}
    sigmas = {spec.axes[axis]: (scale - 1) / 2 for axis, scale in scales.items() if scale > 1}
    if sigmas and step.order and (channels := spec.content.of_kind("intensity")):
        chosen = None if len(channels) == len(spec.content.channels) else channels
        blur = Gaussian(sigmas, along="".join(sigmas), mode="mirror", channels=chosen)
        image = Node.of(Filter.of(spec, [fitted(blur, spec)]), image)
    steps = np.array(list(scales.values()))
    new = [lengths.get(axis, spec.shape[axis]) for axis in scales]
    transform = np.diag(steps), (steps - 1) / 2
    return _resampled(with_nan_holes(image), list(scales), transform, new, step.order, None)


def build_affine(step: geometry.Affine, image: Node, others: Mapping[str, Node]) -> Node:
    spec, lettered = image.spec, with_letters(step, image.spec.axis_names)
    assert isinstance(lettered, AxesStep)
    letters = lettered.in_order(spec.axes, "matrix")
    axes, rows = [spec.axes.index(letter) for letter in letters], step.matrix
    is_square = isinstance(rows, tuple) and all(np.shape(row) == (len(rows),) for row in rows)
    if step.along is None and is_square and len(rows) == len(spec.axes) == len(axes) + 1:
        raise InvalidValueError(
            f"matrix could be for the axes {spec.axes}, or for {letters} in homogeneous "
            f"coordinates. For the latter, give along={letters}."
        )
    lengths = step.shape or [spec.shape[axis] for axis in axes]
    if len(lengths) != len(axes):
        raise InvalidValueError(f"shape has {len(lengths)} lengths, but the axes are {letters!r}.")
    if step.cval != step.cval and not spec.holes:  # This gives it a dtype that can mark holes.
        image = calc.build(Where(True), image, {})
    how = step.transform(len(axes)), lengths, step.order, _outside(spec, step.cval)
    return _resampled(with_nan_holes(image), axes, *how)


def build_deskew(step: geometry.Deskew, image: Node, others: Mapping[str, Node]) -> Node:
    spec, letter = image.spec, image.spec.axis_names.letters(step.along, "along")
    if letter not in ("x", "y") or "z" not in spec.axes:
        raise InvalidValueError(
            f"it needs planes along z, and along must be x or y. The axes are {spec.axes!r}."
        )
    need = "it needs the stage's step and the pixel's size"
    stage, pixel = (spacing_along(spec, each, step, need) for each in ("z", letter))
    (cos, sin), ratio = step.direction, stage / pixel
    planes, width = spec.length("z") - 1, spec.length(letter) - 1
    # Each pair of numbers below is for z and for the sheared axis.
    if step.rotate:
        first = width * sin, max(-width * cos, 0)
        matrix = np.array([[cos / sin / ratio, 1 / ratio], [-1 / sin, 0]])
        offset = np.array([-(first[1] + width * cos) / ratio, width])
        extents = first[0], planes * ratio + width * abs(cos)
        lengths, spacing = [math.floor(each + _SLACK) + 1 for each in extents], pixel
    else:
        shift = round(ratio * cos, 12)
        travel = math.ceil(abs(shift) * planes - _SLACK)
        first = 0, travel * (shift < 0)
        matrix, offset = np.array([[1, 0], [-shift, 1]], float), np.array([0, -first[1]], float)
        lengths = [planes + 1, width + 1 + travel]
        spacing = dataclasses.replace(stage, value=stage.value * sin)
    regrid = functools.partial(
        metadata.after_deskew,
        spacing={"z": spacing, letter: pixel},
        first=dict(zip(("z", letter), first, strict=True)),
    )
    axes = [spec.axes.index("z"), spec.axes.index(letter)]
    if axes[0] > axes[1]:
        axes, matrix, offset, lengths = axes[::-1], matrix[::-1, ::-1], offset[::-1], lengths[::-1]
    how = (matrix, offset), lengths, step.order, _outside(spec), regrid
    return _resampled(with_nan_holes(image), axes, *how)
