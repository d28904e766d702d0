"""Rewriting a step's primitives for an image that has holes."""

import dataclasses
import itertools
from collections.abc import Sequence

from pipeline.ops import AroundHoles, Combine, Correlation, Op, Rank, Window, nested


def around_holes(recipe: Sequence[Op], *, spreads: bool) -> list[Op]:
    """Wrap each window in `AroundHoles`. Consecutive lines of one kind are a single window."""
    ops: list[Op] = []
    for kind, group in itertools.groupby(recipe, _window_kind):
        if kind:
            run = tuple(group)
            # An FFT's error is not in proportion to the few weights that holes may leave.
            by_fft = any(isinstance(op, Correlation) and op.by_fft for op in nested(run))
            ops.append(AroundHoles(run, spreads, precise=by_fft))
            continue
        for op in group:
            if isinstance(op, Combine):
                branches = tuple(
                    tuple(around_holes(branch, spreads=spreads)) for branch in op.branches
                )
                op = dataclasses.replace(op, branches=branches)
            ops.append(op)
    return ops


def is_median(recipe: Sequence[Op]) -> bool:
    return any(isinstance(op, Rank) and not op.extreme and op.percent == 50 for op in recipe)


def _window_kind(op: Op) -> str | None:
    if isinstance(op, Combine) and op.how == "sum" and not op.factors:  # the terms of one kernel
        return "sum" if all(isinstance(each, Correlation) for each in op.inner) else None
    if isinstance(op, Rank):
        return op.extreme or "rank"
    return type(op).__name__ if isinstance(op, Window) else None
