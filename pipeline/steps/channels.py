"""Resolve the channel names that a step was given."""

import dataclasses
from collections.abc import Sequence

from pipeline.core.axes import CHANNEL
from pipeline.errors import InvalidValueError, suggest
from pipeline.steps.step import AxesStep, Step


def on_channels(step: Step, count: int, names: Sequence[str], alpha: int | None) -> Step:
    """Return `step` with its channels as indices. The default is every channel but `alpha`."""
    if isinstance(step.channels, tuple):
        with step.prefix_errors():
            indices = tuple(index_of(each, count, names) for each in step.channels)
        return step if indices == step.channels else dataclasses.replace(step, channels=indices)
    if alpha is None or (isinstance(step, AxesStep) and CHANNEL in (step.along or "")):
        return step
    return dataclasses.replace(step, channels=tuple(c for c in range(count) if c != alpha))


def index_of(given: int | str, count: int, names: Sequence[str]) -> int:
    """Return the index of the channel that has this name or index."""
    if isinstance(given, int) and (given < count or str(given) not in names):
        return given  # an index out of range may be a name, such as the wavelength 488
    found = [index for index, name in enumerate(names) if name == str(given)] or [
        index for index, name in enumerate(names) if name.casefold() == str(given).casefold()
    ]
    if len(found) == 1:
        return found[0]
    if found:
        problem = f"several channels are called {given!r}. Give an index: one of {found}."
    elif any(names):
        problem = f"there is no channel {given!r}. {suggest(given, filter(None, names))}"
    else:
        problem = f"there is no channel {given!r}, since the channels have no names. Give an index."
    raise InvalidValueError(problem)
