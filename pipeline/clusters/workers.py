"""Query the resources of the workers, or of this process, and choose the job's back end."""

import functools
import os
import platform
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Literal, TypeGuard

from pipeline._version import __version__
from pipeline.clusters import fallback, gpus
from pipeline.clusters.cards import NoGpuError
from pipeline.clusters.probing import probe
from pipeline.errors import ClusterError, DeviceError, PipelineWarning, brief
from pipeline.internals.adaptive import is_adaptive
from pipeline.internals.system_memory import memory_limit
from pipeline.plan import Resources
from pipeline.redaction import protect_logs
from pipeline.util import threads as helper_threads
from pipeline.util import values

DeviceChoice = Literal["auto", "gpu", "cpu"]
DEVICES = ("auto", "gpu", "cpu")

_HOST_SHARE = 0.5  # of a worker's memory; Dask starts to spill not far above this share
_MOST_CORES_PER_GPU = 32
_GPU_SHARE = 0.8
WAIT_FOR_A_WORKER = 60  # seconds


@dataclass(frozen=True)
class Answer:
    """A worker's report of its version and resources."""

    version: str
    threads: int
    memory: int
    gpu: gpus.Gpu | None = None
    why_not: str = "the CPU was asked for"
    nvcomp: bool = False
    cores: int = 1  # the number of cores that the worker may run on
    # The host name and the CPU affinity, which are equal for workers that share their cores.
    affinity: tuple[str, frozenset[int]] = ("", frozenset())
    has_unusable_gpu: bool = False


class WorkerTimeout:
    """Ends a job that has had no worker for too long, unless the cluster expects more."""

    def __init__(self, client: Any, *, has_begun: bool) -> None:
        self._client, self._has_begun, self._since = client, has_begun, time.monotonic()
        self._has_warned = False

    def check(self, workers: int, *, has_refused: bool = False) -> None:
        """With `has_refused`, there are workers that are unfit, so more are unlikely to help."""
        if workers:
            self._since = time.monotonic()
        elif time.monotonic() - self._since > WAIT_FOR_A_WORKER:
            text = f"The cluster had no usable worker for {WAIT_FOR_A_WORKER} s."
            if has_refused or not self._expects_workers():
                raise (ClusterError if self._has_begun else DeviceError)(text)
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(f"{text} The job waits for one.", PipelineWarning, stacklevel=1)

    def _expects_workers(self) -> bool:
        """Return whether workers may still arrive.

        A client that connected by address cannot see a batch queue, so it expects workers only
        until the job has begun.
        """
        from distributed import LocalCluster

        if (cluster := self._client.cluster) is None:
            return not self._has_begun
        is_queued = not isinstance(cluster, LocalCluster) and bool(getattr(cluster, "plan", None))
        return is_adaptive(cluster) or is_queued


def check_connected(client: Any) -> None:
    if client.status != "running":
        raise ClusterError("The connection to the scheduler was lost.")


def list_workers(client: Any) -> dict[str, Any]:
    """Return the scheduler's description of each worker, by address.

    `Client.scheduler_info` will not do. It returns a cache, which the client's periodic refresh
    can replace at any moment with one that lists no workers.
    """
    check_connected(client)
    return dict(client.sync(client.scheduler.identity, n_workers=-1)["workers"])


def read_device(device: object) -> DeviceChoice:
    choice: DeviceChoice = values.choice(DEVICES)(device, "device")
    return choice


def is_scheduler_file(where: object) -> TypeGuard[str]:
    return isinstance(where, str) and where.lower().endswith(".json")


def current_client() -> Any:
    """Return Dask's current `distributed.Client`, or None. A nested job never uses one."""
    if "distributed" not in sys.modules or helper_threads.depth():
        return None
    from distributed import Client

    try:
        client = Client.current()
    except ValueError:
        return None
    return None if client.status == "closed" else client


def answer(want_gpu: bool, dask_worker: Any = None) -> Answer:
    """Report the resources of the worker that this runs on.

    A worker starts even if its CUDA context fails, so the GPU is probed with a test kernel.
    """
    from dask.system import CPU_COUNT

    threads, memory = CPU_COUNT, memory_limit()
    if dask_worker is not None:
        import_module("pipeline.api")  # now, since two threads that import it can break each other
        protect_logs()
        threads = dask_worker.state.nthreads
        memory = dask_worker.memory_manager.memory_limit or memory
    if not want_gpu:
        return Answer(__version__, threads, memory)
    try:
        gpu = probe()
    except DeviceError as error:
        has_one = not isinstance(error, NoGpuError)
        return Answer(__version__, threads, memory, why_not=str(error), has_unusable_gpu=has_one)
    # dask-cuda binds a worker to the cores that are near its GPU.
    allowed = frozenset(os.sched_getaffinity(0) if sys.platform == "linux" else range(CPU_COUNT))
    cores, affinity = min(len(allowed), CPU_COUNT), (platform.node(), allowed)
    return Answer(__version__, threads, memory, gpu, "", gpus.has_nvcomp(), cores, affinity)


def run_on(
    client: Any, function: Callable[..., Any], names: Sequence[str] | None
) -> dict[str, Any]:
    """Run `function` on the named workers, or on all. Those that have left are omitted."""
    try:
        replies: dict[str, Any] = client.run(function, workers=names, on_error="return")
        failed = {
            name: reply for name, reply in replies.items() if isinstance(reply, BaseException)
        }
        present = client.nthreads() if failed else ()
    except Exception as error:
        raise DeviceError(f"The workers did not answer: {brief(error)}") from error
    for name, failure in failed.items():
        if name in present:
            raise DeviceError(
                f"Worker {name} cannot run halo-pipeline {__version__}: {brief(failure)}. "
                "Install this version there."
            )
    return {name: reply for name, reply in replies.items() if name not in failed}


def ask(client: Any, want_gpu: bool, names: Sequence[str] | None = None) -> dict[str, Answer]:
    if names is None:
        _wait_for_a_worker(client)
    answers: dict[str, Answer] = run_on(client, functools.partial(answer, want_gpu), names)
    if not answers:
        raise DeviceError("The workers left before they answered.")
    for name, reply in answers.items():
        if reply.version != __version__:
            raise DeviceError(
                f"Worker {name} has halo-pipeline {reply.version}, but this is {__version__}."
            )
    return answers


def _wait_for_a_worker(client: Any) -> None:
    check_connected(client)
    if client.nthreads():
        return
    # An adaptive cluster starts a worker only for a task.
    demand, timeout = client.submit(int, pure=False), WorkerTimeout(client, has_begun=False)
    try:
        while not client.nthreads():
            timeout.check(0)
            time.sleep(0.1)
            check_connected(client)
    finally:
        demand.release()


def _ask_here(want_gpu: bool, every_gpu: bool) -> dict[str, Answer]:
    """Describe this process as one worker, or with `every_gpu` as one per working GPU."""
    own = answer(want_gpu)
    if own.gpu is None:
        return {"cpu": own}
    answers = {f"gpu {gpus.current()}": own}

    def ask_one(name: str) -> Answer:
        gpus.use(gpus.number(name))
        return answer(want_gpu=True)

    with ThreadPoolExecutor() as pool:  # threads leave the caller's current GPU unchanged
        names = gpus.local_names() if every_gpu else ()
        asked = {name: pool.submit(ask_one, name) for name in names if name not in answers}
    for name, reply in asked.items():
        if reply.exception() is None and reply.result().gpu:
            answers[name] = reply.result()
    memory = own.memory // len(answers)
    return {name: replace(each, threads=1, memory=memory) for name, each in answers.items()}


def why_no_gpu(answers: dict[str, Answer]) -> str | None:
    failed = {address: each.why_not for address, each in answers.items() if each.gpu is None}
    if not failed:
        return None
    # A GPU that could be mended says more than a worker that has none.
    address = max(failed, key=lambda address: answers[address].has_unusable_gpu)
    if len(failed) == len(answers):
        return failed[address]
    remedy = "" if answers[address].has_unusable_gpu else ": leave that worker out"
    return f"on worker {address}, {failed[address]}{remedy}"


def resources(
    client: Any,
    device: DeviceChoice,
    memory: int | None = None,
    gpu_memory: int | None = None,
    *,
    every_gpu: bool = False,
) -> Resources:
    """Choose the back end, and return the threads and memory that each worker may use.

    Without a client, `every_gpu` uses all of this process's GPUs instead of only the current one.
    """
    want_gpu = device != "cpu"
    answers = _ask_here(want_gpu, every_gpu) if client is None else ask(client, want_gpu)
    each = list(answers.values())
    memory = memory or int(min(one.memory for one in each) * _HOST_SHARE)
    kind: dict[str, Any] = {"is_local": client is None}
    kind["is_adaptive"] = client is not None and is_adaptive(client.cluster)
    if reason := why_no_gpu(answers):
        if device == "gpu":
            raise DeviceError(f"Cannot use a GPU: {reason}.")
        if any(one.gpu or one.has_unusable_gpu for one in each):
            fallback.warn(reason)
        threads = min(one.threads for one in each)
        return Resources("cpu", reason, tuple(answers), threads, memory, **kind)
    # dask-cuda gives a worker one thread, but a GPU needs its share of the cores to keep it fed.
    sharing_cores = Counter(one.affinity for one in each)
    threads = min(
        max(one.threads, min(one.cores // sharing_cores[one.affinity], _MOST_CORES_PER_GPU))
        for one in each
    )
    cards = [one.gpu for one in each if one.gpu]
    names = ", ".join(dict.fromkeys(card.name for card in cards))
    sharing = Counter(card.identity for card in cards)
    free = min(card.free // sharing[card.identity] for card in cards)
    limit = gpu_memory and gpu_memory // max(sharing.values())
    usable = int(min(free, limit or free) * _GPU_SHARE)
    nvcomp = all(one.nvcomp for one in each)
    return Resources("gpu", names, tuple(answers), threads, memory, usable, nvcomp, limit, **kind)


@functools.cache
def local_device(device: DeviceChoice) -> Literal["cpu", "gpu"]:
    """Return the back end for arrays that are filtered eagerly in this process."""
    if device == "cpu":
        return "cpu"
    try:
        probe()
    except DeviceError as error:
        if device == "gpu":
            raise DeviceError(f"Cannot use a GPU: {error}.") from error
        if not isinstance(error, NoGpuError):
            fallback.warn(str(error))
        return "cpu"
    return "gpu"
