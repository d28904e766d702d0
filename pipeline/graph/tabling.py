"""A reduction whose value is a table that grows with the image, and must stay within a limit."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, size_of
from pipeline.errors import TooLargeError
from pipeline.graph.reduction import Reduction, Scan
from pipeline.util.heap import return_freed_memory
from pipeline.util.text import size_text

_WORTH_FREEING = 4  # A table that needs its limit divided by this takes the room of the tiles.


class Summary(Protocol):
    @property
    def box(self) -> Box: ...


class Table(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def peak_bytes(self) -> int:
        """What it would take to finish now. Until then it holds at most half as much."""

    def add(self, summary: Any) -> None: ...

    def shrink(self) -> None:
        """Free memory, if that is possible."""

    def finish(self) -> Any: ...


@dataclass(frozen=True, eq=False)
class Tabling(Reduction):
    """The pass's last op reports the summaries in its `Counts`, and the client collects them."""

    new_table: Callable[[], Table]
    pixels: int  # of the image
    memory: int = sys.maxsize  # The planner sets it.

    def run(self, scan: Scan) -> Any:
        table, seen = self.new_table(), 0

        def receive(summary: Summary) -> None:
            nonlocal seen
            before = table.peak_bytes
            table.add(summary)
            seen += size_of(summary.box)
            if before <= self.memory / 2 < table.peak_bytes:  # Later, the tiles leave no room.
                table.shrink()
            if table.peak_bytes > self.memory:
                raise self._refusal(table, seen / self.pixels)

        scan(self, receive)
        if table.peak_bytes > self.memory / _WORTH_FREEING:
            return_freed_memory()
        return table.finish()

    def partial(self, block: Array, box: Box) -> None:
        return None

    def _refusal(self, table: Table, share: float) -> TooLargeError:
        return TooLargeError(
            f"The table of objects does not fit in memory. The first {100 * share:.3g}% of the "
            f"image has {table.rows:,} objects or parts of them, which need "
            f"{size_text(table.peak_bytes)}. All of it would need about "
            f"{size_text(round(table.peak_bytes / share))}, and the job may use "
            f"{size_text(self.memory)}. Allow more with --memory (memory= in Python). If most "
            "of the objects are noise, smooth the image before its threshold."
        )
