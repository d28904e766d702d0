"""Rewriting a step's primitives for an image that has holes."""

import dataclasses
import itertools
from collections.abc import Sequence

from pipeline.core.primitives import (
    AroundHoles,
    Combine,
    Correlation,
    Primitive,
    Rank,
    Window,
    nested,
)


def around_holes(recipe: Sequence[Primitive], *, spreads: bool) -> list[Primitive]:
    """Wrap each window in `AroundHoles`. Consecutive lines of one kind are a single window."""
    primitives: list[Primitive] = []
    for kind, group in itertools.groupby(recipe, _window_kind):
        if kind:
            run = tuple(group)
            # An FFT's error is not in proportion to the few weights that holes may leave.
            by_fft = any(
                isinstance(primitive, Correlation) and primitive.by_fft for primitive in nested(run)
            )
            primitives.append(AroundHoles(run, spreads, precise=by_fft))
            continue
        for primitive in group:
            if isinstance(primitive, Combine):
                branches = tuple(
                    tuple(around_holes(branch, spreads=spreads)) for branch in primitive.branches
                )
                primitive = dataclasses.replace(primitive, branches=branches)
            primitives.append(primitive)
    return primitives


def is_median(recipe: Sequence[Primitive]) -> bool:
    return any(
        isinstance(primitive, Rank) and not primitive.extreme and primitive.percent == 50
        for primitive in recipe
    )


def _window_kind(primitive: Primitive) -> str | None:
    if (
        isinstance(primitive, Combine) and primitive.how == "sum" and not primitive.factors
    ):  # the terms of one kernel
        return "sum" if all(isinstance(each, Correlation) for each in primitive.inner) else None
    if isinstance(primitive, Rank):
        return primitive.extreme or "rank"
    return type(primitive).__name__ if isinstance(primitive, Window) else None
