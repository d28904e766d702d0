"""Cutting a graph into passes at the steps on objects, whose pixels depend on the whole image."""

import dataclasses
import itertools
import math
from dataclasses import dataclass

from pipeline.backends.objects.space import Space
from pipeline.core.geometry import Shape
from pipeline.graph import Node
from pipeline.graph.objects.distance import Distance
from pipeline.graph.objects.measuring import Summarising
from pipeline.graph.objects.pieces import Objects, Pieces, Renumber
from pipeline.graph.store import Store
from pipeline.plan.cells import Cells
from pipeline.plan.passes import Pass

_SHARE_FOR_AN_ARRAY = 8  # One that is kept in the client may take its memory divided by this,
_SENT_ARRAY = 2**25  # or so many bytes if it has to travel to a cluster and back.


def with_stores(pass_: Pass, tile: Shape | None) -> Pass:
    """No cell is larger than a `tile` that the user has given."""
    if not any(isinstance(n.op, Objects | Distance | Summarising) for n in pass_.root.nodes):
        return pass_
    numbers, given = itertools.count(), dict(zip(pass_.root.spec.axes, tile or (), strict=False))

    def cells_of(node: Node, space: Space) -> Cells:
        most = (min(given.get(a, n), n) for a, n in zip(node.spec.axes, space.shape, strict=True))
        return Cells.of(node, space, tuple(most), pass_.resources)

    def change(node: Node) -> Node:
        if not all(node.spec.shape):
            return node
        if isinstance(op := node.op, Objects):
            return _Cutter(pass_, node, next(numbers)).objects(op, cells_of(node, op.rule.space))
        if isinstance(op, Distance):
            cells = cells_of(node, Space(op.shape, tuple(sorted(op.sizes))))
            return _Cutter(pass_, node, next(numbers)).distance(op, cells)
        if isinstance(op, Summarising):
            return node.with_op(dataclasses.replace(op, cell=cells_of(node, op.space).chunks()))
        return node

    pass_ = pass_.rewritten(change)
    last = pass_.root.op
    return (
        dataclasses.replace(pass_, reduction=last.table) if isinstance(last, Summarising) else pass_
    )


@dataclass(frozen=True)
class _Cutter:
    """Replaces `node`, which has this `number` among the job's steps on objects."""

    job: Pass
    node: Node
    number: int

    def objects(self, op: Objects, cells: Cells) -> Node:
        """An image of one cell needs only one pass."""
        rule, node, chunks = op.rule, self.node, cells.chunks()
        if (cell := cells.cell(rule.halo)) == node.spec.shape:
            return self._in_place(
                self._stored(Node.of(op, *node.inputs), "result", rule.doing, chunks)
            )
        pieces = Node.of(Pieces(rule, cell, node.spec.axes), *node.inputs)
        stored = self._stored(pieces, "pieces", rule.doing, chunks)
        return self._in_place(Node.of(Renumber(rule, chunks), stored))

    def distance(self, op: Distance, cells: Cells) -> Node:
        (node,), done, chunks = self.node.inputs, "", cells.chunks_for_lines()
        for stage in op.in_stages(cells.stages(chunks)):
            done += (letters := "".join(node.spec.axes[axis] for axis in stage.sizes))
            doing = f"finding distances along {letters[::-1]}"
            node = self._stored(Node.of(stage, node), done, doing, chunks)
        return self._in_place(node)

    def _in_place(self, new: Node) -> Node:
        return dataclasses.replace(self.node, op=new.op, inputs=new.inputs)

    def _stored(self, node: Node, part: str, doing: str, chunks: Shape) -> Node:
        """A save keeps even a small image in files, so that it can be resumed."""
        resources, spec = self.job.resources, node.spec
        most = resources.memory // _SHARE_FOR_AN_ARRAY
        most = most if resources.is_local or resources.stream else min(most, _SENT_ARRAY)
        is_saved = self.job.target and not resources.stream
        in_files = is_saved or math.prod(spec.shape) * spec.dtype.itemsize > most
        table = node.op.table if isinstance(node.op, Pieces) else None
        name = f"{self.number}-{part}"
        return Node.of(Store(name, doing, spec.shape, chunks if in_files else None, table), node)
