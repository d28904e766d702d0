"""What a job does when a store, a worker or the user stops it."""

import contextlib
import errno
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask.config
import generate
import numpy as np
import psutil
import pytest
import zarr
from conftest import ROOT
from generate import load, snapshot, stopped, store
from processes import python, until
from reference import assert_same_bits

import pipeline as pl
from pipeline.clusters import gpus
from pipeline.execution import crews, sweep
from pipeline.storage import claims, faults

IMAGE = generate.image((40, 60), "uint16")


@pytest.fixture
def source(tmp_path):
    return store(tmp_path / "in.zarr", IMAGE, chunks=(10, 10))


@pytest.mark.slow
def test_a_few_seeded_rounds_of_every_fault_on_a_real_cluster():
    done = python(ROOT / "tests/fault_rounds.py", 0, 6)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(": 1 right") >= 5


def failing(monkeypatch, call, ending, number, times):
    """`os.<call>` fails so many times on the path that ends so."""
    real, tries = getattr(os, call), []

    def sometimes(*arguments, **options):
        if any(str(each).endswith(ending) for each in arguments):
            tries.append(1)
            if len(tries) <= times:
                raise OSError(number, os.strerror(number))
        return real(*arguments, **options)

    monkeypatch.setattr(os, call, sometimes)
    monkeypatch.setattr(faults, "PAUSES", (0.001,) * 5)
    return tries


PLACES = [("open", "in.zarr/c/3/1"), ("replace", "array/c/3/1"), ("open", "done-000001")]


@pytest.mark.parametrize(("call", "ending"), PLACES)
@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET])
def test_a_passing_store_error_is_tried_again(source, out, call, ending, number, monkeypatch):
    tries = failing(monkeypatch, call, ending, number, times=3)
    pl.open(source).save(out, tile=1)
    assert len(tries) > 3
    assert_same_bits(load(out), IMAGE)


@pytest.mark.parametrize(("call", "ending"), PLACES[:2])
@pytest.mark.parametrize(("number", "most"), [(errno.EACCES, 1), (errno.EDQUOT, 1), (errno.EIO, 6)])
def test_a_lasting_one_names_the_file(source, out, call, ending, number, most, monkeypatch):
    with monkeypatch.context() as patch:
        tries = failing(patch, call, ending, number, times=999)
        with pytest.raises(OSError, match=f"{ending}: {os.strerror(number)}"):
            pl.open(source).save(out, tile=1, route="own-halo")
    assert len(tries) in (most, most + 1) and not out.exists()  # one may be a look ahead
    assert pl.open(source).save(out, resume=True).resumed > 0
    assert_same_bits(load(out), IMAGE)


def test_a_chunk_without_permission_is_named_and_not_taken_for_absent(source, out):
    before = ("unshare", "--user") if os.geteuid() == 0 else ()  # which takes root's rights away
    if before and subprocess.run([*before, "true"]).returncode:
        pytest.skip("needs a user other than root, or user namespaces")
    words = ("-m", "pipeline", "run", source, out, "--cluster", "none", "--tile", 1, "--resume")
    (source / "c/3").chmod(0)
    done = python(*words, before=before)
    (source / "c/3").chmod(0o755)
    assert done.returncode == 1 and re.search(r"in.zarr/c/3/\d: Permission denied", done.stderr)
    assert "resumed at" in python(*words).stdout
    assert_same_bits(load(out), IMAGE)


@pytest.mark.parametrize("locks", ["shared", "none", "within each machine"])
def test_a_second_job_on_an_output_is_refused(source, out, locks, monkeypatch):
    monkeypatch.setattr(claims, "BEAT", 0.1)
    if locks == "none":
        monkeypatch.setattr(claims, "lock", lambda path: path.touch())
    if locks == "within each machine":  # as with Lustre's localflock and NFS's nolock
        monkeypatch.setattr("fcntl.flock", lambda *_: None)
        monkeypatch.setattr("platform.node", lambda: f"node{time.monotonic_ns()}")
    refusals = []

    def progress(done, total):
        if done == total // 2:
            for options in ({}, {"resume": True}, {"overwrite": True}):
                with pytest.raises(FileExistsError, match=f"process {os.getpid()} on") as refusal:
                    pl.open(source).linear(2).save(out, **options)
                refusals.append(refusal)

    pl.open(source).save(out, tile=1, progress=progress)
    assert len(refusals) == 3
    assert_same_bits(load(out), IMAGE)
    assert sorted(path.name for path in out.parent.iterdir()) == ["in.zarr", "out.zarr"]


def test_the_lease_of_a_job_that_died_elsewhere_runs_out(source, out, monkeypatch):
    stopped(pl.open(source), out, 0.5, tile=1)
    (out.parent / ".out.zarr.partial/lease").write_text('{"host": "node7", "pid": 1}')
    monkeypatch.setattr(claims, "lock", lambda path: None)
    monkeypatch.setattr(claims, "PATIENCE", 0.6)
    assert pl.open(source).save(out, resume=True).resumed == 0.5


def link_to_the_input(work, source):
    work.symlink_to(source)


def links_within(work, source):
    work.mkdir()
    (work / "lock").touch()
    (work / "array").symlink_to(source)


def somebodys_files(work, source):
    (work / "array").mkdir(parents=True)
    (work / "array/thesis.tex").write_text("years of work")


@pytest.mark.parametrize("make", [link_to_the_input, links_within, somebodys_files])
@pytest.mark.parametrize("option", ["overwrite", "resume"])
def test_what_stands_where_the_work_would_go_is_left_alone(source, out, make, option, tmp_path):
    make(tmp_path / ".out.zarr.partial", source)
    before = snapshot(tmp_path)
    with pytest.raises(pl.PipelineError, match="work"):
        pl.open(source).save(out, **{option: True})
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("linked", ["c", "c/1/1"])
def test_an_input_that_links_into_the_output_keeps_its_pixels(source, out, linked, tmp_path):
    store(out, IMAGE, chunks=(10, 10))
    (source / linked).rename(tmp_path / "away")
    (source / linked).symlink_to(out / linked)
    with pytest.raises(ValueError, match="holds the input"):
        pl.open(source).linear(2).save(out, overwrite=True)
    assert_same_bits(load(source), IMAGE)


def test_so_does_one_whose_links_only_pass_through_it(source, out, tmp_path):
    shutil.copytree(source, out, copy_function=os.symlink)
    view = shutil.copytree(out, tmp_path / "view.zarr", copy_function=os.symlink)
    with pytest.raises(ValueError, match="holds the input"):
        pl.open(view).linear(2).save(out, overwrite=True)
    assert_same_bits(load(view), IMAGE)
    pl.open(view).save(store(tmp_path / "other.zarr", IMAGE), overwrite=True)


def test_an_output_that_is_a_link_is_written_where_that_leads(source, out, tmp_path):
    out.symlink_to(store(tmp_path / "large disk/a.zarr", IMAGE[:3]))
    pl.open(source).save(out, overwrite=True)
    assert out.is_symlink()
    assert_same_bits(load(tmp_path / "large disk/a.zarr"), IMAGE)


@contextlib.contextmanager
def busy_command(folder, *words):
    """A command that has written its first chunks, and the processes that it has started."""
    array = zarr.create_array(folder / "in.zarr", shape=(9000, 9000), chunks=(300, 300), dtype="u1")
    array.with_config({"write_empty_chunks": True})[0, 0] = 0  # a store with no chunks warns
    words = [*words, "--device", "cpu", "--tile", "300"]
    with subprocess.Popen(
        [sys.executable, "-m", "pipeline", *words],
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as job:
        try:
            until(lambda: list(folder.glob(".*.partial/array/c/1/*")) or job.poll() is not None)
            yield job, psutil.Process(job.pid).children(recursive=True)
        finally:
            job.kill()


def are_gone(processes):
    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


@pytest.mark.parametrize(
    ("send", "number", "words"),
    [
        (os.killpg, signal.SIGINT, ["run", "in.zarr", "my out.zarr", "linear:offset=1"]),
        (os.kill, signal.SIGTERM, ["batch", "job.yaml"]),
        (os.killpg, signal.SIGTERM, ["run", "in.zarr", "my out.zarr", "linear:offset=1"]),
    ],
    ids=["Ctrl-C", "kill", "a scheduler ends the whole job"],
)
@pytest.mark.slow
def test_a_signal_stops_everything_and_says_how_to_go_on(cli, tmp_path, send, number, words):
    text = "{version: 1, input: in.zarr, output: my out.zarr, steps: ['linear:offset=1']}"
    (tmp_path / "job.yaml").write_text(text)
    with busy_command(tmp_path, *words) as (job, children):
        for pause in (0, 0.05, 0.15):  # people press twice, and `timeout` sends it twice
            time.sleep(pause)
            send(job.pid, number)
        error = job.stderr.read()
        open_options = re.fullmatch(r"(?:progress.*\n)*Interrupted.\nTo go on: (.*)\n", error)
        assert job.wait() == 1 and open_options and children, error
        until(lambda: are_gone(children), 5)
    assert not Path("my out.zarr").exists()
    status, printed, _ = cli(*shlex.split(open_options[1])[1:], "--cluster", "none", "--tile", 3000)
    assert status == 0 and "resumed at" in printed
    assert (load("my out.zarr") == 1).all()


def test_the_workers_of_a_killed_command_end_too(tmp_path):
    with busy_command(tmp_path, "run", "in.zarr", "out.zarr", "linear:offset=1") as (job, children):
        job.kill()
        until(lambda: are_gone(children), 10)
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize("gone", ["workers", "scheduler"])
def test_a_job_whose_cluster_goes_fails_and_can_be_resumed(source, out, gone, monkeypatch):
    monkeypatch.setattr(crews, "WAIT_FOR_A_WORKER", 1)
    with pl.cluster(device="cpu", workers=1) as client:
        cluster = client.cluster

        def progress(done, total):
            if done == total // 4:
                cluster.scale(0) if gone == "workers" else cluster.close()
                until(lambda: not cluster.workers)

        started = time.monotonic()
        with pytest.raises(RuntimeError, match=r"no usable worker|scheduler was lost"):
            pl.open(source).save(out, tile=1, progress=progress)
        assert time.monotonic() - started < 60
    assert pl.open(source).save(out, resume=True, device="cpu").resumed >= 0.25
    assert_same_bits(load(out), IMAGE)


def test_a_worker_whose_context_breaks_is_replaced(device, source, out, tmp_path, monkeypatch):
    """On a GPU a kernel reads a bad address. On the CPU, a flag in the worker stands in for it."""

    def once(block):
        with contextlib.suppress(FileExistsError), (tmp_path / "pid").open("x") as file:
            print(os.getpid(), file=file, flush=True)
            if isinstance(block, np.ndarray):
                os.environ["BROKEN"] = "1"
            else:
                code = 'extern "C" __global__ void bad() { *(volatile int*)8 = 1; }'
                sys.modules["cupy"].RawKernel(code, "bad")((1,), (1,), ())
        if "BROKEN" in os.environ:
            raise RuntimeError("an illegal memory access")
        return block

    if device == "cpu":
        monkeypatch.setattr(sweep.Sweep, "_on_gpus", True)
        monkeypatch.setattr(gpus, "is_broken", lambda: "BROKEN" in os.environ)
    with pl.cluster(device=device, workers=1, silence_logs=100) as client:
        pl.open(source).map(once, dtype=IMAGE.dtype).save(out, tile=20, route="overlap")
        assert int((tmp_path / "pid").read_text()) not in client.run(os.getpid).values()
    assert_same_bits(load(out), IMAGE)


def test_a_worker_that_is_slow_to_restart_is_waited_for(source, out):
    hasty = dask.config.set({"distributed.deploy.lost-worker-timeout": "1ms"})
    with hasty, pl.cluster(device="cpu", workers=1, silence_logs=100) as client:
        (pid,) = client.run(os.getpid).values()

        def progress(done, total):
            if done == total // 4:
                os.kill(pid, signal.SIGKILL)

        pl.open(source).save(out, tile=1, progress=progress)
    assert_same_bits(load(out), IMAGE)
