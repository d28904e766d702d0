"""How an input is to be read: what its file says, unless the user says otherwise."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pipeline.core import holes
from pipeline.core.axes import CHANNEL, resolve
from pipeline.core.holes import Nodata
from pipeline.core.metadata import NODATA_BY_BAND, Metadata
from pipeline.errors import InvalidValueError
from pipeline.formats import Source
from pipeline.formats.ome_zarr import PYRAMID
from pipeline.steps import Content, Iterate, Spacing, Step, calibration, in_pixels, on_channels
from pipeline.util import values


class OpenOptions(NamedTuple):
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
    open_options: OpenOptions = dataclasses.field(default_factory=OpenOptions)
    masks: tuple[int, ...] = ()  # the channels that an earlier job's `threshold` made

    @classmethod
    def of(cls, source: Source, open_options: OpenOptions) -> "Reading":
        metadata = source.metadata
        axes, notes = resolve(source.shape, open_options.axes, metadata.names)
        sizes = {a: size for a, size in zip(axes, metadata.spacing or (), strict=False) if size}
        if open_options.spacing is not None:
            sizes |= calibration.by_axis(
                calibration.read_spacing(open_options.spacing, "spacing"), axes
            )
        nodata, more = _nodata(source, open_options.nodata)
        is_categorical = metadata.categorical
        if open_options.categorical is not None:
            is_categorical = values.flag(open_options.categorical, "categorical")
        assumed = tuple(
            n for n in metadata.notes if open_options.axes is None or "set axes" not in n
        )
        reading = cls(
            source, axes, sizes, nodata, is_categorical, notes + assumed + more, open_options
        )
        return dataclasses.replace(reading, masks=_masks(metadata, reading.channels))

    @property
    def channels(self) -> int:
        return self.source.shape[self.axes.index(CHANNEL)] if CHANNEL in self.axes else 1

    @property
    def alpha(self) -> int | None:
        alpha = self.source.metadata.alpha
        return alpha if alpha and alpha < self.channels else None

    @property
    def holes(self) -> Nodata | None:
        """`nodata`, together with the holes that an alpha of 0 makes."""
        if self.alpha is None or (self.nodata is None and self.open_options.nodata is not None):
            return self.nodata
        return (self.nodata or Nodata(None))._replace(alpha=self.alpha)

    @cached_property
    def content(self) -> Content:
        dtype, labels = self.source.dtype, self.is_categorical
        return Content.of(dtype, self.channels, labels=labels, masks=self.masks)

    def fitted(self, step: Step) -> Step:
        """The step with its lengths in pixels and its channels as indices."""
        shape, metadata = self.source.shape, self.source.metadata
        if isinstance(step, Iterate):  # its channels are the default of its steps'
            inner = (
                dataclasses.replace(s, channels=s.channels or step.channels) for s in step.inner
            )
            return dataclasses.replace(step, channels=None).with_inner([*map(self.fitted, inner)])
        step = in_pixels(step, self.axes, shape, self.spacing)
        count = self.channels
        if CHANNEL not in self.axes and _is_only_channel(step, metadata.channels):
            return dataclasses.replace(step, channels=None)
        return on_channels(step, count, metadata.channel_names(count), self.alpha)

    @cached_property
    def with_nan(self) -> Source:
        return self.source.with_nan()


def _is_only_channel(step: Step, names: tuple[str, ...]) -> bool:
    return len(names) == 1 and step.channels == names


def _masks(metadata: Metadata, count: int) -> tuple[int, ...]:
    """The mask channels of one of our outputs. A record of format 1 only lists its steps."""
    pyramid = metadata.extras.get(PYRAMID)  # one of its levels has no record of its own
    match metadata.record or (pyramid and pyramid.stated):
        case {"metadata": {"max_channels": [*indices]}}:
            return tuple(index for index in range(count) if index in indices)
        case {"image": {"masks": [*flags]}} if len(flags) == count:
            return tuple(index for index, is_mask in enumerate(flags) if is_mask)
        case {"version": 1, "steps": [*_, {"threshold": {**given}}]} if "channels" not in given:
            return tuple(range(count))
    return ()


def _nodata(source: Source, given: Any) -> tuple[Nodata | None, tuple[str, ...]]:
    if given is None and (by_band := source.metadata.extras.get(NODATA_BY_BAND)):
        raise InvalidValueError(
            f"{by_band} Only one value for each band alike can mark holes: give it as --nodata, "
            "or --nodata none."
        )
    stated = source.metadata.nodata if given is None else holes.read_nodata(given, "nodata")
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
