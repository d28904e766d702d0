"""How a correlation by FFT is cut into pieces, and the lengths of their transforms.

The array is seen as planes of rows. Each plane is transformed by itself, and the planes are then
mixed by the kernel's first axis. A piece is transformed together with the pixels that its windows
read (overlap-save). The kernel is real, so the upper and the lower half of a piece's rows can go
through one complex transform, as its real and its imaginary part. With cuFFT that needs no
workspace, and is up to twice as fast as a real transform.
"""

import bisect
import functools
import itertools
import math
from typing import NamedTuple

from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape, ceil_div, round_up

# On an H100, cuFFT transforms these lengths at the speed of memory. Others take up to twice as long
# down the columns, while along the rows more lengths will do.
_COLUMNS = (
    *(8, 16, 32, 48, 64, 96, 128, 192, 256, 288, 320, 360, 384, 432, 480, 512, 560, 640, 720, 900),
    *(1000, 1024, 1120, 1280, 2048, 4096),
)
_ROWS = tuple(sorted((*_COLUMNS, 160, 576, 768, 1080, 1152, 1536, 1728, 2304, 3072, 8192)))

# In complex values, without and with mixing of planes: the most that a piece should hold, and what
# it costs to start on a piece. On a CPU, a piece that is not mixed should stay in the cache.
MOST_VALUES = {"cpu": (2**19, 2**25), "gpu": (2**24, 3 * 2**26)}
_START = {"cpu": (2**13, 2**18), "gpu": (2**23, 2**23)}
_SLAB = 128  # the planes that are mixed at a time
TAP_GROUP = 8  # A GPU takes so many of the kernel's planes at a time.
_MOST_MIXED = 256  # planes of the kernel, unless every axis is longer
_LONG_ROW = 16


class Layout(NamedTuple):
    axes: Shape  # of the array: those that are looped over, and then planes, rows and columns
    taps: Shape  # the kernel's length along the last three of them
    depth: int  # the planes of the result that a piece gives
    rows: int  # this and `columns` are the lengths of the transform
    columns: int
    device: str

    @property
    def piece(self) -> Shape:
        """The shape of the result that one piece gives."""
        _, rows, columns = self.taps
        return self.depth, 2 * (self.rows - rows + 1), self.columns - columns + 1

    @property
    def mixes(self) -> bool:
        return self.taps[0] > 1

    @property
    def pieces_at_once(self) -> int:
        """A CPU's threads share the planes of a large piece, and take small pieces whole."""
        return 16 if self.device == "cpu" and not self.mixes else 1

    @property
    def slab(self) -> int:
        """The planes of a piece that are mixed, transformed back and stored at a time."""
        return min(self.depth, _SLAB) if self.mixes else self.depth

    @property
    def transformed(self) -> Shape:
        """The axes of a piece that the FFT runs along."""
        return (1, 2) if self.taps[1] > 1 else (2,)

    @property
    def kernel_shape(self) -> Shape:
        """The shape of the kernel's transform, in which each plane is transformed by itself."""
        planes = round_up(self.taps[0], TAP_GROUP) if self.mixes else 1
        return planes, self.rows if self.taps[1] > 1 else 1, self.columns

    @property
    def kernel_values(self) -> int:
        return math.prod(self.kernel_shape)

    @property
    def piece_values(self) -> int:
        """The complex values that the work on one piece holds, apart from the kernel's."""
        planes = self.depth + self.taps[0] - 1 + self.slab * self.mixes
        return planes * self.rows * self.columns


@functools.lru_cache(maxsize=1024)
def fast_length(least: int) -> int:
    """Return the first even length from `least` on whose only prime factors are 2, 3 and 5."""
    odd: list[int] = [3**a * 5**b for a in range(6) for b in range(4)]
    return min(factor << max(1, (-(-least // factor) - 1).bit_length()) for factor in odd)


def layout_for(shape: Shape, window: Shape, device: str) -> Layout:
    """The fastest layout for a result of this shape, with a kernel that has up to three axes.

    An array with fewer than three axes counts as having more, of length one, in front.
    """
    ones = (1,) * (3 - len(shape))
    return _fastest((*ones, *shape), (*ones, *window), device, MOST_VALUES[device])


def workspace_bytes(shape: Shape, window: Shape, work: DType, device: str, kernels: int = 1) -> int:
    """What correlations of this shape hold, beside their input and their result."""
    layout = layout_for(shape, window, device)
    pieces = min(layout.pieces_at_once, ceil_div(math.prod(shape), math.prod(layout.piece)) * 4)
    # cuFFT may want as much again as it transforms, if the length is not one of the fast ones.
    pieces += device == "gpu" and (layout.rows > _COLUMNS[-1] or layout.columns > _ROWS[-1])
    return 2 * work.itemsize * (pieces * layout.piece_values + kernels * layout.kernel_values)


@functools.lru_cache(maxsize=512)
def _fastest(shape: Shape, window: Shape, device: str, most: tuple[int, int]) -> Layout:
    axes = _arranged(shape, window)
    (planes, rows, columns), taps = ([each[a] for a in axes[-3:]] for each in (shape, window))
    planes, rows, columns = max(planes, 1), ceil_div(max(rows, 1), 2), max(columns, 1)
    depths = {ceil_div(planes, 2**halvings) for halvings in range(planes.bit_length())}
    depths = {depth for depth in depths if depth >= min(planes, taps[0])}

    def cost(layout: Layout) -> tuple[int, float]:
        depth, height, width = layout.piece
        count = ceil_div(planes, depth) * ceil_div(2 * rows, height) * ceil_div(columns, width)
        values = (2 * depth + taps[0] - 1) * layout.rows * layout.columns
        # A large kernel needs large pieces, or nearly all of each would be overlap.
        room = max(most[layout.mixes], 16 * taps[0] * taps[1] * taps[2])
        excess = max(layout.piece_values + layout.kernel_values - room, 0)
        return excess, count * (values + _START[device][layout.mixes]) + layout.kernel_values

    choices = itertools.product(
        sorted(depths), _lengths(rows, taps[1], _COLUMNS), _lengths(columns, taps[2], _ROWS)
    )
    return min((Layout(axes, tuple(taps), *each, device) for each in choices), key=cost)


def _lengths(length: int, taps: int, fast: Shape) -> list[int]:
    """The shortest transforms that cut an axis into one piece, two, three and so on."""
    found = set()
    for count in (*range(1, 9), *(n << times for n in (5, 6, 7, 8) for times in range(1, 24))):
        step = ceil_div(length, count)
        if count == 1 or step >= taps // 2:
            at = bisect.bisect_left(fast, least := step + taps - 1)
            found.add(1 if least == 1 else fast[at] if at < len(fast) else fast_length(least))
    # Beyond the list, cuFFT takes several passes over memory.
    listed = [each for each in found if each <= fast[-1]]
    return sorted(listed if fast[-1] >= 3 * taps and listed else found)


def _arranged(shape: Shape, window: Shape) -> Shape:
    chosen = [axis for axis, taps in enumerate(window) if taps > 1]
    # Columns are read fastest along the array's own rows, even if the kernel does not reach there.
    long = [axis for axis, length in enumerate(shape) if length >= _LONG_ROW]
    if len(chosen) < 3 and long and long[-1] > max(chosen, default=-1):
        chosen.append(long[-1])
    if len(chosen) == 3 and window[chosen[0]] > _MOST_MIXED:
        shortest = min(chosen, key=lambda axis: window[axis])
        chosen.sort(key=lambda axis: axis != shortest)
    others = (axis for axis in range(len(shape)) if axis not in chosen)
    return *sorted(others, key=lambda axis: shape[axis]), *chosen
