"""Which dtypes can be filtered, and the float in which each is computed."""

import importlib
import sys
from typing import Any

import numpy as np

from pipeline.errors import InvalidTypeError

DType = np.dtype[Any]
Array = Any  # a NumPy or CuPy array; CuPy is optional and has no type hints

FLOAT32 = np.dtype("float32")
FLOAT64 = np.dtype("float64")


def supported(value: Any, what: str = "dtype") -> DType:
    """Return `value` as a dtype in native byte order. Refuse all but integers and floats."""
    try:
        dtype: DType | None = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise InvalidTypeError(
            f"{what} {value if dtype is None else dtype} is not supported. "
            "Use an integer or float type of up to 64 bits, such as uint16 or float32."
        )
    return np.dtype(f"{dtype.kind}{dtype.itemsize}")


def working_float(dtype: DType) -> DType:
    """Return float32 if it holds every value of `dtype` exactly, and otherwise float64."""
    return np.promote_types(dtype, FLOAT32)


def is_wide(dtype: DType) -> bool:
    """Return whether `dtype` is a 64-bit integer, which float64 holds exactly only up to 2**53."""
    return dtype.kind != "f" and dtype.itemsize == 8


def can_overflow(source: DType, result: DType) -> bool:
    """Return whether a value of the float type `source` can lie beyond the range of `result`."""
    return result.kind != "f" or result.itemsize < source.itemsize


def is_cupy(array: object) -> bool:
    """Return whether `array` is a CuPy array, without importing CuPy."""
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def namespace(array: Array) -> Any:
    """Return the array module of `array`: cupy or numpy."""
    return sys.modules["cupy"] if is_cupy(array) else np


def on_host(array: Array) -> Array:
    return array.get() if is_cupy(array) else array


def array_module(device: str) -> Any:
    """Return numpy for the device "cpu", and cupy for "gpu"."""
    return np if device == "cpu" else importlib.import_module("cupy")


def holds(dtype: DType, value: float) -> bool:
    """Return whether the integer `dtype` can hold `value` exactly."""
    return float(value).is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
