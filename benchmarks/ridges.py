"""Time `sato` and `frangi` beside cuCIM on a GPU, or beside scikit-image on the CPU.

    python benchmarks/ridges.py [--cpu]

Each side gives a whole result, and finds Frangi's gamma itself. The peers take the Hessian from two
first derivatives, so our pixels are checked against Gaussian derivatives in float64 instead.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable
from types import ModuleType

import numpy as np
from harness import Array, Table, gpu_milliseconds

import pipeline as pl

FILTERS = ("sato", (2,)), ("frangi", (1, 2, 4))
GPU_SHAPES = (256, 1024, 1024), (8192, 8192)
CPU_SHAPES = (48, 192, 192), (1536, 1536)
SLAB = 2**25  # pixels that are checked at a time
ERROR = 1e-6  # of the largest pixel; what each eigenvalue may be off by


def tubes(xp: ModuleType, shape: tuple[int, ...]) -> Array:
    """Wavy tubes along x with shot noise, as 12-bit counts."""
    *others, x = xp.ix_(*(xp.arange(length, dtype="float32") for length in shape))
    mean = xp.float32(3000)
    for axis, across in enumerate(others):
        mean = mean * xp.cos(across / 7 + xp.sin(x / (31 + 12 * axis))) ** 8
    noise = xp.random.default_rng(0).standard_normal(shape, dtype="float32")
    return (mean + 100 + xp.sqrt(mean + 100) * noise).clip(0, 4095).astype("uint16")


def curvatures(xp: ModuleType, ndimage: ModuleType, image: Array, sigma: float) -> list[Array]:
    """The eigenvalues of minus the Hessian times sigma squared, in descending order."""
    axes, h = range(image.ndim), {}
    for i, j in itertools.combinations_with_replacement(axes, 2):
        order = [(axis == i) + (axis == j) for axis in axes]
        h[i, j] = ndimage.gaussian_filter(image, sigma, order) * -(sigma**2)
    mean = sum(h[i, i] for i in axes) / image.ndim
    h |= {(i, i): h[i, i] - mean for i in axes}
    squares = sum(entry**2 * (1 + (i != j)) for (i, j), entry in h.items())
    if image.ndim == 2:
        return [mean + xp.sqrt(squares / 2), mean - xp.sqrt(squares / 2)]
    a, b, c, d, e, f = h.values()
    determinant = a * (d * f - e * e) - b * (b * f - e * c) + c * (b * e - d * c)
    spread = xp.sqrt(squares / 6)
    angle = xp.arccos((determinant / (2 * spread**3 + 1e-300)).clip(-1, 1)) / 3
    return [mean + 2 * spread * xp.cos(angle - turn * 2 * np.pi / 3) for turn in range(3)]


def response(xp: ModuleType, kind: str, values: list[Array], gamma: float) -> Array:
    high, middle, low = values[0].clip(1e-100), values[-2].clip(1e-100), values[-1]
    if kind == "sato":
        return xp.sqrt(high * middle)
    result = (1 - xp.exp(-sum(v**2 for v in values) / (2 * gamma**2))) * (middle + low > 0)
    result *= xp.exp(-2 * low**2 / (high * middle))
    return result if len(values) == 2 else result * (1 - xp.exp(-2 * (middle / high) ** 2))


def check(
    xp: ModuleType, ndimage: ModuleType, kind: str, sigmas: tuple[int, ...], image: Array
) -> None:
    """A pixel must be the formula's value for eigenvalues that are off by `ERROR` at most."""
    found, error = pl.apply(image, {kind: {"sigmas": sigmas}}), ERROR * float(image.max())
    step = max(SLAB // image[0].size, 1)
    starts = range(0, len(image), step)

    def of_slab(start: int, sigma: int) -> list[Array]:
        first = max(start - 4 * sigma, 0)
        around = image[first : start + step + 4 * sigma].astype("float64")
        return [each[start - first :][:step] for each in curvatures(xp, ndimage, around, sigma)]

    norms = (float(sum(v**2 for v in of_slab(start, sigmas[0])).max()) ** 0.5 for start in starts)
    gamma = max(norms) / 2 if kind == "frangi" else 1
    for start in starts:
        own, scales = found[start : start + step], [of_slab(start, sigma) for sigma in sigmas]
        expected = xp.stack([response(xp, kind, values, gamma) for values in scales]).max(0)
        slack = 1e-5 * float(expected.max())
        doubtful = ~(abs(own - expected) <= slack)  # where a formula is steep, or has a step
        if not doubtful.any():
            continue
        own, scales = own[doubtful], [[v[doubtful] for v in values] for values in scales]
        signs = list(itertools.product((-error, error), repeat=image.ndim))
        moved = ([v + by for v, by in zip(each, s, strict=True)] for each in scales for s in signs)
        tries = xp.stack([response(xp, kind, values, gamma) for values in moved])
        tries = tries.reshape(len(scales), len(signs), -1)
        if not ((own >= tries.min(1).max(0) - slack) & (own <= tries.max((0, 1)) + slack)).all():
            raise SystemExit(f"{kind}: pixels are wrong in the slab at {start}")


def cpu_milliseconds(function: Callable[[], object]) -> float:
    """The time of all threads together, since the peer uses only one."""
    started = time.process_time()
    function()
    return 1e3 * (time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu", action="store_true", help="compare with scikit-image on the CPU")
    timed: Callable[[Callable[[], object]], float]
    if parser.parse_args().cpu:
        from scipy import ndimage
        from skimage import filters

        xp, shapes, timed, peer = np, CPU_SHAPES, cpu_milliseconds, "scikit-image"
    else:
        import cupy
        from cucim.skimage import filters
        from cupyx.scipy import ndimage

        xp, shapes, timed, peer = cupy, GPU_SHAPES, gpu_milliseconds, "cuCIM"
        print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "\n")
    with Table("Filter", "Sigmas", "Shape", "Ours, ms", f"{peer}, ms", "Times faster") as table:
        for shape, (kind, sigmas) in itertools.product(shapes, FILTERS):
            with table.row(kind, ", ".join(map(str, sigmas)), "x".join(map(str, shape))) as cells:
                image = tubes(xp, shape)
                check(xp, ndimage, kind, sigmas, image)
                own = timed(functools.partial(pl.apply, image, {kind: {"sigmas": sigmas}}))
                floats = image.astype("float32")  # from integers, the peers would take float64
                call = functools.partial(getattr(filters, kind), floats, sigmas, black_ridges=False)
                theirs = timed(call)
                cells += [f"{own:.2f}", f"{theirs:.1f}", f"{theirs / own:.1f}"]


if __name__ == "__main__":
    main()
