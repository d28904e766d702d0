"""Steps that look at one pixel at a time."""

from dataclasses import dataclass
from typing import Annotated

from pipeline.filters.step import Chain, Step, method
from pipeline.ops import Affine, Op
from pipeline.values import number


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Step):
    """scale * x + offset for each pixel x.

    scale: the factor.
    offset: what is then added.
    """

    scale: Annotated[float, number()] = 1.0
    offset: Annotated[float, number()] = 0.0

    def recipe(self, axes: str) -> list[Op]:
        return [Affine(self.scale, self.offset)]


class PointwiseMethods(Chain):
    linear = method(Linear)
