"""The right answers: SciPy in float64 on the whole image. Shares no code with the package."""

import numpy as np
from scipy import ndimage

MODES = ("reflect", "mirror", "nearest", "constant", "wrap")
INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
DTYPES = (*INTEGERS, "float16", "float32", "float64")
TOLERANCE = 1e-5

_NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


def _padded(function, image, reach, mode, cval):
    """SciPy's own N-d edge handling goes wrong for windows much longer than an axis."""
    widths = [(r, r) for r in reach]
    if mode == "constant":
        padded = np.pad(image, widths, constant_values=cval)
    else:
        padded = np.pad(image, widths, mode=_NUMPY_MODES[mode])
    inner = tuple(slice(r, r + n) for r, n in zip(reach, image.shape, strict=True))
    return function(padded)[inner]


def _each(value, along):
    return list(value) if isinstance(value, list | tuple) else [value] * len(along)


def gaussian(image, along, sigma, order=0, truncate=4.0, **edge):
    return ndimage.gaussian_filter(image, sigma, order, truncate=truncate, axes=along, **edge)


def uniform(image, along, size, **edge):
    # Not uniform_filter: its running sum carries a NaN to the end of the row.
    for axis, n in zip(along, _each(size, along), strict=True):
        image = ndimage.correlate1d(image, np.full(n, 1 / n), axis, **edge)
    return image


def _mask(function):
    def step(image, along, weights, origin=0, mode="reflect", cval=0.0):
        weights = np.asarray(weights, float)
        reach = [weights.shape[along.index(a)] if a in along else 0 for a in range(image.ndim)]
        return _padded(
            lambda padded: function(padded, weights, origin=origin, axes=along, mode="constant"),
            image,
            reach,
            mode,
            cval,
        )

    return step


def linear(image, along, scale=1.0, offset=0.0):
    return scale * image + offset


STEPS = {
    "gaussian": gaussian,
    "uniform": uniform,
    "correlate": _mask(ndimage.correlate),
    "convolve": _mask(ndimage.convolve),
    "linear": linear,
}


def _largest(values):
    return np.abs(values[np.isfinite(values)]).max(initial=0)


def _gain(name, given):
    """How much a step can amplify the errors of those before it."""
    if "weights" in given:
        return np.abs(given["weights"]).sum()
    if name == "gaussian" and np.any(given.get("order", 0)):
        return 8.0
    return abs(given.get("scale", 1.0))


def reference(image, steps, axes):
    """The float64 result of `{name: {parameter: value}}` steps, and the error that is allowed."""
    values, allowed = image.astype(np.float64), 0.0
    for step in steps:
        ((name, given),) = step.items()
        given = dict(given)
        letters = given.pop("along", "zyx")
        channels = given.pop("channels", None)
        along = [axis for axis, letter in enumerate(axes) if letter in letters]
        with np.errstate(all="ignore"):
            result = STEPS[name](values, along, **given)
        if channels is not None:
            chosen = np.isin(np.indices(values.shape, sparse=True)[axes.index("c")], channels)
            result = np.where(chosen, result, values)
        allowed *= max(_gain(name, given), channels is not None)
        allowed += TOLERANCE * max(_largest(values), _largest(result))
        values = result
    return values, allowed


def assert_right(result, image, steps, axes):
    """`result` is the reference, within the tolerance and then rounded to its dtype."""
    exact, allowed = reference(image, steps, axes)
    assert result.shape == exact.shape
    if result.dtype.kind == "f":
        with np.errstate(over="ignore"):
            low, high = ((exact + e).astype(result.dtype) for e in (-allowed, allowed))
        np.testing.assert_array_equal(np.isnan(result), np.isnan(exact), err_msg=f"NaN: {steps}")
        wrong = (result < low) | (result > high)
    else:
        limits = np.iinfo(result.dtype)
        low, high = (
            np.where(np.isnan(exact), 0, np.rint(exact + e).clip(limits.min, limits.max))
            for e in (-allowed, allowed)
        )
        wrong = (result.astype(np.float64) < low) | (result.astype(np.float64) > high)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} wrong of {image.shape} {image.dtype} {axes}; at {at}: {result[at]}, "
            f"not {exact[at]} within {allowed}. Steps: {steps}"
        )


def assert_same_bits(a, b):
    """NaN equals NaN, whatever its payload."""
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    np.testing.assert_array_equal(a, b)
    np.testing.assert_array_equal(np.signbit(a) & (a == a), np.signbit(b) & (b == b))
