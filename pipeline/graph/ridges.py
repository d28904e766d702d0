"""The op for `frangi` and `sato`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.backends.ridges import RidgeFilter, Scale
from pipeline.core.dtypes import working_float
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError
from pipeline.graph import finding, results, statistics, windowed
from pipeline.graph.filter import chosen_channels
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.node import Node
from pipeline.graph.windowed import Windowed
from pipeline.steps import with_letters
from pipeline.steps.calibration import spacing_along
from pipeline.steps.convolution import Gaussian
from pipeline.steps.kernels import CORRECTED_BELOW, gaussian_line
from pipeline.steps.ridges import Frangi, RidgeStep

_LEAST_SIGMA = 0.125  # pixels; with less, a Gaussian has a single weight


def build(given: RidgeStep, image: Node, others: Mapping[str, Node]) -> Node:
    spec = (image := with_nan_holes(image)).spec
    step: Any = with_letters(given, spec.axis_names)
    letters, chosen = _filtered(step, spec), chosen_channels(step, spec)
    finding.measurements(spec, chosen, "have no ridges")
    windowed.check_unambiguous(step, image)
    work = working_float(np.result_type(spec.content.work, spec.passed))
    sigmas = [_in_pixels(step, each, letters, spec) for each in step.sigmas]
    scales = tuple(_scale(each, step.truncate) for each in sigmas)
    ridges = RidgeFilter(work, step.kind, scales, step.black_ridges)
    gamma = step.gamma if isinstance(step, Frangi) else 1.0
    if isinstance(step, Frangi):
        ridges = dataclasses.replace(ridges, alpha=step.alpha, beta=step.beta)
    per = windowed.groups_of(step, spec, letters, is_found=gamma is None)
    norms = statistics.Population(spec.shape, tuple(map(spec.axes.index, per.axes)), work, work)
    modes = step.edges(spec.axes).modes
    op = Windowed(
        filter=ridges,
        shape=spec.shape,
        source=spec.passed,
        modes={axis: modes[axis] for axis in map(spec.axes.index, letters)},
        cval=step.cval,
        channel=results.measured(work),
        chosen=chosen,
        measured=RidgeFilter(work, "norm", scales[:1]),
        remarks=("A derivative is a hole wherever its window holds one.",) if spec.holes else (),
        statistic=None if gamma else statistics.FromExtremes(norms, _half_the_largest),
        value=np.full(per.shape, gamma) if gamma else None,
        per=per,
        label=str(given),
    )
    return Node.of(op, image)


def _half_the_largest(low: float, high: float) -> float:
    return high / 2 or 1.0


def _filtered(step: RidgeStep, spec: ImageSpec) -> str:
    """The axes of the Hessian. In a volume of one plane, ridges are those of that plane."""
    letters = step.filtered(spec.axes)
    for letter in letters:
        if spec.length(letter) == 1 and len(letters) > 2:
            letters = letters.replace(letter, "")
    if len(letters) not in (2, 3):
        raise InvalidValueError(
            f"ridges need two or three axes, but the filtered axes are {letters!r}. Choose them "
            "with along."
        )
    return letters


def _in_pixels(step: RidgeStep, scale: Any, letters: str, spec: ImageSpec) -> list[float]:
    """The sigma along each of `letters`, for one of the step's scales."""
    if isinstance(scale, dict):
        scale = spec.axis_names.by_letter(scale, "sigmas")
    given: dict[int, Any] = Gaussian(scale, along=step.along).spread("sigma", spec.axes, 0.0)
    sigmas = []
    for letter in letters:
        sigma = given[spec.axes.index(letter)]
        if isinstance(sigma, Length):
            sigma = sigma / spacing_along(spec, letter, step, f"a sigma is {sigma}")
        if not sigma > 0:
            raise InvalidValueError(
                f"each scale needs a sigma above 0 along {letter}. To leave an axis out, use along."
            )
        sigmas.append(float(sigma))
    if max(sigmas) < _LEAST_SIGMA:
        raise InvalidValueError(
            f"a sigma is only {max(sigmas):.3g} pixels. Give a larger one, or correct the pixel's "
            "size with --spacing (spacing= in Python)."
        )
    return sigmas


def _scale(sigmas: list[float], truncate: float) -> Scale:
    """The weights are those of `gaussian` with each `order`."""
    weights = []
    for sigma in sigmas:
        is_narrow = sigma < CORRECTED_BELOW
        lines = [gaussian_line(sigma, n, truncate, n > 0 and is_narrow) for n in range(3)]
        taps = max(3, *map(len, lines))
        weights.append(np.array([np.pad(line, (taps - len(line)) // 2) for line in lines]))
    return Scale(tuple(sigmas), tuple(weights))
