"""Readers that parse and check loose input. Each accepts Python values and text alike."""

import contextlib
import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import AccessError, InvalidValueError, NotFoundError, brief, suggest
from pipeline.redaction import redacted

# A reader takes a value and the name to use in error messages, and returns the parsed value.
Reader = Callable[[Any, str], Any]

_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|\.?nan|\.?inf(inity)?)", re.IGNORECASE)


class _Shortener(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        x = redacted(x) if isinstance(x, str) else x  # first, since shortening could split a secret
        plain = next((kind for kind in (str, list, dict) if isinstance(x, kind)), None)
        return super().repr1(plain(x) if plain else x, level)


def shown(value: object) -> str:
    """Format `value` for a message, shortened if it is long."""
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return value[:30]
    return _Shortener().repr(value)


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )


def as_float(value: object) -> float | None:
    """Return the number that `value` is or spells, or None."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, str):
        text = value.strip().replace("\N{MINUS SIGN}", "-")
        return float(re.sub(r"\.(?=[niNI])", "", text)) if _NUMBER.fullmatch(text) else None
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            return float(value)
        except OverflowError:
            return math.inf
    return None


def as_int(value: object, max_digits: int | None = None) -> int | None:
    """Return the integer that `value` is or spells in digits, or None. No float rounds it."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    written = re.fullmatch(r"\s*[+-]?(\d+)\s*", value) if isinstance(value, str) else None
    if written and (max_digits is None or len(written[1]) <= max_digits):
        return int(written[0])
    return None


def any_number(value: object, name: str) -> float:
    """Parse a number, which may be NaN or infinite."""
    result = as_float(value)
    if result is not None:
        return result
    raise InvalidValueError(f"{name} must be a number, not {shown(value)}.")


def number(low: float = -math.inf, high: float = math.inf) -> Callable[[object, str], float]:
    def read(value: object, name: str) -> float:
        result = any_number(value, name)
        if not (math.isfinite(result) and low <= result <= high):
            bounds = f"from {low:,.15g} to {high:,.15g}" if math.isfinite(high) else "finite"
            raise InvalidValueError(f"{name} must be {bounds}, not {shown(value)}.")
        return result

    return read


def integer(low: int, high: int) -> Callable[[object, str], int]:
    def read(value: object, name: str) -> int:
        result = number(low, high)(value, name)
        if not result.is_integer():
            raise InvalidValueError(f"{name} must be a whole number, not {shown(value)}.")
        return int(result)

    return read


def choice(options: Sequence[str]) -> Callable[[object, str], Any]:
    def read(value: object, name: str) -> str:
        if isinstance(value, str) and value.lower() in options:
            return value.lower()
        raise InvalidValueError(f"{name} cannot be {shown(value)}. {suggest(value, options)}")

    return read


def text(value: object, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidValueError(f"{name} must be text, not {shown(value)}.")
    return str(value)


def flag(value: object, name: str) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise InvalidValueError(f"{name} must be true or false, not {shown(value)}.")
    return word in ("true", "yes", "on", "1")


def shape(value: Any, name: str) -> tuple[int, ...]:
    """Parse positive lengths from one number, a sequence, or text such as "64,512,512"."""
    if isinstance(value, str):
        value = re.split(r"\s*[,x\N{MULTIPLICATION SIGN}]\s*", value.strip("[]() "))
    items = value if is_sequence(value) else [value]
    return tuple(integer(1, 2**40)(item, name) for item in items)


def lengths(value: Any, name: str, ndim: int) -> tuple[int, ...]:
    """Parse a shape of `ndim` axes. A single length applies to all of them."""
    given = shape(value, name)
    if len(given) not in (1, ndim):
        raise InvalidValueError(
            f"{name} has {len(given)} lengths, but the image has {ndim} axes. Give one for each."
        )
    return given * (ndim // len(given))


def byte_count(value: object, name: str) -> int:
    from dask.utils import parse_bytes

    try:
        count = parse_bytes(str(value)) if any(map(str.isdigit, str(value))) else 0
    except (ValueError, OverflowError):
        count = 0
    if count <= 0:
        raise InvalidValueError(f"{name} must be a size such as 8GB, not {shown(value)}.")
    return count


def expanded(path: str | os.PathLike[str]) -> Path:
    """Expand ~ to the home folder. Unlike `Path.expanduser`, this accepts an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_bytes(path: Path, what: str, most_bytes: int) -> bytes:
    """Read a file of at most `most_bytes`. `what` names the kind of file in error messages."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except FileNotFoundError:
        raise NotFoundError(f"The {what} {path} does not exist.") from None
    except OSError as error:
        raise AccessError(f"Cannot read the {what} {path}: {brief(error)}.") from error
    if len(data) > most_bytes:
        raise InvalidValueError(f"The {what} {path} is over the limit of {most_bytes:,} bytes.")
    return data


def read_text(path: Path, what: str, most_bytes: int) -> str:
    return decoded(read_bytes(path, what, most_bytes), f"The {what} {path}")


def decoded(data: bytes, name: str) -> str:
    """Decode `data` as UTF-8, dropping any byte order mark. `name` starts the error message."""
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode("utf-8-sig")
    raise InvalidValueError(f"{name} is not UTF-8 text. Save it again with the encoding UTF-8.")
