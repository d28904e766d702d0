"""The op for a `map` that has a fixed block, further inputs, a set-up or other channels.

A `map` with none of those is a primitive of a `Filter`.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.backends import Counts, Device, functions
from pipeline.backends.losses import as_exact_floats
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array, DType, namespace, working_float
from pipeline.core.geometry import Box, Shape, shape_of, size_of, slices, within
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError, RunError
from pipeline.graph import metadata, results
from pipeline.graph.block_grid import BlockGrid
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.matching import matched
from pipeline.graph.node import Node, Op
from pipeline.graph.placement import Placement, position_of
from pipeline.steps import Map


@dataclass(frozen=True, eq=False)
class MapBlocks(Op):
    step: Map  # as `fitted` gives it
    grids: Mapping[str, BlockGrid]  # for each axis but the channels
    placements: tuple[Placement, ...]
    count: int  # of the result's channels
    work: DType
    passed: DType
    has_holes: bool
    keeps_grid = False
    takes_samples = False

    @property
    def axes(self) -> str:
        return self.placements[0].result_axes

    @property
    def halo(self) -> Mapping[str, int]:
        """A fixed block reaches half its size beyond a box, on average."""
        reaches = {a: g.size // 2 if g.size else g.halo for a, g in self.grids.items()}
        return reaches | {CHANNEL: self.count}

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        spec, step = metadata.placed_like(inputs[0], inputs[1:]), self.step
        new = results.measured(step.result_dtype(spec.dtype, self.work))
        chosen = step.channels if isinstance(step.channels, tuple) else None
        old = enumerate(spec.content.channels)
        channels = [new if chosen is None or number in chosen else own for number, own in old]
        if step.out_channels is not None:
            names = step.out_channels if isinstance(step.out_channels, tuple) else None
            spec = metadata.with_new_channels(spec, self.axes.index(CHANNEL), self.count, names)
            channels = [new] * self.count
        return results.computed(spec, inputs, channels, self.passed, "unknown", changed=chosen)

    def required(self, box: Box) -> tuple[Box, ...]:
        spans = zip(self.axes, box, strict=True)
        seen = {a: self.grids[a].seen(span) for a, span in spans if a != CHANNEL}
        return tuple(box_under(each, seen) for each in self.placements)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        xp, held = namespace(inputs[0]), self.required(box)
        result, wanted = (
            xp.zeros(shape_of(box), self.passed),
            dict(zip(self.axes, box, strict=True)),
        )
        for each in itertools.product(*(g.windows(wanted[a]) for a, g in self.grids.items())):
            windows = dict(zip(self.grids, each, strict=True))
            seen = {letter: window.seen for letter, window in windows.items()}
            boxes = [box_under(placement, seen) for placement in self.placements]
            values = self.call([*map(self._block, inputs, held, boxes)], boxes[0])
            used = tuple(windows[a].used if a in windows else wanted[a] for a in self.axes)
            values = values[slices(within(used, self._result_box(seen)))]
            target = result[slices(within(used, box))]
            weights = {a: w.weights for a, w in windows.items() if w.weights is not None}
            if not weights:
                target[...] = values
                continue
            for letter, own in weights.items():
                along = Placement(letter, own.shape, self.axes)
                values = values * along.arranged(xp.asarray(own, self.passed))
            target += values
        if self.has_holes or self.step.channels is not None:
            self._restore(result, box, inputs, held)
        return result, Counts()

    def call(self, blocks: Sequence[Array], box: Box) -> Array:
        """Call the function on a block of each input. The first is that of `box`."""
        step, (block, *others) = self.step, blocks
        if step.setup:
            setup = step.setup
            others.append(functions.set_up(setup.function, setup.token, setup.files, block))
        position = {"position": tuple(span.start for span in box)} if step.position else {}
        values = functions.call(step.function, block, *others, **position)
        shape = shape_of(self._result_box(dict(zip(self.placements[0].axes, box, strict=True))))
        plain = tuple(n for letter, n in zip(self.axes, shape, strict=True) if letter != CHANNEL)
        if values.shape != shape and not (
            step.out_channels and self.count == 1 and values.shape == plain
        ):
            fix = "" if step.out_channels else " For other channels, give out_channels."
            raise RunError(
                f"map: {functions.name_of(step.function)} got shape {block.shape} and returned "
                f"{values.shape}, not {shape} ({self.axes}).{fix}"
            )
        return values.reshape(shape)

    def _result_box(self, seen: Mapping[str, range]) -> Box:
        return tuple(range(self.count) if a == CHANNEL else seen[a] for a in self.axes)

    def _block(self, pixels: Array, held: Box, box: Box) -> Array:
        """A copy that the function may write to. Past the image's end, the image is reflected."""
        block = as_exact_floats(pixels[slices(within(box, held))], self.work)
        missing = [(0, len(span) - length) for span, length in zip(box, block.shape, strict=True)]
        if not any(after for _, after in missing):
            return block
        return namespace(block).pad(block, missing, mode="symmetric")

    def _restore(
        self, result: Array, box: Box, inputs: Sequence[Array], held: Sequence[Box]
    ) -> None:
        """Put back the holes of all inputs, and the channels that the step leaves out."""
        xp, wanted = namespace(result), dict(zip(self.axes, box, strict=True))
        arrays = [
            each.arranged(pixels[slices(within(box_under(each, wanted), own))])
            for each, pixels, own in zip(self.placements, inputs, held, strict=True)
        ]
        axis = self.axes.find(CHANNEL)
        before = (slice(None),) * axis
        for number, array in enumerate(arrays if self.has_holes else ()):
            holes = array != array
            if axis >= 0 and number == 0 and not self.step.out_channels:
                holes = holes[*before, box[axis].start : box[axis].stop]
            elif axis >= 0:
                holes = holes.any(axis, keepdims=True)
            xp.copyto(result, xp.asarray(math.nan, self.passed), where=holes)
        if isinstance(chosen := self.step.channels, tuple):
            for index, channel in enumerate(box[axis]):
                if channel not in chosen:
                    result[*before, index] = arrays[0][*before, channel]

    def block_shapes(self, lengths: Mapping[str, int]) -> list[Shape]:
        """The shape of each input's block. `lengths` are for the axes that have no fixed size."""
        seen = {a: range(grid.size or lengths[a]) for a, grid in self.grids.items()}
        return [shape_of(box_under(each, seen)) for each in self.placements]

    def memory(self, box: Box, device: Device) -> int:
        spans = zip(self.axes, box, strict=True)
        lengths = {a: len(self.grids[a].seen(span)) for a, span in spans if a != CHANNEL}
        sizes = [math.prod(shape) for shape in self.block_shapes(lengths)]
        arrays = 2 * (size_of(box) + sum(sizes) + sizes[0] * self.count) * self.passed.itemsize
        return arrays + self.step.call_bytes(sizes[0])


def box_under(placement: Placement, spans: Mapping[str, range]) -> Box:
    """The box of an input that lies under `spans`, with all its channels."""
    pairs = zip(placement.axes, placement.shape, strict=True)
    return tuple(range(n) if a == CHANNEL or n == 1 else spans[a] for a, n in pairs)


def build(step: Map, image: Node, others: Mapping[str, Node]) -> Node:
    spec, given = image.spec, (image, *(others[name] for name in step.names()))
    names = "the image", *(f"input {number}" for number in range(1, len(given)))
    nodes = matched([*map(with_nan_holes, given)], names, ignoring=CHANNEL)
    for number, other in enumerate((each.spec for each in nodes[1:]), 1):
        if longer := [a for a in other.axes if a != CHANNEL and other.length(a) > spec.length(a)]:
            raise InvalidValueError(
                f"input {number} extends along {longer[0]}; the image does not."
            )
    if step.channels is not None and CHANNEL not in spec.axes:
        raise InvalidValueError("channels is given, but the image has no axis c. Set axes.")
    axes, count = spec.axes, spec.length(CHANNEL)
    if (wanted := step.out_channels) is not None:
        count, at = wanted if isinstance(wanted, int) else len(wanted), position_of(CHANNEL, axes)
        axes = axes if CHANNEL in axes else axes[:at] + CHANNEL + axes[at:]
    work = working_float(np.result_type(spec.content.work, *(each.spec.passed for each in nodes)))
    op = MapBlocks(
        dataclasses.replace(step, inputs=None),
        block_grids(step, spec),
        tuple(Placement.of(each.spec, axes) for each in nodes),
        count,
        work,
        np.promote_types(work, step.result_dtype(work, work)),
        any(each.spec.holes for each in nodes),
    )
    return Node.of(op, *nodes)


def block_grids(step: Map, spec: ImageSpec) -> dict[str, BlockGrid]:
    halos: dict[int, Any] = step.spread("halo", spec.axes, 0)
    sizes: dict[int, Any] = step.spread("block", spec.axes, 1)
    blends: dict[int, Any] = step.spread("blend", spec.axes, 0)
    grids = dict[str, BlockGrid]()
    for axis, (letter, length) in enumerate(zip(spec.axes, spec.shape, strict=True)):
        halo, size, blend = halos.get(axis, 0), sizes.get(axis, 1), blends.get(axis) or 0
        if blend is True:
            halo, blend = 0, 2 * halo
        if step.block is None:
            grid = BlockGrid(length, halo)
        elif length == 1:
            grid = BlockGrid(length, size=1)
        else:
            grid = BlockGrid(length, halo, size, blend)
            if grid.stride < max(blend, 1):
                raise InvalidValueError(
                    f"block is {size} along {letter}, but it includes the halos and the overlaps, "
                    f"so it must be at least {2 * halo + blend + max(blend, 1)}. To leave an axis "
                    "out of both, name the others in along."
                )
        grids |= {} if letter == CHANNEL else {letter: grid}
    if step.blend is not None and not any(
        blends.get(a) and (halos[a] or blends[a] is not True) for a in blends
    ):
        raise InvalidValueError("blend needs an overlap. Give a halo, or a number of pixels.")
    return grids
