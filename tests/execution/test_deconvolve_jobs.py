"""Deconvolutions as loops: on clusters, streamed, interrupted, and previewed."""

import dask.array as da
import numpy as np
import pytest
from dask.utils import key_split
from deconvolution import assert_close, gaussian_psf, richardson_lucy, spots
from distributed import get_task_stream
from generate import load, stopped, store
from planning import force_streaming, on_gpus
from processes import kill_after_checkpoints
from reference import assert_same_bits
from scipy import ndimage

import pipeline as pl
from pipeline.plan import deconvolution
from pipeline.views import approximation

VALUES, PSF = spots((10, 96, 40)), gaussian_psf((5, 4, 5), (1.5, 1, 1))
EXPECTED = richardson_lucy(VALUES, PSF, 12)
MICROSCOPE = gaussian_psf((63, 31, 31), (8, 4, 4))


@pytest.fixture
def source(tmp_path):
    return store(tmp_path / "in.zarr", VALUES, chunks=(10, 16, 20))


def sharpened(source, **given):
    return pl.open(source).deconvolve(PSF, **{"iterations": 12, "checkpoint": 3} | given)


@pytest.mark.parametrize("streams", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(device, streams, source, out, monkeypatch):
    if streams:
        force_streaming(monkeypatch)
    how = {"device": device, "tile": (10, 48, 40)}
    whole = sharpened(source).save(source.with_name("whole.zarr"), **how)
    stopped(sharpened(source), out, 0.5, **how)
    with pytest.raises(ValueError, match="deconvolve with iterations 12, not 13"):
        sharpened(source, iterations=13).save(out, resume=True)
    report = sharpened(source).save(out, resume=True, **how)
    assert 0.2 < report.resumed < 1 and report.sweeps == 12 and report.changes == whole.changes
    assert_same_bits(load(out), load(whole.output))
    assert_close(load(out), EXPECTED)
    last = abs(EXPECTED - richardson_lucy(VALUES, PSF, 11)).max()
    assert report.changes[-1] == pytest.approx(last, rel=1e-3)


@pytest.mark.parametrize(("first", "second"), [(3, None), (None, 3), (3, 5)])
def test_a_job_can_be_resumed_with_another_plan(first, second, source, out, work):
    how = {"device": "cpu", "chunks": (10, 16, 20), "tile": (10, 48, 40)}
    stopped(sharpened(source, checkpoint=first), out, 0.5, **how)
    sharpened(source, checkpoint=second).save(out, resume=True, **how)
    assert_close(load(out), EXPECTED)
    assert not work.exists()


@pytest.mark.parametrize("share", [0.3, 0.8])
def test_a_later_loop_never_takes_its_checkpoint_for_its_own(share, source, out):
    stopped(sharpened(source).iterate("uniform", n=12, checkpoint=2), out, share, device="cpu")
    image = sharpened(source, checkpoint=None).iterate("uniform", n=12)
    assert image.save(out, resume=True, device="cpu").resumed > share - 0.2
    expected = EXPECTED
    for _ in range(12):
        expected = ndimage.uniform_filter(expected, 3)
    assert_close(load(out), expected)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kind", ["array", "store", "dask"])
def test_a_loop_can_lie_between_any_other_steps(device, kind, streams, source, out, monkeypatch):
    if streams:
        force_streaming(monkeypatch)
    raw = pl.open({"array": VALUES, "store": source, "dask": da.from_array(VALUES, 32)}[kind])
    before = (raw - np.full(VALUES.shape[1:], 5)).normalize(0, 100)[:, ::2]
    sharp = before.deconvolve(PSF, 4, depth=3)
    image = (sharp - before).deconvolve(PSF, 1).normalize(0, 100)
    data = ((VALUES - VALUES.min()) / np.ptp(VALUES))[:, ::2]
    expected = richardson_lucy((richardson_lucy(data, PSF, 4) - data).clip(0), PSF, 1)
    assert image.save(out, device=device, tile=(10, 24, 40), chunks=8).sweeps == 4
    assert_close(load(out), expected / expected.max(), 1e-4)
    assert_close(image.compute(device=device), expected / expected.max(), 1e-4)


def test_an_input_that_changes_during_the_loop_stops_the_job(source, out, monkeypatch):
    force_streaming(monkeypatch)

    def remove(done, total):
        if done > total / 2:
            (source / "c/0/0/0").unlink(missing_ok=True)

    with pytest.raises(OSError, match="input has changed"):
        sharpened(source).save(out, device="cpu", progress=remove)


@pytest.mark.slow
def test_a_killed_command_goes_on(cli, source, out, work):
    step = "deconvolve:psf={sigma: 1},iterations=400,checkpoint=10"
    words = ["run", source, out, step, "--cluster=none", "--resume"]
    kill_after_checkpoints(words, work)
    assert not out.exists() and "resumed at" in cli(*words)[1]
    assert_same_bits(load(out), pl.open(VALUES).apply(step).compute())


@pytest.mark.slow
def test_two_workers_keep_their_tiles_and_exchange_halos(client, source, out):
    with get_task_stream() as tasks:
        report = sharpened(source, depth=1).save(out)
    assert_close(load(out), EXPECTED)
    assert report.sweeps == 12 and all(each["kernel"] for each in report.worker_seconds.values())
    sizes = [task["nbytes"] for task in tasks.data if key_split(task["key"]) == "halo"]
    assert sizes == [10 * 3 * 40 * 4] * 24
    assert_close(sharpened(VALUES, depth=5).compute(), EXPECTED)


def planned(shape, monkeypatch, workers, gigabytes, iterations=10):
    on_gpus(monkeypatch, workers, gigabytes * 10**9)
    image = pl.open(np.broadcast_to(np.uint16(1), shape)).deconvolve(MICROSCOPE, iterations)
    plan = image.plan(chunks=(64, 128, 128))
    assert plan.device_memory <= gigabytes * 10**9
    return str(plan)


def test_the_planner_takes_one_pass_unless_a_loop_gains(monkeypatch):
    assert "sweeps" not in planned((512, 2048, 2048), monkeypatch, 1, 70)
    assert "kept in GPU memory" in planned((512, 2048, 2048), monkeypatch, 1, 140, 3000)
    assert "kept in GPU memory" in planned((512, 2048, 2048), monkeypatch, 8, 70, 100)
    assert "streamed" in planned((512, 2048, 2048), monkeypatch, 1, 8)
    assert "streamed" in planned((2000, 16000, 16000), monkeypatch, 4, 70, 100)


def test_an_image_of_a_batch_that_needs_a_loop_gets_one(cli, tmp_path, monkeypatch):
    for name in ("_NOT_WORTH_A_LOOP", "_LONGEST_TILE"):
        monkeypatch.setattr(deconvolution, name, 0)
    for name in "abc":
        store(tmp_path / f"{name}.zarr", VALUES)
    job = sharpened(tmp_path / "a.zarr", checkpoint=None)
    job.write_job(
        tmp_path / "job.yaml", input=tmp_path / "?.zarr", output=tmp_path / "o/{name}.zarr"
    )
    assert cli("batch", tmp_path / "job.yaml", "--cluster=none")[0] == 0
    for name in "abc":
        assert_close(load(tmp_path / f"o/{name}.zarr"), EXPECTED)


def test_a_preview_is_exact_if_that_is_quick_and_else_says_that_it_is_not(source, monkeypatch):
    exact = sharpened(source).preview(size=16, device="cpu")
    assert not exact.is_approximate and not exact.notes
    assert_close(exact.after, EXPECTED[exact.region])
    monkeypatch.setattr(approximation, "_MOST_PIXELS", 10 * 40 * 40)
    (source / "c/0/0/0").write_bytes(b"not read")
    quick = sharpened(source).preview(size=16, device="cpu")
    assert quick.is_approximate and "This is approximate" in repr(quick)
    assert_close(quick.after, EXPECTED[quick.region], 0.02)
    assert quick._repr_png_() != exact._repr_png_()
