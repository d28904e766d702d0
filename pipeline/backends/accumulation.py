"""Fold the planes of a slab into arrays that have a value for each line along one axis.

The arrays have the slab's shape with a length of 1 along the axis. They are changed in place, and
may be views. Those of one call must have the same strides, counted in elements.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from pipeline.backends.keys import Keys, keys_of
from pipeline.backends.strides import addressable, merged_axes, strides_of, unsigned
from pipeline.core.dtypes import Array, DType, is_cupy
from pipeline.core.geometry import Shape

Task = Literal["extreme", "sum", "valid_sum", "digits"]
DIGIT_BITS = 4
# NumPy folds up to this many planes. A GPU's job makes its smallest pyramid levels on the CPU, and
# would otherwise load Numba for them.
_FEW_PLANES = 3


class Walk(NamedTuple):
    """What a kernel is told. Strides are in elements."""

    task: Task
    keys: Keys
    length: int  # of the axis
    stride: int  # of the slab along the axis
    dims: tuple[Shape, ...]  # each other axis's length, slab stride and state stride
    weight: int  # how many times each value is counted
    shift: int  # the place of the digit that is counted
    digit_stride: int  # from one digit's counts to the next


def empty_totals(xp: Any, shape: Shape, method: str, dtype: DType, *, has_holes: bool) -> Array:
    """Return the array that a "max", a "min" or a "sum" starts from."""
    if method == "sum":
        value: float = -0.0  # adding to it changes nothing, not even the sign of a zero
    elif dtype.kind != "f":
        value = np.iinfo(dtype).min if method == "max" else np.iinfo(dtype).max
    else:
        value = np.nan if has_holes else -np.inf if method == "max" else np.inf
    bits = dtype.type(value).view(unsigned(dtype))  # CuPy would fill in 0 for -0
    return xp.full(shape, bits, bits.dtype).view(dtype)


def add_extremes(slab: Array, axis: int, extremes: Array, method: str, *, has_holes: bool) -> None:
    """Keep the "max" or "min". A NaN always wins, unless it is a hole, which always loses."""
    if extremes.dtype.kind != "f" and _is_thin(slab, axis):
        return _fold(np.minimum if method == "min" else np.maximum, slab, axis, extremes)
    keys = keys_of(extremes.dtype, descending=method == "min", has_holes=has_holes)
    bits = unsigned(extremes.dtype)
    return _run("extreme", addressable(slab).view(bits), axis, [extremes.view(bits)], keys)


def add_sums(slab: Array, axis: int, sums: Array, counts: Array | None, weight: int = 1) -> None:
    """Add the planes in ascending order. With `counts`, skip NaN and count the other values."""
    if counts is None and _is_thin(slab, axis):
        _fold(np.add, slab, axis, sums)
    elif counts is None:
        _run("sum", addressable(slab), axis, [sums], Keys(0))
    else:
        _run("valid_sum", addressable(slab), axis, [sums, counts], Keys(0), weight)


def add_digits(
    slab: Array, axis: int, prefixes: Array, above: Array, counts: Array, shift: int, weight: int
) -> None:
    """Count the digits at `shift` of the keys whose higher digits are those of `prefixes`.

    `counts` has a first axis for the 16 digits. NaN is skipped. With a `shift` of 0, `above` keeps
    the least key that has a higher prefix.
    """
    slab = addressable(slab)
    bits, keys = slab.view(unsigned(slab.dtype)), keys_of(slab.dtype)
    _run("digits", bits, axis, [prefixes, above, counts], keys, weight, shift)


def _is_thin(slab: Array, axis: int) -> bool:
    return not is_cupy(slab) and slab.shape[axis] <= _FEW_PLANES


def _fold(function: np.ufunc, slab: Array, axis: int, state: Array) -> None:
    with np.errstate(all="ignore"):
        for plane in np.moveaxis(slab, axis, 0):
            function(state, np.expand_dims(plane, axis), out=state, dtype=state.dtype)


def _run(
    task: Task,
    slab: Array,
    axis: int,
    state: Sequence[Array],
    keys: Keys,
    weight: int = 1,
    shift: int = 0,
) -> None:
    if slab.size == 0:
        return
    strides = strides_of(slab)
    dims = merged_axes(state[0].shape, strides, strides_of(state[0]))
    digit_stride = strides_of(state[-1])[0]
    walk = Walk(
        task, keys, slab.shape[axis], strides[axis], tuple(dims), weight, shift, digit_stride
    )
    if is_cupy(slab):
        from pipeline.backends.cuda import accumulation, launch

        launch.start(accumulation.plan(walk, slab.dtype, state[0].dtype), slab, (0,), more=state)
    else:
        from pipeline.backends.cpu.accumulation import accumulate

        accumulate(walk, slab, state)
