"""Run a ridge filter on a GPU, slab by slab and scale by scale, with ridges.cu."""

import functools
import math

import numpy as np

from pipeline.backends.cuda.kernel import Kernel, Types, by_value
from pipeline.backends.cuda.separable import COLUMN_THREADS, GROUP, column_launch, plane_launch
from pipeline.backends.padding import scalar
from pipeline.backends.ridges import ROOT_GUESS, Response, RidgeFilter
from pipeline.backends.stacks import Stack
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import round_up, shape_of, slices, within

_THREADS = 128
_RUN = 96
_BLOCKS = 4


def run(ridges: RidgeFilter, stack: Stack, gammas: Array) -> Array:
    import cupy

    from pipeline.backends.cuda.launch import start

    pixels, work = cupy.ascontiguousarray(stack.pixels), ridges.dtype
    result = cupy.empty(shape_of(stack.want), work)
    gammas, area = cupy.asarray(gammas.astype(work)), math.prod(pixels.shape[-2:])
    for number, scale in enumerate(ridges.scales):
        total, ndim = scale.sum_dtype(work), len(scale.taps)
        weights = [cupy.asarray(_table(each, total)) for each in scale.weights]
        numbers = by_value([*scale.factors(ridges.is_dark), *ridges.rates], work)
        cval = scalar(stack.cval, total)
        for box in stack.slabs():
            *before, y, x = stack.lines(scale.taps, box)
            values, images = pixels[slices(box[:1])], len(box[0])
            depth = math.prod(z.out for z in before)
            size = np.int64(images * depth * area)
            for z in before:
                kernel = depth_kernel(values.dtype, total)
                launch = column_launch(kernel, images, z, area, size, cval, weights[0])
                values = start(launch, values, (3, int(size)))
            kernel = plane_kernel(ridges.response, ndim, values.dtype, total, work)
            own = size, np.uint32(depth), cval, numbers, np.int32(number == 0)
            arrays = *weights[-2:], gammas[slices(box[:1])], result[slices(within(box, stack.want))]
            start(plane_launch(kernel, images * depth, y, x, *own), values, (0,), more=arrays)
    return result


def _table(weights: Array, dtype: DType) -> Array:
    """Pad the rows of weights as `weights_pitch` in the kernel describes."""
    taps = weights.shape[1]
    table = np.zeros((3, GROUP + round_up(taps - 1, GROUP)), dtype)
    table[:, GROUP - 1 : GROUP - 1 + taps] = weights
    return table


_GUESS = "ROOT_GUESS", ",".join(map(str, ROOT_GUESS))


@functools.cache
def depth_kernel(source: DType, total: DType) -> Kernel:
    types = Types(source, total, total, total, total)
    return Kernel("ridges", "depth", types, COLUMN_THREADS, (("TASK_DEPTH", 1), _GUESS))


@functools.cache
def plane_kernel(response: Response, ndim: int, source: DType, total: DType, work: DType) -> Kernel:
    defines = (
        ("TASK_PLANE", 1),
        ("NDIM", ndim),
        ("RESPONSE", response.upper()),
        ("RUN", _RUN),
        ("BLOCKS", _BLOCKS * 4 // total.itemsize),
        _GUESS,
    )
    types = Types(source, total, work, work, work)
    return Kernel("ridges", f"{response}_{ndim}d", types, _THREADS, defines)
