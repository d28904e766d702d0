"""Computing one box of a graph: what it needs of each node, and then the nodes in order."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.backends import Counts, Device, gather
from pipeline.core.dtypes import Array, array_module, namespace
from pipeline.core.geometry import (
    Box,
    cells,
    contains,
    folded,
    hull,
    shape_of,
    size_of,
    slices,
    whole,
    within,
)
from pipeline.graph.blank import Blank
from pipeline.graph.node import Node
from pipeline.graph.read import Read


class Block(NamedTuple):
    """The pixels of one node in a box."""

    key: int
    box: Box
    pixels: Array


def holds(held: Box, box: Box, node: Node) -> bool:
    """Whether a block can supply `box`. One that spans a whole axis can also wrap around it."""
    spans = zip(held, box, node.spec.shape, strict=True)
    return all(own == range(n) or contains((own,), (span,)) for own, span, n in spans)


def demands(root: Node, box: Box, known: Collection[int] = ()) -> dict[Node, list[Box]]:
    """The boxes that `box` of `root` needs of each node, from the sources to the root.

    It does not look beyond the nodes whose keys are `known`.
    """
    wanted: defaultdict[int, list[Box]] = defaultdict(list, {root.key: [box] * all(box)})
    found = {}
    for node in reversed(root.nodes):
        if not (boxes := wanted[node.key]):
            continue
        if node.inputs and node.key not in known:
            shape = node.spec.shape
            boxes = _outermost([folded(lap, shape) for each in boxes for lap in cells(each, shape)])
            for each in boxes:
                for source, required in zip(node.inputs, node.op.required(each), strict=True):
                    wanted[source.key] += [required] * all(required)
        found[node] = boxes
    return dict(reversed(found.items()))


def needs(root: Node, box: Box) -> dict[Node, list[Box]]:
    """Like `demands`, but a statistic that is still to be found needs the whole of its input."""
    found = demands(root, box)
    for node in reversed(root.nodes):
        if node in found and node.op.reduction:
            for each, boxes in demands(node.inputs[0], whole(node.inputs[0].spec.shape)).items():
                found[each] = _outermost([*found.get(each, ()), *boxes])
    return {node: found[node] for node in root.nodes if node in found}


def largest_size(root: Node) -> int:
    """The pixels of the result, or of an image on the way to it if a job reads more of that."""
    if all(node.op.keeps_grid and not node.op.reduction for node in root.nodes):
        return size_of(whole(root.spec.shape))
    needed = needs(root, whole(root.spec.shape)).values()
    return max((sum(map(size_of, boxes)) for boxes in needed), default=0)


def reads(
    needed: Mapping[Node, list[Box]], known: Collection[int] = (), given: Sequence[Block] = ()
) -> list[tuple[Node, Box]]:
    """The boxes of the sources and the `known` nodes among some `demands`.

    Boxes are read as one if they largely overlap, or if that decodes fewer chunks. For a node
    whose pixels are `given`, one of its blocks must hold both.
    """
    found = []
    for node, boxes in needed.items():
        joined: list[Box] = []
        held = [block.box for block in given if block.key == node.key]
        for each in boxes if not node.inputs or node.key in known else ():
            for other in joined[:]:
                is_held = not held or any(holds(own, hull(each, other), node) for own in held)
                if is_held and _are_better_joined(each, other, node):
                    joined.remove(other)
                    each = hull(each, other)
            joined.append(each)
        found += [(node, each) for each in joined]
    return found


def _are_better_joined(one: Box, other: Box, node: Node) -> bool:
    both = hull(one, other)
    if size_of(both) <= size_of(one) + size_of(other):
        return True
    reader = node.op.reader if isinstance(node.op, Read) else None
    # Two bands of one region may lie in the same chunks, far apart as they are.
    are_abreast = sum(a != b for a, b in zip(one, other, strict=True)) == 1
    chunks = reader.chunks_in if reader and are_abreast else None
    return chunks is not None and chunks(both) < chunks(one) + chunks(other)


def evaluate(root: Node, box: Box, blocks: Iterable[Block], device: Device) -> tuple[Array, Counts]:
    """Compute `box` of `root` from blocks of the nodes before it, and count the lost values."""
    blocks, counts = list(blocks), list[Counts]()
    known = {block.key for block in blocks}

    def pixels_of(node: Node, box: Box) -> Array:
        if all(box):
            return fetch(blocks, node, box)
        return array_module(device).empty(shape_of(box), node.spec.dtype)

    for node, boxes in demands(root, box, known).items():
        for each in boxes if node.key not in known else ():
            needed = map(pixels_of, node.inputs, node.op.required(each))
            pixels, own = node.op.apply(each, device, *needed)
            blocks.append(Block(node.key, each, pixels))
            counts.append(own)
    return pixels_of(root, box), Counts.total(counts)


def compute_box(root: Node, box: Box) -> Array:
    """A small box of `root`, computed on the CPU without a plan."""
    if not all(box):
        return np.empty(shape_of(box), root.spec.dtype)
    return evaluate(root, box, (), "cpu")[0]


def blank_result(root: Node, device: Device) -> Blank | None:
    """The result where the store has no chunks. None if such regions must be computed too."""
    if isinstance(root.op, Read):
        reader = root.op.reader
        return Blank.constant(reader.fill, reader.dtype, reader.shape) if reader else None
    blank = blank_result(root.inputs[0], device) if len(root.inputs) == 1 else None
    return blank and root.op.on_blank(blank, device)


def _outermost(boxes: Sequence[Box]) -> list[Box]:
    """The boxes that no other contains."""
    distinct = list(dict.fromkeys(boxes))
    return [box for box in distinct if not any(o != box and contains(o, box) for o in distinct)]


def fetch(blocks: Sequence[Block], node: Node, box: Box) -> Array:
    """The pixels of `box`. If it wraps around the image, they may come from several blocks."""
    for block in blocks:
        if block.key == node.key and holds(block.box, box, node):
            return gather(block.pixels, block.box, box)
    laps = {lap: folded(lap, node.spec.shape) for lap in cells(box, node.spec.shape)}
    assert list(laps.values()) != [box], "no block holds these pixels"
    result = None
    for lap, inside in laps.items():
        pixels = fetch(blocks, node, inside)
        if result is None:
            result = namespace(pixels).empty(shape_of(box), pixels.dtype)
        result[slices(within(lap, box))] = pixels
    return result
