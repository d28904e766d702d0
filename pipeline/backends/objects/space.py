"""The axes in which objects extend, and the four-axis form in which the kernels take a block."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from pipeline.core.dtypes import Array, namespace
from pipeline.core.geometry import Box, Shape, shape_of

T = TypeVar("T")

MOST_AXES = 3


@dataclass(frozen=True)
class Space:
    """Objects extend along `axes`. Each position along the other axes is a separate *group*.

    A time point is such a group, and so is a channel.
    """

    shape: Shape  # of the whole image
    axes: Shape

    @property
    def others(self) -> Shape:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)

    def ordered(self, items: Sequence[T]) -> tuple[T, ...]:
        """Put one item for each axis in the kernels' order, which has the groups' axes first."""
        return tuple(items[axis] for axis in (*self.others, *self.axes))

    def padded(self, items: Sequence[T], filler: T) -> tuple[T, ...]:
        """Return the items of z, y and x, with `filler` for those that the space lacks."""
        return *(filler,) * (MOST_AXES - len(self.axes)), *(items[axis] for axis in self.axes)

    def folded(self, block: Array) -> Array:
        """Return a block as a contiguous array with the axes group, z, y and x."""
        turned = block.transpose(*self.others, *self.axes)
        turned = namespace(block).ascontiguousarray(turned, block.dtype.newbyteorder("="))
        groups = math.prod(block.shape[axis] for axis in self.others)
        return turned.reshape(groups, *self.padded(block.shape, 1))

    def unfolded(self, folded: Array, box: Box) -> Array:
        turned = folded.reshape(self.ordered(shape_of(box)))
        order = np.argsort([*self.others, *self.axes]).tolist()
        return namespace(folded).ascontiguousarray(turned.transpose(order))

    def in_image(self, indices: Array, box: Box) -> Array:
        """Convert flat indices in the folded `box` to flat indices in the whole image."""
        if shape_of(box) == self.shape and self.axes[0] == len(self.others):
            return indices
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return flat_indices(indices, self.ordered(box), self.ordered(strides))

    def groups_in_image(self, groups: Array, box: Box) -> Array:
        """Convert the numbers of groups in the folded `box` to their numbers in the whole image."""
        lengths = [self.shape[axis] for axis in self.others]
        strides = [math.prod(lengths[at + 1 :]) for at in range(len(lengths))]
        return flat_indices(groups, tuple(box[axis] for axis in self.others), strides)


def flat_indices(indices: Array, box: Box, strides: Sequence[int]) -> Array:
    """Convert flat indices within `box` to those of a larger array that has these strides."""
    result = np.zeros(len(indices), np.int64)
    for span, stride in zip(box[::-1], strides[::-1], strict=True):
        indices, own = np.divmod(indices, len(span))
        result += (own.astype(np.int64) + span.start) * stride
    return result
