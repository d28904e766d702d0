"""A cluster of the processes that `mpirun` started, through dask-mpi.

Rank 0 is the scheduler, rank 1 goes on as the client, and each other rank is a worker.
"""

import contextlib
import os
import platform
from collections.abc import Iterator, Mapping
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import Client
from distributed.system import MEMORY_LIMIT

from pipeline.clusters import gpus, lifecycle, privacy, tls
from pipeline.errors import DeviceError, InvalidValueError, brief

_FIRST_WORKER = 2


@contextlib.contextmanager
def cluster(options: Mapping[str, Any]) -> Iterator[tuple[str, int] | None]:
    """On the client, the scheduler's address and the number of workers.

    On other ranks it is None, and comes when the client is done.
    """
    try:
        import dask_mpi
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"--cluster mpi needs an MPI library, and halo-pipeline's mpi extra: {brief(error)}"
        ) from error
    world = MPI.COMM_WORLD
    if world.size <= _FIRST_WORKER:
        raise InvalidValueError(
            "--cluster mpi needs a scheduler, a client and the workers. Use mpirun -n 3 or more."
        )
    has_tls = not tls.is_declined(options)
    hosts = world.allgather(platform.node())
    beside = [r for r in range(_FIRST_WORKER, world.size) if hosts[r] == hosts[world.rank]]
    if world.rank in beside:
        _take_gpu(beside.index(world.rank))
    share = max(len(beside), 1)
    settings = {
        "nthreads": max(CPU_COUNT // share, 1),
        "memory_limit": MEMORY_LIMIT // share,
        "dashboard_address": lifecycle.dashboard_address(),
        "interface": "lo" if len(set(hosts)) == 1 and platform.system() == "Linux" else None,
        **options,
        **({"protocol": "tls"} if has_tls else {}),
        "worker_options": {
            "dashboard_address": f"{lifecycle.LOOPBACK}:0",
            **options.get("worker_options", {}),
        },
    }
    with _private(world, has_tls):
        try:
            is_client = dask_mpi.initialize(**settings, exit=False)
        except TypeError as error:
            raise InvalidValueError(f"dask-mpi refuses these options: {brief(error)}") from error
        if not is_client:
            yield None
            return
        address, workers = dask.config.get("scheduler-address"), world.size - _FIRST_WORKER
        try:
            yield address, workers
        finally:
            with Client(address) as client:
                client.wait_for_workers(workers, timeout=60)  # or one would be left
                client.shutdown()


@contextlib.contextmanager
def _private(world: Any, has_tls: bool) -> Iterator[None]:
    """Configure Dask to admit only these ranks. Throw-away keys go through MPI, not by a file."""
    needs_keys = has_tls and not tls.is_set_up(tls.ROLES)
    keys = world.bcast(tls.throw_away_keys() if needs_keys and world.rank == 0 else None)
    preloads = {f"distributed.{r}.preload": privacy.preloads(r) for r in ("scheduler", "worker")}
    with dask.config.set(preloads), tls.using(*keys) if keys else contextlib.nullcontext():
        yield


def _take_gpu(place: int) -> None:
    """The workers of a node take its GPUs in turn. This must come before CUDA starts."""
    with contextlib.suppress(DeviceError):
        entries = list(gpus.visible())
        os.environ["CUDA_VISIBLE_DEVICES"] = entries[place % len(entries)]
