"""Parse kernel weights from a text table, as saved by spreadsheets, pandas, R, MATLAB or ImageJ.

Titles, column names and row names are skipped where the file shows that they are not weights. A
table that could be read as kernels of two shapes, or with two sets of values, is refused.
"""

import math
import re
from pathlib import Path

from pipeline.errors import InvalidValueError
from pipeline.util import values

Cells = list[str]  # a row's cells, with their quotes but without surrounding spaces
Rows = dict[int, Cells]  # by line number

_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*|^\s*%.*")  # #DIV/0! and the like are cells
_FILLED = re.compile(r"[^\s,;\"']")
_NOT_A_NAME = re.compile(r"#N/A|#[A-Z/0]+[!?]|<?NA>?|(?i:true|false|none|null)")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,.])\d{3}")
_WITHOUT_NAMES = (
    "save the weights alone (pandas: header=False, index=False; "
    "R's write.table: row.names=FALSE, col.names=FALSE)"
)


def parse_table(text: str, path: Path) -> list[list[float]]:
    """Return the rows of weights in `text`. `path` is used only in error messages."""
    lines = {
        number: _COMMENT.sub("", line).strip(" \N{NO-BREAK SPACE}\x1a")
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1)
    }
    filled = [number for number, line in lines.items() if _FILLED.search(line)]
    first = next((i for i, number in enumerate(filled) if not _is_title(lines[number])), None)
    if first is None:
        raise InvalidValueError(f"The kernel file {path} holds no row of numbers.")
    separator = _separator([lines[number] for number in filled[first:]], path)
    rows = {number: _split(lines[number], separator) for number in filled[first:]}
    last_title = filled[first - 1] if first else 0
    header = _split(lines.get(last_title, ""), separator)

    saved_width = max(map(len, rows.values()))
    header, rows = _without_margins(header, rows)
    has_margins = saved_width > max(map(len, rows.values()))
    header, rows = _with_numbers_as_header(header, rows)
    header, rows = _without_row_names(header, rows, path)
    weights = _numbers(rows, path)

    if len(header) != len(weights[0]) or not all(header):
        header = []  # it was only a title
    if not _are_numbered_names(header):
        _check_for_names(header, rows, path)
    if has_margins:
        _check_empty_columns(len(weights), len(weights[0]), path)
    unfilled = [n for n, line in lines.items() if n > last_title and not _FILLED.search(line)]
    empty = [n for n in unfilled if separator and separator in lines[n]]
    _check_empty_rows(empty, rows, saved_width, path)
    return weights


def _is_title(line: str) -> bool:
    """Return whether the line is prose, unlike a row of weights with a typo or missing values."""
    cells = [_bare(cell) for cell in re.split(r"[,;\t]", line)]
    words = [word for cell in cells for word in cell.split()]
    numbers = sum(map(_is_number, words))
    if any(map(_is_number, cells)) or all(_NOT_A_NAME.fullmatch(_bare(word)) for word in words):
        return False
    if numbers:
        return words[0][0].isalpha() and len(words) - numbers >= max(numbers, 2)
    return any(map(str.isalpha, line))


def _separator(lines: list[str], path: Path) -> str | None:
    """Detect the separator between the values. None means spaces."""
    body = "\n".join(line.strip().strip(";") for line in lines)
    for separator in ";\t":
        if separator in body:
            return separator
    # A single column with decimal commas, such as 0,25, looks like two columns of integers.
    pairs = all(re.fullmatch(r"[+-]?\d+,\d+(?i:e[+-]?\d+)?", line) for line in body.split("\n"))
    has_semicolons = any(";" in line for line in lines)
    decimal = pairs and (
        has_semicolons or re.search(r"(?m)^-0,|^\+?0,\d\d|,0\d|\A(0,\d\n?){2,}\Z", body)
    )
    if decimal or re.search(r"\d,\d+ +[+-]?\d|\"[+-]?\d+,\d+\"", body):
        raise InvalidValueError(
            f"The commas in {path} could be decimal or separate values. "
            "Write decimal points, or put semicolons between the values."
        )
    if has_semicolons and not re.search("[, ]", body):
        return ";"
    return "," if "," in body else None


def _split(line: str, separator: str | None) -> Cells:
    if separator != ";":
        line = line.removesuffix(";")  # MATLAB ends a row with a semicolon
    cells = line.split(separator) if separator else re.findall(r'"[^"]*"(?!\S)|\S+', line)
    return [cell.strip() if _bare(cell) else "" for cell in cells]


def _bare(cell: str) -> str:
    return cell.strip().strip("\"'").strip()


def _is_quoted(cell: str) -> bool:
    return cell.startswith(('"', "'"))


def _is_number(cell: str) -> bool:
    return values.as_float(_bare(cell).replace(",", ".")) is not None


def _is_word(cell: str) -> bool:
    return _bare(cell)[:1].isalpha() and not (_is_number(cell) or _NOT_A_NAME.match(_bare(cell)))


def _counts_from(cells: Cells) -> int | None:
    """Return the first number if `cells` are consecutive integers without decimal points."""
    texts = [_bare(cell) for cell in cells]
    if not texts or not re.fullmatch(r"-?\d{1,9}", texts[0]):
        return None
    start = int(texts[0])
    return start if all(text == str(n) for n, text in enumerate(texts, start)) else None


def _are_numbered_names(header: Cells) -> bool:
    """Return whether the header holds generated column names, such as V1, V2 or X0, X1."""
    names = [_bare(cell) for cell in header]
    stem = names[0].rstrip("0123456789") if names else ""
    return _counts_from([name.removeprefix(stem) for name in names]) is not None


def _without_margins(header: Cells, rows: Rows) -> tuple[Cells, Rows]:
    """Remove the empty columns to the left and right of the table."""
    filled = {i for row in rows.values() for i, cell in enumerate(row) if cell}
    named = {i for i, cell in enumerate(header) if cell}
    kept = slice(min(filled, default=0), max(filled | named, default=0) + 1)
    return header[kept], {number: row[kept] or [""] for number, row in rows.items()}


def _with_numbers_as_header(header: Cells, rows: Rows) -> tuple[Cells, Rows]:
    """Take the first row for the header if its numbers are clearly the names of columns."""
    (_, top), *rest = rows.items()
    below = [row for _, row in rest]
    if not below:
        return header, rows
    # pandas numbers both the columns and the rows from 0, but not the corner.
    names, index = top if _is_number(top[0]) else top[1:], [row[0] for row in below]
    if _counts_from(names) == _counts_from(index) == 0 and len(names) == len(below[0]) - 1:
        return names, {number: row[1:] or [""] for number, row in rest}
    # R quotes names, but not values.
    if all(map(_is_quoted, filter(None, top))) and not _is_quoted(below[0][-1]):
        return top, dict(rest)
    return header, rows


def _without_row_names(header: Cells, rows: Rows, path: Path) -> tuple[Cells, Rows]:
    """Remove the first column if it clearly holds the names of rows."""
    width, column = max(map(len, rows.values())), [row[0] for row in rows.values()]
    if width == 1 or (len(header) == width and _are_numbered_names(header)):
        return header, rows
    if len(header) == width:
        skips_column = not header[0] and all(header[1:])
    else:
        skips_column = len(header) == width - 1 > 1 and _are_numbered_names(header)
    are_words = all(map(_is_word, column)) and len(set(column)) == len(column)
    if (
        all(_is_quoted(row[0]) and not any(map(_is_quoted, row[1:])) for row in rows.values())
        or (are_words and (skips_column or len(column) > 1))
        or (skips_column and _counts_from(column) is not None)
    ):
        header = header[1:] if len(header) == width else header
        return header, {number: row[1:] or [""] for number, row in rows.items()}
    # A header that is one name short could also be a title.
    is_numbered = len(column) > 2 and _counts_from(column) in (0, 1)
    if skips_column or (is_numbered and len(header) == width - 1):
        raise InvalidValueError(
            f"The first column of {path} has no name above it, so it could hold row names. "
            f"If it does, {_WITHOUT_NAMES}. If it holds weights, delete the line above them."
        )
    return header, rows


def _numbers(rows: Rows, path: Path) -> list[list[float]]:
    texts = {number: [_bare(cell) for cell in row] for number, row in rows.items()}
    # A comma is left in a cell only when something else separates the values.
    with_comma = (text for row in texts.values() for text in row if "," in text.rstrip(","))
    thousands_mark = "." if any(not _THOUSANDS.fullmatch(text) for text in with_comma) else ","
    first, width = next((number, len(row)) for number, row in texts.items())
    weights = []
    for number, row in texts.items():
        where = f"{path}, line {number}"
        advice = f" If the file has row or column names, {_WITHOUT_NAMES}." * (number == first)
        weights.append([_number(text, thousands_mark, where, advice) for text in row])
        if len(row) != width:
            raise InvalidValueError(
                f"{where} has {len(row)} values, but line {first} has {width}. "
                "Give every row the same number of values, and write 0 in empty cells."
            )
    return weights


def _number(text: str, thousands_mark: str, where: str, advice: str) -> float:
    if (grouped := _THOUSANDS.fullmatch(text)) and grouped[1] == thousands_mark:
        raise InvalidValueError(
            f"{where}: the {thousands_mark!r} in {text} could be decimal or mark thousands. "
            "Write all values with decimal points, and with no mark for thousands."
        )
    if not text:
        raise InvalidValueError(f"{where} has an empty cell. Write 0.{advice}")
    if (number := values.as_float(text.replace(",", "."))) is None:
        raise InvalidValueError(f"{where}: {values.shown(text)} is not a number.{advice}")
    if not math.isfinite(number):
        raise InvalidValueError(f"{where}: a weight must be finite, not {values.shown(text)}.")
    return number


def _check_for_names(header: Cells, rows: Rows, path: Path) -> None:
    """Refuse a first row or column of numbers that could be either names or weights."""
    top, column = next(iter(rows.values())), [row[0] for row in rows.values()]
    if len(header) > 1 and re.search(r"(?i)(value|weight|freq)$", _bare(header[-1])):
        raise InvalidValueError(
            f"{path} lists positions and their values. Save the weights as a grid, with one line "
            "for each row of the kernel."
        )
    for part, cells, others, names in (
        ("row", top, len(column) - 1, "column"),
        ("column", column, len(top) - 1, "row"),
    ):
        start = _counts_from(cells)
        # Many true kernels start with 1, 2, 3 or a lone 0, so those are suspect only if the rest
        # has a likelier shape than the whole.
        if len(cells) == 1:
            is_suspect = start == 0 and others % 2 == 1
        elif start == 0:
            is_suspect = others > 0
        else:
            is_likelier = others == len(cells) or (others % 2 == 1 and others + 1 != len(cells))
            is_suspect = start is not None and is_likelier and min(others, len(cells)) > 2
        if is_suspect:
            listed = ", ".join(map(_bare, cells[:3])) + ", ..." * (len(cells) > 3)
            raise InvalidValueError(
                f"The first {part} of {path} ({listed}) could be {names} numbers or weights. If "
                f"they are {names} numbers, {_WITHOUT_NAMES}. If they are weights, write the "
                f"first as {start}.0, or use a .npy file."
            )


def _check_empty_columns(height: int, width: int, path: Path) -> None:
    """Refuse empty columns beside the table, unless the kernel looks complete without them."""
    if width % 2 == 0 or width < height:
        raise InvalidValueError(
            f"{path} has an empty column beside {height} rows of {width} values. If it is part of "
            "the kernel, write 0 in its cells. If not, delete the separators around the values."
        )


def _check_empty_rows(empty: list[int], rows: Rows, saved_width: int, path: Path) -> None:
    """Refuse lines of bare separators that could be rows of a kernel whose zeros were left out."""
    height, width, first, last = len(rows), len(next(iter(rows.values()))), min(rows), max(rows)
    inside = [number for number in empty if first < number < last]
    if empty and height != width and (inside or height + len(empty) == saved_width):
        raise InvalidValueError(
            f"{path}, line {(inside or empty)[0]} is a row of empty cells. If it is part of the "
            "kernel, write 0 in them. If not, delete the line."
        )
