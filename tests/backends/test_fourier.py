"""The FFT's layouts and workspace, and its CUDA kernels, which are compiled here with no GPU."""

import tracemalloc

import numpy as np
import pytest
from cuda_compiler import assert_no_spills, compile_for
from deconvolution import assert_close, convolve, gaussian_psf, spots
from marks import slow

import pipeline as pl
from pipeline.backends.fourier import layout
from pipeline.core.geometry import whole


@pytest.mark.parametrize("task", ["GATHER", "MIX", "STORE", "DIVIDE", "MULTIPLY"])
@pytest.mark.parametrize(("work", "card"), [("f4", "sm_90"), slow("f8", "sm_75")])
def test_the_kernels_compile_without_spills(task, work, card):
    from pipeline.backends.cuda import fourier

    source = np.dtype("uint16" if task == "GATHER" else work)
    assert_no_spills(compile_for(fourier.kernel_for(task, source, np.dtype(work)), card))


@pytest.mark.parametrize("seed", range(20))
def test_no_shape_wastes_most_of_its_transforms(seed):
    rng = np.random.default_rng(seed)
    shape, window = (
        tuple(rng.integers(200, 2500, 3).tolist()),
        tuple(rng.integers(9, 64, 3).tolist()),
    )
    found = layout.layout_for(shape, window, "gpu")
    counts = -(-np.array(shape) // found.piece)
    planes = counts[0] * (found.depth + (window[0] - 1) / 2)
    assert 2 * planes * np.prod(counts[1:]) * found.rows * found.columns < 1.8 * np.prod(shape)


def test_a_tail_that_float32_cannot_hold_keeps_the_fast_path(monkeypatch):
    values, psf = spots((20, 30, 30), dtype="float32"), gaussian_psf((11, 31, 31), (2, 1, 1))
    assert 0 < psf.min() < 1e-50
    monkeypatch.delattr("pipeline.backends.spectral._carefully")
    found = pl.open(values).convolve(psf / psf.sum()).compute(device="cpu")
    assert_close(found, convolve(values.astype(float), psf / psf.sum()), 1e-5)


@pytest.mark.parametrize("step", ["deconvolve", "convolve"])
@pytest.mark.parametrize("has_nan", [False, True])
def test_the_plan_counts_the_workspace(device, step, has_nan):
    values = spots((40, 150, 170), dtype="float32")
    values[3, 4, 5] = np.nan if has_nan else 0
    psf = gaussian_psf((21, 15, 15), (5, 3, 3)) + 0.1 * gaussian_psf((21, 15, 15), (9, 5, 5))
    op, box = getattr(pl.open(values), step)(psf)._node.op, whole(values.shape)
    if device == "gpu":
        import cupy

        block, pool = cupy.asarray(values), cupy.cuda.MemoryPool()
        sizes = []
        with cupy.cuda.using_allocator(
            lambda n: (pool.malloc(n), sizes.append(pool.used_bytes()))[0]
        ):
            op.apply(box, device, block)
        peak = max(sizes)
    else:
        op.apply(box, device, values)
        tracemalloc.start()
        op.apply(box, device, values)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert 1.5 * values.nbytes < peak <= op.memory(box, device)
