"""Lengths and times in physical units."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

_PREFIXES = {"pico": -12, "nano": -9, "micro": -6, "milli": -3, "centi": -2, "": 0, "kilo": 3}
_SYMBOLS = {-12: "pm", -10: "Å", -9: "nm", -6: "um", -3: "mm", -2: "cm", 0: "m", 3: "km"}
_EXPONENTS = (
    {symbol.casefold(): exponent for exponent, symbol in _SYMBOLS.items()}
    | {
        f"{prefix}{word}{plural}": exponent
        for prefix, exponent in _PREFIXES.items()
        for word in ("meter", "metre")
        for plural in ("", "s")
    }
    # Casefold turns µ into mu.
    | dict.fromkeys(("\N{GREEK SMALL LETTER MU}m", "micron", "microns"), -6)
    | dict.fromkeys(("angstrom", "angstroms"), -10)
)
_METRES = {"inch": 0.0254, "foot": 0.3048, "feet": 0.3048, "ft": 0.3048}
_NAMES = {0.0254: "inch", 0.3048: "foot", 1200 / 3937: "US survey foot", 1000.0: "km"}
_SECONDS = {"ms": 1e-3, "msec": 1e-3, "millisecond": 1e-3, "microsecond": 1e-6, "us": 1e-6}
_SECONDS |= {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hr": 3600}
_SECONDS |= {"ns": 1e-9, "nanosecond": 1e-9, "hour": 3600, "d": 86400, "day": 86400}
_WRITTEN = re.compile(r"\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(\D+?)\s*", re.IGNORECASE)


class Unit(NamedTuple):
    symbol: str
    length: "Length"


@dataclass(frozen=True)
class Length:
    value: float
    exponent: int  # the unit is 10**exponent metres
    # The size in metres of the unit that a file used, if that was not metric, such as feet.
    stated_unit: float | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, text: object) -> "Length | None":
        """Parse text such as "0.5um", "0.5 µm" or "0.5 micron". Return None for anything else."""
        written = _WRITTEN.fullmatch(text) if isinstance(text, str) and len(text) < 80 else None
        if written is None or (exponent := _EXPONENTS.get(written[2].casefold())) is None:
            return None
        return cls(float(written[1]), exponent) if math.isfinite(float(written[1])) else None

    @classmethod
    def stated(cls, value: object, unit: object) -> "Length | None":
        """Return the pixel size that a file states, or None unless it is a positive length."""
        name = str(unit).strip().casefold()
        if name in _METRES:
            return cls.in_units(value, _METRES[name])
        try:
            length = cls.parse(f"{float(value)!r} {name}")  # type: ignore[arg-type]
        except (TypeError, ValueError):
            return None
        return length if length and length.value > 0 else None

    @classmethod
    def in_units(cls, value: object, metres: float) -> "Length | None":
        """Like `stated`, but for a unit that is `metres` long. The result is in metres."""
        count = cls.stated(value, "m")
        return count and cls(count.value * metres, 0, None if metres == 1 else metres)

    @property
    def own_unit(self) -> Unit:
        """The unit in which the length was given."""
        if self.stated_unit is None:
            return Unit(self.symbol, Length(1, self.exponent))
        length = Length(self.stated_unit, 0)
        names = (name for metres, name in _NAMES.items() if math.isclose(metres, length.value))
        return Unit(next(names, str(length)), length)

    def to(self, exponent: int) -> float:
        return self.value if exponent == self.exponent else self / Length(1, exponent)

    @property
    def unit(self) -> str:
        """The unit's name as OME-Zarr spells it, such as "micrometer"."""
        prefixes = (name for name, exponent in _PREFIXES.items() if exponent == self.exponent)
        return next((f"{prefix}meter" for prefix in prefixes), "angstrom")

    @property
    def symbol(self) -> str:
        return _SYMBOLS[self.exponent].replace("u", "\N{MICRO SIGN}")

    def __str__(self) -> str:
        return f"{self.value!r}".removesuffix(".0") + _SYMBOLS[self.exponent]

    def __truediv__(self, other: "Length") -> float:
        """Return the ratio to twelve digits, so that the choice of units cannot change it."""
        return float(f"{self.value / other.value * 10.0 ** (self.exponent - other.exponent):.12g}")


def seconds(value: object, unit: object) -> float | None:
    """Convert a file's frame interval to seconds. Return None unless it is a positive time."""
    try:
        name = str(unit).casefold().replace("\N{GREEK SMALL LETTER MU}", "u")
        found = float(value) * _SECONDS[name]  # type: ignore[arg-type]
    except (TypeError, ValueError, KeyError):
        return None
    return found if 0 < found < math.inf else None
