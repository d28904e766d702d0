"""Starts a local cluster, or joins a running one.

This module is imported on demand, because importing `distributed` is slow.
"""

import contextlib
import copy
import json
import logging
import multiprocessing
import signal
import socket
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Security
from distributed.system import MEMORY_LIMIT

from pipeline.clusters import gpus, lost_workers, privacy, tls
from pipeline.clusters.workers import DeviceChoice, ask, is_scheduler_file, why_no_gpu
from pipeline.diagnostics import dashboard
from pipeline.errors import DeviceError, InvalidValueError, PipelineError, brief, root_cause
from pipeline.internals.spawning import is_importing_main
from pipeline.util.values import expanded, read_text

LOOPBACK = "127.0.0.1"
_DASHBOARD_PORT = 8787
_CORES_PER_CPU_WORKER = 8  # More threads than this contend for the GIL.
_MAX_THREADS_PER_GPU_WORKER = 16
_WAIT_FOR_WORKERS = 600  # seconds
_MAX_SCHEDULER_FILE_BYTES = 2**26


class _OwningClient(Client):
    """A client that closes its local cluster when it is closed itself."""

    def __init__(self, cluster: Any) -> None:
        self._on_close = contextlib.ExitStack()
        # Results that went through the scheduler would be encrypted and decrypted twice.
        super().__init__(cluster, direct_to_workers=True)
        self._on_close.enter_context(lost_workers.waiting_for_restarts())
        cluster.scheduler.add_plugin(lost_workers.DropConnections(self))
        dashboard.add_page(self)

    def close(self, *args: Any, **kwargs: Any) -> Any:
        cluster = self.cluster
        with self._on_close:
            try:
                return super().close(*args, **kwargs)
            finally:
                # While Python exits, the cluster's event loop would never answer.
                if cluster is not None and not sys.is_finalizing():
                    cluster.close()

    def shutdown(self) -> Any:
        with self._on_close:
            return super().shutdown()


@contextlib.contextmanager
def _sigint_blocked() -> Iterator[None]:
    """Block SIGINT, so that the processes started within this block never receive it.

    A terminal and Jupyter send it to the whole process group, but only the client should handle it.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    # The first lock starts multiprocessing's resource tracker, and starting that unblocks SIGINT.
    multiprocessing.get_context("spawn").Lock()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start(
    device: DeviceChoice, workers: int | None, workers_per_gpu: int, options: dict[str, Any]
) -> Client:
    """Start a local cluster and return its client. `auto` uses the CPU if no GPU works."""
    if is_importing_main():
        raise DeviceError(
            "Each worker imports your script, so pl.cluster() must be called under "
            "`if __name__ == '__main__':`."
        )
    reason = "the cluster was started for the CPU"
    if device != "cpu":
        try:
            return _checked_gpu_client(
                gpu_cluster(_gpu_entries(), workers, workers_per_gpu, options)
            )
        except DeviceError as error:
            if device == "gpu":
                raise DeviceError(f"Cannot use a GPU: {error}.") from error
            reason = str(error)
        options = {
            name: value for name, value in options.items() if not _is_gpu_option(name, value)
        }
    try:
        return _OwningClient(_cpu_cluster(workers, reason, options))
    except (OSError, RuntimeError) as error:
        raise DeviceError(f"The local cluster did not start: {brief(root_cause(error))}") from error


def join(where: str, workers: int | None = None) -> Client:
    """Connect to the scheduler at an address or in a scheduler file, and wait for `workers`."""
    address = _address_in(expanded(where)) if is_scheduler_file(where) else where
    secure, scheme = tls.is_set_up(["client"]), address.partition("://")[0]
    if scheme == "tls" and not secure:
        raise InvalidValueError(
            f"{address} needs --tls-ca-file, --tls-cert and --tls-key. To join a pl.cluster(), "
            "start it with keys of your own."
        )
    if secure and Security().require_encryption and scheme not in ("tls", "wss"):
        raise InvalidValueError(f"TLS is asked for, but the address {address} is not tls://.")
    try:
        client = Client(address, timeout=15)
    except (OSError, ValueError) as error:
        raise DeviceError(
            f"Cannot join a scheduler at {address!r}: {brief(error)}. "
            "Give local, none, or an address such as tcp://host:8786."
        ) from error
    try:
        if workers:
            client.wait_for_workers(workers, timeout=_WAIT_FOR_WORKERS)
    except TimeoutError:
        joined = len(client.nthreads())
        client.close()
        raise DeviceError(
            f"Only {joined} of {workers} workers came in {_WAIT_FOR_WORKERS} s."
        ) from None
    dashboard.add_page(client)
    return client


def _address_in(path: Path) -> str:
    text = read_text(path, "scheduler file", _MAX_SCHEDULER_FILE_BYTES)
    try:
        return str(json.loads(text)["address"])
    except (ValueError, LookupError, TypeError):
        raise InvalidValueError(f"{path} is not a scheduler file: it gives no address.") from None


def _is_gpu_option(option: str, value: object) -> bool:
    """Whether only dask-cuda knows this option, so that a fallback to the CPU must drop it."""
    if option == "protocol":
        return str(value).startswith("ucx")
    return option.startswith(
        ("CUDA_", "rmm_", "enable_", "cudf_", "device_memory_limit", "log_spilling", "pre_import")
    )


def _gpu_entries() -> list[str]:
    """Return the visible GPUs as entries of CUDA_VISIBLE_DEVICES. Require CuPy and dask-cuda."""
    entries = list(gpus.visible())
    gpus.require("cupy", "CuPy")
    gpus.require("dask_cuda", "dask-cuda")
    return entries


@_sigint_blocked()
def gpu_cluster(
    entries: list[str], workers: int | None, workers_per_gpu: int, options: dict[str, Any]
) -> Any:
    """Start a `LocalCUDACluster` on the GPUs that have these entries in CUDA_VISIBLE_DEVICES."""
    options = _with_privacy(options)
    entries = options.pop("CUDA_VISIBLE_DEVICES", entries)
    entries = entries.split(",") if isinstance(entries, str) else list(entries)
    workers = workers or len(entries) * workers_per_gpu
    if workers > len(entries) * workers_per_gpu:
        raise InvalidValueError(
            f"{workers} workers were asked for, but {len(entries)} GPU(s) take "
            f"{workers_per_gpu} each. Ask for fewer, or for the device cpu."
        )
    defaults = {
        "n_workers": min(workers, len(entries)),
        # The threads process tiles, read ahead, and run the user's own tasks.
        "threads_per_worker": min(max(CPU_COUNT // workers, 1), _MAX_THREADS_PER_GPU_WORKER),
        "memory_limit": MEMORY_LIMIT // workers,
    }
    try:
        from dask_cuda import LocalCUDACluster

        cluster = LocalCUDACluster(entries, **{**defaults, **options})
    except (TypeError, ValueError) as error:
        raise InvalidValueError(f"dask-cuda refuses these options: {brief(error)}") from error
    except Exception as error:
        raise DeviceError(f"dask-cuda did not start: {brief(root_cause(error))}") from error
    # dask-cuda starts one worker for each GPU, so further workers get copies of those specs.
    specs = list(cluster.worker_spec.items())
    for extra in range(len(specs), workers):
        name, spec = specs[extra % len(specs)]
        cluster.worker_spec[f"{name}-{extra // len(specs)}"] = copy.deepcopy(spec)
    try:
        cluster.scale(workers)
        cluster.wait_for_workers(workers, timeout=120)
    except Exception as error:
        cluster.close()
        raise DeviceError(f"not every worker started: {brief(error)}") from error
    return cluster


def _checked_gpu_client(cluster: Any) -> Client:
    """Return a client of the cluster if its workers can use their GPUs, or else close it."""
    client = _OwningClient(cluster)
    try:
        if reason := why_no_gpu(ask(client, want_gpu=True)):
            raise DeviceError(reason)
    except (PipelineError, KeyboardInterrupt):
        client.close()
        raise
    return client


@_sigint_blocked()
def _cpu_cluster(workers: int | None, reason: str, options: dict[str, Any]) -> LocalCluster:
    workers = workers or -(-CPU_COUNT // _CORES_PER_CPU_WORKER)
    sizes = {"n_workers": workers, "threads_per_worker": max(CPU_COUNT // workers, 1)}
    settings: dict[str, Any] = {**sizes, **_with_privacy(options)}
    if settings.get("processes", True):
        settings["env"] = {gpus.CPU_ONLY: reason, **options.get("env", {})}
        settings.setdefault("memory_limit", MEMORY_LIMIT // workers)
    try:
        return LocalCluster(**settings)
    except TypeError as error:
        raise InvalidValueError(f"A CPU cluster refuses these options: {brief(error)}") from error


def dashboard_address() -> str:
    """Return a loopback address for the dashboard: Dask's usual port if it is free, or else any."""
    # Another cluster can take the port before this one does. Dask then finds a free one.
    warnings.filterwarnings("ignore", f"Port {_DASHBOARD_PORT} is already in use")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, _DASHBOARD_PORT))
        except OSError:
            return f"{LOOPBACK}:0"
    return f"{LOOPBACK}:{_DASHBOARD_PORT}"


def _with_privacy(options: dict[str, Any]) -> dict[str, Any]:
    """Return the user's options, plus the settings that keep other accounts and machines out."""
    settings = {"dashboard_address": dashboard_address(), "silence_logs": logging.ERROR}
    if "interface" in options or "host" in options:
        # By default, a worker serves HTTP on the interface on which it listens for the cluster.
        settings["worker_dashboard_address"] = f"{LOOPBACK}:0"
    else:
        settings["host"] = LOOPBACK
    scheduler = dict(options.get("scheduler_kwargs") or {})
    scheduler["preload"] = privacy.preloads("scheduler", scheduler.get("preload"))
    preload = privacy.preloads("worker", options.get("preload"))
    return {**settings, **tls.secured(options), "scheduler_kwargs": scheduler, "preload": preload}
