"""Kernel weights from an array, a nested list or a file."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import values
from pipeline.dtypes import is_cupy
from pipeline.errors import InvalidValueError, NotFoundError, brief

MOST_WEIGHTS = 2**24
_MOST_TEXT_BYTES = 2**24
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")  # but not a spreadsheet's #DIV/0!


def read_weights(value: Any, name: str) -> NDArray[np.float64]:
    """A read-only float64 copy, so that later changes to `value` do not reach the step."""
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
        return _table(values.read_text(path, "kernel file", _MOST_TEXT_BYTES), path)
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


def _table(text: str, path: Path) -> list[list[float]]:
    """Rows of numbers, under any title rows. Whatever could be read two ways is refused."""
    stripped = (
        _COMMENT.sub("", line).strip(" \N{NO-BREAK SPACE}\x1a") for line in text.split("\n")
    )
    lines = [(n, line) for n, line in enumerate(stripped, 1) if re.search(r"[^\s,;\"']", line)]
    while lines and _is_title(lines[0][1]):
        del lines[0]
    if not lines:
        raise InvalidValueError(f"The kernel file {path} holds no row of numbers.")
    body = "\n".join(line for _, line in lines)
    separator = _separator(body, path)
    rows: list[list[float]] = []
    for number, line in lines:
        cells = [cell.strip().strip("\"'").strip() for cell in line.split(separator)]
        while not cells[-1]:
            del cells[-1]
        where = f"{path}, line {number}"
        rows.append([_cell(cell, where) for cell in cells])
        if len(rows[-1]) != len(rows[0]):
            raise InvalidValueError(
                f"{where} has {len(rows[-1])} values, but line {lines[0][0]} has {len(rows[0])}."
            )
    return rows


def _is_title(line: str) -> bool:
    """Whether no cell is a number. A row with a slip in one cell is an error, not a title."""
    cells = [cell.strip("\"' ") for cell in re.split(r"[,;\t]", line)]
    words = [word for cell in cells for word in cell.split()]
    numbers = sum(values.as_float(word) is not None for word in words)
    starts_with_word = bool(words) and words[0][0].isalpha()
    whole_cells = any(values.as_float(cell) is not None for cell in cells)
    has_letters = any(map(str.isalpha, line))
    return (
        has_letters
        and not whole_cells
        and (not numbers or (starts_with_word and len(words) - numbers >= max(numbers, 2)))
    )


def _separator(body: str, path: Path) -> str | None:
    for separator in ";\t":
        if separator in body:
            return separator
    # One column with decimal commas, such as 0,25, has no separator to tell it by.
    pairs = all(re.fullmatch(r"[+-]?\d+,\d+", line) for line in body.split("\n"))
    decimal = pairs and re.search(r"(?m)^-0,|^\+?0,\d\d|,0\d|\A(0,\d\n?){2,}\Z", body)
    if decimal or re.search(r"\d,\d+ +[+-]?\d|\"[+-]?\d+,\d+\"", body):
        raise InvalidValueError(
            f"The commas in {path} could be decimal or separate values. "
            "Write decimal points, or put semicolons between the values."
        )
    return "," if "," in body else None


def _cell(text: str, where: str) -> float:
    # A comma is left in a cell only when something else separates the values.
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise InvalidValueError(
            f"{where}: the comma in {text} could be decimal or mark thousands. Write it with a "
            "decimal point or with no comma."
        )
    number = values.as_float(text.replace(",", "."))
    if number is None:
        raise InvalidValueError(
            f"{where}: {text!r} is not a number."
            if text
            else f"{where} has an empty cell. Write 0."
        )
    return number
