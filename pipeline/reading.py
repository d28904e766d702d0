"""How an input is to be read: what its file says, unless the user says otherwise."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pipeline import holes, values
from pipeline.axes import CHANNEL, resolve
from pipeline.errors import InvalidValueError
from pipeline.filters import (
    Content,
    Iterate,
    Spacing,
    Step,
    calibration,
    in_pixels,
    on_channels,
)
from pipeline.formats import Source
from pipeline.formats.facts import NODATA_BY_BAND, Facts
from pipeline.formats.ome_zarr import PYRAMID
from pipeline.holes import Nodata


class Said(NamedTuple):
    """Overrides passed to `pl.open`."""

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
    masks: tuple[int, ...] = ()  # the channels that an earlier job's `threshold` made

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
        reading = cls(source, axes, sizes, nodata, is_categorical, notes + assumed + more, said)
        return dataclasses.replace(reading, masks=_masks(facts, reading.channels))

    @property
    def channels(self) -> int:
        return self.source.shape[self.axes.index(CHANNEL)] if CHANNEL in self.axes else 1

    @property
    def alpha(self) -> int | None:
        alpha = self.source.facts.alpha
        return alpha if alpha and alpha < self.channels else None

    @property
    def holes(self) -> Nodata | None:
        """`nodata`, together with the holes that an alpha of 0 makes."""
        if self.alpha is None or (self.nodata is None and self.said.nodata is not None):
            return self.nodata
        return (self.nodata or Nodata(None))._replace(alpha=self.alpha)

    @cached_property
    def content(self) -> Content:
        dtype, labels = self.source.dtype, self.is_categorical
        return Content.of(dtype, self.channels, labels=labels, masks=self.masks)

    def fitted(self, step: Step) -> Step:
        """The step with its lengths in pixels and its channels as indices."""
        shape, facts = self.source.shape, self.source.facts
        if isinstance(step, Iterate):  # its channels are the default of its steps'
            inner = (
                dataclasses.replace(s, channels=s.channels or step.channels) for s in step.inner
            )
            return dataclasses.replace(step, channels=None).with_inner([*map(self.fitted, inner)])
        step = in_pixels(step, self.axes, shape, self.spacing)
        count = self.channels
        if CHANNEL not in self.axes and _is_only_channel(step, facts.channels):
            return dataclasses.replace(step, channels=None)
        return on_channels(step, count, facts.channel_names(count), self.alpha)

    @cached_property
    def with_nan(self) -> Source:
        return self.source.with_nan()


def _is_only_channel(step: Step, names: tuple[str, ...]) -> bool:
    return len(names) == 1 and step.channels == names


def _masks(facts: Facts, count: int) -> tuple[int, ...]:
    """The mask channels of one of our outputs. A record of format 1 only lists its steps."""
    pyramid = facts.extras.get(PYRAMID)  # one of its levels has no record of its own
    match facts.record or (pyramid and pyramid.stated):
        case {"metadata": {"max_channels": [*indices]}}:
            return tuple(index for index in range(count) if index in indices)
        case {"image": {"masks": [*flags]}} if len(flags) == count:
            return tuple(index for index, is_mask in enumerate(flags) if is_mask)
        case {"version": 1, "steps": [*_, {"threshold": {**given}}]} if "channels" not in given:
            return tuple(range(count))
    return ()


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
