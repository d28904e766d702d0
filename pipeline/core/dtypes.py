"""Which dtypes can be filtered, and the float in which each is computed."""

import sys
from typing import Any

import numpy as np

from pipeline.errors import InvalidTypeError

DType = np.dtype[Any]
Array = Any  # a NumPy or CuPy array; CuPy is optional and has no type hints

FLOAT32 = np.dtype("float32")
FLOAT64 = np.dtype("float64")


def supported(value: Any, what: str = "dtype") -> DType:
    """`value` as an integer or float dtype in this machine's byte order."""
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
    """float32 where it holds every value of `dtype` exactly, else float64."""
    return np.promote_types(dtype, FLOAT32)


def is_wide(dtype: DType) -> bool:
    """Whether it is a 64-bit integer, whose values beyond 2**53 no float holds exactly."""
    return dtype.kind != "f" and dtype.itemsize == 8


def can_overflow(source: DType, result: DType) -> bool:
    """Whether a value of the float `source` can lie beyond the range of `result`."""
    return result.kind != "f" or result.itemsize < source.itemsize


def is_cupy(array: object) -> bool:
    """Whether `array` lives on a GPU. Does not import CuPy."""
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def namespace(array: Array) -> Any:
    """The module that `array` belongs to: cupy or numpy."""
    return sys.modules["cupy"] if is_cupy(array) else np


def holds(dtype: DType, value: float) -> bool:
    """Whether `value` is exactly a value of an integer dtype."""
    return float(value).is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
