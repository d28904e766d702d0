"""A value that is computed from a whole image, in one or more passes over its blocks."""

from collections.abc import Callable
from typing import Any

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box

# Runs one pass of a reduction over the whole image. It gives each tile's merged summary to the
# function, in any order, in the caller's thread.
Scan = Callable[["Reduction", Callable[[Any], None]], None]


class Reduction:
    """A number or a table that is computed from a whole image, block by block.

    For a single pass, a subclass defines `partial` and `merge`, and perhaps `finish`. For several
    it overrides `run` and `passes`, and scans with reductions of the first kind.
    """

    @property
    def passes(self) -> int:
        """How many passes `run` expects to make."""
        return 1

    @property
    def purpose(self) -> str:
        """Why a job makes those passes, as its plan says it."""
        return "to find a statistic, unless that is known already"

    def run(self, scan: Scan) -> Any:
        """Compute the value. A reduction keeps no state, so it can be run again."""
        merged = None

        def receive(summary: Any) -> None:
            nonlocal merged
            merged = summary if merged is None else self.merge(merged, summary)

        scan(self, receive)
        return self.finish(merged)

    def partial(self, block: Array, box: Box) -> Any:
        """Summarise one block, which may be on a GPU. The summary must be on the host."""
        raise NotImplementedError

    def merge(self, one: Any, other: Any) -> Any:
        """Combine two summaries. They arrive in any order, which must not change the value."""
        raise NotImplementedError

    def finish(self, merged: Any) -> Any:
        """Turn the summary of the whole image into the value. It is None for an empty image."""
        return merged
