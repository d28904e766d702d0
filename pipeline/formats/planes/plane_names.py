"""Work out from their names how files make up an image: which is which time, channel and plane.

A name is cut into fields, which are numbers and words. Only the fields that vary matter.
"""

import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from pipeline.core.geometry import Shape
from pipeline.errors import InvalidValueError
from pipeline.util.text import natural_key

_PLACE, _DYE, _WORD, _NUMBER = "place", "dye", "word", "number"
_LABELS = {
    "t": "t time timepoint tp",
    "c": "c ch chan channel band",
    "z": "z zpos slice plane section",
    _PLACE: "position pos well tile site field fov xy scene stage",
}
_MEANINGS = {label: kind for kind, labels in _LABELS.items() for label in labels.split()}
# These may as well number the planes of one stack, so they count only if no one field does that.
_GUESSES = {"frame": "t", "tm": "t", "w": "c", "wave": "c", "series": _PLACE, "col": _PLACE}
_LOOSE = "c", "t", "pos", "field", "stage", "xy"  # also guesses, unless they touch their number
_MOST_CHANNEL_DIGITS = 3
_DYES = (
    r"dapi|hoechst|[ecgryb]{0,2}fp|fitc|tritc|cy[2-7]|mcherry|tdtomato|texasred|txred"
    r"|(?:alexa|af|atto)\d{3}|bf|dic|brightfield|phase|red|green|blue|nir"
)
_FIELD = re.compile(
    rf"(?<![^\W_])(?P<dye>(?i:{_DYES}))(?![^\W_])"
    r"|(?<!\d)(?P<date>(?:19|20)\d\d(?:(?:[-_.]\d\d){1,2}|_\d{3}|\d{4})"
    r"(?:[-_T ]\d\d[-_.:]?\d\d[-_.:]?\d\d)?)(?!\d)"
    r"|(?P<label>(?i:z_?pos)|[A-Z]?[a-z]+|[A-Z]+)?(?P<gap>[-_ =]?)(?P<number>\d+(?:\.\d+)?)"
    r"|(?P<word>[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+)"
)
# Names whose letters mean something else, or that have none. A group's name says what it holds.
_DIALECTS = (
    re.compile(  # Opera and Operetta
        r"(?P<place>r\d+c\d+f\d+)p(?P<z>\d+)(?:rc\d+)?-ch(?P<c>\d+)(?:sk|t)(?P<t>\d+)"
    ),
    re.compile(r"\bimg_(?P<t>\d{9})_(?P<dye>[^/]*)_(?P<z>\d{3})$"),  # Micro-Manager 1.4
    re.compile(r"_w(?P<c>[1-9])(?P<dye>[^_/]{2,})_s(?P<place>\d+)"),  # MetaMorph
    re.compile(r"_w(?P<c>[1-9])(?P<dye>[^\d_/][^_/]*|\d\d[^_/]*(?=_[tz]\d))"),
    re.compile(r"_s(?P<place>\d+)_(?:w(?P<c>[1-9])(?!\d{1,3}\b)|t(?P<t>\d+))"),
    re.compile(r"(?i)(?<![a-z])(?P<place>r\d+[-_]?c\d+)"),  # a row and a column
)
_UNIQUE_ID = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")  # MetaXpress adds one
_SUFFIX = re.compile(r"(?i)(\.ome|\.nii)?\.[a-z]\w*$")


class _Field(NamedTuple):
    kind: str  # t, c, z, or one of the kinds above
    span: tuple[int, int]
    text: str
    label: str = ""  # the letters before a number
    sign: str = ""  # a dash before a number, which may only be a separator
    is_date: bool = False

    @property
    def value(self) -> float | str:
        return float(self.text) if re.fullmatch(r"\d{1,15}(\.\d+)?", self.text) else self.text


_Column = list[_Field | None]  # one field in each of the names


class Arrangement(NamedTuple):
    order: list[int]  # the names' indices, with the last axis changing fastest
    shape: Shape
    letters: tuple[str | None, ...]  # None for an axis that the names number but do not name
    channels: tuple[str, ...] = ()
    gap: str | None = None  # a sentence, if the numbers along an axis leave some out


def _fields(name: str, guessing: bool) -> Iterator[_Field]:
    stem = _UNIQUE_ID.sub("", _SUFFIX.sub("", name))
    if found := next(filter(None, (each.search(stem) for each in _DIALECTS)), None):
        own = found.groupdict().items()
        yield from (_Field(kind, found.span(kind), text) for kind, text in own if text)
        stem = stem[: found.start()] + "/" * len(found[0]) + stem[found.end() :]
    for each in _FIELD.finditer(stem):
        if each["date"]:
            yield _Field(_NUMBER, each.span(), each[0], is_date=True)
        elif not each["number"]:
            yield _Field(_DYE if each["dye"] else _WORD, each.span(), each[0])
        else:
            label, gap = (each["label"] or "").lower().replace("_", ""), each["gap"]
            kind = _MEANINGS.get(label) or _GUESSES.get(label, _NUMBER)
            if not guessing and (label in _GUESSES or (label in _LOOSE and gap.strip("="))):
                kind = _NUMBER
            if label == "c" and len(each["number"]) > _MOST_CHANNEL_DIGITS:  # as in sampleC0001
                kind = _NUMBER
            if kind == _NUMBER and label:
                yield _Field(_WORD, each.span("label"), each["label"])
            near = "" if gap and kind == _NUMBER else label
            yield _Field(kind, each.span("number"), each["number"], near, "-" * (gap == "-"))


def _values(column: _Column) -> list[float | str | None]:
    return [field and field.value for field in column]


def _count(*columns: _Column) -> int:
    """Return how many different combinations of values these fields have."""
    return len(set(zip(*map(_values, columns), strict=True))) or 1


def _first(column: _Column) -> _Field:
    return next(filter(None, column))


def _varying(names: Sequence[str], *, guessing: bool) -> list[_Column]:
    """Return the fields that vary. The nth field of a kind is taken to be the same in each name."""
    columns: dict[tuple[str, int], _Column] = {}
    for row, name in enumerate(names):
        seen: Counter[str] = Counter()
        for field in _fields(name, guessing):
            seen[field.kind] += 1
            if (key := (field.kind, seen[field.kind])) not in columns:
                columns[key] = [None] * len(names)
            columns[key][row] = field
    varying = [column for column in columns.values() if _count(column) > 1]
    return sorted(varying, key=lambda column: _first(column).span)


class Names:
    """The names of a stack's files, in natural order.

    `folder` is where they lie, as a pattern would start. It is None if patterns do not work there.
    """

    def __init__(self, place: str, folder: str | None, names: Sequence[str]) -> None:
        self._place, self._folder, self._names = place, folder, names
        self._columns = _varying(names, guessing=False)
        named = self._of_kind(*"tcz")
        if not (self._tells_apart(*named) if named else any(map(self._tells_apart, self._columns))):
            self._columns = _varying(names, guessing=True)

    def arranged(self) -> Arrangement:
        if not (axes := self._named_axes()):
            return self._one_axis()
        if not self._tells_apart(*axes.values()):
            axes = self._with_unnamed_axis(axes)
        indices, gap = [], None
        for letter, column in axes.items():
            indices.append(self._indices(column))
            gap = gap or (None if letter == "c" else self._gap(column))
        shape = tuple(max(each) + 1 for each in indices)
        rows = {index: row for row, index in enumerate(zip(*indices, strict=True))}
        order = []
        for index in itertools.product(*map(range, shape)):
            if index not in rows:
                self._refuse_missing(list(axes.values()), indices, index)
            order.append(rows[index])
        channels = self._channel_names(axes["c"]) if "c" in axes else ()
        return Arrangement(order, shape, tuple(axes), channels, gap)

    def _tells_apart(self, *columns: _Column) -> bool:
        return _count(*columns) == len(self._names)

    def _of_kind(self, *kinds: str) -> list[_Column]:
        return [column for column in self._columns if _first(column).kind in kinds]

    def _named_axes(self) -> dict[str | None, _Column]:
        axes: dict[str | None, _Column] = {}
        for letter in "tcz":
            found = [each for each in self._of_kind(letter) if 2 * each.count(None) < len(each)]
            if letter == "c" and not found:
                found = [each for each in self._of_kind(_DYE) if all(each)]
            if not found:
                continue
            axes[letter] = column = max(found, key=_count)
            if not all(column):
                usual = next(row for row, field in enumerate(column) if field)
                raise InvalidValueError(
                    f"In {self._place}, {self._names[column.index(None)]} is not named like the "
                    f"planes, such as {self._names[usual]}. {self._advice(usual, found)}"
                )
        return axes

    def _one_axis(self) -> Arrangement:
        numbers, count = self._of_kind(_NUMBER, _PLACE, *"tcz"), len(self._names)
        counter = next(filter(self._tells_apart, numbers), None)
        if counter and _first(counter).kind == _PLACE:
            self._refuse_place([counter])
        if not counter and (numbers or not self._tells_apart(*self._columns)):
            self._refuse_doubles(numbers[-1:] or self._columns)
        gap = self._gap(counter) if counter else None
        return Arrangement(list(range(count)), (count,), (None,), gap=gap)

    def _with_unnamed_axis(self, axes: dict[str | None, _Column]) -> dict[str | None, _Column]:
        """Take a plain number for the planes, as in C1-stack0007, if the names have no z."""
        for column in [] if "z" in axes or self._of_kind(_PLACE) else self._of_kind(_NUMBER):
            # A single letter before it may stand for a site or a well.
            is_plain = all(field and len(field.label) != 1 for field in column)
            if is_plain and self._tells_apart(column, *axes.values()):
                if _first(column).is_date and "t" not in axes:
                    return {"t": column, **axes}
                return {**axes, None: column}
        return self._refuse_doubles(list(axes.values()))

    def _indices(self, column: _Column) -> list[int]:
        fields = {field.value: field for field in column if field}
        ordered = sorted(fields.values(), key=lambda field: natural_key(field.text))
        if not _first(column).is_date:
            check_order(self._place, [field.sign + field.text for field in ordered])
        ranks = {field.value: rank for rank, field in enumerate(ordered)}
        return [ranks[field.value] for field in column if field]

    def _gap(self, column: _Column) -> str | None:
        """Say where numbers are left out, if they otherwise advance in equal steps."""
        fields = {int(f.text): f for f in column if f and f.text.isdecimal() and not f.is_date}
        pairs = list(itertools.pairwise(sorted(fields)))
        steps = [after - before for before, after in pairs]
        least = min(steps, default=1)
        is_year = all(1900 < number < 2100 for number in fields)
        is_run = 4 * steps.count(least) >= 3 * len(steps) or sum(steps) < 2 * least * len(steps)
        if is_year or not is_run or any(step % least for step in steps):
            return None
        for before, after in (pair for pair in pairs if pair[1] - pair[0] > least):
            one, other = (self._names[column.index(fields[n])] for n in (before, after))
            return f"The numbers skip from {one} to {other}."
        return None

    def _channel_names(self, channel: _Column) -> tuple[str, ...]:
        """Return the words that go with the channels, if each has its own."""
        for column in (each for each in self._of_kind(_DYE) + self._of_kind(_WORD) if all(each)):
            if _count(column) == _count(channel) == _count(column, channel):
                names = dict(zip(self._indices(channel), filter(None, column), strict=True))
                return tuple(names[index].text for index in sorted(names))
        return ()

    def _refuse_missing(
        self, axes: list[_Column], indices: list[list[int]], index: Shape
    ) -> NoReturn:
        found = [axis[own.index(n)] for axis, own, n in zip(axes, indices, index, strict=True)]
        wanted = " and ".join(f"{f.label or f.kind} {f.text}" for f in found if f)
        raise InvalidValueError(
            f"In {self._place}, the plane with {wanted} is missing. Add it, or move away the other "
            "files of its time point, channel or z."
        )

    def _refuse_place(self, places: list[_Column]) -> NoReturn:
        values = _values(places[0])
        other = next(row for row, value in enumerate(values) if value != values[0])
        raise InvalidValueError(
            f"{self._place} holds several images: {self._names[0]} and {self._names[other]} are "
            f"of different positions, wells or tiles. {self._advice(0, self._all_but(places))}"
        )

    def _refuse_doubles(self, axes: list[_Column]) -> NoReturn:
        """Refuse names that agree on all of `axes`."""
        if places := self._of_kind(_PLACE):
            self._refuse_place(places)
        rows: dict[tuple[object, ...], int] = {}
        for other in range(len(self._names)):
            key = tuple(_values([axis[other] for axis in axes]))
            if (one := rows.setdefault(key, other)) != other:
                break
        pair = f"In {self._place}, {self._names[one]} and {self._names[other]}"
        if not any(_count([column[one], column[other]]) > 1 for column in self._columns):
            raise InvalidValueError(f"{pair} are the same plane. {self._advice(one, axes)}")
        followers = [each for each in self._columns if _count(each, *axes) == _count(*axes)]
        raise InvalidValueError(
            f"{pair} differ in a part of the name that does not say which axis it is. If it is "
            f"one, put t, c or z before its number. {self._advice(one, followers)}"
        )

    def _all_but(self, columns: list[_Column]) -> list[_Column]:
        return [each for each in self._columns if not any(each is own for own in columns)]

    def _advice(self, row: int, free: list[_Column]) -> str:
        """Say how to open the files that are named like that in `row`, apart from `free` fields."""
        if self._folder is None:
            return "Put the planes of one image in a folder of their own."
        name, pattern, end = self._names[row], "", 0
        spans = [field.span for column in free if (field := column[row])]
        if unique := _UNIQUE_ID.search(_SUFFIX.sub("", name)):
            spans.append(unique.span())
        for start, stop in sorted(spans):
            pattern += glob.escape(name[end:start]) + "*" * (start > end or not pattern)
            end = stop
        pattern = glob.escape(self._folder) + pattern + glob.escape(name[end:])
        return f"Name the files of one image, as in '{pattern}'."


def check_order(place: str, names: Sequence[str]) -> None:
    """Refuse names whose order depends on whether a dot or a dash is part of a number."""
    common = len(os.path.commonprefix(names).rstrip("0123456789."))  # noqa: RUF071
    numbers = [re.fullmatch(r"(-?\d+(?:\.\d+)?)\D*", name[common:]) for name in names]
    read = [float(found[1]) for found in numbers if found]
    if len(read) == len(names) and read != sorted(read):
        raise InvalidValueError(
            f"The names in {place} have signs or decimals, so their order is in doubt. "
            "Number the planes 0, 1, 2 and so on."
        )
