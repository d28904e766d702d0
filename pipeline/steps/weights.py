"""Read kernel weights from an array, a nested list or a file."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core.dtypes import is_cupy
from pipeline.errors import InvalidValueError, NotFoundError, brief
from pipeline.steps.weight_tables import parse_table
from pipeline.util import values

MOST_WEIGHTS = 2**24
_MAX_TEXT_BYTES = 2**24


def read_weights(value: Any, name: str) -> NDArray[np.float64]:
    """Return the weights as a read-only float64 copy, safe from later changes to `value`."""
    if isinstance(value, str | os.PathLike):
        value = _load(values.expanded(value), name)
    elif isinstance(value, list | tuple):
        value = _nested(value, name, [MOST_WEIGHTS])
    try:
        given = value.get() if is_cupy(value) else np.asarray(value)
    except ValueError:
        raise InvalidValueError(f"{name} has rows of different lengths.") from None
    if given.dtype.kind not in "biuf" or given.ndim == 0 or given.size == 0:
        raise InvalidValueError(
            f"{name} must be an array of real numbers, not {values.shown(value)}."
        )
    if given.size > MOST_WEIGHTS:
        raise InvalidValueError(f"{name} has {given.size:,} values; the limit is {MOST_WEIGHTS:,}.")
    weights = np.array(given, np.float64, order="C")
    if not np.isfinite(weights).all():
        raise InvalidValueError(f"{name} must be finite, but holds NaN or infinity.")
    weights.flags.writeable = False
    return weights


def check_window_size(pixels: int) -> None:
    if pixels > MOST_WEIGHTS:
        raise InvalidValueError(f"the window has {pixels:,} pixels; the limit is {MOST_WEIGHTS:,}.")


def _nested(value: Any, name: str, budget: list[int]) -> Any:
    if not isinstance(value, list | tuple):
        return values.any_number(value, f"{name}: each value") if isinstance(value, str) else value
    budget[0] -= len(value)
    if budget[0] < -MOST_WEIGHTS:
        raise InvalidValueError(f"{name} has more than {MOST_WEIGHTS:,} values.")
    return [_nested(item, name, budget) for item in value]


def _load(path: Path, name: str) -> Any:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".txt"):
        return parse_table(values.read_text(path, "kernel file", _MAX_TEXT_BYTES), path)
    if suffix != ".npy":
        raise InvalidValueError(
            f"{name} must be a nested list or a .npy, .csv or .txt file, not {str(path)!r}."
        )
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except FileNotFoundError:
        raise NotFoundError(f"The kernel file {path} does not exist.") from None
    except (OSError, ValueError) as error:
        raise InvalidValueError(f"Cannot read the kernel file {path}: {brief(error)}") from error
