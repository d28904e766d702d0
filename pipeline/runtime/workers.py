"""Ask the workers, or this process, what they have, and choose the job's one back end."""

import functools
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from pipeline import values
from pipeline._version import __version__
from pipeline.errors import DeviceError, brief
from pipeline.plan import Resources
from pipeline.runtime import gpus

DeviceChoice = Literal["auto", "gpu", "cpu"]
DEVICES = ("auto", "gpu", "cpu")

# The rest of a worker's memory is for Dask's blocks that wait for their neighbours.
_HOST_SHARE = 0.5
_GPU_SHARE = 0.8
_WAIT_FOR_A_WORKER = 60  # seconds


@dataclass(frozen=True)
class Answer:
    version: str
    threads: int
    memory: int
    gpu: gpus.Gpu | None = None
    why_not: str = "the CPU was asked for"


def read_device(device: object) -> DeviceChoice:
    choice: DeviceChoice = values.choice(DEVICES)(device, "device")
    return choice


def current_client() -> Any:
    """The `distributed.Client` that Dask would use, if any."""
    if "distributed" not in sys.modules:
        return None
    from distributed import Client

    try:
        client = Client.current()
    except ValueError:
        return None
    return None if client.status == "closed" else client


def answer(want_gpu: bool, dask_worker: Any = None) -> Answer:
    """Runs on each worker. One whose CUDA context failed still starts, hence the test kernel."""
    from dask.system import CPU_COUNT
    from distributed.system import MEMORY_LIMIT

    threads, memory = CPU_COUNT, MEMORY_LIMIT
    if dask_worker is not None:
        threads = dask_worker.state.nthreads
        memory = dask_worker.memory_manager.memory_limit or memory
    if not want_gpu:
        return Answer(__version__, threads, memory)
    try:
        return Answer(__version__, threads, memory, gpus.probe())
    except DeviceError as error:
        return Answer(__version__, threads, memory, why_not=str(error))


def ask(client: Any, want_gpu: bool) -> dict[str, Answer]:
    if client is None:
        return {"": answer(want_gpu)}
    try:
        client.wait_for_workers(1, timeout=_WAIT_FOR_A_WORKER)
    except TimeoutError:
        raise DeviceError(f"The cluster had no worker for {_WAIT_FOR_A_WORKER} s.") from None
    try:
        answers: dict[str, Any] = client.run(answer, want_gpu, on_error="return")
    except Exception as error:
        raise DeviceError(f"The workers did not answer: {brief(error)}") from error
    for address, reply in answers.items():
        if isinstance(reply, BaseException):
            raise DeviceError(
                f"Worker {address} cannot run halo-pipeline: {brief(reply)}. Install it there."
            )
        if reply.version != __version__:
            raise DeviceError(
                f"Worker {address} has halo-pipeline {reply.version}, but this is {__version__}."
            )
    return answers


def why_no_gpu(answers: dict[str, Answer]) -> str | None:
    failed = {address: each.why_not for address, each in answers.items() if each.gpu is None}
    if not failed:
        return None
    address, reason = next(iter(failed.items()))
    return reason if len(failed) == len(answers) else f"on worker {address}, {reason}"


def resources(client: Any, device: DeviceChoice, memory: int | None = None) -> Resources:
    answers = ask(client, device != "cpu")
    each = list(answers.values())
    threads = min(one.threads for one in each)
    memory = memory or int(min(one.memory for one in each) * _HOST_SHARE)
    if reason := why_no_gpu(answers):
        if device == "gpu":
            raise DeviceError(f"Cannot use a GPU: {reason}.")
        return Resources("cpu", reason, len(each), threads, memory)
    cards = [one.gpu for one in each if one.gpu]
    names = ", ".join(dict.fromkeys(card.name for card in cards))
    sharing = Counter(card.identity for card in cards)
    free = int(min(card.free / sharing[card.identity] for card in cards) * _GPU_SHARE)
    return Resources("gpu", names, len(each), threads, memory, free)


@functools.cache
def local_device(device: DeviceChoice) -> Literal["cpu", "gpu"]:
    """The back end for arrays that are filtered at once, in this process."""
    if device == "cpu":
        return "cpu"
    try:
        gpus.probe()
    except DeviceError as error:
        if device == "gpu":
            raise DeviceError(f"Cannot use a GPU: {error}.") from error
        return "cpu"
    return "gpu"
