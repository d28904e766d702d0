"""The ways in which steps now give other pixels than the release that wrote record format 1.

An output of that release must not be skipped, continued or recomputed as if it were today's.
"""

from collections.abc import Sequence

from pipeline.core.chain import Stage
from pipeline.core.dtypes import DType, is_wide
from pipeline.core.primitives import (
    Affine,
    AroundHoles,
    Clip,
    Rank,
    Threshold,
    Unpacking,
    nested,
    spreads_holes,
)
from pipeline.steps.alpha import has_alpha_holes
from pipeline.steps.kernels import CORRECTED_BELOW
from pipeline.steps.step import Step, gaussian_steps


def since_format_1(
    steps: Sequence[Step], axes: str, stages: Sequence[Stage], source: DType
) -> tuple[str, ...]:
    """A sentence for each change that applies to `steps`, which are in pixels and give `stages`."""
    primitives = list(nested(primitive for stage in stages for primitive in stage.primitives))
    gaussians = gaussian_steps(steps)
    sigmas = [
        step.spread("sigma", axes, 0.0)[axes.index(letter)]
        for step in gaussians
        for letter in step.differentiated(axes)
    ]
    has_constant = any(
        isinstance(primitive, Clip | Threshold)
        or (isinstance(primitive, Rank) and primitive.mode == "constant")
        for primitive in primitives
    )
    changes = {
        "Narrow Gaussian derivatives are now corrected.": any(s < CORRECTED_BELOW for s in sigmas),
        "Derivatives are now per unit of length.": any(step.pixel_size for step in gaussians),
        "A derivative beside a hole is now a hole.": spreads_holes(primitives),
        "A median beside a hole now averages the middle two values.": any(
            isinstance(primitive, AroundHoles) and primitive.midpoint for primitive in primitives
        ),
        "Transparent pixels are now holes.": has_alpha_holes(primitives),
        "64-bit integers are now compared exactly.": is_wide(source) and has_constant,
        "Labels are now renumbered exactly.": any(
            isinstance(each, Affine) and each.precise and not isinstance(each, Unpacking)
            for each in primitives
        ),
    }
    return tuple(sentence for sentence, applies in changes.items() if applies)
