"""How a local cluster deals with signals and dead workers."""

import asyncio
import os
import signal
import time

import dask.config
from distributed.utils_comm import gather_from_workers
from processes import python

import pipeline as pl
from pipeline.clusters.lost_workers import waiting_for_restarts

TIMEOUT = "distributed.deploy.lost-worker-timeout"

REPORTS_SIGINT = """
import signal, pipeline as pl

def is_blocked():
    return signal.SIGINT in signal.pthread_sigmask(signal.SIG_BLOCK, [])

if __name__ == "__main__":
    with pl.cluster(device="cpu", workers=1) as client:
        print(is_blocked(), *client.run(is_blocked).values())
"""


def test_the_users_timeout_returns_when_the_last_cluster_closes():
    with dask.config.set({TIMEOUT: "7s"}):
        first, second = waiting_for_restarts(), waiting_for_restarts()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert dask.config.get(TIMEOUT) != "7s"
        second.__exit__(None, None, None)
        assert dask.config.get(TIMEOUT) == "7s"


def test_a_dead_worker_holds_up_no_fetch_and_comes_back():
    with dask.config.set({TIMEOUT: "1ms"}):
        with pl.cluster(device="cpu", workers=1, silence_logs=100) as client:
            ((address, pid),) = client.run(os.getpid).items()

            async def kill_and_fetch():
                os.kill(pid, signal.SIGSTOP)  # So the fetch is under way when the worker dies.
                asyncio.get_running_loop().call_later(0.2, os.kill, pid, signal.SIGKILL)
                await gather_from_workers({"key": [address]}, client.rpc)

            started = time.monotonic()
            client.sync(kill_and_fetch)
            assert time.monotonic() - started < 15
            assert client.submit(os.getpid).result(60) != pid
        assert dask.config.get(TIMEOUT) == "1ms"


def test_sigint_is_blocked_in_the_workers_only(tmp_path):
    (script := tmp_path / "script.py").write_text(REPORTS_SIGINT)
    result = python(script)
    assert result.stdout.split() == ["False", "True"], result.stderr
