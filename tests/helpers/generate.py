"""Seeded random images, steps and stores."""

import numpy as np
import pytest
import zarr
from reference import MODES, RANK_STEPS, STEPS


def image(shape, dtype="float32", seed=0):
    """Return noise over the whole range of an integer dtype, or around zero for a float."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return (100 * rng.standard_normal(shape)).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def with_specials(values, seed=0):
    """Return a copy with a few NaN and infinities, one of them in a corner."""
    values = values.copy()
    spots = np.random.default_rng(seed).integers(0, values.size, 3)
    values.flat[[*spots, 0]] = [np.nan, np.inf, -np.inf, np.nan]
    return values


def holed(shape, dtype="float32", nodata=-9999, seed=0):
    """Return an image with nodata pixels, and the mask of its valid ones.

    It has scattered holes, a large hole around one valid pixel, and a part with no holes.
    """
    values, rng = image(shape, dtype, seed), np.random.default_rng(seed)
    holes = rng.random(shape) < 0.15
    holes[tuple(slice(n // 2) for n in shape)] = True
    holes[tuple(n // 4 for n in shape)] = False
    holes[..., 2 * shape[-1] // 3 :] = False
    values[holes] = nodata
    return values, (values != nodata) & (values == values)


def mask(shape, seed=0, zeros=0.0):
    """Return the weights of a kernel, of which about the share `zeros` are zero."""
    rng = np.random.default_rng(seed)
    weights = rng.uniform(-0.5, 1, shape) * (rng.random(shape) >= zeros)
    return weights / max(np.abs(weights).sum(), 1e-9)


def axes_and_shape(rng):
    axes = str(rng.choice(["x", "yx", "yx", "yxc", "cyx", "zyx", "zyx", "zcyx", "tzyxc"]))
    longest = {1: 300, 2: 70, 3: 24}.get(len(axes), 10)
    return axes, tuple(int(rng.integers(1, 5 if a in "ct" else longest)) for a in axes)


def step(rng, axes, shape):
    """Return a random step for a chain."""
    left_out = "threshold", "majority", "rolling_ball"
    name = str(rng.choice([name for name in STEPS if name not in left_out]))
    given = {}
    along = [letter for letter in axes if letter in "zyx"]
    if name not in ("linear", "clip"):
        given["mode"] = str(rng.choice(MODES))
        if given["mode"] == "constant":
            given["cval"] = float(rng.choice([0, 0, 7.5, -30]))
        if rng.random() < 0.3:
            along = [letter for letter in axes if rng.random() < 0.6] or along
            given["along"] = "".join(along)
    if "c" in axes and "c" not in along and rng.random() < 0.3:
        given["channels"] = rng.integers(0, shape[axes.index("c")], 2).tolist()

    def each(options):
        return rng.choice(options, len(along)).tolist()

    if name == "gaussian":
        given["sigma"] = each([0, 0.6, 1, 1.7, 3])
        if rng.random() < 0.3:
            given["order"] = each([0, 0, 1, 2])
    elif name == "bilateral":
        given |= {"sigma": each([0, 0.3] if len(along) > 2 else [0, 0.6, 1]), "sigma_range": 60.0}
    elif name.startswith("gaussian_") or name in ("unsharp", "subtract_background"):
        given["sigma"] = each([0.6, 1, 1.7])
    elif name == "difference_of_gaussians":
        given |= {"low_sigma": each([0, 0.6, 1]), "high_sigma": each([1, 2])}
    elif name == "sobel" and rng.random() < 0.5:
        given["axis"] = axes.index(rng.choice(along))
    elif name in ("sobel", "laplace"):
        pass
    elif name == "clip":
        given |= {"min": -20.5, "max": 100}
    elif name in RANK_STEPS or name == "std":
        lengths = each({1: [1, 2, 5, 40], 2: [1, 2, 3, 4, 5, 17]}.get(len(along), [1, 2, 3]))
        footprint = rng.random(lengths) < 0.6
        use_footprint = name != "std" and footprint.any() and rng.random() < 0.4
        given |= {"footprint": footprint} if use_footprint else {"size": lengths}
        if name == "percentile":
            given["q"] = int(rng.choice([0, 10, 75, -30, 100]))
    elif name == "uniform":
        given["size"] = each([1, 2, 3, 4, 7, 12])
    elif name == "linear":
        given |= {"scale": rng.uniform(-2, 2), "offset": rng.uniform(-50, 50)}
    else:
        lengths = each([1, 2, 3, 4, 5] if len(along) < 4 else [1, 2, 3])
        given["weights"] = mask(lengths, rng.integers(1000), zeros=rng.choice([0, 0.4]))
        given["origin"] = [int(rng.integers(-(n // 2), (n - 1) // 2 + 1)) for n in lengths]
    return {name: given}


def tile(rng, shape):
    """Return a tile shape that cuts up to three axes into up to four pieces."""
    cut = rng.permutation(len(shape))[:3]
    return tuple(
        -(-n // int(rng.integers(1, 5))) if axis in cut else n for axis, n in enumerate(shape)
    )


def store(path, values, **layout):
    layout.setdefault("chunks", tuple(max(1, n // 2) for n in values.shape))
    zarr.create_array(path, data=values, **layout)
    return path


def load(path):
    return zarr.open_array(path, mode="r")[...]


def snapshot(folder):
    """Return every path under `folder`, with its bytes if it is a file."""
    return {p: p.read_bytes() if p.is_file() else None for p in sorted(folder.rglob("*"))}


def stopped(image, output, share, **options):
    """Save, and press Ctrl-C once that share of the pixels is done."""

    def progress(done, total):
        if done >= share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        image.save(output, progress=progress, **options)


def seeds(count, quick):
    """Return `count` seeds, all but the first `quick` of them marked slow."""
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, count))]


def seeds_by_device(count, quick, on_gpu):
    """Like `seeds`, each with a device. A GPU that many tests share is slow, so it gets fewer."""
    slow = [pytest.param("cpu", n, marks=pytest.mark.slow) for n in range(quick, count)]
    gpu = [pytest.param("gpu", n, marks=pytest.mark.gpu) for n in range(on_gpu)]
    return [*(("cpu", n) for n in range(quick)), *slow, *gpu]
