"""Starts or joins the cluster that a command runs on."""

import contextlib
import functools
import logging
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import yaml

from pipeline import api
from pipeline.cli.terminal import DONE, say
from pipeline.clusters import tls
from pipeline.diagnostics.dashboard import performance
from pipeline.errors import InvalidValueError
from pipeline.util.text import plural

Command = Callable[[Namespace], int]


def deployed(command: Command) -> Command:
    """Decorate a command so that TLS and, with --cluster mpi, the MPI cluster are set up for it.

    Under `mpirun`, only the client's rank runs the command. The other ranks become the scheduler
    and the workers.
    """

    @functools.wraps(command)
    def run(arguments: Namespace) -> int:
        with tls.configured(arguments.tls_ca_file, arguments.tls_cert, arguments.tls_key):
            if str(arguments.cluster).lower() != "mpi":
                return command(arguments)
            from pipeline.clusters import mpi

            if arguments.workers:
                raise InvalidValueError("With --cluster mpi, mpirun -n sets the workers.")
            logging.getLogger("distributed").setLevel(_log_level(arguments))
            with mpi.cluster(_cluster_options(arguments)) as started:
                if started is None:
                    return DONE
                arguments.cluster, arguments.workers = started
                arguments.cluster_option = []
                return command(arguments)

    return run


@contextlib.contextmanager
def cluster(options: Mapping[str, Any], arguments: Namespace) -> Iterator[int]:
    """Start or join the cluster that the options ask for, and yield its number of workers."""
    where, workers = options.get("cluster", "local"), options.get("workers")
    extra = _cluster_options(arguments)
    if extra and where != "local":
        raise InvalidValueError(f"--cluster-option is for a local or MPI cluster, not for {where}.")
    if where == "none":
        say("cluster", "none: this process's threads")
        yield 1
        return

    from pipeline.clusters import lifecycle

    if where == "local":
        own = {
            name: options[name]
            for name in ("device", "workers", "workers_per_gpu")
            if name in options
        }
        client = api.cluster(**{"silence_logs": _log_level(arguments), **own, **extra})
    else:
        client = lifecycle.join(where, workers)
    with client:
        threads = client.nthreads()
        kind = where if client.cluster is None else type(client.cluster).__name__
        say(
            "cluster",
            f"{kind}, {plural(len(threads), 'worker')}, {plural(sum(threads.values()), 'thread')}",
        )
        say("dashboard", client.dashboard_link)
        say("live page", client.dashboard_link.removesuffix("status") + "pipeline")
        report = None if getattr(arguments, "dry_run", True) else arguments.performance_report
        with performance.recorded(report):
            yield max(len(threads), 1)


def _log_level(arguments: Namespace) -> int:
    """Silence Dask's log unless --debug is given, since the command reports errors itself."""
    return logging.WARNING if arguments.debug else logging.CRITICAL


def _cluster_options(arguments: Namespace) -> dict[str, Any]:
    """Parse the values of --cluster-option as keyword arguments for the cluster's class."""
    options = {}
    for pair in arguments.cluster_option:
        name, equals, text = pair.partition("=")
        if not equals:
            raise InvalidValueError(f"--cluster-option takes NAME=VALUE, not {pair!r}.")
        try:
            value = yaml.safe_load(text) if ":" not in text else text
        except yaml.YAMLError:
            value = text
        options[name.replace("-", "_")] = value
    return options
