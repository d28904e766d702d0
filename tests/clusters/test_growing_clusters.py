"""Clusters that have no worker when a job starts: adaptive ones, and workers in a batch queue."""

import logging
import pkgutil
import threading
import time

import generate
import pytest
from distributed import Client, LocalCluster, Scheduler, SpecCluster, Worker
from generate import load, store
from processes import until
from reference import assert_same_bits

import pipeline as pl
from pipeline.clusters import workers

IMAGE = generate.image((64, 96))
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
IN_PROCESS = {
    "processes": False,
    "protocol": "tcp",
    "threads_per_worker": 1,
    "silence_logs": logging.ERROR,
}


@pytest.fixture
def image(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "WAIT_FOR_A_WORKER", 0.3)
    return pl.open(store(tmp_path / "in.zarr", IMAGE, chunks=(8, 8))).uniform(3)


def slowly(block):
    time.sleep(0.04)
    return block


@pytest.mark.slow
def test_an_adaptive_cluster_starts_from_nothing_and_grows(image, out):
    with LocalCluster(n_workers=0, **IN_PROCESS, **LOOPBACK) as cluster, Client(cluster):
        cluster.adapt(minimum=0, maximum=3, interval="100ms", target_duration="500ms")
        report = image.map(slowly, check=False).save(out, tile=8, device="cpu")
    assert sum(seconds["kernel"] > 0 for seconds in report.worker_seconds.values()) > 1
    assert_same_bits(load(out), pl.apply(IMAGE, "uniform:size=3", device="cpu"))


@pytest.mark.parametrize(
    "pause_in", ["outputs.saving._begin", "outputs.checkpoints.Checkpoints.keep"]
)
def test_an_adaptive_cluster_may_retire_its_workers_while_the_client_is_busy(
    pause_in, image, out, monkeypatch
):
    usual = pkgutil.resolve_name(f"pipeline.{pause_in}")
    monkeypatch.setattr(f"pipeline.{pause_in}", lambda *given: time.sleep(0.7) or usual(*given))
    monkeypatch.setattr(workers, "WAIT_FOR_A_WORKER", 60)
    image = image.iterate("maximum:size=3", n=3)
    with LocalCluster(n_workers=0, **IN_PROCESS, **LOOPBACK) as cluster, Client(cluster):
        cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=2)
        assert image.save(out, device="cpu").sweeps == 3
        until(lambda: not cluster.scheduler.workers and not cluster.scheduler.tasks, 10)
    assert_same_bits(load(out), image.compute(device="cpu"))


class QueuedWorker:
    """A job in a batch queue, as dask-jobqueue has them. Its worker connects a second later."""

    def __init__(self, address, name):
        self._address, self.name, self._worker = address, name, None

    def __await__(self):
        import asyncio

        async def later():
            await asyncio.sleep(1)
            self._worker = await Worker(self._address, name=self.name, nthreads=1, **LOOPBACK)

        async def submit():
            self._started = getattr(self, "_started", None) or asyncio.create_task(later())
            return self

        return submit().__await__()

    @property
    def status(self):
        from distributed.core import Status

        return self._worker.status if self._worker else Status.running

    async def close(self):
        await self._started
        await self._worker.close()


def test_a_job_waits_for_workers_that_are_still_queued(image, out):
    scheduler, queued = (
        {"cls": Scheduler, "options": LOOPBACK},
        {"cls": QueuedWorker, "options": {}},
    )
    with SpecCluster(scheduler=scheduler, worker=queued) as cluster, Client(cluster):
        cluster.scale(1)
        with pytest.warns(pl.PipelineWarning, match="waits for one"):
            image.save(out, device="cpu")
    assert_same_bits(load(out), pl.apply(IMAGE, "uniform:size=3", device="cpu"))


def test_so_does_one_that_knows_only_the_schedulers_address(image, out):
    with LocalCluster(n_workers=0, **IN_PROCESS, **LOOPBACK) as cluster:
        threading.Timer(1, cluster.scale, [1]).start()
        with Client(cluster.scheduler_address), pytest.warns(pl.PipelineWarning, match="waits"):
            assert image.save(out, device="cpu").workers == 1


def test_a_local_cluster_that_will_get_no_worker_is_refused(image, out):
    with (
        LocalCluster(n_workers=0, **IN_PROCESS, **LOOPBACK) as cluster,
        Client(cluster),
        pytest.raises(pl.PipelineError, match="no usable worker"),
    ):
        image.save(out)
