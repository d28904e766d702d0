"""A crop as the rules see it: by the letters of the axes."""

from dataclasses import dataclass

from pipeline.core.geometry import Selection
from pipeline.core.spec import ImageSpec


@dataclass(frozen=True)
class Cut:
    source: ImageSpec
    selection: Selection

    def span(self, letter: str | None) -> range:
        """The selected indices. An axis that the image lacks counts as one pixel long."""
        spans = dict(zip(self.source.axes, self.selection.box, strict=True))
        return spans.get(letter or "", range(1))

    def shortens(self, letters: str) -> bool:
        """Whether it leaves out pixels along any of these axes."""
        return any(len(self.span(a)) != self.source.length(a) for a in letters)

    def removes(self, letters: str) -> bool:
        """Whether an index takes away any of these axes."""
        kept = self.selection.of_axes(self.source.axes)
        return any(a in self.source.axes and a not in kept for a in letters)
