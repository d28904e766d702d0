"""A block that is filled piece by piece, as its parts come to be wanted."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, Shape, cut_at_multiples, folded, slices, within
from pipeline.execution.helpers import Jobs


class Loading:
    """`fetch(box, target)` is called once for each piece, on a helper thread."""

    def __init__(
        self,
        block: Array,
        held: Box,
        spans: list[list[range]],
        fetch: Callable[[Box, Array], None],
        jobs: Jobs,
    ) -> None:
        self._block, self._held, self._spans = block, held, spans
        self._fetch, self._jobs = fetch, jobs
        self._started: dict[Box, Future[None]] = {}

    def start(self, box: Box) -> list[Future[None]]:
        """The jobs that `box` needs. Where it wraps around the block, that is the whole axis."""
        touched = (
            spans
            if want.start < held.start or want.stop > held.stop
            else [span for span in spans if span.start < want.stop and want.start < span.stop]
            for spans, want, held in zip(self._spans, box, self._held, strict=True)
        )
        wanted = list(itertools.product(*touched))
        for piece in wanted:
            if piece not in self._started:
                target = self._block[slices(within(piece, self._held))]
                self._started[piece] = self._jobs.start(self._fetch, piece, target)
        return [self._started[piece] for piece in wanted]


def along_chunks(held: Box, piece: Shape, image: Shape) -> list[list[range]]:
    """For each axis, `held` cut where the image repeats, and at multiples of `piece` in it."""
    cuts = []
    for span, step, length in zip(held, piece, image, strict=True):
        spans = []
        for lap in cut_at_multiples(span, length):
            (inside,) = folded((lap,), (length,))
            shift = lap.start - inside.start
            spans += [
                range(s.start + shift, s.stop + shift) for s in cut_at_multiples(inside, step)
            ]
        cuts.append(spans)
    return cuts


def evenly(held: Box, piece: Shape) -> list[list[range]]:
    return [
        [span[start : start + step] for start in range(0, len(span), step)]
        for span, step in zip(held, piece, strict=True)
    ]
