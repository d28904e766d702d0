"""What the ops share that find a value from the whole image, for each channel and time point."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.content import Channel
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, slices
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.graph import results
from pipeline.graph.node import Op
from pipeline.graph.placement import Placement
from pipeline.graph.reduction import Reduction
from pipeline.graph.statistics import Population

_MOST_GROUPS = 100_000


@dataclass(frozen=True, eq=False, kw_only=True)
class Finder(Op):
    """`statistic` finds a `value` for each position along `per`, unless the step has given one."""

    statistic: Reduction | None
    per: Placement
    label: str  # the step as text
    value: Array | None = None

    @property
    def reduction(self) -> Reduction | None:
        return self.statistic if self.value is None else None

    @property
    def takes_samples(self) -> bool:
        return self.value is not None

    def with_value(self, value: Any) -> Self:
        return dataclasses.replace(self, value=np.array(value, float))

    def values_in(self, box: Box) -> Array:
        """The values that a box of the result needs, with the axes of `per` first."""
        assert self.value is not None
        return self.value[*slices(self.per.required(box)), ...]


def letters_of(per: Any, spec: ImageSpec) -> str:
    """The axes that have a statistic for each position, given `per` as `read_per` returns it."""
    chosen = "" if per == "none" else spec.axis_names.letters(per, "per") if per else f"t{CHANNEL}"
    letters = "".join(letter for letter in spec.axes if letter in chosen)
    if (count := math.prod(map(spec.length, letters))) > _MOST_GROUPS:
        raise InvalidValueError(
            f"per={letters} gives {count:,} statistics, and the limit is {_MOST_GROUPS:,}. For a "
            "value for each pixel, use project."
        )
    return letters


def groups_of(letters: str, spec: ImageSpec, chosen: tuple[int, ...] | None) -> Placement:
    """Where the values lie, for a step that changes the `chosen` channels."""
    if chosen and CHANNEL not in letters:
        raise InvalidValueError("per must include c, since the step leaves some channels out.")
    return Placement(letters, tuple(map(spec.length, letters)), spec.axes)


def population_of(spec: ImageSpec, letters: str) -> Population:
    """The pixels of an image whose holes are NaN, in a group for each position along `letters`."""
    logical = spec.content.dtype if holds_integers(spec) else spec.passed
    return Population(spec.shape, tuple(map(spec.axes.index, letters)), spec.passed, logical)


def holds_integers(spec: ImageSpec) -> bool:
    """Whether the values of every channel are integers, though they may be passed on as floats."""
    return spec.content.dtype.kind != "f" and results.merged(spec.content.channels).is_exact


def measurements(spec: ImageSpec, chosen: tuple[int, ...] | None, reason: str) -> Channel:
    """What is true of the `chosen` channels. Labels are refused, and `reason` says why."""
    channels = [spec.content.channels[c] for c in chosen or range(len(spec.content.channels))]
    if (channel := results.merged(channels)).kind == "labels":
        raise InvalidValueError(
            f"the values are labels, which {reason}. If they are measurements, give "
            "--categorical no (categorical=False in Python)."
        )
    return channel
