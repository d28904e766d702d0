"""The ways in which steps now give other pixels than the release that wrote record format 1.

An output of that release must not be skipped, continued or recomputed as if it were today's.
"""

from collections.abc import Sequence

from pipeline.dtypes import DType, is_wide
from pipeline.filters.alpha import has_alpha_holes
from pipeline.filters.kernels import CORRECTED_BELOW
from pipeline.filters.step import Step, gaussian_steps
from pipeline.ops import Affine, AroundHoles, Clip, Rank, Threshold, nested, spreads_holes
from pipeline.stages import Stage


def since_format_1(
    steps: Sequence[Step], axes: str, stages: Sequence[Stage], source: DType
) -> tuple[str, ...]:
    """A sentence for each change that applies to `steps`, which are in pixels and give `stages`."""
    ops = list(nested(op for stage in stages for op in stage.ops))
    gaussians = gaussian_steps(steps)
    sigmas = [
        step.spread("sigma", axes, 0.0)[axes.index(letter)]
        for step in gaussians
        for letter in step.differentiated(axes)
    ]
    has_constant = any(
        isinstance(op, Clip | Threshold) or (isinstance(op, Rank) and op.mode == "constant")
        for op in ops
    )
    changes = {
        "Narrow Gaussian derivatives are now corrected.": any(s < CORRECTED_BELOW for s in sigmas),
        "Derivatives are now per unit of length.": any(step.pixel_size for step in gaussians),
        "A derivative beside a hole is now a hole.": spreads_holes(ops),
        "A median beside a hole now averages the middle two values.": any(
            isinstance(op, AroundHoles) and op.midpoint for op in ops
        ),
        "Transparent pixels are now holes.": has_alpha_holes(ops),
        "64-bit integers are now compared exactly.": is_wide(source) and has_constant,
        "Labels are now renumbered exactly.": any(
            isinstance(op, Affine) and op.precise for op in ops
        ),
    }
    return tuple(sentence for sentence, applies in changes.items() if applies)
