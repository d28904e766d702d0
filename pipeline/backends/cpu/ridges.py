"""Run a ridge filter on pieces that stay in the cache, so only their Hessians ever exist."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.backends.cpu import eigenvalues, loops
from pipeline.backends.cpu.arithmetic import arithmetic
from pipeline.backends.cpu.compiling import compiled, helper
from pipeline.backends.passes import Pass, trace
from pipeline.backends.ridges import RidgeFilter, Scale, components
from pipeline.backends.stacks import Stack
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, shape_of, slices, within
from pipeline.core.primitives import Correlation

Derivatives = Sequence[Sequence[Correlation]]  # by filtered axis, and then by order

_TINY = 1e-18  # a divisor that stands for 0


def run(ridges: RidgeFilter, stack: Stack, gammas: Array) -> Array:
    work, ndim = ridges.dtype, len(stack.modes)
    result = np.zeros(shape_of(stack.want), work)
    for scale in ridges.scales:
        derivatives = _derivatives(scale, stack)
        factors = scale.factors(ridges.is_dark).astype(work)
        for box in stack.pieces(tuple(taps // 2 for taps in scale.taps)):
            hessian = _hessian(derivatives, stack.pixels, box, work)
            for entry, factor, orders in zip(hessian, factors, components(ndim), strict=True):
                if ridges.error and 2 in orders:
                    entry += ridges.error / factor
            own = gammas[slices(box[:1])].astype(work)
            with np.errstate(all="ignore"):
                response = _response(ridges, hessian, factors, own).reshape(shape_of(box))
            best = result[slices(within(box, stack.want))]
            np.maximum(best, response, out=best)
    return result


def _derivatives(scale: Scale, stack: Stack) -> Derivatives:
    found = []
    for axis, (rows, mode) in enumerate(zip(scale.weights, stack.modes, strict=True), 1):
        shape = [rows.shape[1] if other == axis else 1 for other in range(stack.pixels.ndim)]
        window = np.ones(shape, bool), tuple(taps // 2 for taps in shape), mode, stack.cval
        found.append([Correlation(*window, row.reshape(shape)) for row in rows])
    return found


def _hessian(derivatives: Derivatives, pixels: Array, box: Box, work: DType) -> tuple[Array, ...]:
    """Return the flat `components`. Those that begin with the same orders share those passes."""
    read, passes = trace([orders[0] for orders in derivatives], pixels.shape, box)
    wanted = components(len(derivatives))
    found: dict[Shape, Array] = {(): loops.plain(pixels[slices(read)], work)}
    for done, (each, by_order) in enumerate(zip(passes, derivatives, strict=True), 1):
        own = [Pass(primitive, each.shape, each.box) for primitive in by_order]
        found = {
            orders: arithmetic([own[orders[-1]]], found[orders[:-1]], work, work, None)
            for orders in dict.fromkeys(entry[:done] for entry in wanted)
        }
    return tuple(found[entry].ravel() for entry in wanted)


def _response(
    ridges: RidgeFilter, hessian: Sequence[Array], factors: Array, gammas: Array
) -> Array:
    size, high, middle, low = shape = np.empty((4, len(hessian[0])), factors.dtype)
    (_of_planes if len(hessian) == 3 else _of_volumes)(hessian, factors, *shape)
    is_volume = len(hessian) == 6
    if ridges.response == "sato":
        middle = np.maximum(middle, 0)
        return size * (np.sqrt(high * middle) if is_volume else middle)
    squares = high * high + low * low + middle * middle if is_volume else high * high + low * low
    if ridges.response == "norm":
        return size * np.sqrt(squares)
    # NumPy's exponentials are vectorised, and Numba's are not.
    plate_rate, blob_rate = ridges.rates
    contrast = (size.reshape(len(gammas), -1) / gammas[:, None]).ravel()
    result = -np.expm1(contrast * contrast * squares * -0.5)
    is_ridge = middle + low > 0
    high, middle = np.maximum(high, _TINY), np.maximum(middle, _TINY)
    result *= np.exp(blob_rate * (low / high) * (low / middle))
    if is_volume:
        result *= -np.expm1(plate_rate * np.square(middle / high))
    return result * is_ridge


@helper
def _inverse(size: Any, real: Any) -> Any:
    """The factor that scales a matrix to a size of 1, unless it is too small for that."""
    inverse = real(1) / size
    return inverse if inverse < math.inf else real(0)


@compiled
def _of_planes(
    h: tuple[Array, ...], factors: Array, sizes: Array, high: Array, middle: Array, low: Array
) -> None:
    """Find each Hessian's size, and its eigenvalues in that unit, so that no square overflows."""
    real, (a, b, c), (xxs, yxs, yys) = sizes.dtype.type, factors, h
    for i in range(len(sizes)):
        xx, yx, yy = xxs[i] * a, yxs[i] * b, yys[i] * c
        size = abs(xx) + abs(yx) + abs(yy)
        by = _inverse(size, real)
        high[i], middle[i], low[i] = eigenvalues.of_plane((xx * by, yx * by, yy * by), real)
        sizes[i] = size + (size - size)  # infinity becomes NaN


@compiled
def _of_volumes(
    h: tuple[Array, ...], factors: Array, sizes: Array, high: Array, middle: Array, low: Array
) -> None:
    real, (a, b, c, d, e, f), (xxs, yxs, yys, zxs, zys, zzs) = sizes.dtype.type, factors, h
    for i in range(len(sizes)):
        xx, yx, yy = xxs[i] * a, yxs[i] * b, yys[i] * c
        zx, zy, zz = zxs[i] * d, zys[i] * e, zzs[i] * f
        size = abs(xx) + abs(yx) + abs(yy) + abs(zx) + abs(zy) + abs(zz)
        by = _inverse(size, real)
        scaled = xx * by, yx * by, yy * by, zx * by, zy * by, zz * by
        high[i], middle[i], low[i] = eigenvalues.of_volume(scaled, real)
        sizes[i] = size + (size - size)
