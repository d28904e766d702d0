"""Whether a worker may have a job's tiles. One that may not is named, with the cause."""

import functools
import multiprocessing
import os
import signal
from collections.abc import Sequence
from typing import Any

from pipeline.clusters import workers
from pipeline.errors import AccessError, DeviceError, PipelineError
from pipeline.execution.work import Work
from pipeline.storage import Reader, Writer


def admit(client: Any, work: Work, name: str) -> None:
    """Everything that the first workers were asked, for one that joins later."""
    answers = workers.ask(client, work.device == "gpu", [name])
    if work.device == "gpu" and (reason := workers.why_no_gpu(answers)):
        raise DeviceError(f"Worker {name} cannot use a GPU: {reason}.")
    check_access(client, [name], work)


def shield(client: Any) -> None:
    """Jupyter interrupts a kernel's children too, which would end the workers that it started."""
    client.run(_ignore_interrupts, os.getpid(), on_error="ignore")


def _ignore_interrupts(kernel: int) -> None:
    parent = multiprocessing.parent_process()
    if parent and parent.pid == kernel:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def check_access(client: Any, names: Sequence[str], work: Work) -> None:
    reader = work.reader if work.reader and work.reader.folder else None
    if reader is None and work.writer is None:
        return
    fingerprint = reader.fingerprint() if reader else None
    look = functools.partial(_obstacle, reader, fingerprint, work.writer)
    for name, obstacle in workers.run_on(client, look, names).items():
        if obstacle:
            raise AccessError(
                f"Worker {name} {obstacle}. Every worker needs the same files under the same paths."
            )


def _obstacle(reader: Reader | None, fingerprint: str | None, writer: Writer | None) -> str | None:
    try:
        if reader and reader.fingerprint() != fingerprint:
            return f"finds other pixels in the input {reader.name}"
    except PipelineError as error:
        return f"cannot see the input. {error}"
    try:
        if writer:
            writer.try_out()
    except PipelineError as error:
        return f"cannot see the output's folder. {error}"
    return None
