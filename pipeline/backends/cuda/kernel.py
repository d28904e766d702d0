"""A specialised CUDA kernel, and one launch of it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pipeline.dtypes import DType

OPTIONS = ("--std=c++17",)
WIDEST_ACCESS = 16  # bytes

Defines = tuple[tuple[str, int | str], ...]


class Types(NamedTuple):
    """What every kernel is specialised for; common.cuh explains each."""

    source: DType
    total: DType
    work: DType
    result: DType
    affines: int
    counting: bool


@dataclass(frozen=True)
class Kernel:
    template: str  # the name of a .cu file
    label: str
    types: Types
    defines: Defines

    @property
    def name(self) -> str:
        """What a profiler shows, such as `march_17x17_u16_f32`."""
        parts = (self.template, self.label, _ctype(self.types.source), _ctype(self.types.result))
        return "_".join(part for part in parts if part)

    @property
    def source(self) -> str:
        """The whole text. Nothing is #included, since CuPy's cache would not see it change."""
        types = self.types
        defines: Defines = (
            ("NAME", self.name),
            ("In", _ctype(types.source)),
            ("Sum", _ctype(types.total)),
            ("Real", _ctype(types.work)),
            ("Out", _ctype(types.result)),
            ("AFFINES", types.affines),
            ("COUNT", int(types.counting)),
            *self.defines,
        )
        prelude = "".join(f"#define {name} {value}\n" for name, value in defines)
        return prelude + _read("common.cuh") + _read(f"{self.template}.cu")


@dataclass(frozen=True)
class Launch:
    """`configure` is told how many blocks the GPU runs at once, and returns how many to start and
    the arguments that follow (in, out, tally, affines). A `Table` among them is uploaded.
    """

    kernel: Kernel
    threads: int
    configure: Callable[[int], tuple[int, Sequence[Any]]]


class Table(NamedTuple):
    """An argument that the kernel reads from device memory."""

    values: np.ndarray[Any, Any]


def by_value(values: ArrayLike, dtype: DType | type) -> np.ndarray[Any, Any]:
    """`values` as an argument for a C struct that holds just those."""
    flat = np.ascontiguousarray(values, dtype).reshape(-1)
    return flat.view(_struct(flat.dtype, flat.size))


@functools.cache
def _struct(dtype: DType, size: int) -> DType:
    return np.dtype([("values", dtype, (size,))])


def _ctype(dtype: DType) -> str:
    return f"{dtype.kind}{8 * dtype.itemsize}"


@functools.cache
def _read(name: str) -> str:
    text = (resources.files(__package__) / "kernels" / name).read_text(encoding="utf-8")
    return f'#line 1 "{name}"\n{text}'
