"""The types that a graph is made of: `Node` and `Op`."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from pipeline.backends import Counts, Device
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape
from pipeline.core.spec import ImageSpec
from pipeline.graph.blank import Blank
from pipeline.graph.reduction import Reduction
from pipeline.steps import Step


class Op(abc.ABC):
    """One operation on images. It can compute any box of its result from boxes of its inputs.

    A box of the result lies within the image. A required box may stick out of its input, which
    then repeats, as it does for the mode `wrap`. It is empty if the input is not needed.
    """

    @property
    def keeps_grid(self) -> bool:
        """Whether the result's pixels are those of its first input, or whole bins of them."""
        return True

    @property
    def skips(self) -> Shape:
        """If it takes only every n-th pixel of its input, that n for each axis."""
        return ()

    @property
    def takes_samples(self) -> bool:
        """Whether it may be run on made-up pixels, to compile or to time its kernels."""
        return True

    @property
    def is_reproducible(self) -> bool:
        """Whether the CPU and a GPU give the same bits."""
        return True

    @abc.abstractmethod
    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        """The spec of the result."""

    @abc.abstractmethod
    def required(self, box: Box) -> tuple[Box, ...]:
        """The box that `box` of the result needs of each input."""

    @abc.abstractmethod
    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        """Compute `box` from the required pixels, and count the values that were lost."""

    def memory(self, box: Box, device: Device) -> int:
        """The bytes that `apply` allocates for `box`, its result included."""
        return 0

    def underlying(self, box: Box) -> tuple[Box, ...]:
        """The required boxes without their halos."""
        return self.required(box)

    @property
    def halo(self) -> Mapping[str, int]:
        """How far it looks beyond the underlying box, by the letter of each axis."""
        return {}

    @property
    def effort(self) -> float:
        """The work for a pixel, in units of a small filter's. The planner weighs halos by it."""
        return 1

    @property
    def takes_whole_tiles(self) -> bool:
        """Whether its halo costs so much that a tile is one block, which it shares among cores."""
        return False

    @property
    def block(self) -> Shape:
        """Its boxes should be made of such blocks. They are sure to be if it is last in a pass."""
        return ()

    @property
    def notes(self) -> tuple[str, ...]:
        """What the plan should tell the user about it."""
        return ()

    def on_blank(self, blank: Blank, device: Device) -> Blank | None:
        """The result where the store has no chunks. None if that has to be computed as usual."""
        return None

    def constant_in(self, box: Box) -> float | None:
        """The value of every pixel of `box`, if that is known without any input."""
        return None

    def rounded(self, dtype: DType) -> "Op | None":
        """This op with its result rounded to its input's `dtype`, if that can lose no value."""
        return None

    @property
    def reduction(self) -> Reduction | None:
        """A value that it needs of a whole image. An earlier pass then finds that."""
        return None

    def reduced(self, *inputs: "Node") -> "Node":
        """The image that its `reduction` goes over, which may be one that it derives."""
        return inputs[0]

    def with_value(self, value: Any) -> "Op":
        """This op, given the value of its `reduction`."""
        raise NotImplementedError

    def for_workers(self) -> "Op":
        """This op without what only the client needs. It is sent with every task."""
        return self


class Applied(NamedTuple):
    """The steps that have made a node, and the images that they were given."""

    written: tuple[Step, ...]
    fitted: tuple[Step, ...]  # as a record states them
    image: "Node"
    others: Mapping[str, "Node"]  # by the names that the steps use


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An op applied to other nodes. Nodes never change, so graphs can share them."""

    op: Op
    inputs: tuple["Node", ...]
    spec: ImageSpec
    key: int = field(default_factory=itertools.count().__next__)  # identifies it on the workers
    # A step that is no filter may add several nodes. The last of them says which step that was.
    applied: Applied | None = None

    @classmethod
    def of(cls, op: Op, *inputs: "Node") -> "Node":
        return cls(op, inputs, op.infer(*(each.spec for each in inputs)))

    @cached_property
    def upstream(self) -> tuple["Node", ...]:
        """The nodes that it depends on, each after its own inputs. The first is its main input."""
        found: dict[int, Node] = {}
        pending = [(each, False) for each in reversed(self.inputs)]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                found.setdefault(node.key, node)
            elif node.key not in found:
                pending += [(node, True), *((each, False) for each in reversed(node.inputs))]
        return tuple(found.values())

    @property
    def nodes(self) -> tuple["Node", ...]:
        """The nodes upstream of it, and then itself."""
        return *self.upstream, self

    @cached_property
    def _upstream_sources(self) -> tuple["Node", ...]:
        return tuple(node for node in self.upstream if not node.inputs)

    @property
    def sources(self) -> tuple["Node", ...]:
        return self._upstream_sources or (self,)

    def with_op(self, op: Op) -> "Node":
        return dataclasses.replace(self, op=op)

    def for_workers(self) -> "Node":
        """This node without its metadata, its steps, or any pixels that it holds."""
        spec = ImageSpec.plain(self.spec.shape, self.spec.dtype, self.spec.axes)
        return Node(self.op.for_workers(), self.inputs, spec, self.key)

    def rewritten(self, change: Callable[["Node"], "Node"]) -> "Node":
        """A copy of the graph in which `change` has replaced each node, from the sources on."""
        copies: dict[int, Node] = {}
        for node in self.nodes:
            inputs = tuple(copies[each.key] for each in node.inputs)
            copies[node.key] = change(dataclasses.replace(node, inputs=inputs))
        return copies[self.key]
