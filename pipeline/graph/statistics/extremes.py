"""Values that follow from the least and the greatest pixel."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.backends.queries import Extent, values_of
from pipeline.core.dtypes import Array
from pipeline.graph.reduction import Reduction, Scan
from pipeline.graph.statistics.population import Population, Procedure


@dataclass(frozen=True)
class FromExtremes(Reduction):
    """`rule(low, high)` of each group's finite values. A group without any gives NaN."""

    population: Population
    rule: Callable[[float, float], float]

    def run(self, scan: Scan) -> Array:
        return self.population.gathered(self.population.ask(scan, self._of_group), math.nan)

    def _of_group(self) -> Procedure:
        (moments,) = yield (Extent(),)
        if not moments.finite:
            return math.nan
        return self.rule(*map(float, values_of([moments.low, moments.high], self.population.keyed)))
