"""A job with a slice is resumed, skipped and verified like any other."""

import generate
import numpy as np
import pytest
import zarr
from generate import load, stopped, store
from reference import assert_same_bits

import pipeline as pl
from pipeline.outputs.recompute import Recomputation

VOLUME = generate.image((2, 30, 40), "uint16")
SLICED = {
    "first": lambda image: image[1, 3:27, 5:].uniform(3),
    "last": lambda image: image.uniform(3)[1, 3:27, 5:],
    "between": lambda image: image.maximum(2, mode="wrap")[1, 3:27, 5:].uniform(3, mode="wrap"),
}


@pytest.fixture(params=SLICED)
def sliced(request, in_an_empty_folder):
    store("in.zarr", VOLUME, chunks=(1, 6, 8))
    return lambda source="in.zarr": SLICED[request.param](pl.open(source, axes="cyx"))


def test_it_is_resumed_and_skipped(device, sliced, out):
    stopped(sliced(), out, 0.5, tile=1, device=device)
    report = sliced().save(out, resume=True, device=device)
    assert 0.5 <= report.resumed < 1 and report.stage_seconds["kernel"] > 0
    assert_same_bits(load(out), sliced(VOLUME).compute(device=device))
    skipped = sliced().save(out, resume=True, device=device)
    assert (skipped.workers, skipped.shape) == (0, (24, 35))


def test_a_repair_redoes_the_tiles_that_it_reaches_through_the_slice(sliced, out, tmp_path):
    (tmp_path / "in.zarr/c/1/3/3").write_bytes(b"damaged")
    with pytest.raises(OSError, match="c/1/3/3"):
        sliced().save(out, tile=1, route="own-halo", device="cpu")
    mended = VOLUME.copy()
    mended[1, 0:6, 8:16] //= 2  # the first tiles have read this chunk
    array = zarr.open_array("in.zarr")
    array[1, 0:6, 8:16], array[1, 18:24, 24:32] = mended[1, 0:6, 8:16], mended[1, 18:24, 24:32]
    sliced().save(out, resume=True, device="cpu")
    assert_same_bits(load(out), sliced(mended).compute(device="cpu"))


def test_verify_recomputes_its_pixels(cli, device, sliced, out):
    sliced().save(out, device=device)
    status, text, _ = cli("verify", out)
    assert status == 0 and "recomputed 1 sample" in text
    zarr.open_array(out)[5, 5] += np.uint16(9)
    status, text, error = cli("verify", out)
    assert status == 1 and "1 pixel differ" in text + error


def test_verify_allows_for_another_back_end_but_finds_a_wrong_pixel(cli, sliced, out, monkeypatch):
    def as_if_from_a_gpu(*arguments):
        return Recomputation(*arguments[:3], False, *arguments[4:])

    monkeypatch.setattr("pipeline.outputs.verification.Recomputation", as_if_from_a_gpu)
    sliced().save(out, device="cpu")
    zarr.open_array(out)[5, 5] += np.uint16(9)
    status, text, error = cli("verify", out)
    assert status == 1 and "1 pixel differ" in text + error


def test_verify_refuses_an_input_of_another_shape(cli, sliced, out):
    sliced().save(out)
    store("other.zarr", VOLUME[:, :29])
    assert "not made from an input of this shape" in cli("verify", out, "--input", "other.zarr")[2]
