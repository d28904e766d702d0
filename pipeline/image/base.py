"""What an `Image` holds, and how steps get into its graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pipeline import graph
from pipeline.clusters.workers import current_client
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import is_cupy
from pipeline.errors import InvalidTypeError, InvalidValueError
from pipeline.execution.probing import tested
from pipeline.formats import is_dask, is_xarray, open_source
from pipeline.graph import Node, OpenOptions, operators
from pipeline.graph.map_blocks import MapBlocks
from pipeline.outputs.function_digest import named_files
from pipeline.steps import Step, StepMethods
from pipeline.steps.arithmetic import Formula
from pipeline.steps.selection import read_new_name
from pipeline.steps.step import CURRENT

Lengths = int | Sequence[int] | str
SECONDS_BEFORE_BAR = 1  # A notebook shows no progress bar for a job that takes less.


@dataclass(frozen=True, repr=False, eq=False)
class ImageBase(StepMethods):
    _node: Node

    def _then(self, step: Step) -> Self:
        step, given = step.named()
        others = self._nodes(given)
        if given and isinstance(step, Formula) and step.channels is None:
            named = {**others, CURRENT: self._node}
            return type(self)(operators.combined(step.tree(), named))
        return self._with([step], others)

    def _with(self, steps: Sequence[Step], others: Mapping[str, Node] | None = None) -> Self:
        return type(self)(graph.with_steps(self._node, steps, others))

    def _named(self, given: Mapping[str, Any]) -> dict[str, Node]:
        """The graphs of images that the user has given names to."""
        return self._nodes({read_new_name(k, "An image's name"): v for k, v in given.items()})

    def _nodes(self, given: Mapping[str, Any]) -> dict[str, Node]:
        return {name: self._node_of(each) for name, each in given.items()}

    def _node_of(self, other: Any) -> Node:
        """An array that does not name its axes has this image's last ones, as in NumPy.

        If it does not fit those, it may leave out the channels, as a mask of a colour image does.
        """
        if isinstance(other, ImageBase):
            return other._node
        if is_xarray(other):
            return graph.opened(open_source(other))
        array = np.asarray(other) if isinstance(other, list | tuple) else other
        spec, axes = self._node.spec, self._node.spec.axes
        if not is_operand(array):
            raise InvalidTypeError(
                f"Cannot combine an image with the type {type(other).__name__}. Give an image from "
                "pl.open, or an array."
            )
        if array.ndim > len(axes):
            raise InvalidValueError(
                f"The array has {array.ndim} axes, and the image only {axes!r}. Name its axes with "
                "pl.open(array, axes=...)."
            )
        choices = [each[-array.ndim :] for each in (axes, axes.replace(CHANNEL, ""))]
        fitting = (each for each in choices if array.shape == tuple(map(spec.length, each)))
        return graph.opened(open_source(array), OpenOptions(next(fitting, choices[0])))

    def _for_a_job(self, device: object, *, is_strict: bool = False) -> Node:
        """The graph, once any of the user's functions in it have been tried on a sample."""
        for op in (node.op for node in self._node.nodes):
            if isinstance(op, MapBlocks) and (setup := op.step.setup):
                setup.files = named_files(setup.function)
        return tested(self._node, current_client(), device, is_strict=is_strict)


def is_operand(value: object) -> bool:
    kinds = ImageBase, np.ndarray, list, tuple
    return isinstance(value, kinds) or is_cupy(value) or is_dask(value) or is_xarray(value)
