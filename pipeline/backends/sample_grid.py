"""What an interpolation kernel is told, on either back end."""

from typing import NamedTuple

from pipeline.core.geometry import Shape

AXES = 3  # the kernels always resample three axes; some may be unused


class SampleGrid(NamedTuple):
    shape: Shape  # of the result
    strides: Shape  # of the block, in elements
    # These have an entry for each of the three resampled axes.
    axes: Shape  # its place in `shape`, or -1 if it is unused
    rows: tuple[tuple[float, ...], ...]  # its row of the matrix, and then its offset
    taps: Shape  # 1, 2 or 4
    lengths: Shape  # of the whole input
    firsts: Shape  # the result's first index in the whole result
    held: Shape  # the block's first index in the whole input

    mirrors: bool  # otherwise the pixels outside are a constant
    skips_holes: bool  # whether linear weights are renormalised over the taps that are not NaN
    is_copy: bool  # whether the one tap's bits are the result

    @property
    def pitches(self) -> Shape:
        """The block's strides along the resampled axes."""
        return tuple(self.strides[axis] if axis >= 0 else 0 for axis in self.axes)

    @property
    def passing_strides(self) -> Shape:
        """The block's strides along the axes that pass through, with 0 for the resampled ones."""
        return tuple(0 if axis in self.axes else s for axis, s in enumerate(self.strides))

    def varies_along(self, axis: int) -> tuple[bool, ...]:
        """Return whether each coordinate changes along an axis of the result."""
        return tuple(axis in self.axes and row[self.axes.index(axis)] != 0 for row in self.rows)
