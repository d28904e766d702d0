"""Join the tables of many images into one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.errors import TooLargeError
from pipeline.execution.planning import RunOptions, resources_for
from pipeline.util.text import plural, size_text

if TYPE_CHECKING:
    import pandas

_CELL_BYTES = 8


def joined(
    tables: Iterable["pandas.DataFrame"], names: Sequence[Mapping[str, str]], options: RunOptions
) -> "pandas.DataFrame":
    """Return the rows of all the tables, each after the `names` of its image.

    The result has every column that any table has, and is empty where a table lacks one.
    """
    import pandas

    if not any(names):
        (table,) = tables
        return table
    held = _within_memory(tables, len(names), options)
    dtypes = {column: _common_dtype(column, held) for column in _columns(held)}
    for number, table in enumerate(held):
        changes = {c: dtypes[c] for c, own in table.dtypes.items() if dtypes[c] not in (None, own)}
        held[number] = table.astype(changes) if changes else table
    table = pandas.concat(held, ignore_index=True)[list(dtypes)]
    for column in ("image", "well"):
        own = [each.get(column) for each in names]
        if order := list(filter(None, dict.fromkeys(own))):
            table.insert(0, column, pandas.Categorical(own, order).repeat(list(map(len, held))))
    return table


def _within_memory(
    tables: Iterable["pandas.DataFrame"], count: int, options: RunOptions
) -> list["pandas.DataFrame"]:
    """Collect the tables in this process, and stop as soon as it is clear that they cannot fit."""
    memory = resources_for(None, options._replace(device="cpu"), every_gpu=False).memory
    held, rows, columns = [], 0, {"image"}
    for table in tables:
        held.append(table)
        rows += len(table)
        columns.update(table.columns)
        if (needed := 2 * rows * len(columns) * _CELL_BYTES) > memory:  # Joining makes a copy.
            raise TooLargeError(
                f"The table has {plural(rows, 'row')} after {len(held):,} of {count:,} images. "
                f"Joining them takes {size_text(needed)}, and all would take about "
                f"{size_text(needed * count / len(held))}, but the memory is {size_text(memory)}. "
                "Raise --memory (memory= in Python), or take fewer images at once."
            )
    return held


def _columns(tables: Sequence["pandas.DataFrame"]) -> list[str]:
    """A column that the earlier tables lack goes before the one that follows it in its own."""
    merged: list[str] = []
    for columns in dict.fromkeys(tuple(table.columns) for table in tables):
        place = len(merged)
        for column in reversed(columns):
            if column not in merged:
                merged.insert(place, column)
            place = merged.index(column)
    return merged


def _common_dtype(column: str, tables: Sequence["pandas.DataFrame"]) -> Any:
    """None leaves the choice to pandas, which would make floats of some integers."""
    from pandas.api.types import pandas_dtype

    present = [table[column] for table in tables if column in table]
    kinds = {each.dtype.kind for each in present}
    if "O" in kinds:  # Channels have names in some images, and only numbers in others.
        return pandas_dtype("string") if len(kinds) > 1 else None
    if not kinds <= {"i", "u"} or (len(kinds) == 1 and len(present) == len(tables)):
        return None
    if any(len(each) and each.max() > np.iinfo(np.int64).max for each in present):
        is_signed = any(len(each) and each.min() < 0 for each in present)
        return pandas_dtype("string" if is_signed else "UInt64")
    return pandas_dtype("Int64")
