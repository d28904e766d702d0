"""The right answers: SciPy in float64 on the whole image. Shares no code with the package."""

import math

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


def _corrected(sigma, order, truncate):
    """A Gaussian times the polynomial that gives it the moments of an exact derivative."""
    radius = max(int(truncate * sigma + 0.5), math.ceil(order / 2))
    k, powers = np.arange(-radius, radius + 1.0), np.arange(order % 2, order + 1, 2)
    terms = k ** powers[:, None]
    bell = np.exp(-0.5 * (k / sigma) ** 2) if 2 * radius > order + 1 else np.ones(len(k))
    moments = math.factorial(order) * (powers == order)
    return np.linalg.solve((terms * bell) @ terms.T, moments) @ terms * bell


def gaussian(image, along, sigma, order=0, truncate=4.0, corrected=False, **edge):
    for axis, s, n in zip(along, _each(sigma, along), _each(order, along), strict=True):
        if s and n and (corrected or s < 0.8):
            image = ndimage.correlate1d(image, _corrected(s, n, truncate), axis, **edge)
        elif s:
            image = ndimage.gaussian_filter1d(image, s, axis, n, truncate=truncate, **edge)
    return image


def _each_derivative(image, along, order, **given):
    orders = (order * np.eye(len(along), dtype=int)).tolist()
    return [gaussian(image, along, order=each, **given) for each in orders]


def gaussian_laplace(image, along, sigma, **given):
    if np.min(sigma) >= 0.8:
        return _by_space(ndimage.gaussian_laplace)(image, along, sigma=sigma, **given)
    return sum(_each_derivative(image, along, 2, sigma=sigma, corrected=True, **given))


def gaussian_gradient_magnitude(image, along, sigma, **given):
    if np.min(sigma) >= 0.8:
        return _by_space(ndimage.gaussian_gradient_magnitude)(image, along, sigma=sigma, **given)
    return np.sqrt(sum(d**2 for d in _each_derivative(image, along, 1, sigma=sigma, **given)))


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


def _footprint(image, along, size=None, footprint=None):
    window = np.ones(_each(size, along), bool) if footprint is None else np.asarray(footprint) != 0
    return window.reshape(
        [window.shape[along.index(a)] if a in along else 1 for a in range(image.ndim)]
    )


def windows(image, window, mode="reflect", cval=0.0, mirrored=False):
    """Every pixel's window, along a new last axis. It keeps the dtype if that can hold `cval`."""
    widths = [(n // 2, (n - 1) // 2) for n in window.shape]
    if mirrored:
        window, widths = np.flip(window), [pair[::-1] for pair in widths]
    if mode != "constant":
        padded = np.pad(image, widths, mode=_NUMPY_MODES[mode])
    else:
        with np.errstate(all="ignore"):
            fits = np.float64(cval).astype(image.dtype) == cval
        padded = np.pad(image if fits else image.astype(float), widths, constant_values=cval)
    return np.lib.stride_tricks.sliding_window_view(padded, window.shape)[..., window]


def _rank(choose, mirrored=False):
    """By sorting each window: SciPy's rank filters mishandle NaN and large integers."""

    def step(image, along, size=None, footprint=None, q=None, **edge):
        window = _footprint(image, along, size, footprint)
        ordered = np.sort(windows(image, window, mirrored=mirrored, **edge), axis=-1)
        result = ordered[..., choose(ordered.shape[-1], q)]
        return np.where(np.isnan(ordered[..., -1]), ordered[..., -1], result)

    return step


minimum, _dilation = _rank(lambda n, q: 0), _rank(lambda n, q: -1, mirrored=True)


def opening(image, along, **given):
    return _dilation(minimum(image, along, **given), along, **given)


def closing(image, along, **given):
    return minimum(_dilation(image, along, **given), along, **given)


def _by_space(function):
    """For SciPy's functions that filter every axis: apply them to each slice of the others."""

    def step(image, along, **given):
        moved = np.moveaxis(image, along, range(-len(along), 0))
        result = np.empty(moved.shape)
        for index in np.ndindex(moved.shape[: -len(along)]):
            result[index] = function(moved[index], **given)
        return np.moveaxis(result, range(-len(along), 0), along)

    return step


def sobel(image, along, axis=None, **edge):
    if axis is not None:
        return _by_space(ndimage.sobel)(image, along, axis=along.index(axis), **edge)
    return np.sqrt(sum(sobel(image, along, each, **edge) ** 2 for each in along))


def bilateral(image, along, sigma, sigma_range, add=np.sum, **edge):
    sigmas = np.array(_each(sigma, along), float)
    radii = (4 * sigmas + 0.5).astype(int)
    offsets = np.indices(2 * radii + 1).reshape(len(along), -1).T - radii
    near = np.exp(-0.5 * ((offsets / np.maximum(sigmas, 1e-9)) ** 2).sum(axis=1))
    values = windows(image, _footprint(image, along, (2 * radii + 1).tolist()), **edge)
    differences = values - image[..., None]
    weights = near * np.exp(-0.5 * (differences / sigma_range) ** 2)
    return add(weights * values, axis=-1) / add(weights, axis=-1)


def unsharp(image, along, sigma, amount=1.0, **edge):
    return (1 + amount) * image - amount * gaussian(image, along, sigma, **edge)


RANK_STEPS = {
    "median": _rank(lambda n, q: n // 2),
    "percentile": _rank(lambda n, q: min(int(n * (q + 100 * (q < 0)) / 100), n - 1)),
    "minimum": minimum,
    "maximum": _rank(lambda n, q: -1),
    "opening": opening,
    "closing": closing,
    "white_tophat": lambda image, along, **given: image - opening(image, along, **given),
    "black_tophat": lambda image, along, **given: closing(image, along, **given) - image,
}
STEPS = {
    **RANK_STEPS,
    "gaussian": gaussian,
    "uniform": uniform,
    "correlate": _mask(ndimage.correlate),
    "convolve": _mask(ndimage.convolve),
    "sobel": sobel,
    "laplace": _by_space(ndimage.laplace),
    "gaussian_laplace": gaussian_laplace,
    "gaussian_gradient_magnitude": gaussian_gradient_magnitude,
    "difference_of_gaussians": lambda image, along, low_sigma, high_sigma, **edge: (
        gaussian(image, along, low_sigma, **edge) - gaussian(image, along, high_sigma, **edge)
    ),
    "unsharp": unsharp,
    "subtract_background": lambda image, along, **given: image - gaussian(image, along, **given),
    "bilateral": bilateral,
    "std": lambda image, along, size, **edge: windows(
        image, _footprint(image, along, size), **edge
    ).std(axis=-1),
    "linear": linear,
    "clip": lambda image, along, min=None, max=None: image.clip(min, max),
    "threshold": lambda image, along, value: (image > value).astype(float),
}


def _is_derivative(name, given):
    if name == "gaussian":
        return np.any(np.multiply(given.get("order", 0), given["sigma"]))
    if "weights" in given:
        return abs(np.sum(given["weights"])) < 0.01 * np.abs(given["weights"]).sum()
    return name in ("sobel", "laplace", "gaussian_laplace", "gaussian_gradient_magnitude")


def _with_holes(name, x, valid, along, **given):
    """One step, written out from the rules for holes. A derivative's new holes are NaN."""
    if _is_derivative(name, given):
        return STEPS[name](np.where(valid, x, np.nan), along, **given)
    edge = {key: given.pop(key) for key in ("mode", "cval") if key in given}

    def step(name, x=x, **given):
        return np.where(valid, _with_holes(name, x, valid, along, **given, **edge), 0)

    def weighted(name, signed, x=x, **given):
        sums = STEPS[name](x, along, **given, **edge)
        missing = STEPS[name](1.0 - valid, along, **given, **edge | {"cval": 0})
        if signed:
            return sums + x * missing
        total = STEPS[name](np.ones(x.shape), along, **given)
        present = STEPS[name](1.0 * valid, along, **given, **edge | {"cval": 1})
        return total * np.where(present > 0, sums / present, x)

    def gathered(window, mirrored=False):
        return windows(np.where(valid, x, np.nan), window, mirrored=mirrored, **edge)

    if name in ("median", "percentile", "minimum", "maximum", "dilation"):
        q = {"median": 50, "minimum": 0}.get(name, given.pop("q", 100))
        ordered = np.sort(gathered(_footprint(x, along, **given), name == "dilation"))
        count = (~np.isnan(ordered)).sum(axis=-1, keepdims=True)
        rank = np.minimum((count * (q + 100 * (q < 0)) / 100).astype(int), count - 1)
        is_even = (count % 2 == 0) & (count < ordered.shape[-1]) & (q in (50, -50))
        pair = np.take_along_axis(ordered, np.concatenate([rank - is_even, rank], -1).clip(0), -1)
        return np.where(count[..., 0], pair.mean(axis=-1), x)
    if name in ("opening", "closing"):
        first, second = ("minimum", "dilation")[:: 1 if name == "opening" else -1]
        return step(second, step(first, **given), **given)
    if name == "white_tophat":
        return x - step("opening", **given)
    if name == "black_tophat":
        return step("closing", **given) - x
    if name in ("unsharp", "subtract_background"):
        detail = x - step("gaussian", sigma=given["sigma"])
        return x + given.get("amount", 1) * detail if name == "unsharp" else detail
    if name == "difference_of_gaussians":
        return step("gaussian", sigma=given["low_sigma"]) - step(
            "gaussian", sigma=given["high_sigma"]
        )
    if name == "std":
        return np.sqrt(np.ma.masked_invalid(gathered(_footprint(x, along, **given))).var(-1).data)
    if name == "bilateral":
        return bilateral(np.where(valid, x, np.nan), along, **given, **edge, add=np.nansum)
    if name in ("linear", "clip", "threshold"):
        return STEPS[name](x, along, **given)
    return weighted(name, np.min(given.get("weights", 0)) < 0, **given)


def _largest(values):
    return np.abs(values[np.isfinite(values)]).max(initial=0)


def _gain(name, given):
    """How much a step can amplify the errors of those before it."""
    if "weights" in given:
        return np.abs(given["weights"]).sum()
    if name == "gaussian" and np.any(given.get("order", 0)):
        return 8.0
    if name == "sobel":
        return 64.0
    plain = name in ("gaussian", "uniform", "linear", "clip") or name in RANK_STEPS
    return abs(given.get("scale", 1.0)) if plain and "tophat" not in name else 12.0


def reference(image, steps, axes, valid=None):
    """The float64 result of `{name: {parameter: value}}` steps, and the error that is allowed."""
    return _reference(image, steps, axes, valid)[:2]


def _reference(image, steps, axes, valid):
    """Also gives which pixels of the result are valid. The others are 0."""
    values, allowed = image.astype(np.float64), 0.0
    values = values if valid is None else np.where(valid, values, 0)
    for step in steps:
        ((name, given),) = step.items()
        given = dict(given)
        letters = given.pop("along", "zyx")
        channels = given.pop("channels", None)
        along = [axis for axis, letter in enumerate(axes) if letter in letters]
        with np.errstate(all="ignore"):
            if valid is None:
                result = STEPS[name](values, along, **given)
            else:
                result = np.where(valid, _with_holes(name, values, valid, along, **given), 0)
        if channels is not None:
            chosen = np.isin(np.indices(values.shape, sparse=True)[axes.index("c")], channels)
            result = np.where(chosen, result, values)
        allowed *= max(_gain(name, given), channels is not None)
        if name not in RANK_STEPS or "tophat" in name:
            allowed += TOLERANCE * max(_largest(values), _largest(result))
        elif valid is not None and name in ("median", "percentile"):  # the mean of two
            allowed += _largest(values) * (2.0**-51 if image.itemsize == 8 else 2.0**-23)
        if valid is not None and _is_derivative(name, given):
            valid = valid & ~np.isnan(result)
            result = np.where(valid, result, 0)
        values = result
    return values, allowed, valid


def assert_right(result, image, steps, axes, valid=None, mark=None):
    """`result` is the reference, within the tolerance and then rounded to its dtype.

    Where the image is not `valid` it holds `mark`, if there is one, and nowhere else.
    """
    exact, allowed, valid = _reference(image, steps, axes, valid)
    assert result.shape == exact.shape
    if mark is not None:
        np.testing.assert_array_equal(np.isnan(result) if mark != mark else result == mark, ~valid)
    if valid is not None:
        result = np.where(valid, result, 0)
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
    if mark is not None and result.dtype.kind != "f":
        wrong &= ~((low <= mark) & (mark <= high) & (abs(result.astype(float) - mark) == 1))
    elif mark is not None:
        wrong &= ~((low <= mark) & (mark <= high) & (np.nextafter(result, mark) == mark))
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
