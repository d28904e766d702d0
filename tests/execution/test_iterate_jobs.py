"""Iterations on a real cluster, and iterations that are interrupted and resumed."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import generate
import images
import numpy as np
import pytest
from dask.utils import key_split
from distributed import get_task_stream
from generate import load, stopped, store
from iterations import JACOBI
from marks import slow
from planning import force_streaming
from processes import kill_after_checkpoints, until
from reference import assert_same_bits
from scipy import ndimage

import pipeline as pl

VALUES = generate.image((96, 40), "float64")


@pytest.fixture
def source(tmp_path):
    return store(tmp_path / "in.zarr", VALUES, chunks=(16, 20))


def relaxed(source, **given):
    return (
        pl.open(source).linear(2).iterate(JACOBI, **{"n": 60, "checkpoint": 10} | given).linear(3)
    )


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("share", [0.5, slow(0.99)])
def test_a_resumed_run_equals_an_unbroken_one(device, streams, share, source, out, monkeypatch):
    whole = relaxed(source).save(source.with_name("whole.zarr"), device=device)
    if streams:
        force_streaming(monkeypatch)
    stopped(relaxed(source, depth=4), out, share, device=device, tile=32)
    with pytest.raises(ValueError, match="iterate with n 60, not 61"):
        relaxed(source, n=61).save(out, resume=True)
    report = relaxed(source, depth=3, checkpoint=7).save(out, resume=True, device=device)
    assert share - 0.2 < report.resumed < 1 and report.changes == whole.changes
    assert_same_bits(load(out), load(whole.output))
    assert sorted(path.name for path in out.parent.iterdir()) == [
        "in.zarr",
        "out.zarr",
        "whole.zarr",
    ]


@pytest.mark.parametrize("streams", [False, True])
def test_a_slice_of_most_of_the_result_has_checkpoints_too(streams, source, out, monkeypatch):
    whole = relaxed(source).save(source.with_name("whole.zarr"), device="cpu")
    if streams:
        force_streaming(monkeypatch)
    image, progress = relaxed(source)[7:, 5].maximum(3), []
    stopped(image, out, 0.5, device="cpu")
    report = image.save(out, resume=True, device="cpu", progress=lambda *now: progress.append(now))
    assert 0.3 < report.resumed < 1 and report.changes == whole.changes
    assert progress[-1] == (89 + 60 * VALUES.size,) * 2
    expected = ndimage.maximum_filter(load(whole.output)[7:, 5], 3)
    assert_same_bits(load(out), expected)
    assert_same_bits(image.compute(device="cpu"), expected)
    assert "sweeps" in image.plan(device="cpu")._repr_html_()


def test_a_slice_reports_whether_the_whole_image_has_converged(source, out):
    tol = relaxed(source).save(source.with_name("all.zarr"), device="cpu").changes[20]
    whole = relaxed(source, tol=tol).save(source.with_name("whole.zarr"), device="cpu")
    report = relaxed(source, tol=tol)[:4, :4].save(out, device="cpu")
    assert (report.sweeps, report.converged) == (whole.sweeps, True) and whole.sweeps < 60
    assert_same_bits(load(out), load(whole.output)[:4, :4])


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("share", [0.3, 0.8])
def test_loops_on_both_sides_of_a_slice_are_resumed(streams, share, source, out, monkeypatch):
    first = relaxed(source, tol=1e-30).save(source.with_name("first.zarr"), device="cpu")
    second = relaxed(load(first.output)[7:, 3:]).save(source.with_name("then.zarr"), device="cpu")
    if streams:
        force_streaming(monkeypatch)
    image = relaxed(source, tol=1e-30)[7:, 3:].linear(2).iterate(JACOBI, n=60, checkpoint=10)
    image, progress = image.linear(3), []
    stopped(image, out, share, device="cpu")
    report = image.save(out, resume=True, device="cpu", progress=lambda *now: progress.append(now))
    assert share - 0.2 < report.resumed < 1 and report.converged is False
    assert report.changes == first.changes + second.changes
    assert progress[-1] == (60 * VALUES.size + 61 * 89 * 37,) * 2
    assert_same_bits(load(out), load(second.output))
    assert_same_bits(image.compute(device="cpu"), load(second.output))


def test_computing_a_slice_of_a_few_sweeps_does_not_hold_the_whole_image(source, monkeypatch):
    expected = relaxed(VALUES, n=3).compute(device="cpu")[20:]
    monkeypatch.delattr("pipeline.execution.iteration.states.States.new")
    assert_same_bits(relaxed(source, n=3)[20:].compute(device="cpu"), expected)


def test_a_small_slice_sweeps_only_its_own_region(source, out):
    image = relaxed(source, n=3)
    assert "no checkpoints" in " ".join(image[:4, :4].plan(device="cpu").notes)
    assert "no checkpoints" in " ".join(image[:4].iterate(JACOBI, n=2).plan(device="cpu").notes)
    assert not image[1:].plan(device="cpu").notes
    (source / "c/5/1").write_bytes(b"not read")
    image[:4, :4].save(out, device="cpu")
    assert_same_bits(load(out), relaxed(VALUES, n=3).compute(device="cpu")[:4, :4])


def test_a_checkpoint_counts_only_while_it_and_the_input_are_whole(source, out, work):
    stopped(relaxed(source), out, 0.5)
    (state,) = work.glob("state-*")
    next(state.glob("c/*/*")).unlink()
    assert relaxed(source).save(out, resume=True).resumed == 0
    assert_same_bits(load(out), relaxed(VALUES).compute())
    stopped(relaxed(source), out, 0.5, overwrite=True)
    (source / "c/0/0").unlink()
    with pytest.raises(ValueError, match="input has changed"):
        relaxed(source).save(out, resume=True, overwrite=True)


@pytest.mark.slow
def test_a_killed_command_goes_on(cli, source, out, work):
    step = "iterate:steps=uniform:size=3,n=3000,checkpoint=50"
    words = ["run", source, out, step, "--cluster=none", "--resume"]
    kill_after_checkpoints(words, work)
    assert not out.exists() and "resumed at" in cli(*words)[1]
    assert_same_bits(load(out), pl.apply(VALUES, step))


@pytest.mark.gpu
def test_a_gpu_that_runs_out_of_memory_streams(source, out, monkeypatch):
    def fail(*_):
        raise pl.errors.DeviceMemoryError

    monkeypatch.setattr("pipeline.execution.iteration.resident_tiles.sweep", fail)
    assert relaxed(source).save(out).out_of_gpu_memory
    assert_same_bits(load(out), pl.apply(VALUES, relaxed(source).steps))


@pytest.mark.slow
def test_advection_on_two_workers_comes_round(client, out):
    shift = {"correlate": {"weights": [1, 0, 0], "along": "y", "mode": "wrap"}}
    values = VALUES[:, :2]
    for tile in (None, (48, 2)):
        image = pl.open(values).iterate(shift, n=len(values))
        with get_task_stream() as tasks:
            report = image.save(out, tile=tile, chunks=6, overwrite=True)
        assert_same_bits(load(out), values)
        assert all(seconds["kernel"] for seconds in report.worker_seconds.values())
    assert len({t["worker"] for t in tasks.data if key_split(t["key"]) == "halo"}) == 2
    found = pl.open(values).iterate(shift, n=29).compute(tile=(24, 1))
    assert_same_bits(found, np.roll(values, 29, axis=0))


@pytest.mark.slow
def test_the_graph_does_not_grow_and_only_halos_travel(client, source, out):
    scheduler, counts = client.cluster.scheduler, []
    with get_task_stream() as tasks:
        report = relaxed(source, n=200, depth=2, checkpoint=None, tol=0).save(
            out, tile=(48, 40), progress=lambda *_: counts.append(len(scheduler.tasks))
        )
    assert report.sweeps == 200 and len(counts) > 100 and max(counts) < 30
    assert not report.out_of_gpu_memory
    sizes = [task["nbytes"] for task in tasks.data if key_split(task["key"]) == "halo"]
    assert sizes == [2 * 40 * 8] * 200
    assert_same_bits(
        load(out), pl.apply(VALUES, relaxed(source, n=200).steps, device=report.device)
    )
    until(lambda: not scheduler.tasks, 10)


@pytest.mark.slow
def test_no_worker_seems_lost_when_dask_refreshes_its_cache(client, source, out, monkeypatch):
    """The client's periodic refresh lists no workers. Here one follows each of its requests."""
    sync = client.sync

    def sync_and_refresh(*given, **options):
        reply = sync(*given, **options)
        if not client.asynchronous:
            sync(client._update_scheduler_info)
        return reply

    monkeypatch.setattr(client, "sync", sync_and_refresh)
    monkeypatch.setattr("pipeline.clusters.roster._BETWEEN_ROLL_CALLS", 0)
    monkeypatch.setattr("pipeline.clusters.workers.WAIT_FOR_A_WORKER", 5)
    with get_task_stream() as tasks:
        relaxed(source, n=20, depth=2, checkpoint=None).save(out, tile=(48, 40))
    assert sum(key_split(task["key"]) == "halo" for task in tasks.data) == 20


@pytest.mark.slow
def test_a_worker_that_dies_costs_only_the_sweeps_since_the_checkpoint(client, source, out):
    victims = list(client.run(os.getpid).values())[:1]

    def progress(done, total):
        while victims and done > total / 2:
            os.kill(victims.pop(), signal.SIGKILL)

    report = relaxed(source, depth=2).save(out, tile=(48, 40), progress=progress)
    assert not victims and report.sweeps == 60
    assert_same_bits(load(out), pl.apply(VALUES, relaxed(source).steps, device=report.device))


@pytest.mark.slow
def test_a_worker_may_retire(client, source, out):
    client.wait_for_workers(2, timeout=100)
    leaving = list(client.nthreads())[:1]

    def progress(done, total):
        while leaving and done > total / 3:
            pool.submit(client.retire_workers, [leaving.pop()])

    with ThreadPoolExecutor() as pool:
        report = relaxed(source, depth=1).save(out, tile=(48, 40), progress=progress)
    assert len(client.nthreads()) == 1
    assert_same_bits(load(out), pl.apply(VALUES, relaxed(source).steps, device=report.device))


def test_a_plate_that_has_diverged_is_not_said_to_be_resumable(tmp_path):
    ones = np.ones((20, 20), "float32")
    images.plate(tmp_path / "in.zarr", {"A/1/0": ones * 0, "A/2/0": ones})
    with pytest.raises(RuntimeError, match="diverged") as raised:
        pl.open(tmp_path / "in.zarr").iterate("linear:scale=1e30", n=3).save(
            tmp_path / "a.ome.zarr"
        )
    assert "resume" not in str(raised.value.__notes__)
