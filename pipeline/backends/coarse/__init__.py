"""Wide blurs, computed on a coarse grid.

A wide Gaussian varies so slowly that cubic splines with a knot every sixteenth of sigma can stand
for it. The blur then has three parts, of which only the second reaches far:

1. Each pixel is added to the four cells around it along each axis, with the splines' weights.
2. The cells are filtered. That is cheap, since there are few of them.
3. Each pixel of the result is interpolated from the cells around it.
"""

from pipeline.backends.coarse.axis import CoarseAxis
from pipeline.backends.coarse.blur import Blur, Patch
from pipeline.backends.coarse.grid import CellGrid, UnfitError

__all__ = ["Blur", "CellGrid", "CoarseAxis", "Patch", "UnfitError"]
