"""Workers that are unfit for a job, and workers that join or leave during one."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
import time

import generate
import pytest
from generate import load, store
from guest_workers import another_package, guest_address, guest_worker, noting_pid
from processes import until
from reference import assert_same_bits

import pipeline as pl
from pipeline.errors import PipelineWarning

IMAGE = generate.image((64, 96))

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    with pl.cluster(device="cpu", workers=1, threads_per_worker=2) as client:
        yield client


@pytest.fixture
def source(client, tmp_path):
    yield store(tmp_path / "in" / "a.zarr", IMAGE, chunks=(8, 8))
    until(lambda: len(client.nthreads()) == 1)


@pytest.mark.parametrize(
    ("version", "says"), [(None, "cannot run halo-pipeline"), ("9.9", "has halo-pipeline 9.9")]
)
def test_a_worker_with_the_wrong_package_is_named(client, source, version, says, tmp_path):
    with guest_worker(client, **another_package(tmp_path, version)):
        address = guest_address(client)
        with pytest.raises(pl.PipelineError, match=f"Worker {address} {says}"):
            pl.open(source).uniform(3).save(tmp_path / "out.zarr")
    assert not list(tmp_path.glob("*out.zarr*"))


@pytest.mark.parametrize(
    ("hidden", "shown", "says"),
    [
        ("in", "empty", "cannot see the input"),
        ("in", "other", "finds other pixels in the input"),
        ("out", "empty", "cannot see the output's folder"),
    ],
)
def test_a_worker_that_sees_other_files_is_named(client, source, hidden, shown, says, tmp_path):
    store(tmp_path / "other" / "a.zarr", IMAGE + 1, chunks=(8, 8))
    for name in ("out", "empty"):
        (tmp_path / name).mkdir()
    mount = f'mount --bind "{tmp_path / shown}" "{tmp_path / hidden}" && exec "$@"'
    before = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh")
    if not shutil.which("unshare") or subprocess.run([*before, "true"]).returncode:
        pytest.skip("needs the right to make mount namespaces")
    with guest_worker(client, before=before):
        address = guest_address(client)
        with pytest.raises(pl.PipelineError, match=f"Worker {address} {says}") as raised:
            pl.open(source).uniform(3).save(tmp_path / "out" / "b.zarr")
    assert not isinstance(raised.value, pl.errors.RunError)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("route", ["overlap", "own-halo"])
def test_a_worker_joins_and_is_killed_during_a_job(client, source, route, tmp_path):
    image = pl.open(source).uniform(5).map(noting_pid(tmp_path))
    with contextlib.ExitStack() as stack:
        joined = []

        def progress(done, total):
            if done and not joined:
                joined.append(stack.enter_context(guest_worker(client)))
                guest_address(client)
            elif joined and (tmp_path / f"pid-{joined[0].pid}").exists():
                joined[0].send_signal(signal.SIGKILL)
            elif joined:
                time.sleep(0.1)  # Leave some tiles for the guest.

        image.save(tmp_path / "out.zarr", tile=8, route=route, progress=progress)
        assert joined[0].wait(5) == -signal.SIGKILL
    assert_same_bits(load(tmp_path / "out.zarr"), pl.apply(IMAGE, "uniform:size=5", device="cpu"))


def test_a_worker_that_holds_blocks_leaves(client, source, tmp_path):
    with guest_worker(client) as process:
        guest_address(client)
        pl.open(source).uniform(5).compute(tile=32, route="overlap")  # Both load their code.

        def progress(done, total):
            if done > total / 4 and len(list(tmp_path.glob("pid-*"))) == 2:
                process.terminate()

        image = pl.open(source).uniform(5).map(noting_pid(tmp_path))
        image.save(tmp_path / "out.zarr", tile=8, route="overlap", progress=progress)
    assert len(list(tmp_path.glob("pid-*"))) == 2
    assert_same_bits(load(tmp_path / "out.zarr"), pl.apply(IMAGE, "uniform:size=5", device="cpu"))


def test_an_unfit_worker_that_joins_is_named_and_gets_nothing(client, source, tmp_path, recwarn):
    with contextlib.ExitStack() as stack:

        def progress(done, total):
            if done and len(client.nthreads()) == 1:
                stack.enter_context(guest_worker(client, **another_package(tmp_path, None)))
                guest_address(client)
            time.sleep(0 if recwarn.list else 0.05)

        pl.open(source).save(tmp_path / "out.zarr", tile=8, progress=progress)
        assert f"Worker {guest_address(client)} cannot run" in str(
            recwarn.pop(PipelineWarning).message
        )
    assert_same_bits(load(tmp_path / "out.zarr"), IMAGE)


def test_the_scheduler_holds_a_few_tiles_and_not_the_image(client, source, tmp_path):
    held = []

    def progress(done, total):
        held.append(len(client.cluster.scheduler.tasks))

    tall = store(tmp_path / "tall.zarr", generate.image((1200, 16)), chunks=(8, 8))
    pl.open(tall).uniform(3).save(tmp_path / "out.zarr", tile=8, route="overlap", progress=progress)
    assert len(held) == 301 and max(held) < 60
    until(lambda: not client.cluster.scheduler.tasks, 5)


def test_a_result_is_not_awaited_from_a_worker_that_has_died(client):
    """The client fetches a result straight from the worker, which dies while it is connecting."""
    client.wait_for_workers(1, timeout=60)
    (pid,) = client.run(os.getpid).values()
    with guest_worker(client):
        task = client.submit(os.getpid, workers=[guest_address(client)], allow_other_workers=True)
        until(task.done)
        (victim,) = client.run(os.getpid, workers=[guest_address(client)]).values()
        os.kill(victim, signal.SIGSTOP)
        threading.Timer(1, os.kill, (victim, signal.SIGKILL)).start()
        started = time.monotonic()
        assert task.result() == pid
        assert time.monotonic() - started < 15


def test_a_tile_that_kills_every_worker_ends_the_job(client, source, tmp_path, monkeypatch):
    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 1)
    with pytest.raises(pl.PipelineError, match=r"tile \[0:64, 0:96\] was lost 2 times"):
        pl.open(source).map(lambda block: os._exit(1)).save(tmp_path / "out.zarr")
    assert not list(tmp_path.glob("*out.zarr*"))
