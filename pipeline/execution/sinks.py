"""Where the sub-tiles of a result go: into a store, an array, a projection or a reduction."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol, cast

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, pieces, shape_of, slices, within
from pipeline.execution.cpu import Cpu
from pipeline.graph import Downsample, Node, Reduction
from pipeline.graph.blank import Blank
from pipeline.graph.evaluate import Block
from pipeline.graph.project import Project
from pipeline.storage import TileWriter
from pipeline.util.heap import unpooled
from pipeline.util.threads import Helpers


class Sink(Protocol):
    def put(self, box: Box, pixels: Array, helpers: Helpers) -> list[Future[None]]:
        """Take a sub-tile from the device. Its memory is free once the returned calls are done."""

    def put_blank(self, box: Box, blank: Blank, helpers: Helpers) -> bool:
        """Take a sub-tile whose input is absent. False asks for it to be computed as usual."""
        return False

    def finish(self, helpers: Helpers) -> None:
        """Called after the last sub-tile."""
        return

    def wants_more(self) -> bool:
        """Whether an inner pass has to give it all the sub-tiles once more."""
        return False

    def outcome(self) -> dict[str, Any]:
        """The fields of the `TileResult` that it has filled."""


class Memory(Sink):
    """Fills the tile's part of `out`. Without that, it returns the tile."""

    def __init__(self, device: Cpu, tile: Box, dtype: DType, out: Array | None) -> None:
        self._device, self._tile, self._returns = device, tile, out is None
        self._target = unpooled(shape_of(tile), dtype) if out is None else out[slices(tile)]

    def put(self, box: Box, pixels: Array, helpers: Helpers) -> list[Future[None]]:
        target = self._target[slices(within(box, self._tile))]
        return [helpers.start(call) for call in self._device.to_memory(pixels, target)]

    def put_blank(self, box: Box, blank: Blank, helpers: Helpers) -> bool:
        def fill(batch: Box) -> None:
            self._target[slices(within(batch, self._tile))] = blank.within(batch)

        for batch in pieces(box, self._device.setting.write_batch):
            helpers.start(fill, batch)
        return True

    def outcome(self) -> dict[str, Any]:
        return {"pixels": self._target if self._returns else None}


class OnDevice(Sink):
    """Puts the sub-tiles together in one array on the device."""

    def __init__(self, device: Cpu, tile: Box, dtype: DType) -> None:
        self._device, self._tile = device, tile
        self._pixels = device.allocate(shape_of(tile), dtype)

    def put(self, box: Box, pixels: Array, helpers: Helpers) -> list[Future[None]]:
        self._device.paste(self._pixels, within(box, self._tile), pixels)
        return []

    def put_blank(self, box: Box, blank: Blank, helpers: Helpers) -> bool:
        if blank.value is not None:
            self._device.paste(self._pixels, within(box, self._tile), blank.value)
        return blank.value is not None

    def outcome(self) -> dict[str, Any]:
        return {"pixels": self._pixels}


class Projecting(Sink):
    """Takes slabs of a projection's input in ascending order, and keeps what they add up to."""

    def __init__(self, device: Cpu, op: Project, box: Box) -> None:
        self._device, self._axis, (self._region,) = device, op.axis, op.required(box)
        with device.kernels() as xp:
            self._projector = op.projector(box, xp)

    def put(self, box: Box, pixels: Array, helpers: Helpers) -> list[Future[None]]:
        def add(slab: Array, part: Box) -> None:
            self._projector.add(slab, within(part, self._region))

        self._device.on_parts(add, pixels, box, helpers, self._axis)
        return []

    def put_blank(self, box: Box, blank: Blank, helpers: Helpers) -> bool:
        if (value := blank.value) is None or (value != 0 and value == value):
            return False
        with self._device.kernels():
            self._projector.add_constant(value, within(box, self._region))
        return True

    def wants_more(self) -> bool:
        with self._device.kernels():
            return self._projector.end_pass()

    def outcome(self) -> dict[str, Any]:
        with self._device.kernels():
            return {"pixels": self._projector.result()}


class Reduce(Sink):
    def __init__(self, device: Cpu, reduction: Reduction) -> None:
        self._device, self._reduction, self._lock = device, reduction, threading.Lock()
        self._summary: Any = None

    def put(self, box: Box, pixels: Array, helpers: Helpers) -> list[Future[None]]:
        self._device.on_parts(self._add, pixels, box, helpers)
        return []

    def _add(self, pixels: Array, box: Box) -> None:
        own = self._reduction.partial(pixels, box)
        with self._lock:
            self._summary = (
                own if self._summary is None else self._reduction.merge(self._summary, own)
            )

    def outcome(self) -> dict[str, Any]:
        return {"summary": self._summary}


class Store(Sink):
    """Writes the tile. Its smaller levels are gathered on the device, and written at the end."""

    def __init__(
        self, device: Cpu, tile: Box, nodes: Sequence[Node], writers: Sequence[TileWriter]
    ) -> None:
        self._device, self._tile, self._nodes, self._writers = device, tile, nodes, writers
        self._smaller: Array | None = None  # the tile on the first smaller level
        self._skipped: list[Box] = []

    def put(self, box: Box, pixels: Array, helpers: Helpers) -> list[Future[None]]:
        calls = [helpers.start(c) for c in self._device.to_store(pixels, box, self._writers[0])]
        if len(self._nodes) > 1 and all(part := self._covered(1, box)):
            (root, level, *_), tile = self._nodes, self._covered(1, self._tile)
            values, _ = self._device.compute(level, part, [Block(root.key, box, pixels)], helpers)
            if self._smaller is None:
                self._smaller = self._device.allocate(shape_of(tile), level.spec.dtype)
            self._device.paste(self._smaller, within(part, tile), values)
        return calls

    def put_blank(self, box: Box, blank: Blank, helpers: Helpers) -> bool:
        writer = self._writers[0]
        is_fill = writer.writer.is_fill(pixels := blank.distinct(box))
        if len(self._nodes) > 1:
            constant = Blank.constant(pixels.flat[0], pixels.dtype, shape_of(box))
            is_fill = is_fill and self._nodes[1].op.on_blank(constant, "cpu") is not None
            self._skipped += [box] * is_fill
            return is_fill
        for batch in () if is_fill else pieces(box, self._device.setting.write_batch):
            helpers.start(lambda each: self._device.write(each, blank.within(each), writer), batch)
        return True

    def finish(self, helpers: Helpers) -> None:
        if (pixels := self._smaller) is None:
            return
        box, fill = self._covered(1, self._tile), self._writers[0].writer.files.fill
        for skipped in self._skipped:
            self._device.paste(pixels, within(self._covered(1, skipped), box), fill)
        for number, writer in enumerate(self._writers[1:], 1):
            if number > 1:
                before, box = (
                    Block(self._nodes[number - 1].key, box, pixels),
                    self._covered(number, box),
                )
                if not all(box):
                    break
                pixels, _ = self._device.assemble(self._nodes[number], box, [before], helpers)
            for call in self._device.to_store(pixels, box, writer):
                helpers.start(call)

    def _covered(self, number: int, box: Box) -> Box:
        return cast(Downsample, self._nodes[number].op).covered(box)

    def outcome(self) -> dict[str, Any]:
        return {"written": self._writers[0].digest}
