"""What a job does when it loses a worker or its whole cluster."""

import contextlib
import os
import signal
import sys
import time

import dask.config
import generate
import numpy as np
import pytest
from generate import load, store
from paths import ROOT
from processes import python, until
from reference import assert_same_bits

import pipeline as pl
from pipeline.clusters import gpus, workers
from pipeline.execution.schedulers import DaskCluster

IMAGE = generate.image((40, 60), "uint16")


@pytest.fixture
def source(tmp_path):
    return store(tmp_path / "in.zarr", IMAGE, chunks=(10, 10))


@pytest.mark.slow
def test_a_few_seeded_rounds_of_every_fault_on_a_real_cluster():
    done = python(ROOT / "tests/fault_rounds.py", 0, 7)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(": 1 right") >= 6 and "batch killed: 1 right" in done.stdout


@pytest.mark.parametrize("gone", ["workers", "scheduler"])
@pytest.mark.slow
def test_a_job_whose_cluster_goes_fails_and_can_be_resumed(source, out, gone, monkeypatch):
    monkeypatch.setattr(workers, "WAIT_FOR_A_WORKER", 1)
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


@pytest.mark.slow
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
        monkeypatch.setattr(DaskCluster, "_on_gpus", True)
        monkeypatch.setattr(gpus, "is_broken", lambda: "BROKEN" in os.environ)
    with pl.cluster(device=device, workers=1, silence_logs=100) as client:
        pl.open(source).map(once, dtype=IMAGE.dtype, check=False).save(
            out, tile=20, route="overlap"
        )
        assert int((tmp_path / "pid").read_text()) not in client.run(os.getpid).values()
    assert_same_bits(load(out), IMAGE)


@pytest.mark.slow
def test_a_worker_that_is_slow_to_restart_is_waited_for(source, out):
    hasty = dask.config.set({"distributed.deploy.lost-worker-timeout": "1ms"})
    with hasty, pl.cluster(device="cpu", workers=1, silence_logs=100) as client:
        (pid,) = client.run(os.getpid).values()

        def progress(done, total):
            if done == total // 4:
                os.kill(pid, signal.SIGKILL)

        pl.open(source).save(out, tile=1, progress=progress)
    assert_same_bits(load(out), IMAGE)
