"""The right answers: SciPy in float64 on the whole image. Shares no code with the package."""

import math
from fractions import Fraction

import numpy as np
from scipy import ndimage

MODES = ("reflect", "mirror", "nearest", "constant", "wrap")
INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
DTYPES = (*INTEGERS, "float16", "float32", "float64")
TOLERANCE = 1e-5

_NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


def _along(axis, mode="reflect", cval=0.0):
    """The edge of one axis. Here and below, `mode` is one mode or a dict of them by axis index."""
    return {"mode": mode.get(axis, "reflect") if isinstance(mode, dict) else mode, "cval": cval}


def _pad(image, widths, mode, cval):
    for axis, pair in enumerate(widths):
        own = [pair if other == axis else (0, 0) for other in range(image.ndim)]
        if (name := _along(axis, mode)["mode"]) == "constant":
            image = np.pad(image, own, constant_values=cval)
        else:
            image = np.pad(image, own, mode=_NUMPY_MODES[name])
    return image


def _padded(function, image, reach, mode, cval):
    """SciPy's own N-d edge handling goes wrong for windows much longer than an axis."""
    padded = _pad(image, [(r, r) for r in reach], mode, cval)
    inner = tuple(slice(r, r + n) for r, n in zip(reach, image.shape, strict=True))
    return function(padded)[inner]


def _each(value, along):
    return list(value) if isinstance(value, list | tuple) else [value] * len(along)


def _corrected(sigma, order, radius):
    """A Gaussian times the polynomial that gives it the moments of an exact derivative."""
    radius = max(radius, math.ceil(order / 2))
    k, powers = np.arange(-radius, radius + 1.0), np.arange(order % 2, order + 1, 2)
    terms = k ** powers[:, None]
    bell = np.exp(-0.5 * (k / sigma) ** 2) if 2 * radius > order + 1 else np.ones(len(k))
    moments = math.factorial(order) * (powers == order)
    return np.linalg.solve((terms * bell) @ terms.T, moments) @ terms * bell


def gaussian(image, along, sigma, order=0, truncate=4.0, corrected=False, radius=None, **edge):
    each = (_each(value, along) for value in (sigma, order, radius))
    for axis, s, n, r in zip(along, *each, strict=True):
        r = int(truncate * s + 0.5) if r is None else r
        if s and n and (corrected or s < 0.8):
            image = ndimage.correlate1d(image, _corrected(s, n, r), axis, **_along(axis, **edge))
        elif s:
            image = ndimage.gaussian_filter1d(image, s, axis, n, radius=r, **_along(axis, **edge))
    return image


def _each_derivative(image, along, order, **given):
    orders = (order * np.eye(len(along), dtype=int)).tolist()
    return [gaussian(image, along, order=each, **given) for each in orders]


def gaussian_laplace(image, along, sigma, **given):
    if np.min(sigma) >= 0.8 and not isinstance(given.get("mode"), dict):
        return _by_space(ndimage.gaussian_laplace)(image, along, sigma=sigma, **given)
    return sum(
        _each_derivative(image, along, 2, sigma=sigma, corrected=np.min(sigma) < 0.8, **given)
    )


def gaussian_gradient_magnitude(image, along, sigma, **given):
    if np.min(sigma) >= 0.8 and not isinstance(given.get("mode"), dict):
        return _by_space(ndimage.gaussian_gradient_magnitude)(image, along, sigma=sigma, **given)
    return np.sqrt(sum(d**2 for d in _each_derivative(image, along, 1, sigma=sigma, **given)))


def uniform(image, along, size, origin=0, **edge):
    # Not uniform_filter: its running sum carries a NaN to the end of the row.
    for axis, n, at in zip(along, _each(size, along), _each(origin, along), strict=True):
        image = ndimage.correlate1d(
            image, np.full(n, 1 / n), axis, origin=at, **_along(axis, **edge)
        )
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


def _squares(radius, along):
    """The squared distances from the middle of a ball's bounding box, as exact shares of 1."""
    radii = [Fraction(str(r)) for r in _each(radius, along)]
    lines = [[k * k / (r * r or 1) for k in range(-int(r), int(r) + 1)] for r in radii]
    return sum(np.meshgrid(*lines, indexing="ij", sparse=True))


def _footprint(image, along, size=None, footprint=None, radius=None, origin=0, structure=None):
    if radius is not None:
        window = _squares(radius, along) <= 1
    elif footprint is not None:
        window = np.asarray(footprint) != 0
    else:
        window = np.ones(np.shape(structure) if size is None else _each(size, along), bool)
    # Empty rows on one side move the middle to the origin.
    window = np.pad(window, [(max(-2 * at, 0), max(2 * at, 0)) for at in _each(origin, along)])
    return window.reshape(
        [window.shape[along.index(a)] if a in along else 1 for a in range(image.ndim)]
    )


def windows(image, window, mode="reflect", cval=0.0, mirrored=False):
    """Every pixel's window, along a new last axis. It keeps the dtype if that can hold `cval`."""
    widths = [(n // 2, (n - 1) // 2) for n in window.shape]
    if mirrored:
        window, widths = np.flip(window), [pair[::-1] for pair in widths]
    if "constant" in (mode.values() if isinstance(mode, dict) else [mode]):
        with np.errstate(all="ignore"):
            fits = np.float64(cval).astype(image.dtype) == cval
        image = image if fits else image.astype(float)
    padded = _pad(image, widths, mode, cval)
    return np.lib.stride_tricks.sliding_window_view(padded, window.shape)[..., window]


def _sorted(image, along, mirrored=False, mode="reflect", cval=0.0, **given):
    """Every pixel's window in order. A structure is subtracted, or added if it is mirrored."""
    values = windows(image, _footprint(image, along, **given), mode, cval, mirrored)
    if "structure" in given:
        chosen = _footprint(image, along, **given | {"origin": 0}).ravel()
        heights = np.ravel(given["structure"])[chosen]
        values = values + (heights[::-1] if mirrored else -heights)
    return np.sort(values, axis=-1)


def _commonest(ordered):
    """The first of the commonest values along the last axis. NaN has no vote."""
    votes = (ordered[..., None] == ordered[..., None, :]).sum(axis=-1)
    return np.take_along_axis(ordered, votes.argmax(axis=-1)[..., None], -1)[..., 0]


def majority(image, along, **given):
    ordered = _sorted(image, along, **given)
    return np.where(np.isnan(ordered[..., -1]), ordered[..., -1], _commonest(ordered))


def _ball(image, along, radius, height=None):
    """The parameters of the erosion that gives the rolling ball's background."""
    radii = [r * (image.shape[a] > 1) for a, r in zip(along, _each(radius, along), strict=True)]
    heights = np.sqrt((1 - _squares(radii, along)).astype(float).clip(0)) - 1
    heights *= max(radii) if height is None else height
    return {"radius": radii, "structure": heights, "mode": "constant", "cval": np.inf}


def rolling_ball(image, along, **given):
    return image - minimum(image, along, **_ball(image, along, **given))


def maximum(image, along, **given):
    return _rank(lambda n, q: -1, mirrored="structure" in given)(image, along, **given)


def _rank(choose, mirrored=False):
    """By sorting each window: SciPy's rank filters mishandle NaN and large integers."""

    def step(image, along, q=None, **given):
        ordered = _sorted(image, along, mirrored, **given)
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
        if isinstance(given.get("mode"), dict):
            given["mode"] = [given["mode"][axis] for axis in along]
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
    "maximum": maximum,
    "opening": opening,
    "closing": closing,
    "white_tophat": lambda image, along, **given: image - opening(image, along, **given),
    "black_tophat": lambda image, along, **given: closing(image, along, **given) - image,
}
STEPS = {
    **RANK_STEPS,
    "majority": majority,
    "rolling_ball": rolling_ball,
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

    def gathered(mirrored=False):
        return _sorted(np.where(valid, x, np.nan), along, mirrored, **given, **edge)

    if name == "rolling_ball":
        return x - _with_holes("minimum", x, valid, along, **_ball(x, along, **given))
    if name == "majority":
        return np.where(np.isnan(commonest := _commonest(gathered())), x, commonest)
    if name in ("median", "percentile", "minimum", "maximum", "dilation"):
        q = {"median": 50, "minimum": 0}.get(name, given.pop("q", 100))
        ordered = gathered(name == "dilation" or (name == "maximum" and "structure" in given))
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
        return np.sqrt(np.ma.masked_invalid(gathered()).var(-1).data)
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
        if isinstance(given.get("mode"), list):
            given["mode"] = dict(zip(along, given["mode"], strict=True))
        with np.errstate(all="ignore"):
            if valid is None:
                result = STEPS[name](values, along, **given)
            else:
                result = np.where(valid, _with_holes(name, values, valid, along, **given), 0)
        if channels is not None:
            chosen = np.isin(np.indices(values.shape, sparse=True)[axes.index("c")], channels)
            result = np.where(chosen, result, values)
        allowed *= max(_gain(name, given), channels is not None)
        if name not in (*RANK_STEPS, "majority") or "tophat" in name or "structure" in given:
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
