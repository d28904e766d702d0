"""Rewrite a step's primitives for an image that has holes."""

import dataclasses
import itertools
from collections.abc import Sequence

from pipeline.core.primitives import (
    AroundHoles,
    Combine,
    Correlation,
    Extended,
    Primitive,
    Rank,
    Selection,
    Window,
    nested,
    uses_fft,
)


def around_holes(recipe: Sequence[Primitive], *, spreads: bool) -> list[Primitive]:
    """Wrap each window primitive of `recipe` in `AroundHoles`.

    Consecutive 1-D passes of the same kind form one separable window, so they are wrapped together.
    """
    primitives: list[Primitive] = []
    for kind, group in itertools.groupby(recipe, _window_kind):
        if kind:
            run = tuple(group)
            # An FFT's rounding error does not shrink when holes leave only a few weights, so it
            # needs float64.
            primitives.append(AroundHoles(run, spreads, precise=uses_fft(run)))
            continue
        for primitive in group:
            if isinstance(primitive, Combine):
                branches = tuple(
                    tuple(around_holes(branch, spreads=spreads)) for branch in primitive.branches
                )
                primitive = dataclasses.replace(primitive, branches=branches)
            elif isinstance(primitive, Extended):
                (inner,) = around_holes([primitive.primitive], spreads=spreads)
                primitive = dataclasses.replace(primitive, primitive=inner)
            primitives.append(primitive)
    return primitives


def is_median(recipe: Sequence[Primitive]) -> bool:
    return any(
        isinstance(primitive, Rank) and not primitive.extreme and primitive.percent == 50
        for primitive in nested(recipe)
    )


def _window_kind(primitive: Primitive) -> str | None:
    if isinstance(primitive, Combine) and primitive.how == "sum" and not primitive.factors:
        # A sum of the parts of one kernel counts as one window.
        return "sum" if all(isinstance(each, Correlation) for each in primitive.inner) else None
    if isinstance(primitive, Selection):
        return primitive.extreme or "rank"
    return type(primitive).__name__ if isinstance(primitive, Window) else None
