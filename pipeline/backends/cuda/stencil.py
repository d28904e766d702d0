"""Plan launches of the kernels for `iterate`, and decide which sweeps can be fused into one."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.cuda.kernel import MOST_INDEX, Kernel, Launch, Types, by_value
from pipeline.core.dtypes import DType
from pipeline.core.geometry import Box, Shape, ceil_div, round_up
from pipeline.core.primitives import Affine, Correlation, Extended, Primitive, Sweeps

_COLUMNS, _THREADS, _CHANGE_THREADS, _RUN = 4, 64, 256, 2048
_MAX_TAPS, _MAX_REACH = 27, 4
# On an H100, fusing more sweeps gains nothing, and using more registers for them causes spills.
_MAX_SWEEPS, _REGISTERS = 8, 150
_MIN_BAND_ROWS = 4  # rows


@dataclass(frozen=True, eq=False)
class Stencil:
    """A sweep as one mask on the last two axes, plus a constant. It adds its taps row by row."""

    weights: NDArray[np.float64]  # with its centre in the middle
    window: NDArray[np.bool_]
    offset: float
    edges: tuple[str, str]  # the mode along y and along x, or "fixed" for both
    cval: float

    @classmethod
    @functools.lru_cache(maxsize=16)
    def of(cls, primitive: Sweeps, work: DType) -> Self | None:
        """Return the stencil of a sweep, or None if the sweep cannot be written as one.

        The answer depends only on the image and the steps, so the tiling cannot change a pixel.
        """
        plain = [p.primitive if isinstance(p, Extended) else p for p in primitive.primitives]
        masks = [each for each in plain if isinstance(each, Correlation)]
        rest, ndim = plain[len(masks) :], len(primitive.shape)
        if ndim < 2 or not masks or not all(isinstance(each, Affine) for each in rest):
            return None
        axes = [axis for each in masks for axis in each.reach]
        reach = [primitive.sweep_reach.get(axis, 0) for axis in (ndim - 2, ndim - 1)]
        modes = {axis: each.mode for each in masks for axis in each.reach}
        for each in primitive.primitives:
            modes |= each.modes if isinstance(each, Extended) else {}
        has_constant = any(each.mode == "constant" for each in masks)
        if (
            not all(_is_plain(each, work) for each in (*primitive.primitives, *plain))
            or len({each.cval for each in masks}) > 1
            or len(set(axes)) < len(axes)
            or min(axes, default=0) < ndim - 2
            or (len(masks) > 1 and has_constant and masks[0].cval != 0)
            or max(reach) > _MAX_REACH
            or math.prod(2 * r + 1 for r in reach) > _MAX_TAPS
            or not all(r < n < MOST_INDEX for r, n in zip(reach, primitive.shape[-2:], strict=True))
        ):
            return None
        weights = functools.reduce(np.multiply, (_centred(m, m.weights) for m in masks))
        window = functools.reduce(np.multiply, (_centred(m, m.window) for m in masks))
        offset = 0.0
        for each in rest:
            assert isinstance(each, Affine)
            weights, offset = weights * each.a, offset * each.a + each.b
        y, x = (modes.get(axis, masks[0].mode) for axis in (ndim - 2, ndim - 1))
        edges = ("fixed", "fixed") if primitive.is_fixed else (y, x)
        return cls(weights, window, offset, edges, masks[0].cval)

    def most_sweeps(self, work: DType) -> int:
        """Return the number of sweeps that one launch can fuse."""
        high, wide = self.weights.shape
        is_folded = any(edge in ("reflect", "mirror", "nearest") for edge in self.edges)
        kept = (high - 1 + is_folded / 2) * (_COLUMNS + wide - 1) + 1
        fitting = _REGISTERS // (kept * work.itemsize // 4)
        return int(max(min(fitting, _MAX_SWEEPS, 16 // max(wide // 2, 1)), 1))

    def launch(self, sweeps: int, shape: Shape, want: Box, work: DType, aligned: bool) -> Launch:
        (ry, rx), (rows, columns) = (n // 2 for n in self.weights.shape), shape[-2:]
        mask = sum(1 << tap for tap in np.flatnonzero(self.window).tolist())
        defines = {"RY": ry, "RX": rx, "MASK": f"{mask}u", "FIXED": int("fixed" in self.edges)}
        for name, edge in zip(("EDGE_Y", "EDGE_X"), self.edges, strict=True):
            defines[name] = edge.replace("fixed", "nearest").upper()
        defines |= {"SWEEPS": sweeps, "COLUMNS": _COLUMNS}
        defines["ALIGNED"] = int(aligned and columns * work.itemsize % 16 == 0)
        label = f"{2 * ry + 1}x{2 * rx + 1}_{sweeps}_sweeps"
        kernel = Kernel("stencil", label, Types(*[work] * 5), _THREADS, tuple(defines.items()))  # type: ignore[arg-type]
        planes = math.prod(shape[:-2])
        strips = planes * ceil_div(columns, 32 * _COLUMNS - 2 * round_up(sweeps * rx, _COLUMNS))
        numbers = by_value([*self.weights.ravel(), self.offset, self.cval], work)

        def configure(resident: int) -> tuple[int, Sequence[Any]]:
            """Split the rows into as many bands as fill the GPU once."""
            bands = max(resident * _THREADS // 32 // strips, 1)
            band = max(ceil_div(rows, bands), _MIN_BAND_ROWS)
            sizes = [
                planes,
                rows,
                columns,
                band,
                *(e for s in want[-2:] for e in (s.start, s.stop)),
            ]
            return ceil_div(32 * strips * ceil_div(rows, band), _THREADS), (
                numbers,
                by_value(sizes),
            )

        return Launch(kernel, configure)


def _is_plain(primitive: Primitive, work: DType) -> bool:
    return primitive.channels is None and primitive.sum_dtype(work) == work


def _centred(primitive: Correlation, array: NDArray[Any]) -> NDArray[Any]:
    last = range(array.ndim - 2, array.ndim)
    reaches = (
        (primitive.reach.get(axis, 0), primitive.before[axis], array.shape[axis]) for axis in last
    )
    widths = [(reach - before, reach - (taps - 1 - before)) for reach, before, taps in reaches]
    return np.pad(array.reshape(array.shape[-2:]), widths)


def change(shape: Shape, free: Box, counted: Box, work: DType, nans: int) -> Launch:
    defines = ("AXES", len(shape)), ("NANS", int(nans)), ("RUN", _RUN)
    kernel = Kernel("change", "", Types(*[work] * 5), _CHANGE_THREADS, defines)  # type: ignore[arg-type]
    boxes = [*shape, *(end for span in (*free, *counted) for end in (span.start, span.stop))]
    warps = math.prod(shape[:-1]) * ceil_div(shape[-1], _RUN)
    return Launch.of(kernel, ceil_div(32 * warps, _CHANGE_THREADS), by_value(boxes))
