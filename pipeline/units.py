"""Lengths in physical units."""

import math
import re
from dataclasses import dataclass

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
    | dict.fromkeys(("\N{GREEK SMALL LETTER MU}m", "micron", "microns"), -6)  # µ folds to it
    | dict.fromkeys(("angstrom", "angstroms"), -10)
)
_WRITTEN = re.compile(r"\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(\D+?)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Length:
    value: float
    exponent: int  # the unit is ten to this power, in metres

    @classmethod
    def parse(cls, text: object) -> "Length | None":
        """From "0.5um", "0.5 µm" or "0.5 micron"; None if `text` is nothing of the kind."""
        written = _WRITTEN.fullmatch(text) if isinstance(text, str) and len(text) < 80 else None
        if written is None or (exponent := _EXPONENTS.get(written[2].casefold())) is None:
            return None
        return cls(float(written[1]), exponent) if math.isfinite(float(written[1])) else None

    def __str__(self) -> str:
        return f"{self.value!r}".removesuffix(".0") + _SYMBOLS[self.exponent]

    def __truediv__(self, other: "Length") -> float:
        """To twelve digits, so that the choice of units cannot change the result."""
        return float(f"{self.value / other.value * 10.0 ** (self.exponent - other.exponent):.12g}")
