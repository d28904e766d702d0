"""The filters that are timed, each with its equivalent in scipy.ndimage's terms."""

from functools import partial
from types import ModuleType

import numpy as np
from harness import Array, Workload

PLANE = (16384, 16384)
VOLUME = (256, 1024, 1024)


def _axes(shape: tuple[int, ...]) -> str:
    return "yxc" if shape[2:] == (3,) else "zyx"[-len(shape) :]


def _label(shape: tuple[int, ...], dtype: str) -> str:
    return f"{dtype} {'RGB' if 'c' in _axes(shape) else f'{len(shape)}-D'}"


def _each(shape: tuple[int, ...], value: float, neutral: int) -> tuple[float, ...]:
    return tuple(neutral if letter == "c" else value for letter in _axes(shape))


def _space(shape: tuple[int, ...]) -> int:
    return len(_axes(shape).replace("c", ""))


def gaussian(shape: tuple[int, ...], dtype: str, sigma: float) -> Workload:
    return Workload(
        f"{_label(shape, dtype)} Gaussian, sigma {sigma:g}",
        shape,
        _axes(shape),
        dtype,
        {"gaussian": {"sigma": sigma}},
        lambda library, image: library.gaussian_filter(image, _each(shape, sigma, 0)),
        multiply_adds=_space(shape) * (2 * int(4 * sigma + 0.5) + 1),
    )


def dense(shape: tuple[int, ...], dtype: str, size: int) -> Workload:
    """Random weights, so that no library can take the mask apart."""
    weights = np.random.default_rng(0).random((size,) * _space(shape))
    weights /= weights.sum()

    def peer(library: ModuleType, image: Array) -> Array:
        mask = weights.reshape([int(n) for n in _each(shape, size, 1)])
        mask = mask.astype(np.promote_types(image.dtype, "float32"))
        return library.correlate(image, np.asarray(mask, like=image))

    name = f"{_label(shape, dtype)} dense {'x'.join(map(str, weights.shape))}"
    step = {"correlate": {"weights": weights}}
    return Workload(name, shape, _axes(shape), dtype, step, peer, weights.size)


def _exact(name: str, function: str, shape: tuple[int, ...], dtype: str, size: int) -> Workload:
    return Workload(
        f"{_label(shape, dtype)} {name.replace('_', ' ')} {'x'.join([str(size)] * _space(shape))}",
        shape,
        _axes(shape),
        dtype,
        {name: {"size": size}},
        lambda library, image: getattr(library, function)(image, size=_each(shape, size, 1)),
        exact=True,
    )


median = partial(_exact, "median", "median_filter")
white_tophat = partial(_exact, "white_tophat", "white_tophat")


def gaussian_laplace(shape: tuple[int, ...], dtype: str, sigma: float) -> Workload:
    lines = {2: 4, 3: 7}[len(shape)]  # the fewest that it can be written in
    return Workload(
        f"{_label(shape, dtype)} Gaussian Laplace, sigma {sigma:g}",
        shape,
        _axes(shape),
        dtype,
        {"gaussian_laplace": {"sigma": sigma}},
        lambda library, image: library.gaussian_laplace(image, sigma),
        multiply_adds=lines * (2 * int(4 * sigma + 0.5) + 1),
    )


HEADLINE = [
    dense((*PLANE, 3), "uint8", 5),
    gaussian(PLANE, "float32", 2),
    gaussian(PLANE, "float32", 8),
    gaussian(VOLUME, "uint16", 2),
    dense(PLANE, "float32", 15),
    median(PLANE, "uint16", 3),
    median(PLANE, "uint16", 5),
    median(VOLUME, "uint16", 3),
    white_tophat(PLANE, "uint16", 31),
    gaussian_laplace(VOLUME, "float32", 2),
]
