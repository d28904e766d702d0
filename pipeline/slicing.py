"""A crop of a result, made from that region of the input and its halo."""

import dataclasses
import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.core import primitives
from pipeline.core.axes import CHANNEL, space_of
from pipeline.core.chain import Chain
from pipeline.core.dtypes import is_wide
from pipeline.core.geometry import Box, Shape, slices, with_edges_outside, within
from pipeline.errors import InvalidIndexError, InvalidTypeError
from pipeline.execution import graph
from pipeline.filtering import Filtering, Handover, RunOptions
from pipeline.formats import Source, cropping
from pipeline.formats.cropping import Crop
from pipeline.outputs.provenance import CROP
from pipeline.steps import AxesStep, Content, Iterate, Step
from pipeline.util.values import shown


def read_index(index: Any, shape: Shape, axes: str) -> Crop:
    """As NumPy takes it, but with neither strides nor arrays."""
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [number for number, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1 or len(items) - len(gaps) > len(shape):
        raise InvalidIndexError(f"There are too many indices for the axes {axes}.")
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [slice(None)] * (len(shape) - len(items) + len(gaps))
    box = tuple(map(read_span, items, shape, axes))
    kept = tuple(axis for axis, item in enumerate(items) if isinstance(item, slice))
    if not kept:
        raise InvalidIndexError("An image needs an axis. For one pixel, give a slice such as 5:6.")
    return Crop(box, kept)


def read_span(item: Any, length: int, letter: str) -> range:
    try:
        if isinstance(item, bool | np.bool_):
            raise TypeError
        span = range(length)[item if isinstance(item, slice) else operator.index(item)]
    except (TypeError, ValueError):
        raise InvalidTypeError(
            f"{letter} takes a whole number or a slice, not {shown(item)}."
        ) from None
    except IndexError:
        raise InvalidIndexError(f"{letter} is {item}, but that axis is {length} long.") from None
    if isinstance(span, int):
        return range(span, span + 1)
    if span.step != 1:
        raise InvalidIndexError("A slice crops, so it takes no step. Use to_dask() for that.")
    return range(span.start, max(span.start, span.stop))


def cropped(filtering: Filtering, crop: Crop) -> Filtering:
    filtering.check_is_one("use save, with no slice")
    reading, handover = filtering.reading, Cropping(filtering, crop)
    source = cropping.cropped(reading.source, reading.axes, crop)
    if filtering.has_steps:
        stand_in = np.broadcast_to(np.zeros((), handover.chain.dtype), source.shape)
        source = dataclasses.replace(source, pixels=stand_in)
    axes = "".join(crop.of_axes(reading.axes))
    spacing = {letter: size for letter, size in reading.spacing.items() if letter in axes}
    channels = _channels(reading.axes, crop)
    masks = tuple(channels.index(c) for c in reading.masks if c in channels)
    reading = dataclasses.replace(reading, source=source, axes=axes, spacing=spacing, masks=masks)
    return Filtering(reading, handover=handover)


def _channels(axes: str, crop: Crop) -> range:
    return crop.box[axes.index(CHANNEL)] if CHANNEL in axes else range(1)


@dataclass(frozen=True, eq=False)
class Cropping(Handover):
    earlier: Filtering
    crop: Crop

    def __str__(self) -> str:
        items = (f"{i.start}:{i.stop}" if isinstance(i, slice) else str(i) for i in self.crop.index)
        return f"[{','.join(items)}]"

    def stated(self) -> dict[str, Any]:
        items = ([i.start, i.stop] if isinstance(i, slice) else i for i in self.crop.index)
        return {CROP: dict(zip(self.earlier.axes, items, strict=True))}

    def on_whole(self, step: Step) -> Step:
        """A step that follows the crop, as it is written for the image that was cropped."""
        earlier, changes = self.earlier.axes, dict[str, Any]()
        axes = "".join(self.crop.of_axes(earlier))
        if isinstance(step, Iterate):
            step = step.with_inner([*map(self.on_whole, step.inner)])
        if isinstance(step, AxesStep) and axes != earlier:
            if step.along is None and space_of(axes) != space_of(earlier):
                changes["along"] = step.filtered(axes)
            for name in step.per_axis_readers():
                if isinstance(getattr(step, name), tuple):
                    spread: dict[int, Any] = step.spread(name, axes, None)
                    changes[name] = {axes[axis]: item for axis, item in spread.items()}
            if isinstance(index := getattr(step, "axis", None), int):
                changes["axis"] = axes[index]
        if CHANNEL in earlier and isinstance(step.channels, tuple):
            own = self.crop.box[earlier.index(CHANNEL)]
            is_index = [isinstance(c, int) and c < len(own) for c in step.channels]
            changes["channels"] = [
                own[c] if i else c for c, i in zip(step.channels, is_index, strict=True)
            ]
        return dataclasses.replace(step, **changes)

    def after(self, earlier: Filtering) -> Filtering:
        return cropped(earlier, self.crop)

    @cached_property
    def _passing(self) -> tuple[Chain, Content | None]:
        earlier, chain = self.earlier, self.earlier.chain()
        stays_wide = is_wide(chain.source) and primitives.keeps_integers(
            chain.primitives, chain.source
        )
        if not earlier.has_steps or (stays_wide and not earlier.carried):
            return chain, None
        chain, content = earlier.unrounded()
        return chain, content.part(_channels(earlier.axes, self.crop))

    @property
    def chain(self) -> Chain:
        return self._passing[0]

    @property
    def carried(self) -> Content | None:
        return self._passing[1]

    def pixels(self, box: Box, client: Any, how: RunOptions) -> Any:
        """The region with its halo is taken for a whole image, whose rim is then cut off."""
        earlier, how, region = (
            self.earlier,
            RunOptions(how.device, memory=how.memory),
            list(self.crop.box),
        )
        for axis, part in zip(self.crop.kept, slices(box), strict=True):
            region[axis] = region[axis][part]
        around, shape = _surroundings(self.chain, tuple(region)), earlier.shape
        turned, inner = with_edges_outside(tuple(region), around, shape, [True] * len(shape))
        source = Source(cropping.view(_input(earlier, around, client, how), turned))
        chain = self.chain.on_part(around)
        plan = earlier.plan(client, None, how, source=source, chain=chain, lazy=True)
        return graph.lazy_result(source, plan)[Crop(inner, self.crop.kept).index]


def _surroundings(chain: Chain, box: Box) -> Box:
    """`box` with its halo. That sticks out of the image only where it is less than a whole axis."""
    spans = []
    for axis, (span, length) in enumerate(zip(chain.around(box), chain.shape, strict=True)):
        is_beyond = span.start < 0 or span.stop > length
        is_all = len(span) >= length or (is_beyond and axis == chain.stages[0].channel_axis)
        spans.append(range(length) if is_all else span)
    return tuple(spans)


def _input(image: Filtering, box: Box, client: Any, how: RunOptions) -> Any:
    """Of its steps, in `box`. After an earlier crop, that is made for no more than it has to be."""
    pairs = zip(box, image.shape, strict=True)
    inside = tuple(range(n) if span.start < 0 or span.stop > n else span for span, n in pairs)
    if image.handover and image.handover.earlier.has_steps:
        return cropping.view(image.handover.pixels(inside, client, how), within(box, inside))
    return cropping.view(image.input(None, client, how).pixels, box)
