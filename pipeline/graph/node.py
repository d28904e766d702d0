"""The types that a graph is made of: `Node`, `Op` and `Reduction`."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.backends import Counts, Device
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box
from pipeline.core.spec import ImageSpec
from pipeline.graph.blank import Blank


class Reduction(abc.ABC):
    """A number or a table that is computed from a whole image, block by block."""

    @abc.abstractmethod
    def partial(self, block: Array, box: Box) -> Any:
        """Summarise one block, which may be on a GPU. The summary must be on the host."""

    @abc.abstractmethod
    def merge(self, one: Any, other: Any) -> Any:
        """Combine two summaries. They arrive in any order, which must not change the value."""

    def finish(self, merged: Any) -> Any:
        """Turn the summary of the whole image into the value. It is None for an empty image."""
        return merged


class Op(abc.ABC):
    """One operation on images. It can compute any box of its result from boxes of its inputs.

    A box of the result lies within the image. A required box may stick out of its input, which
    then repeats, as it does for the mode `wrap`.
    """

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

    def on_blank(self, blank: Blank, device: Device) -> Blank | None:
        """The result where the store has no chunks. None if that has to be computed as usual."""
        return None

    @property
    def reduction(self) -> Reduction | None:
        """A value that it needs of its whole first input. An earlier pass then finds that."""
        return None

    def with_value(self, value: Any) -> "Op":
        """This op, given the value of its `reduction`."""
        raise NotImplementedError

    def for_workers(self) -> "Op":
        """This op without what only the client needs. It is sent with every task."""
        return self


@dataclass(frozen=True, eq=False)
class Node:
    """An op applied to other nodes. Nodes never change, so graphs can share them."""

    op: Op
    inputs: tuple["Node", ...]
    spec: ImageSpec
    key: int = field(default_factory=itertools.count().__next__)  # identifies it on the workers

    @classmethod
    def of(cls, op: Op, *inputs: "Node") -> "Node":
        return cls(op, inputs, op.infer(*(each.spec for each in inputs)))

    @cached_property
    def upstream(self) -> tuple["Node", ...]:
        """The nodes that it depends on, each after its own inputs. The first is its main input."""
        every = (node for each in self.inputs for node in each.nodes)
        return tuple({node.key: node for node in every}.values())

    @property
    def nodes(self) -> tuple["Node", ...]:
        """The nodes upstream of it, and then itself."""
        return *self.upstream, self

    @property
    def sources(self) -> tuple["Node", ...]:
        return tuple(node for node in self.nodes if not node.inputs)

    def rewritten(self, change: Callable[["Node"], "Node"]) -> "Node":
        """A copy of the graph in which `change` has replaced each node, from the sources on."""
        copies: dict[int, Node] = {}
        for node in self.nodes:
            inputs = tuple(copies[each.key] for each in node.inputs)
            copies[node.key] = change(dataclasses.replace(node, inputs=inputs))
        return copies[self.key]
