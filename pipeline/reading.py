"""How an input is to be read: what its file says, unless the user says otherwise."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pipeline import holes, values
from pipeline.axes import CHANNEL, resolve
from pipeline.errors import InvalidValueError
from pipeline.filters import (
    Iterate,
    Spacing,
    Step,
    calibration,
    check_keeps_labels,
    in_pixels,
    on_channels,
)
from pipeline.formats import Source
from pipeline.formats.facts import NODATA_BY_BAND
from pipeline.holes import Nodata


class Said(NamedTuple):
    """By the user."""

    axes: Any = None
    spacing: Any = None
    nodata: Any = None
    categorical: Any = None


@dataclass(frozen=True)
class Reading:
    source: Source
    axes: str
    spacing: Spacing = dataclasses.field(default_factory=dict)
    nodata: Nodata | None = None
    is_categorical: bool = False
    notes: tuple[str, ...] = ()
    said: Said = dataclasses.field(default_factory=Said)

    @classmethod
    def of(cls, source: Source, said: Said) -> "Reading":
        facts = source.facts
        axes, notes = resolve(source.shape, said.axes, facts.names)
        sizes = {a: size for a, size in zip(axes, facts.spacing or (), strict=False) if size}
        if said.spacing is not None:
            sizes |= calibration.by_axis(calibration.read_spacing(said.spacing, "spacing"), axes)
        nodata, more = _nodata(source, said.nodata)
        is_categorical = facts.categorical
        if said.categorical is not None:
            is_categorical = values.flag(said.categorical, "categorical")
        assumed = tuple(n for n in facts.notes if said.axes is None or "set axes" not in n)
        return cls(source, axes, sizes, nodata, is_categorical, notes + assumed + more, said)

    @property
    def channels(self) -> int:
        return self.source.shape[self.axes.index(CHANNEL)] if CHANNEL in self.axes else 1

    @property
    def alpha(self) -> int | None:
        alpha = self.source.facts.alpha
        return alpha if alpha and alpha < self.channels else None

    def fitted(self, step: Step) -> Step:
        """In pixels, and with its channels by index."""
        shape, facts = self.source.shape, self.source.facts
        if isinstance(step, Iterate):  # its channels are the default of its steps'
            inner = (
                dataclasses.replace(s, channels=s.channels or step.channels) for s in step.inner
            )
            return dataclasses.replace(step, channels=None).with_inner([*map(self.fitted, inner)])
        step = in_pixels(step, self.axes, shape, self.spacing)
        count = self.channels
        if self.is_categorical:
            check_keeps_labels(step, self.axes)
        if CHANNEL not in self.axes and _is_only_channel(step, facts.channels):
            return dataclasses.replace(step, channels=None)
        return on_channels(step, count, facts.channel_names(count), self.alpha)

    @cached_property
    def with_nan(self) -> Source:
        return self.source.with_nan()


def _is_only_channel(step: Step, names: tuple[str, ...]) -> bool:
    return len(names) == 1 and step.channels == names


def _nodata(source: Source, given: Any) -> tuple[Nodata | None, tuple[str, ...]]:
    if given is None and (by_band := source.facts.extras.get(NODATA_BY_BAND)):
        raise InvalidValueError(
            f"{by_band} Only one value for each band alike can mark holes: give it as --nodata, "
            "or --nodata none."
        )
    stated = source.facts.nodata if given is None else holes.read_nodata(given, "nodata")
    if isinstance(stated, str):
        return None, ()
    value, notes = None if stated is None else holes.held(stated, source.dtype), []
    if value is None and given is not None:
        raise InvalidValueError(f"nodata is {stated}, which no pixel of {source.dtype} can be.")
    if value is None and stated is not None:
        notes.append(
            f"Its nodata value, {stated}, is none that {source.dtype} holds: it is ignored."
        )
    masked = source.valid is not None
    return Nodata(value, masked) if masked or value is not None else None, tuple(notes)
