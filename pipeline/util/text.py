"""Format shapes, sizes, durations and names for people to read."""

import itertools
import re
from collections.abc import Container, Iterable, Sequence


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} EB"


def duration_text(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return (
        f"{minutes} min {seconds:02} s"
        if minutes < 60
        else f"{minutes // 60} h {minutes % 60:02} min"
    )


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that puts z2 before z10."""
    parts = re.split(r"([0-9]{1,30})", name.casefold())
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], name


def printable(text: str) -> str:
    """Escape control characters, so that a file's text cannot steer a terminal or start a line."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: repr(found[0])[1:-1], text)


def encodable(names: Iterable[str]) -> list[str]:
    """Escape lone surrogates, which a damaged name may have and a pandas table cannot hold."""
    return [name.encode(errors="backslashreplace").decode() for name in names]


def unused_name(wanted: str, taken: Container[str]) -> str:
    """Return `wanted`, or the first of wanted_2, wanted_3 and so on that is not taken."""
    numbered = (f"{wanted}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken)
