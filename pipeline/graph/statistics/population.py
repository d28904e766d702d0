"""The pixels that a statistic is taken of, and the passes that ask about them group by group."""

import itertools
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.backends.histograms import answer
from pipeline.backends.queries import DIGIT_BITS, Keys, Query, Tally, values_of
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape
from pipeline.graph.reduction import Reduction, Scan

Group = tuple[int, ...]  # an index along each axis of `per`

# A statistic of one group. For each pass it yields some queries and is sent their answers, and at
# the end it returns the value. Thousands may be waiting, so none keeps a tally between passes.
Procedure = Generator[tuple[Query, ...], tuple[Any, ...], Any]


@dataclass(frozen=True)
class Population:
    """The pixels of an image that are neither NaN nor `nodata`, in groups."""

    shape: Shape
    per: tuple[int, ...]  # the axes along which each index is a group of its own
    dtype: DType  # of the blocks
    logical: DType  # of the values; integers with holes may arrive as floats with NaN
    nodata: float | None = None

    @property
    def groups(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.per)

    @property
    def keyed(self) -> DType:
        """The type that the kernels take the pixels as, and that their keys belong to."""
        holds_integers = self.dtype.kind == "f" and self.logical.kind != "f"
        return (self.logical if holds_integers else self.dtype).newbyteorder("=")

    @property
    def digits(self) -> int:
        """The number of digits in a key. With only one, a single pass can count every value."""
        return max(8 * self.keyed.itemsize // DIGIT_BITS, 1)

    @property
    def every_value(self) -> Keys:
        """The query that counts each value of a type with one digit."""
        return Keys((0,), 0, 256**self.keyed.itemsize)

    def finite(self, tally: Tally) -> tuple[Array, Array]:
        """The finite values, as float64, and their counts, from the answer to `every_value`."""
        values = values_of(tally.bins, self.keyed).astype(np.float64)
        if self.keyed.kind != "f":
            return values, tally.counts
        return values[np.isfinite(values)], tally.counts[np.isfinite(values)]

    def ask(self, scan: Scan, procedure: Callable[[], Procedure]) -> dict[Group, Any]:
        """Run `procedure` for each group, and return the values. An empty image gives none.

        The groups share their passes. Each group's procedure moves on as soon as all its pixels
        have been seen, so only the groups that the current tiles touch hold tallies.
        """
        if 0 in self.shape:
            return {}
        pixels = math.prod(self.shape) // math.prod(self.groups)
        waiting = {group: procedure() for group in itertools.product(*map(range, self.groups))}
        queries: dict[Group, tuple[Query, ...]] = {}
        unfinished: dict[Group, _Answers] = {}
        values = {}

        def advance(group: Group, answers: Any) -> None:
            try:
                queries[group] = waiting[group].send(answers)
            except StopIteration as end:
                values[group] = end.value

        def receive(summary: dict[Group, _Answers]) -> None:
            for group, part in summary.items():
                seen = unfinished.pop(group).merged(part) if group in unfinished else part
                if seen.pixels == pixels:
                    advance(group, seen.answers)
                else:
                    unfinished[group] = seen

        for group in waiting:
            advance(group, None)
        while queries:
            this_pass, queries = _Pass(self, queries), {}
            scan(this_pass, receive)
        assert len(values) == len(waiting), "a scan must cover every pixel exactly once"
        return values

    def gathered(self, values: dict[Group, Any], empty: Any, dtype: Any = np.float64) -> Array:
        """An array of the groups' values. Each has the shape of `empty`, which is the default."""
        result = np.full((*self.groups, *np.shape(empty)), empty, dtype)
        for group, value in values.items():
            result[group] = value
        return result


class _Answers(NamedTuple):
    pixels: int  # how many of the group's pixels they cover, holes included
    answers: tuple[Any, ...]

    def merged(self, other: "_Answers") -> "_Answers":
        pairs = zip(self.answers, other.answers, strict=True)
        return _Answers(self.pixels + other.pixels, tuple(a.merged(b) for a, b in pairs))


@dataclass(frozen=True, eq=False)
class _Pass(Reduction):
    """One pass, which answers the queries of the groups that still have some."""

    population: Population
    queries: dict[Group, tuple[Query, ...]]

    def partial(self, block: Array, box: Box) -> dict[Group, _Answers]:
        per, dtype, nodata = self.population.per, self.population.keyed, self.population.nodata
        summary, index = {}, [slice(None)] * block.ndim
        for group in itertools.product(*(box[axis] for axis in per)):
            if group in self.queries and block.size:
                for axis, at in zip(per, group, strict=True):
                    index[axis] = slice(at - box[axis].start, at - box[axis].start + 1)
                own = block[tuple(index)]
                answers = tuple(answer(query, own, dtype, nodata) for query in self.queries[group])
                summary[group] = _Answers(own.size, answers)
        return summary

    def merge(
        self, one: dict[Group, _Answers], other: dict[Group, _Answers]
    ) -> dict[Group, _Answers]:
        both = {group: one[group].merged(other[group]) for group in one.keys() & other.keys()}
        return one | other | both
