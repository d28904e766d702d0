"""The input blocks of one tile, which helper threads fill as its sub-tiles come to need them."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future

from pipeline.core.dtypes import Array
from pipeline.core.geometry import (
    Box,
    Shape,
    cut_at_multiples,
    folded,
    shape_of,
    size_of,
    slices,
    within,
)
from pipeline.execution.cpu import Cpu
from pipeline.graph import Node, origin
from pipeline.graph.evaluate import Block, demands, fetch, holds
from pipeline.plan import Setting
from pipeline.storage import Reader
from pipeline.util.threads import Helpers

_LEAST_AHEAD = 2  # sub-tiles whose input is being read


class Inputs:
    """What is `needed` to compute `box`.

    `blocks` are on the device. Each comes from one that was `given`, or else from the store.
    """

    def __init__(
        self,
        root: Node,
        box: Box,
        needed: Sequence[tuple[Node, Box]],
        given: Sequence[Block],
        device: Cpu,
        helpers: Helpers,
    ) -> None:
        self.blocks: list[Block] = []
        self.root, self._box, self._device, self._helpers = root, box, device, helpers
        # For each block that has to be filled: its node, where each axis is cut, and its pixels on
        # the host.
        self._filling: list[tuple[Block, Node, list[list[range]], Array | None]] = []
        self._readers: list[Reader | None] = []  # for each of those
        self._started: dict[tuple[int, Box], Future[None]] = {}
        self._pending: list[Future[None]] = []
        self._main_pixels = sum(size_of(held) for node, held in needed if node is root.sources[0])
        for node, held in needed:
            own = [block for block in given if block.key == node.key]
            pixels = fetch(own, node, held) if own else None
            if pixels is not None and device.has(pixels):
                self.blocks.append(Block(node.key, held, pixels))
                continue
            batch = device.setting.read_batches[root.sources.index(node)]
            if pixels is None:
                cuts = _along_chunks(held, batch, node.spec.shape)
            else:
                steps = zip(held, device.batch(pixels, batch), strict=True)
                cuts = [[span[at : at + n] for at in range(0, len(span), n)] for span, n in steps]
            self.blocks.append(
                Block(node.key, held, device.allocate(shape_of(held), node.spec.dtype))
            )
            self._filling.append((self.blocks[-1], node, cuts, pixels))
            self._readers.append((reader := origin(node).reader) and reader.for_task())

    def start(self, wanted: Mapping[Node, list[Box]]) -> list[Future[None]]:
        """Start loading these boxes, and return all the calls that they wait for."""
        calls = []
        for number, (block, node, cuts, _) in enumerate(self._filling):
            for box in wanted.get(node, ()):
                is_held = [holds(b.box, box, node) for b in self.blocks if b.key == node.key]
                if holds(block.box, box, node) or not any(is_held):
                    for batch in itertools.product(*map(_touched, cuts, box, block.box)):
                        if (number, batch) not in self._started:
                            self._pending.append(self._helpers.start(self._fill, number, batch))
                            self._started[number, batch] = self._pending[-1]
                        calls.append(self._started[number, batch])
        return calls

    @property
    def pending(self) -> int:
        """The number of calls that have been started and have not ended."""
        self._pending = [call for call in self._pending if not call.done()]
        return len(self._pending)

    def _fill(self, number: int, batch: Box) -> None:
        block, node, _, pixels = self._filling[number]
        place, reader = slices(within(batch, block.box)), self._readers[number]
        device, is_main = self._device, node is self.root.sources[0]
        # Pixels that were given have been counted by the task that read them.
        share = size_of(batch) / self._main_pixels if is_main and pixels is None else 0
        with device.progress.stage("read", share * size_of(self._box)):
            if pixels is not None:
                device.upload(pixels[place], block.pixels[place])
            else:
                assert reader
                device.read(reader, folded(batch, node.spec.shape), block.pixels[place], is_main)


def read_ahead(
    sub_tiles: Iterator[tuple[Box, Box]],
    inputs_of: Callable[[Box], Inputs],
    staged: Collection[int],
    setting: Setting,
    *,
    only_reads: bool,
) -> Iterator[tuple[Box, Inputs, list[Future[None]]]]:
    """Yield each sub-tile with its inputs and the calls that load them, having started later ones.

    Each sub-tile comes after the box that it is a part of. Those of one box share their `Inputs`.
    If the pass `only_reads`, it goes far enough ahead to give every thread something to read.
    """
    arriving: deque[tuple[Box, Inputs, list[Future[None]]]] = deque()
    most = max(2 * setting.sub_tiles_at_once, setting.tiles_at_once, setting.threads * only_reads)
    latest: tuple[Box, Inputs] | None = None

    def is_far_enough(box: Box) -> bool:
        held = {inputs for _, inputs, _ in arriving}
        if latest and box != latest[0] and len(held) >= setting.tiles_at_once:
            return True
        # The helpers take calls in order, so reads far ahead would hold up the writes.
        is_busy = sum(inputs.pending for inputs in held) >= setting.threads
        return len(arriving) >= (_LEAST_AHEAD if is_busy else most)

    for box, each in sub_tiles:
        while arriving and is_far_enough(box):
            yield arriving.popleft()
        if not latest or box != latest[0]:
            latest = None  # Free its blocks before the next are allocated.
            latest = box, inputs_of(box)
        arriving.append((each, latest[1], latest[1].start(demands(latest[1].root, each, staged))))
    while arriving:
        yield arriving.popleft()


def _touched(cuts: list[range], wanted: range, held: range) -> list[range]:
    """Where a box wraps around its block, it needs the whole axis."""
    if wanted.start < held.start or wanted.stop > held.stop:
        return cuts
    return [span for span in cuts if span.start < wanted.stop and wanted.start < span.stop]


def _along_chunks(held: Box, batch: Shape, image: Shape) -> list[list[range]]:
    """For each axis, `held` cut where the image repeats, and at multiples of `batch` within it."""
    cuts = []
    for span, step, length in zip(held, batch, image, strict=True):
        spans = []
        for lap in cut_at_multiples(span, length):
            (inside,) = folded((lap,), (length,))
            shift = lap.start - inside.start
            spans += [
                range(s.start + shift, s.stop + shift) for s in cut_at_multiples(inside, step)
            ]
        cuts.append(spans)
    return cuts
