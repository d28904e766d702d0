"""Run a graph on a CuPy array as one block, as `pl.apply` does."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from pipeline.backends import Counts
from pipeline.core.chain import Stage
from pipeline.core.dtypes import Array
from pipeline.core.geometry import whole
from pipeline.graph import Node, last_stage
from pipeline.graph.evaluate import Block, evaluate
from pipeline.plan.passes import fused
from pipeline.util.slots import recent_slots

_recent = recent_slots(32)


class OneBlock(NamedTuple):
    """A fused graph without its pixels, which serves any array of that shape and dtype."""

    root: Node
    last: Stage

    @classmethod
    def of(cls, finished: Node) -> "OneBlock":
        return cls(fused(finished).rewritten(Node.for_workers), last_stage(finished))

    def run(self, pixels: Array) -> tuple[Array, Counts]:
        return evaluated(self.root, pixels)


def evaluated(root: Node, pixels: Array) -> tuple[Array, Counts]:
    """Compute a fused graph from its main input. The kernels run on the current stream."""
    blocks = [Block(root.sources[0].key, whole(pixels.shape), pixels)]

    def with_value(node: Node) -> Node:
        if not (reduction := node.op.reduction):
            return node
        box = whole(node.inputs[0].spec.shape)
        given = evaluate(node.inputs[0], box, blocks, "gpu")[0]
        blocks.append(Block(node.inputs[0].key, box, given))
        reduced = node.op.reduced(*node.inputs)
        box = whole(reduced.spec.shape)
        block = evaluate(reduced, box, blocks, "gpu")[0]
        value = reduction.run(
            lambda each, use: use(each.partial(block, box)) if block.size else None
        )
        return node.with_op(node.op.with_value(value))

    with pixels.device:
        root = root.rewritten(with_value)
        return evaluate(root, whole(root.spec.shape), blocks, "gpu")


def prepared(key: Hashable, finished: Callable[[], Node]) -> OneBlock:
    """Building a graph takes longer than its kernels run, so a loop over frames does it once.

    `key` is all that the graph depends on. If that cannot be hashed, the graph is not kept.
    """
    try:
        slot: list[OneBlock] = _recent(key)
    except TypeError:
        slot = []
    if not slot:
        slot.append(OneBlock.of(finished()))
    return slot[0]
