"""Compile the codecs' kernels, and queue them on the current stream."""

import functools
import threading
from typing import Any

import cupy
import numpy as np

from pipeline.backends.cuda import codecs
from pipeline.backends.cuda.kernel import OPTIONS

_compiling = threading.Lock()  # or every thread would compile the same file at once


@functools.cache
def _module(file: str) -> Any:
    return cupy.RawModule(code=codecs.source(file), options=OPTIONS)


@functools.cache
def _kernel(file: str, name: str, gpu: int) -> Any:
    with _compiling:
        return _module(file).get_function(name)


def launch(file: str, name: str, blocks: int, threads: int, *arguments: Any) -> None:
    """An argument that is a Python int is an address or a count."""
    if blocks:
        given = tuple(np.int64(each) if isinstance(each, int) else each for each in arguments)
        _kernel(file, name, cupy.cuda.runtime.getDevice())((blocks,), (threads,), given)
