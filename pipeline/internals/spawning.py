"""Tells whether `multiprocessing` is importing the main script in a new process.

This reads the private flag `_inheriting` of the current process. The public way to find out is to
start a process and catch the error, but Dask would first start a scheduler and then report only
that its workers failed.
"""

import multiprocessing


def is_importing_main() -> bool:
    """Whether this is a spawned process that is still running the main script's top level."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))
