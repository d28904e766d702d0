"""Ridge filters in float64, from SciPy's Gaussian derivatives and LAPACK's eigenvalues."""

import itertools

import numpy as np
from reference import gaussian

# Of the largest pixel. The formulas have steps and square roots, so the tolerance applies to the
# eigenvalues and not to the result.
TOLERANCE = {"float32": 1e-6, "float64": 1e-13}


def eigenvalues(image, sigma, modes="reflect", cval=0.0):
    """Of the Hessian times sigma squared, along a last axis. They are NaN if it is not finite."""
    image, ndim = image.astype(float), image.ndim
    sigmas, modes = np.broadcast_to(sigma, ndim), np.broadcast_to(modes, ndim)
    hessian = np.empty((*image.shape, ndim, ndim))
    for i, j in itertools.combinations_with_replacement(range(ndim), 2):
        entry = image
        for axis in range(ndim):
            order = (axis == i) + (axis == j)
            entry = gaussian(entry, [axis], sigmas[axis], order, mode=modes[axis], cval=cval)
        hessian[..., i, j] = hessian[..., j, i] = entry * sigmas[i] * sigmas[j]
    is_finite = np.isfinite(hessian).all((-1, -2))
    values = np.full(hessian.shape[:-1], np.nan)
    values[is_finite] = np.linalg.eigvalsh(hessian[is_finite])
    return values


def sato(values):
    """For dark ridges, as is `frangi`."""
    across = np.sort(values)[..., 1:].clip(0)
    return across.prod(-1) ** (1 / across.shape[-1])


def frangi(values, gamma, alpha=0.5, beta=0.5):
    least, *across = np.moveaxis(np.take_along_axis(values, abs(values).argsort(), -1), -1, 0)
    with np.errstate(all="ignore"):
        result = 1 - np.exp(-(values**2).sum(-1) / (2 * gamma**2))
        result *= np.exp(-(least**2) / (across[0] * across[-1]) / (2 * beta**2))
        if len(across) == 2:
            result *= 1 - np.exp(-((across[0] / across[1]) ** 2) / (2 * alpha**2))
    return np.where(np.minimum(across[0], across[-1]) <= 0, 0, result)


def assert_ridges(found, image, kind, sigmas, black_ridges=False, modes="reflect", cval=0, **given):
    """Each pixel must be the formula's value for eigenvalues that are within the tolerance."""
    each = [eigenvalues(image, s, modes, cval) * (1 if black_ridges else -1) for s in sigmas]
    if kind == "frangi" and "gamma" not in given:
        given["gamma"] = np.nanmax(np.linalg.norm(each[0], axis=-1), initial=0) / 2 or 1
    largest = max(abs(image.astype(float)).max(where=np.isfinite(image), initial=0), abs(cval))
    error, formula = TOLERANCE[found.dtype.name] * largest, {"sato": sato, "frangi": frangi}[kind]
    shifts = [0, *(error * np.array(s) for s in itertools.product((-1, 1), repeat=image.ndim))]
    tries = np.array([[formula(values + shift, **given) for shift in shifts] for values in each])
    low, high = tries.min(1).max(0), tries.max(1).max(0)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(low))
    slack = 1e-5 * np.nanmax(high, initial=0) if kind == "frangi" else 0
    assert not ((found < low - slack) | (found > high + slack)).any()
