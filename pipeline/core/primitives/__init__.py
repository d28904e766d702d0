"""The primitives that steps are written in and that back ends run.

A primitive fixes its arithmetic as well as its meaning. Its taps are added in an order that depends
only on the primitive and the back end, and the result is rounded to the working float. A back end
may fuse and tile freely as long as it keeps that order, which is why no tile shape can change a
pixel. The one exception is a correlation that is computed by FFT (`by_fft`).
"""

from pipeline.core.primitives.composite import (
    AroundHoles,
    Blending,
    Combine,
    Extended,
    Function,
    Midpoint,
    Sweeps,
    is_exact,
    keeps_integers,
    nested,
    spreads_holes,
    uses_fft,
)
from pipeline.core.primitives.morphology import Majority, NonFlat, Rank, Selection, rank_at
from pipeline.core.primitives.simple import (
    MODES,
    MOST_LINE_TAPS,
    MOST_MASK_TAPS,
    Affine,
    Bilateral,
    Clip,
    Correlation,
    Mode,
    Pointwise,
    Primitive,
    Square,
    Threshold,
    Unpacking,
    Window,
)

__all__ = [
    "MODES",
    "MOST_LINE_TAPS",
    "MOST_MASK_TAPS",
    "Affine",
    "AroundHoles",
    "Bilateral",
    "Blending",
    "Clip",
    "Combine",
    "Correlation",
    "Extended",
    "Function",
    "Majority",
    "Midpoint",
    "Mode",
    "NonFlat",
    "Pointwise",
    "Primitive",
    "Rank",
    "Selection",
    "Square",
    "Sweeps",
    "Threshold",
    "Unpacking",
    "Window",
    "is_exact",
    "keeps_integers",
    "nested",
    "rank_at",
    "spreads_holes",
    "uses_fft",
]
