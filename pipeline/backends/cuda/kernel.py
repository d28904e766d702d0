"""A specialised CUDA kernel, and one launch of it."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pipeline.core.dtypes import DType
from pipeline.core.geometry import ceil_div

OPTIONS = ("--std=c++17",)
WIDEST_ACCESS = 16  # bytes
PLAIN_SHARED_BYTES = 48 * 1024  # the shared memory that a block gets on any GPU without opting in
MOST_SHARED_BYTES = 64 * 1024  # what any GPU gives a block that opts in
MOST_INDEX = 2**30  # the fast kernels index with 32 bits

Defines = tuple[tuple[str, int | str], ...]


class Types(NamedTuple):
    """The types and options that every kernel is specialised for. common.cuh explains each."""

    source: DType
    total: DType
    work: DType
    result: DType
    other: DType
    finish: str = ""
    counting: bool = False

    @property
    def widest_written(self) -> int:
        """The item size of the wider of `result` and `other`, which are indexed alike."""
        return max(self.result.itemsize, self.other.itemsize)


@dataclass(frozen=True)
class Kernel:
    template: str  # the name of a .cu file
    label: str
    types: Types
    threads: int
    defines: Defines = ()
    shared_bytes: int = 0  # dynamic shared memory that every launch has; it may need opting in

    @property
    def name(self) -> str:
        """The name that a profiler shows, such as `march_17x17_u16_f32`."""
        parts = (self.template, self.label, _ctype(self.types.source), _ctype(self.types.result))
        return "_".join(part for part in parts if part)

    @property
    def source(self) -> str:
        types = self.types
        defines: Defines = (
            ("NAME", self.name),
            ("In", _ctype(types.source)),
            ("Sum", _ctype(types.total)),
            ("Real", _ctype(types.work)),
            ("Out", _ctype(types.result)),
            ("Other", _ctype(types.other)),
            ("FINISH", f'"{types.finish}"'),
            ("COUNT", int(types.counting)),
            ("THREADS", self.threads),
            ("SHARED_BYTES", self.shared_bytes),
            *self.defines,
        )
        prelude = "".join(f"#define {name} {value}\n" for name, value in defines)
        return prelude + _read("common.cuh") + _read(f"{self.template}.cu")


class Table(NamedTuple):
    """An argument that the kernel reads from device memory."""

    values: np.ndarray[Any, Any]


class Scratch(NamedTuple):
    """An argument that is device memory for the kernel's own use."""

    nbytes: int


@dataclass(frozen=True)
class Launch:
    """A kernel and how to launch it.

    `configure` takes the number of blocks that the GPU can run at once. It returns the number of
    blocks to launch, and the kernel's own arguments.
    """

    kernel: Kernel
    configure: Callable[[int], tuple[int, Sequence[Any]]]
    shared_bytes: int = 0  # besides the kernel's own

    @classmethod
    def of(cls, kernel: Kernel, blocks: int, *arguments: Any, shared_bytes: int = 0) -> "Launch":
        return cls(kernel, lambda _: (blocks, arguments), shared_bytes)


def odd_multiple(length: int, step: int) -> int:
    """Pad a line of shared memory against bank conflicts, as common.cuh does."""
    return (ceil_div(length, step) | 1) * step


def by_value(values: ArrayLike, dtype: DType | type = np.int64) -> np.ndarray[Any, Any]:
    """Pack `values` as a kernel argument for a C struct that holds exactly those values."""
    flat = np.ascontiguousarray(values, dtype).reshape(-1)
    return flat.view(_struct(flat.dtype, flat.size))


@functools.cache
def _struct(dtype: DType, size: int) -> DType:
    return np.dtype([("values", dtype, (size,))])


def _ctype(dtype: DType) -> str:
    return f"{dtype.kind}{8 * dtype.itemsize}"


@functools.cache
def _read(name: str) -> str:
    """Read a kernel file with its headers pasted in, since CuPy's cache ignores included files."""
    text = (resources.files(__package__) / "kernels" / name).read_text(encoding="utf-8")

    def paste(line: re.Match[str]) -> str:
        following = text.count("\n", 0, line.end()) + 2
        return f'{_read(line[1])}#line {following} "{name}"'

    return f'#line 1 "{name}"\n' + re.sub(r'^#include "(.+)"$', paste, text, flags=re.MULTILINE)
