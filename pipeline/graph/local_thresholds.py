"""The op for `threshold_local`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.backends.local_thresholds import LocalThreshold
from pipeline.core.content import Channel
from pipeline.core.dtypes import working_float
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.graph import finding, statistics, windowed
from pipeline.graph.filter import chosen_channels
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.node import Node
from pipeline.graph.windowed import Windowed
from pipeline.steps import in_pixels, with_letters
from pipeline.steps.local_thresholds import ThresholdLocal

_MASK = Channel(np.dtype("uint8"), "mask", is_filtered=True, is_thresholded=True, is_exact=False)


def build(given: ThresholdLocal, image: Node, others: Mapping[str, Node]) -> Node:
    spec = (image := with_nan_holes(image)).spec
    step: Any = in_pixels(with_letters(given, spec.axis_names), spec)
    chosen, sizes = chosen_channels(step, spec), _sizes(step, spec)
    finding.measurements(spec, chosen, "have no local mean")
    windowed.check_unambiguous(step, image)
    modes = {axis: mode for axis, mode in step.edges(spec.axes).modes.items() if axis in sizes}
    letters = "".join(spec.axes[axis] for axis in sizes)
    cval = step.cval if "constant" in modes.values() else 0.0
    rule = LocalThreshold(
        working_float(spec.passed) if spec.holes else _MASK.dtype,
        tuple(sizes.values()),
        is_sauvola=step.method == "sauvola",
        k=0.0 if step.method == "mean" else step.k,
        offset=step.offset,
        has_holes=bool(spec.holes),
        has_exact_sums=_has_exact_sums(spec, math.prod(sizes.values()), cval),
    )
    r = step.r if not step.finds_range else _known_range(spec)
    is_found = step.finds_range and r is None
    per = windowed.groups_of(step, spec, letters, is_found=is_found)
    of_extremes = _half_the_span if spec.content.dtype.kind == "f" else _half_the_bit_range
    pixels = finding.population_of(spec, per.axes)
    op = Windowed(
        filter=rule,
        shape=spec.shape,
        source=spec.passed,
        modes=modes,
        cval=cval,
        channel=_MASK,
        chosen=chosen,
        statistic=statistics.FromExtremes(pixels, of_extremes) if is_found else None,
        value=None if is_found else np.full(per.shape, r or 1.0),
        per=per,
        label=str(given),
    )
    return Node.of(op, image)


def _sizes(step: ThresholdLocal, spec: ImageSpec) -> dict[int, int]:
    """The box's length along each axis where it is above 1."""
    sizes = {axis: n for axis, n in step.spread("size", spec.axes, 1).items() if n > 1}
    if not sizes:
        raise InvalidValueError("size must be above 1, or each pixel would be its own threshold.")
    return sizes


def _has_exact_sums(spec: ImageSpec, count: int, cval: float) -> bool:
    """Whether the squares are integers whose sum float64 can hold."""
    is_whole = finding.holds_integers(spec) and (cval.is_integer() or math.isnan(cval))
    largest = max(256**spec.content.dtype.itemsize, abs(cval))
    return is_whole and count * largest * largest <= 2**53


def _known_range(spec: ImageSpec) -> float | None:
    """Eight bits need no pass to find Sauvola's r."""
    is_narrow = finding.holds_integers(spec) and spec.content.dtype.itemsize == 1
    return 127.5 if is_narrow else None


def _half_the_span(low: float, high: float) -> float:
    return max(high, 0) / 2 - min(low, 0) / 2 or 1.0


def _half_the_bit_range(low: float, high: float) -> float:
    """A camera's values seldom reach its limit, so the span is rounded up to whole bits."""
    bits = round(2 * _half_the_span(low, high)).bit_length()
    return float(2 ** max(bits, 8) - 1) / 2
