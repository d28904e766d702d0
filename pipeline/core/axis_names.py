"""How a user may name an axis: by its letter, by the image's name for it, or by a usual word."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pipeline.core.axes import CHANNEL, letter_of
from pipeline.errors import InvalidValueError
from pipeline.util.values import is_sequence, shown

T = TypeVar("T")


def read_names(value: Any, name: str) -> str | tuple[str, ...]:
    """Parse text or a list that names axes. Only an image can tell which axes those are."""
    items = list(value) if is_sequence(value) else [value]
    if not items or not all(isinstance(item, str) and item.strip(", ") for item in items):
        raise InvalidValueError(
            f"{name} must be letters or names of axes, such as 'zyx' or 'time', not {shown(value)}."
        )
    words = tuple(item.strip().lower() for item in items)
    return words if is_sequence(value) else words[0]


@dataclass(frozen=True)
class AxisNames:
    """Finds the letters that names stand for in one image. Case does not matter.

    In each method, `what` is the parameter that holds the names, for error messages.
    """

    axes: str
    names: Sequence[str | None] | None = None  # of the image's dimensions

    def letter(self, word: object, what: str) -> str:
        """Return the letter of the one axis that `word` names."""
        if (letter := self._find(str(word).strip().lower(), what)) is None:
            raise self._unknown(word, what)
        return letter

    def letters(self, given: str | Sequence[str], what: str) -> str:
        """Return the letters for a result of `read_names`, in the order given."""
        if not isinstance(given, str):
            found = "".join(self.letter(word, what) for word in given)
        else:
            words = [given] if self._named(given) else re.findall(r"[^\s,]+", given)
            found = "".join(self._of_word(word, what) for word in words)
        self._check_distinct(found, what)
        return found

    def by_letter(self, given: Mapping[str, T], what: str) -> dict[str, T]:
        """Return the mapping with letters in place of the names that are its keys."""
        found = [self.letter(word, what) for word in given]
        self._check_distinct(found, what)
        return dict(zip(found, given.values(), strict=True))

    def _of_word(self, word: str, what: str) -> str:
        """Read one axis or a run of letters. A word such as "time" or "ch" could be either."""
        letter = self._find(word, what)
        is_run = len(set(word)) == len(word) > 1 and set(word) <= set(self.axes)
        if letter and is_run:
            raise InvalidValueError(
                f"{what} is {word!r}, which could be the axis {letter} or {len(word)} letters. "
                f"Write {letter} or {','.join(word)}."
            )
        if not (letter or is_run):
            self._check_distinct(word if set(word) <= set(self.axes) else "", what)
            raise self._unknown(word, what)
        return letter or word

    def _find(self, word: str, what: str) -> str | None:
        usual = letter_of(word)
        if len(word) == 1 and (word in self.axes or word == usual):
            # It is a letter, even if the user has given the file's axis of that name another one.
            return word if word in self.axes else None
        if len(named := self._named(word)) > 1:
            raise InvalidValueError(
                f"{what} names {word!r}, but several dimensions are called that. "
                f"Give a letter: {' or '.join(named)}."
            )
        if word == "height" and not set(self.axes) <= set(f"t{CHANNEL}yx"):
            usual = None  # it could as well be the vertical axis
        return named or (usual if usual and usual in self.axes else None)

    def _named(self, word: str) -> str:
        return "".join(letter for letter, name in self._pairs if name.lower() == word)

    @property
    def _pairs(self) -> list[tuple[str, str]]:
        names = self.names if self.names and len(self.names) == len(self.axes) else ()
        return [(a, str(name)) for a, name in zip(self.axes, names, strict=False) if name]

    def _check_distinct(self, found: Sequence[str], what: str) -> None:
        if twice := [letter for letter in found if found.count(letter) > 1]:
            raise InvalidValueError(f"{what} names the axis {twice[0]} twice.")

    def _unknown(self, word: object, what: str) -> InvalidValueError:
        words = [f"{a} is {name}" for a, name in self._pairs if letter_of(name) != name != a]
        known = f", in which {', '.join(words)}" if words else ""
        return InvalidValueError(
            f"{what} names {shown(word)}, but the axes are {self.axes!r}{known}."
        )
