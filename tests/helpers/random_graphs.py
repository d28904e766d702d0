"""Seeded graphs of every kind of op, each with its result on the whole image in float64."""

import dask.array as da
import generate
import numpy as np
import ridge_reference
from reference import MODES, reference
from scipy import ndimage
from skimage import measure, transform

import pipeline as pl
from pipeline import graph

KINDS = "store", "store", "numpy", "dask"


def random_graph(rng, folder, kinds=KINDS):
    """Return an `Image` and its expected pixels. Its inputs are of these `kinds`."""
    axes = str(rng.choice(["yx", "zyx", "zyx", "cyx", "tzyx"]))
    longest = 40 if len(axes) < 4 else 16
    shape = tuple(int(rng.integers(2, 4) if a in "ct" else rng.integers(12, longest)) for a in axes)

    def source(shape, axes):
        return _source(rng, folder, shape, axes, rng.choice(kinds))

    made = [source(shape, axes)]
    ways = [_step, _step, _crop, _bin, _join, _join, _normalize, _project, _resample, _affine]
    for _ in range(rng.integers(2, 7)):
        made.append(rng.choice([*ways, _stack, _ridges])(rng, source, made))
    return made[-1]


def _source(rng, folder, shape, axes, kind):
    """In a store of which a part is absent, in memory, or in a Dask array."""
    values = rng.random(shape)
    values[tuple(slice(rng.integers(n + 1)) for n in shape)] = 0
    chunks = tuple(int(rng.integers(n // 5 + 1, n // 2 + 2)) for n in shape)
    source = da.from_array(values, chunks) if kind == "dask" else values
    if kind == "store":
        source = generate.store(folder / f"{rng.integers(10**9)}.zarr", values, chunks=chunks)
    return pl.open(source, axes=axes), values


def _space(image):
    return [axis for axis, letter in enumerate(image.axes) if letter in "zyx"]


def _step(rng, source, made):
    image, values = made[-1]
    along = image.axes.replace("c", "")[-3:] or "c"
    given = {"size": int(rng.choice([2, 3, 5])), "mode": str(rng.choice([*MODES, "wrap"]))}
    step = {str(rng.choice(["uniform", "maximum"])): given | {"along": along}}
    return image.apply(step), reference(values, [step], image.axes)[0]


def _crop(rng, source, made):
    image, values = made[-1]
    index = []
    for length in values.shape:
        low, high = rng.integers(length // 3 + 1), length - rng.integers(length // 3 + 1)
        step = int(rng.choice([1, 1, 1, 1, 2, 3, -1, -2]))
        index.append(slice(low, high, step) if step > 0 else slice(high - 1, None, step))
    if values.ndim > 2 and rng.random() < 0.5:
        index[0] = int(rng.integers(len(values)))
    return image[*index], values[*index]


def _bin(rng, source, made):
    image, values = made[-1]
    factors = [int(rng.integers(1, 4)) if a in _space(image) else 1 for a in range(values.ndim)]
    method = str(rng.choice(["mean", "sum", "max", "min", "median"]))
    expected = measure.block_reduce(values, (*factors,), getattr(np, f"nan{method}"), cval=np.nan)
    return image.bin([factors[axis] for axis in _space(image)], method), expected


def _project(rng, source, made):
    """The projection itself, or the image less its projection."""
    image, values = made[-1]
    axis, method = int(rng.integers(values.ndim)), rng.choice(["max", "sum", "mean", "median"])
    expected = getattr(np, method)(values, axis)
    if _space(image) == [axis]:
        return made[-1]
    projected = image.project(str(method), image.axes[axis])
    if values.ndim == 2 or rng.random() < 0.4:
        return image - projected, values - np.expand_dims(expected, axis)
    return projected, expected


def _resample(rng, source, made):
    image, values = made[-1]
    space, order = _space(image), int(rng.choice([1, 1, 3]))
    factors = [rng.choice([0.4, 1, 1.7]) if a in space else 1 for a in range(values.ndim)]
    if min(values.shape[axis] for axis in space) < 6:
        return made[-1]
    expected = transform.rescale(values, factors, order, anti_aliasing=True, clip=False)
    return image.resample(factor=[factors[axis] for axis in space], order=order), expected


def _affine(rng, source, made):
    image, values = made[-1]
    space, order = _space(image), int(rng.choice([0, 1, 1, 3]))
    matrix, offset, shape = np.eye(values.ndim), np.zeros(values.ndim), np.array(values.shape)
    matrix[np.ix_(space, space)] += rng.uniform(-0.4, 0.4, (len(space),) * 2)
    offset[space], shape[space] = rng.uniform(-4, 4, len(space)), rng.integers(10, 24, len(space))
    given = matrix[np.ix_(space, space)], offset[space], shape[space]
    along = "".join(image.axes[axis] for axis in space)
    expected = ndimage.affine_transform(values, matrix, offset, shape, order=order)
    return image.affine(*given, order=order, along=along), expected


def _join(rng, source, made):
    """With an earlier node, with the same node shifted, or with a branch from a new source."""
    (image, values), kind = made[-1], rng.choice(["earlier", "shifted", "new", "frame"])
    alike = [each for each in made[:-1] if each[1].shape == values.shape]
    if kind == "earlier" and alike and alike[-1][0].axes == image.axes:
        other, others = alike[-1]
    elif kind == "shifted" and values.shape[-1] > 6:
        other, others = image[..., 3:], values[..., 3:]
        image, values = image[..., :-3], values[..., :-3]
    else:
        first = rng.integers(values.ndim) if kind == "frame" else 0
        other, others = _step(rng, source, [source(values.shape[first:], image.axes[first:])])
    return np.maximum(image * 2, other) - other / 3, np.maximum(values * 2, others) - others / 3


def _stack(rng, source, made):
    (image, values), (other, others) = made[-1], _step(rng, source, made)
    if values.size > 8000:
        return made[-1]
    if "t" in image.axes:
        return pl.stack([image, other], "t"), np.concatenate([values, others])
    return pl.stack([other, image], "t"), np.stack([others, values])


def _normalize(rng, source, made):
    image, values = made[-1]
    pooled = tuple(axis for axis, letter in enumerate(image.axes) if letter not in "ct")
    low, high = np.percentile(values, [5, 90], pooled, keepdims=True)
    if (high - low).min() < 1e-3:
        return made[-1]
    return image.normalize(5, 90), (values - low) / (high - low)


def _ridges(rng, source, made):
    """Frangi's filter of each plane, whose gamma is a statistic of an image that it derives."""
    image, values = made[-1]
    if _space(image)[-2:] != [values.ndim - 2, values.ndim - 1] or np.ptp(values) < 1e-3:
        return made[-1]
    mode, planes = str(rng.choice(["mirror", "wrap"])), values.reshape(-1, *values.shape[-2:])
    curvatures = -np.array([ridge_reference.eigenvalues(each, 1, mode) for each in planes])
    gamma = np.linalg.norm(curvatures, axis=-1).max() / 2
    expected = ridge_reference.frangi(curvatures, gamma).reshape(values.shape)
    return image.frangi(1, along=image.axes[-2:], mode=mode, per="none"), expected


def is_lazy(image):
    """Whether any source is a Dask array."""
    return any(source.blocks for source in graph.inputs(image._node))
