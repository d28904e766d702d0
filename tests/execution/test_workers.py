"""Workers that are unfit for a job, and workers that join or leave during one."""

import contextlib
import json
import logging
import os
import shutil
import signal
import subprocess
import threading
import time

import dask.config
import generate
import pytest
from generate import load, store
from guest_workers import another_package, guest_address, guest_worker, noting_pid
from images import plate
from keys import tls_flags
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


def mounting(shown, hidden):
    """Return the start of a command that sees one folder in the place of another."""
    mount = f'mount --bind "{shown}" "{hidden}" && exec "$@"'
    before = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh")
    if not shutil.which("unshare") or subprocess.run([*before, "true"]).returncode:
        pytest.skip("needs the right to make mount namespaces")
    return before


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
    before = mounting(tmp_path / shown, tmp_path / hidden)
    with guest_worker(client, before=before):
        address = guest_address(client)
        with pytest.raises(pl.PipelineError, match=f"Worker {address} {says}") as raised:
            pl.open(source).uniform(3).save(tmp_path / "out" / "b.zarr")
    assert not isinstance(raised.value, pl.errors.RunError)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("route", ["overlap", "own-halo"])
def test_a_worker_joins_and_is_killed_during_a_job(client, source, route, tmp_path):
    image = pl.open(source).uniform(5).map(noting_pid(tmp_path), check=False)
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

        image = pl.open(source).uniform(5).map(noting_pid(tmp_path), check=False)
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
        pl.open(source).map(lambda block: os._exit(1), check=False).save(tmp_path / "out.zarr")
    assert not list(tmp_path.glob("*out.zarr*"))


@pytest.mark.parametrize("hidden", ["in", "out"])
def test_a_batch_is_not_left_on_a_workers_own_disk(client, source, hidden, cli, tmp_path):
    for number in range(12):
        shutil.copytree(source, source.with_name(f"{number}.zarr"))
    for name in ("out", "empty"):
        (tmp_path / name).mkdir()
    paths = f"input: {tmp_path}/in/*, output: '{tmp_path}/out/{{name}}.zarr'"
    (tmp_path / "job.yaml").write_text(f"{{version: 1, {paths}, steps: [uniform]}}")
    with guest_worker(client, before=mounting(tmp_path / "empty", tmp_path / hidden)):
        guest = guest_address(client)
        joining = "--cluster", client.scheduler.address, *tls_flags(client.security)
        status, _, errors = cli("batch", "job.yaml", "--report", "report.json", *joining)
    assert status and f"Worker {guest} cannot see the" in errors
    images = json.loads((tmp_path / "report.json").read_text())["images"]
    done = [each["output"] for each in images if each["status"] == "done"]
    assert len(done) < {"in": 13, "out": 1}[hidden] and all(map(os.path.exists, done))
    assert not list((tmp_path / "empty").iterdir()) and not list(tmp_path.glob("out/.*"))


def test_a_worker_that_joins_a_stream_is_checked_and_then_used(client, source, tmp_path):
    wells = {f"A/{n}/0": generate.image((8, 8), "uint8") for n in range(1, 61)}
    note, gate = noting_pid(tmp_path), tmp_path / "gate"

    def slow_until_shared(block):
        time.sleep(0.5 * (not gate.exists()))
        return note(block)

    def join(done, total):
        if not guests:
            guests.append(stack.enter_context(guest_worker(client)))
        if len(list(tmp_path.glob("pid-*"))) == 2:
            gate.touch()

    image, guests = (
        pl.open(plate(tmp_path / "in.zarr", wells)).map(slow_until_shared, check=False),
        [],
    )
    with contextlib.ExitStack() as stack:
        report = image.save(tmp_path / "out.ome.zarr", progress=join)
    assert (report.images, report.workers) == (60, 2) and gate.exists()


def test_an_image_that_kills_its_workers_fails_alone(tmp_path):
    def fatal(block):
        if block.shape[0] == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    wells = {f"A/{n}/0": generate.image((9 - 2 * (n == 2), 9), "uint8") for n in range(1, 5)}
    image = pl.open(plate(tmp_path / "in.zarr", wells)).map(fatal, check=False)
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        pl.cluster(device="cpu", workers=1, threads_per_worker=1, silence_logs=logging.CRITICAL),
        pytest.raises(pl.PipelineError, match="was lost"),
    ):
        image.save(tmp_path / "out.ome.zarr")
    made = tmp_path.glob(".out.ome.zarr.partial/array/A/*/0")
    assert sorted(path.parent.name for path in made) == ["1", "3", "4"]
