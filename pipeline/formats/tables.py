"""Encode a pandas table as CSV or Parquet, a batch of rows at a time."""

import codecs
import itertools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from pipeline.util.spreadsheets import as_text

if TYPE_CHECKING:
    import pandas

_CSV_ROWS, _PARQUET_ROWS = 2**14, 2**18  # in a batch
_MOST_THREADS = 16


class TableFormat(NamedTuple):
    name: str
    write: Callable[["pandas.DataFrame", IO[bytes]], None]
    is_start: Callable[[bytes], bool]  # whether a file of this format can begin with these bytes


def write_csv(table: "pandas.DataFrame", file: IO[bytes]) -> None:
    """Write UTF-8 in which names stay text. Printing floats is slow, so threads share that."""
    import pyarrow
    import pyarrow.csv
    from pandas.api.types import is_numeric_dtype

    texts = {name: _as_texts(own) for name, own in table.items() if not is_numeric_dtype(own)}
    header = list(map(as_text, table.columns))
    names = itertools.chain(header, *(each.cat.categories for each in texts.values()))
    if not all(map(str.isascii, names)):
        file.write(codecs.BOM_UTF8)  # Without it, Excel takes the file for a local code page.
    shown = table.copy(deep=False)
    for name, column in texts.items():
        shown[name] = column
    shown.columns = header

    def encoded(batch: Any, *, is_header: bool = False) -> Any:
        options = pyarrow.csv.WriteOptions(include_header=is_header)
        pyarrow.csv.write_csv(batch, buffer := pyarrow.BufferOutputStream(), options)
        return buffer.getvalue()

    schema, count = _schema(shown), min(pyarrow.cpu_count(), _MOST_THREADS)
    file.write(encoded(schema.empty_table(), is_header=True))
    with ThreadPoolExecutor(count) as threads:
        for rows in _batches(shown, schema, count * _CSV_ROWS):
            file.writelines(threads.map(encoded, rows.to_batches(_CSV_ROWS)))


def _as_texts(column: "pandas.Series") -> "pandas.Series":
    """A column has few distinct names, so each is looked at only once."""
    import pandas

    own = column.astype("category").cat
    codes, names = pandas.factorize(pandas.Index([as_text(str(n)) for n in own.categories]))
    new_codes = pandas.Series([*codes, -1], dtype=own.codes.dtype).to_numpy()[own.codes]
    return pandas.Series(pandas.Categorical.from_codes(new_codes, names), column.index)


def write_parquet(table: "pandas.DataFrame", file: IO[bytes]) -> None:
    from pyarrow import parquet

    schema = _schema(table)
    # Trying a dictionary on measurements, which seldom repeat, would take most of the time.
    repeating = [name for name, own in table.items() if own.dtype.kind != "f"]
    with parquet.ParquetWriter(file, schema, use_dictionary=repeating) as writer:
        for rows in _batches(table, schema, _PARQUET_ROWS):
            writer.write_table(rows)


def _schema(table: "pandas.DataFrame") -> Any:
    import pyarrow

    return pyarrow.Schema.from_pandas(table, preserve_index=False)


def _batches(table: "pandas.DataFrame", schema: Any, rows: int) -> Iterator[Any]:
    import pyarrow

    for start in range(0, len(table), rows):
        yield pyarrow.Table.from_pandas(table[start : start + rows], schema, preserve_index=False)


def _is_parquet(start: bytes) -> bool:
    return start.startswith(b"PAR1")


TABLE_FORMATS: Mapping[str, TableFormat] = {
    ".csv": TableFormat("CSV", write_csv, lambda start: not (b"\0" in start or _is_parquet(start))),
    ".parquet": TableFormat("Parquet", write_parquet, _is_parquet),
}
