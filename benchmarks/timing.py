"""Times our Gaussian and the plain copy, in a process of their own that has a running cluster.

The benchmark's own process prepares and checks the stores, on all cores, between the timings.
"""

import argparse
import contextlib
import importlib.util
import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil
import volumes
from volumes import GAUSSIAN, Place

import pipeline as pl

_NVCOMP = "nvidia.libnvcomp"
_HIDE_NVCOMP = f"import sys; sys.modules[{_NVCOMP!r}] = None"
_LONG = 4  # seconds of a copy, above which a job is too long to be worth warming up


def argument_parser(description: str | None, repeats: int) -> argparse.ArgumentParser:
    """Return a parser of the arguments that the benchmarks of layouts and stores share."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter)
    parser.add_argument("folder", type=Path, help="for the stores; it should be in memory")
    parser.add_argument("--shrink", type=int, default=1, help="divide the planes' sides by this")
    parser.add_argument("--repeats", type=int, default=repeats, help="the most runs of each side")
    parser.add_argument(
        "--budget", type=float, default=2.5, help="repeat no row that has had this many seconds"
    )
    return parser


def seconds_of(run: Callable[[], object], out: Place, cold: Path | None = None) -> float:
    """Time `run`, which writes `out`. Removing the last output is not timed.

    If an input is named as `cold`, the run starts with it out of the page cache, and ends when
    everything is on the disk.
    """
    volumes.remove(out)
    if cold:
        os.sync()
        volumes.evict(cold)
    started = time.perf_counter()
    run()
    if cold:
        os.sync()
    return time.perf_counter() - started


@dataclass(frozen=True)
class Timing:
    seconds: float
    copy_seconds: float
    runs: int  # of each side
    copy_cores: int
    workers: str
    codecs: str
    stage_seconds: dict[str, float]

    HEADER = (
        *("Seconds", "Copy, s", "Times the copy", "Runs"),
        *("Copy's cores", "Workers", "Codecs", "Thread seconds"),
    )

    def cells(self) -> list[str]:
        figures = self.seconds, self.copy_seconds, self.seconds / self.copy_seconds
        stages = ", ".join(f"{stage} {spent:.2f}" for stage, spent in self.stage_seconds.items())
        facts = self.runs, self.copy_cores, self.workers, self.codecs, stages
        return [*(f"{figure:.2f}" for figure in figures), *map(str, facts)]


class Timer:
    """A process with a cluster, which starts in the background.

    With `cores`, it runs under taskset on that many. `env` adds to its environment.
    """

    def __init__(
        self,
        arguments: argparse.Namespace,
        cores: int | None = None,
        nvcomp: bool = True,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._connection, theirs = Pipe()
        command = [sys.executable, __file__, str(theirs.fileno())]
        if cores:
            chosen = sorted(os.sched_getaffinity(0))[:cores]
            command = ["taskset", "--cpu-list", ",".join(map(str, chosen)), *command]
        with theirs:
            self._process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], env={**os.environ, **(env or {})}
            )
        self._connection.send((arguments.repeats, arguments.budget, nvcomp))

    def wait(self) -> None:
        """Wait until the cluster is running, or has failed to start."""
        self._connection.poll(None)

    def time(self, source: Place, out: Place, codec: str, on_disk: bool = False) -> Timing:
        """Time both sides, and leave our result at `out`."""
        try:
            self._connection.recv()
            self._connection.send((source, out, codec, on_disk))
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            reply = "The process that times the jobs has ended."
        if isinstance(reply, str):
            raise RuntimeError(reply)
        return Timing(**reply)

    def close(self) -> None:
        self._connection.close()
        self._process.wait()


class _Race:
    """Runs the copy and our job in turns, equally often, and keeps the best time of each."""

    def __init__(self, client: Any, repeats: int, budget: float) -> None:
        self._client, self._repeats, self._budget = client, repeats, budget
        self._warm: set[tuple[type, str, str]] = set()

    def run(self, source: Place, out: Place, codec: str, on_disk: bool) -> Timing:
        reports, cold = [], Path(source) if on_disk else None

        def ours() -> None:
            reports.append(GAUSSIAN.apply(pl.open(source)).save(out))

        def copy() -> None:
            volumes.copy(source, out, sync=on_disk)

        if not self._warm:  # The first copy also pays for tensorstore's threads and memory.
            seconds_of(copy, out)
        own, copies = [], []
        while not own or (len(own) < self._repeats and sum(own + copies) < self._budget):
            copies.append(seconds_of(copy, out, cold))
            # The first job with a kind of store or a codec loads libraries and compiles kernels.
            kind = type(source), codec
            if kind not in self._warm and (not self._warm or copies[0] < _LONG):
                seconds_of(ours, out)
            self._warm.add(kind)
            own.append(seconds_of(ours, out, cold))
        best = reports[-len(own) :][own.index(min(own))]
        workers = f"{best.device}: {'; '.join(self._client.run(_describe_worker).values())}"
        cores = len(os.sched_getaffinity(0))
        facts = len(own), cores, workers, best.codecs, best.stage_seconds
        return Timing(min(own), min(copies), *facts)


def _for_each_thread(action: Callable[[int], Any]) -> list[Any]:
    results = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            results.append(action(int(thread.name)))
    return results


def _bind_worker(cores: set[int]) -> None:
    """Take back the cores that dask-cuda gives a worker beyond those that taskset allows."""
    _for_each_thread(lambda t: os.sched_setaffinity(t, os.sched_getaffinity(t) & cores or cores))


def _describe_worker(dask_worker: Any) -> str:
    cores = set().union(*_for_each_thread(os.sched_getaffinity))
    has_nvcomp = importlib.util.find_spec("nvidia") and importlib.util.find_spec(_NVCOMP)
    threads = dask_worker.state.nthreads
    return f"{len(cores)} cores, {threads} threads, {'with' if has_nvcomp else 'no'} nvCOMP"


def _serve(connection: Connection) -> None:
    repeats, budget, nvcomp = connection.recv()
    cores = os.sched_getaffinity(0)
    with (
        pl.cluster(**({} if nvcomp else {"preload": [_HIDE_NVCOMP]})) as client,
        contextlib.suppress(EOFError, ConnectionError),
    ):
        race = _Race(client, repeats, budget)
        while True:
            client.run(_bind_worker, cores)
            connection.send("ready")
            request = connection.recv()
            try:
                reply: object = vars(race.run(*request))
            except Exception as error:
                traceback.print_exc()
                reply = repr(error)
            connection.send(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))


@contextlib.contextmanager
def peaks(pids: list[int]) -> Iterator[list[int]]:
    """Yield a list that has the highest resident bytes of each process when the block ends."""
    found, ended = [0] * len(pids), threading.Event()

    def watch() -> None:
        processes = list(map(psutil.Process, pids))
        while not ended.wait(0.05):
            found[:] = map(max, found, (each.memory_info().rss for each in processes))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield found
    finally:
        ended.set()
        thread.join()


def watch_gpu(dask_worker: Any) -> None:
    """After each allocation, note the bytes in use in CuPy's pool, and the pool's size."""
    import cupy

    pool, sizes = cupy.get_default_memory_pool(), []

    def allocate(size: int) -> Any:
        memory = pool.malloc(size)
        sizes.append((pool.used_bytes(), pool.total_bytes()))
        return memory

    pool.free_all_blocks()
    cupy.cuda.set_allocator(allocate)
    dask_worker.gpu_sizes = sizes
