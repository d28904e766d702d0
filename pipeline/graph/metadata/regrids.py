"""A new grid of pixels as the rules see it: by the letters of the axes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Shape
from pipeline.core.spec import ImageSpec
from pipeline.formats.maps.georeference import Transform
from pipeline.graph.metadata.crops import Cut

_ROUNDING = 1e-12  # such as the cosine of a right angle


@dataclass(frozen=True, eq=False)
class Regrid:
    """It answers the same questions as a `Cut`, so that the two share their rules."""

    source: ImageSpec
    shape: Shape
    # An input index is `matrix @ output index + offset`, over all the axes of `source`.
    matrix: Array
    offset: Array
    # Along these axes the input's coordinates were a stage's, and only its first pixel's hold.
    skewed: str = ""

    @classmethod
    def of(
        cls, source: ImageSpec, shape: Shape, letters: str = "", matrix: Any = (), offset: Any = 0
    ) -> "Regrid":
        """As in SciPy, `matrix` may be only the diagonal, and `offset` one number."""
        own, axes = np.array(matrix, float), [source.axes.index(letter) for letter in letters]
        own = np.diag(own) if own.ndim == 1 else own
        own[abs(own) < _ROUNDING * abs(own).max(axis=0, initial=0)] = 0
        full, shift = np.eye(len(shape)), np.zeros(len(shape))
        full[np.ix_(axes, axes)], shift[axes] = own, offset
        return cls(source, shape, full, shift)

    def length(self, letter: str) -> int:
        return self.shape[self.source.axes.index(letter)] if letter in self.source.axes else 1

    def step(self, letter: str) -> dict[str, float]:
        """How far one pixel along a new axis goes along each of the input's, where not 0."""
        column = self.matrix[:, self.source.axes.index(letter)].tolist()
        return {a: share for a, share in zip(self.source.axes, column, strict=True) if share}

    def line(self, letter: str) -> tuple[float, float] | None:
        """The input index of the first pixel, and the step. None if the axis mixes with another."""
        axis = self.source.axes.index(letter)
        if self.step(letter).keys() != {letter} or np.count_nonzero(self.matrix[axis]) > 1:
            return None
        return float(self.offset[axis]), float(self.matrix[axis, axis])

    def turns(self, letters: str) -> bool:
        """Whether it rotates, shears or flips any of these axes."""
        return any(line is None or line[1] < 0 for line in map(self.line, self._among(letters)))

    def stretches(self, letters: str) -> bool:
        """Whether the step along any of these axes has a new length."""
        steps = ((a, self.step(a)) for a in self._among(letters))
        return any(a in self.skewed or step not in ({a: 1}, {a: -1}) for a, step in steps)

    def moves(self, letters: str) -> bool:
        """Whether an index along any of these axes stands for another place than before."""
        return any(a in self.skewed or self.line(a) != (0, 1) for a in self._among(letters))

    def alters(self, letters: str) -> bool:
        """Whether any of these axes has other pixels than before."""
        return self.moves(letters) or any(self.length(a) != self.source.length(a) for a in letters)

    def removes(self, letters: str) -> bool:
        return False

    def mapping(self, letters: str) -> Array | None:
        """The homogeneous matrix over these axes. None if another axis has a say in them."""
        own = self._among(letters)
        axes, places = [self.source.axes.index(a) for a in own], [letters.index(a) for a in own]
        if set(own) & set(self.skewed) or np.delete(self.matrix[axes], axes, axis=1).any():
            return None
        found = np.eye(len(letters) + 1)
        found[np.ix_(places, places)] = self.matrix[np.ix_(axes, axes)]
        found[places, -1] = self.offset[axes]
        return found

    def plane(self) -> Transform | None:
        """The transform from new columns and rows to the input's. Both count from the corner."""
        if (found := self.mapping("xy")) is None or not np.linalg.det(found):
            return None
        (a, b, c), (d, e, f) = found[:2].tolist()
        return a, b, c + (1 - a - b) / 2, d, e, f + (1 - d - e) / 2

    def picks(self, letter: str) -> slice | None:
        """The slice of the input that the axis is, if it is one.

        A step of 3 from index 1 is taken for a bin, whose pixels are none of the input's.
        """
        line, length = self.line(letter), self.source.length(letter)
        if line is None or letter in self.skewed or line[0] % 1 or line[1] % 1:
            return None
        start, step = map(int, line)
        stop = start + step * self.length(letter)
        if not (0 <= start < length and 0 <= stop - step < length) or 1 < step == 2 * start + 1:
            return None
        return slice(start, stop if stop >= 0 else None, step)

    def _among(self, letters: str) -> list[str]:
        return [letter for letter in letters if letter in self.source.axes]


Move = Cut | Regrid
