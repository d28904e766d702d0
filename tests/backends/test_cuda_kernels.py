"""Each kernel on a GPU. This is the file to run under compute-sanitizer."""

import generate
import numpy as np
import pytest
from kernel_cases import CASES
from reference import assert_right, assert_same_bits

import pipeline as pl
from pipeline.backends import filter_block
from pipeline.backends.cuda import general, march, ranks
from pipeline.backends.cuda.kernel import Types
from pipeline.core.geometry import slices
from pipeline.steps import lower, parse_steps

pytestmark = pytest.mark.gpu
F32 = np.dtype("float32")


@pytest.fixture(autouse=True)
def cupy():
    """With no pool, each array is its own allocation, and a sanitizer sees an overrun."""
    import cupy

    with cupy.cuda.using_allocator(None):
        yield cupy


@pytest.mark.parametrize("name", CASES)
def test_whole_cropped_shifted_and_general_all_agree(name, cupy, monkeypatch):
    from pipeline.backends.cuda import launch

    shape, axes, dtype, steps, _ = CASES[name]
    image = generate.image(shape, dtype)
    whole = pl.apply(cupy.asarray(image), steps, axes=axes).get()
    assert_right(whole, image, steps, axes)

    (stage,) = lower(parse_steps(steps), axes, shape, image.dtype)
    want = tuple(range(n // 4, n - n // 5) if n > 4 else range(n) for n in shape)
    part, counts = filter_block(stage, image, "gpu", want=want, count=True)
    assert_same_bits(part, whole[slices(want)])
    if whole.dtype.kind != "f" and whole.itemsize <= 2:
        floats = np.rint(pl.apply(image, steps, axes=axes, dtype="float32", device="gpu"))
        assert (counts.clipped, counts.nans) == ((floats != whole)[slices(want)].sum(), 0)

    shifted = cupy.asarray(np.append(image.flat[:1], image))[1:].reshape(shape)
    assert_same_bits(pl.apply(shifted, steps, axes=axes).get(), whole)

    for cache in ("_remembered_schedule", "_remembered_rank"):
        monkeypatch.setattr(launch, cache, getattr(launch, cache).__wrapped__)
    monkeypatch.setattr(march, "plan", lambda *_: None)
    monkeypatch.setattr(
        ranks,
        "plan",
        lambda primitive, dims, dtype, *_: general.rank(
            primitive, dims, Types(dtype, F32, F32, dtype, dtype)
        ),
    )
    assert_same_bits(pl.apply(image, steps, axes=axes, device="gpu"), whole)
