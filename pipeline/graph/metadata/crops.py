"""A crop as the rules see it: by the letters of the axes."""

from dataclasses import dataclass

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Selection
from pipeline.core.spec import ImageSpec
from pipeline.formats.maps.georeference import Transform


@dataclass(frozen=True)
class Cut:
    source: ImageSpec
    selection: Selection

    def span(self, letter: str | None) -> range:
        """The selected indices. An axis that the image lacks counts as one pixel long."""
        spans = dict(zip(self.source.axes, self.selection.box, strict=True))
        return spans.get(letter or "", range(1))

    def alters(self, letters: str) -> bool:
        """Whether it leaves out pixels along any of these axes."""
        return any(len(self.span(a)) != self.source.length(a) for a in letters)

    def removes(self, letters: str) -> bool:
        """Whether an index takes away any of these axes."""
        kept = self.selection.of_axes(self.source.axes)
        return any(a in self.source.axes and a not in kept for a in letters)

    def moves(self, letters: str) -> bool:
        """Whether an index along any of these axes stands for another place than before."""
        return self.removes(letters) or any(self.span(letter).start for letter in letters)

    def length(self, letter: str) -> int:
        return len(self.span(letter))

    def mapping(self, letters: str) -> Array | None:
        """The homogeneous matrix from new indices to the input's. None if one of the axes goes."""
        found = np.eye(len(letters) + 1)
        found[:-1, -1] = [self.span(letter).start for letter in letters]
        return None if self.removes(letters) else found

    def plane(self) -> Transform | None:
        """The transform from new columns and rows to the input's. None if either axis goes."""
        column, row = self.span("x").start, self.span("y").start
        return None if self.removes("yx") else (1, 0, column, 0, 1, row)
