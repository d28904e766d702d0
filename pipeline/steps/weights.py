"""Read kernel weights from an array, a nested list, a table or an image."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.core.dtypes import is_cupy
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError, NotFoundError, brief
from pipeline.steps.registry import Chain
from pipeline.steps.weight_tables import parse_table
from pipeline.util import values

MOST_WEIGHTS = 2**24
_MAX_TEXT_BYTES = 2**24
_TABLES = ".csv", ".txt"


class KernelImage(NamedTuple):
    """A kernel, with what its file says about it."""

    values: NDArray[np.float64]
    axes: str = ""  # empty if the file does not name them
    spacing: Mapping[str, Length] = {}
    channels: tuple[str, ...] = ()


def read_weights(value: Any, name: str) -> NDArray[np.float64]:
    """Return the weights as a read-only float64 copy, safe from later changes to `value`."""
    if not is_image(value):
        return _array(value, name)
    weights = read_image(value, name).values
    while weights.ndim > 2 and len(weights) == 1:  # Many formats always have t, c and z.
        weights = weights[0]
    return weights


def read_image(value: Any, name: str) -> KernelImage:
    # This is the one import from a higher layer. It takes all of those to read an image.
    from pipeline.image import kernel_images

    found = kernel_images.read(value, name)
    return found._replace(values=_array(found.values, name))


def is_image(value: Any) -> bool:
    """Whether it is an `Image`, or the path of something other than a plain array or table."""
    if isinstance(value, str | os.PathLike):
        return Path(value).suffix.lower() not in (".npy", *_TABLES)
    return isinstance(value, Chain)


def relative_to(base: Path, value: Any) -> Any:
    """Resolve a path that was written in a file in the folder `base`."""
    is_path = isinstance(value, str) and "://" not in value and values.as_float(value) is None
    return base / values.expanded(value) if is_path else value


def _array(value: Any, name: str) -> NDArray[np.float64]:
    if isinstance(value, str | os.PathLike):
        value = _load(values.expanded(value))
    elif isinstance(value, list | tuple):
        value = _nested(value, name, [MOST_WEIGHTS])
    try:
        given = value.get() if is_cupy(value) else np.asarray(value)
    except ValueError:
        raise InvalidValueError(f"{name} has rows of different lengths.") from None
    if given.size == 0:
        raise InvalidValueError(f"{name} must be an array of real numbers, but it is empty.")
    if given.dtype.kind not in "biuf" or given.ndim == 0:
        raise InvalidValueError(
            f"{name} must be an array of real numbers, not {values.shown(value)}."
        )
    check_count(given.size, name)
    weights = np.array(given, np.float64, order="C")
    if not np.isfinite(weights).all():
        raise InvalidValueError(f"{name} must be finite, but holds NaN or infinity.")
    weights.flags.writeable = False
    return weights


def check_count(count: int, name: str) -> None:
    if count > MOST_WEIGHTS:
        raise InvalidValueError(f"{name} has {count:,} values; the limit is {MOST_WEIGHTS:,}.")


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


def _load(path: Path) -> Any:
    if path.suffix.lower() in _TABLES:
        return parse_table(values.read_text(path, "kernel file", _MAX_TEXT_BYTES), path)
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except FileNotFoundError:
        raise NotFoundError(f"The kernel file {path} does not exist.") from None
    except (OSError, ValueError) as error:
        raise InvalidValueError(f"Cannot read the kernel file {path}: {brief(error)}") from error
