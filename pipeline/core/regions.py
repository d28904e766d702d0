"""A set of pixels built from boxes. Its memory grows with its outline, not with their number."""

import math
from collections.abc import Iterable, Iterator

from pipeline.core.geometry import Box

# A run-length encoding along the first axis. Each run is (start, stop, cross-section), and the
# cross-section is encoded in the same way. After the last axis it is (), which stands for a point.
Runs = tuple[tuple[int, int, "Runs"], ...]


class Region:
    def __init__(self, boxes: Iterable[Box] = ()) -> None:
        self._runs: Runs = ()
        for box in boxes:
            self.add(box)

    @property
    def size(self) -> int:
        return sum(math.prod(map(len, box)) for box in self.boxes())

    def add(self, box: Box) -> None:
        if all(box):
            self._runs = _with(self._runs, box)

    def boxes(self) -> list[Box]:
        """Return disjoint boxes that cover the region."""
        return list(_boxes(self._runs)) if self._runs else []

    def missing(self, box: Box) -> list[Box]:
        """Return boxes that cover the part of `box` that lies outside the region."""
        return list(_missing(self._runs, box)) if self._runs else [box]


def _cut(runs: Runs, span: range) -> Iterator[tuple[int, int, Runs | None]]:
    """Split `span` wherever the cross-section changes. A gap has the cross-section None."""
    place = span.start
    for start, stop, section in runs:
        if start >= span.stop:
            break
        if stop > place:
            if start > place:
                yield place, start, None
            yield max(start, place), min(stop, span.stop), section
            place = min(stop, span.stop)
    if place < span.stop:
        yield place, span.stop, None


def _with(runs: Runs, box: Box) -> Runs:
    if not box:
        return ()
    span = box[0]
    before = [(a, min(b, span.start), section) for a, b, section in runs if a < span.start]
    inside = [(a, b, _with(section or (), box[1:])) for a, b, section in _cut(runs, span)]
    after = [(max(a, span.stop), b, section) for a, b, section in runs if b > span.stop]
    joined: list[tuple[int, int, Runs]] = []
    for start, stop, section in (*before, *inside, *after):
        if joined and joined[-1][1:] == (start, section):
            start = joined.pop()[0]
        joined.append((start, stop, section))
    return tuple(joined)


def _boxes(runs: Runs) -> Iterator[Box]:
    if not runs:
        yield ()
    for start, stop, section in runs:
        yield from ((range(start, stop), *rest) for rest in _boxes(section))


def _missing(runs: Runs, box: Box) -> Iterator[Box]:
    pending: list[tuple[range, list[Box]]] = []
    for start, stop, section in _cut(runs, box[0]) if box else ():
        rests = [box[1:]] if section is None else list(_missing(section, box[1:]))
        if pending and pending[-1][1] == rests:
            start = pending.pop()[0].start
        pending.append((range(start, stop), rests))
    return ((span, *rest) for span, rests in pending for rest in rests)
