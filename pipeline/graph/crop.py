"""The op for a slice. It asks its input for that region alone, so the crop reaches the store."""

import dataclasses
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.core.axes import CHANNEL, space_of
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, Selection, Shape, shape_of
from pipeline.core.holes import Nodata
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidIndexError, InvalidTypeError
from pipeline.graph import metadata
from pipeline.graph.blank import Blank
from pipeline.graph.node import Op
from pipeline.steps import AxesStep, Iterate, Step
from pipeline.steps.selection import Slice
from pipeline.storage import Reader
from pipeline.storage.reader import selected
from pipeline.util.values import shown


@dataclass(frozen=True)
class Crop(Op):
    selection: Selection
    axes: str  # of its input

    @property
    def step(self) -> Slice:
        return Slice(self.selection.index)

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        (spec,), selection = inputs, self.selection
        axes = "".join(selection.of_axes(spec.axes))
        channels = selection.box[spec.axes.index(CHANNEL)] if CHANNEL in spec.axes else range(1)
        cropped = metadata.after_crop(spec, selection)
        result = dataclasses.replace(
            cropped,
            shape=selection.shape,
            axes=axes,
            content=spec.content.part(channels),
            spacing={letter: size for letter, size in cropped.spacing.items() if letter in axes},
            valid=None if spec.valid is None else self._mask(spec.valid, spec.shape),
        )
        holes = spec.holes
        if holes and holes.alpha:
            holes = holes._replace(alpha=result.alpha)
        if holes == Nodata(None) and spec.unrounded is None:  # alpha went before a step saw it
            holes = None
        return dataclasses.replace(result, holes=holes)

    def _mask(self, valid: Any, shape: Shape) -> Any:
        """The selected part of a mask, in which a length of 1 stands for a whole axis."""
        spans = zip(self.selection.box, valid.shape, shape, strict=True)
        box = tuple(span if length == full else range(1) for span, length, full in spans)
        own = Selection(box, self.selection.kept)
        return selected(valid, own) if isinstance(valid, Reader) else valid[own.index]

    def required(self, box: Box) -> tuple[Box, ...]:
        return (self.selection.uncropped(box),)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        return inputs[0].reshape(shape_of(box)), Counts()

    def on_blank(self, blank: Blank, device: Device) -> Blank | None:
        return blank.cropped(self.selection.uncropped)

    def on_whole(self, step: Step) -> Step:
        """A step that follows the crop, as it is written for the image that was cropped."""
        earlier, changes = self.axes, dict[str, Any]()
        axes = "".join(self.selection.of_axes(earlier))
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
            own = self.selection.box[earlier.index(CHANNEL)]
            is_index = [isinstance(c, int) and c < len(own) for c in step.channels]
            changes["channels"] = [
                own[c] if i else c for c, i in zip(step.channels, is_index, strict=True)
            ]
        return dataclasses.replace(step, **changes)


def read_index(index: Any, shape: Shape, axes: str) -> Selection:
    """Read an index as NumPy does, but refuse arrays. The spans may have steps."""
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
    return Selection(box, kept)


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
    if len(span) > 1:
        return range(span[0], span[-1] + (1 if span.step > 0 else -1), span.step)
    return range(start := max(span.start, 0), start + len(span))
