"""What the jobs of `measure` and `peaks` share: their last node, and the columns of positions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipeline.backends.objects.space import Space
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array
from pipeline.core.spec import ImageSpec
from pipeline.formats.maps.georeference import GEO
from pipeline.graph.node import Applied, Node
from pipeline.graph.objects import sizes
from pipeline.graph.objects.measuring import Summarising
from pipeline.util.text import encodable

Table = dict[str, Any]  # columns by name


class TableJob(NamedTuple):
    root: Node  # its op is `Summarising`
    columns: Callable[[Any], Table]  # is given the value of that op's table
    unit: str


def root_of(op: Summarising, image: Node, *sources: Node) -> Node:
    """The plan lists the steps of `image`."""
    return dataclasses.replace(Node.of(op, *sources), applied=Applied((), (), image, {}))


class Frame(NamedTuple):
    """Turns indices along `axes` into what a table says."""

    spec: ImageSpec
    axes: str
    space: Space
    scale: sizes.Scale  # by the axes of `spec`

    @classmethod
    def of(cls, spec: ImageSpec, axes: str, space: Space) -> "Frame":
        return cls(spec, axes, space, sizes.Scale.of(spec, sizes.usual_space(spec)))

    @property
    def volume(self) -> float:
        return math.prod(self.scale.sizes.values())

    def groups(self, indices: dict[int, Array]) -> Table:
        table, names = {}, encodable(self.spec.channels)
        for axis, own in indices.items():
            if self.space.shape[axis] > 1 and self.axes[axis] == CHANNEL:
                table["channel"] = np.array(names, object)[own] if all(names or [""]) else own
            elif self.space.shape[axis] > 1:
                table[self.axes[axis]] = own
        return table

    def positions(self, indices: dict[int, Array], prefix: str) -> Table:
        """With a unit, they count from the origin that the image's metadata gives."""
        spec, table = self.spec, {}
        by_letter = {self.axes[axis]: own for axis, own in indices.items()}
        for letter, own in by_letter.items():
            corner = spec.position.get(letter, 0) if self.scale.unit else 0
            table[prefix + letter] = (own + corner) * self.scale.sizes[spec.axes.index(letter)]
        if (geo := spec.metadata.extras.get(GEO)) and geo.transform:
            a, b, c, d, e, f = geo.transform
            column, row = (by_letter.get(letter, 0) + 0.5 for letter in "xy")
            table |= {"map_x": a * column + b * row + c, "map_y": d * column + e * row + f}
        return table
