"""Resolve the names of axes that a step was given."""

import dataclasses
from typing import Any

from pipeline.core.axis_names import AxisNames
from pipeline.steps.iteration import Iterate
from pipeline.steps.step import AxesStep, Step


def with_letters(step: Step, names: AxisNames) -> Step:
    """Return `step` with a letter wherever it names an axis."""
    if isinstance(step, Iterate):
        return step.with_inner([with_letters(each, names) for each in step.inner])
    if not isinstance(step, AxesStep):
        return step
    changes: dict[str, Any] = {}
    with step.prefix_errors():
        if step.along is not None:
            changes["along"] = names.letters(step.along, "along")
        if isinstance(axis := getattr(step, "axis", None), str):
            changes["axis"] = names.letter(axis, "axis")
        for name in step.per_axis_readers():
            if isinstance(value := getattr(step, name), dict):
                changes[name] = names.by_letter(value, name)
    changes = {name: value for name, value in changes.items() if value != getattr(step, name)}
    return dataclasses.replace(step, **changes) if changes else step
