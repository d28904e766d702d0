"""The op and the table for `measure`. Each block gives rows, and the client merges equal labels."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.backends.objects import regions
from pipeline.backends.objects.regions import Values
from pipeline.backends.objects.space import Space
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array, namespace
from pipeline.core.geometry import Box, Shape, shape_of, size_of, whole
from pipeline.core.spec import ImageSpec
from pipeline.graph.node import Op
from pipeline.graph.placement import Placement
from pipeline.graph.tabling import Tabling

# By a name and a number: a group, a label, a size, the axis of a position, or a channel.
Columns = dict[tuple[str, int], Array]

GROUP, LABEL, PIXELS = ("group", 0), ("label", 0), ("pixels", 0)
_MERGED_BY = {"pixels": np.add, "position": np.add, "start": np.minimum, "stop": np.maximum}
_COPIES = 2.7  # of its columns, that a table takes to merge them and to derive the final ones
_WORTH_MERGING = 1.1  # times the rows that the last merge has left


class Rows(NamedTuple):
    box: Box
    columns: Columns


@dataclass(frozen=True, eq=False)
class Summarising(Op):
    """An op that is run only for the summaries that it reports. Its pixels mean nothing."""

    space: Space
    cell: Shape  # The planner chooses it. A thin block would cut each object into many parts.

    keeps_grid = takes_samples = False

    @property
    def block(self) -> Shape:
        return self.cell

    @property
    def table(self) -> Tabling:
        raise NotImplementedError

    def reporting(self, box: Box, like: Array, *summaries: Any) -> tuple[Array, Counts]:
        xp = namespace(like)
        return xp.broadcast_to(xp.zeros((), np.uint8), shape_of(box)), Counts(summaries=summaries)


@dataclass(frozen=True, eq=False)
class Measure(Summarising):
    """Its inputs are the labels, and perhaps the intensities. Those are taken in all channels."""

    labels: Placement
    intensity: Placement | None

    @property
    def table(self) -> Tabling:
        return Tabling(functools.partial(RegionTable, self), size_of(whole(self.space.shape)))

    @property
    def channels(self) -> int:
        if not self.intensity:
            return 0
        return dict(zip(self.intensity.axes, self.intensity.shape, strict=True)).get(CHANNEL, 1)

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return ImageSpec.plain(self.space.shape, np.dtype("uint8"), self.labels.result_axes)

    def required(self, box: Box) -> tuple[Box, ...]:
        if not (own := self.intensity):
            return (self.labels.required(box),)
        spans = dict(zip(own.result_axes, box, strict=True)) | {CHANNEL: range(self.channels)}
        every = dataclasses.replace(own, result_axes="".join(spans))
        return self.labels.required(box), every.required(tuple(spans.values()))

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        labels = self._folded(self.labels, inputs[0], box)
        found = regions.measured(labels, self._channels(box, *inputs[1:]))
        return self.reporting(box, labels, Rows(box, self.columns(found, box)))

    def _folded(self, placement: Placement, pixels: Array, box: Box) -> Array:
        spread = namespace(pixels).broadcast_to(placement.arranged(pixels), shape_of(box))
        return self.space.folded(spread)

    def _channels(self, box: Box, pixels: Array = None) -> Iterator[Array]:
        for channel in range(self.channels):
            assert self.intensity
            one = (
                slice(channel, channel + 1) if a == CHANNEL else slice(None)
                for a in self.intensity.axes
            )
            yield self._folded(self.intensity, pixels[tuple(one)], box)

    def columns(self, found: regions.Regions, box: Box) -> Columns:
        """The rows of a block, with positions in the whole image."""
        space, index = self.space, np.int32 if max(self.space.shape) < 2**31 else np.int64
        columns = {LABEL: found.labels, PIXELS: found.pixels.copy()}
        if any(space.shape[axis] > 1 for axis in space.others):
            columns[GROUP] = space.groups_in_image(found.groups, box)
        for at, axis in enumerate(space.axes, -len(space.axes)):
            corner = box[axis].start
            columns["position", axis] = found.position_sums[at] + float(corner) * found.pixels
            columns["start", axis] = (found.starts[at] + corner).astype(index)
            columns["stop", axis] = (found.stops[at] + corner).astype(index)
        for number, values in enumerate(found.channels):
            columns |= {(name, number): each for name, each in values._asdict().items()}
        return columns

    def memory(self, box: Box, device: Device) -> int:
        """The folded copies are taken to be of 8 bytes."""
        return size_of(box) * (8 + 8 * bool(self.intensity) + regions.BYTES_PER_PIXEL)


class RegionTable:
    """Its value is `Columns`, with one row for each label of each group, in that order."""

    def __init__(self, op: Measure) -> None:
        self._channels, self._merged_rows = op.channels, 0
        self._parts: list[Columns] = []
        self.rows = 0

    @property
    def peak_bytes(self) -> int:
        columns = self._parts[0].values() if self._parts else ()
        return round(_COPIES * self.rows * sum(each.itemsize for each in columns))

    def add(self, summary: Rows) -> None:
        self._parts.append(summary.columns)
        self.rows += len(summary.columns[LABEL])

    def shrink(self) -> None:
        if self.rows > _WORTH_MERGING * self._merged_rows:
            self._parts = [self.finish()]
            self.rows = self._merged_rows = len(self._parts[0][LABEL])

    def finish(self) -> Columns:
        """The columns are merged one by one, and each is freed as soon as it has been."""
        parts = [part for part in self._parts if len(part[LABEL])] or self._parts[:1]
        if len(parts) == 1:
            return parts[0]

        def taken(name: tuple[str, int]) -> Array:
            return np.concatenate([part.pop(name) for part in parts])

        keys = {name: taken(name) for name in (LABEL, GROUP) if name in parts[0]}
        order, is_new = np.lexsort(list(keys.values())), np.zeros(self.rows, bool)
        for name in keys:
            keys[name] = keys[name][order]
            is_new[1:] |= keys[name][1:] != keys[name][:-1]
        starts = np.append(0, np.flatnonzero(is_new))
        merged = {name: keys.pop(name)[starts] for name in list(keys)}
        for name in [name for name in parts[0] if name[0] in _MERGED_BY]:
            merged[name] = _MERGED_BY[name[0]].reduceat(taken(name)[order], starts)
        for number in range(self._channels):
            values = Values(*(taken((name, number))[order] for name in Values._fields))
            own = _merged(values, starts)._asdict()
            merged |= {(name, number): each for name, each in own.items()}
        return merged


def _merged(values: Values, starts: Array) -> Values:
    least = np.minimum.reduceat(values.least, starts)
    base = np.repeat(regions.base_of(least), np.diff(starts, append=len(values.least)))
    counts, greatest = (
        np.add.reduceat(values.counts, starts),
        np.maximum.reduceat(values.greatest, starts),
    )
    with np.errstate(invalid="ignore"):
        sums = (np.add.reduceat(each, starts) for each in values.sums_from(values.base, base))
        return Values(counts, least, greatest, *sums)


def intensities(values: Values) -> dict[str, Array]:
    """The statistics that users see. They are NaN for an object that has only holes."""
    with np.errstate(all="ignore"):
        total = values.sums + values.counts * values.base
        variance = values.squares / values.counts - (values.sums / values.counts) ** 2
        least, greatest = (
            np.where(values.counts > 0, each, math.nan) for each in (values.least, values.greatest)
        )
        spread = np.sqrt(np.maximum(variance, 0))
        return {
            "mean": total / values.counts,
            "min": least,
            "max": greatest,
            "sum": total,
            "std": spread,
        }
