"""How an input lies in a result whose axes it shares by name, as when a frame meets a volume."""

from dataclasses import dataclass

from pipeline.core.axes import USUAL
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, Shape
from pipeline.core.spec import ImageSpec


@dataclass(frozen=True)
class Placement:
    """An input's axis of length one, or one that it lacks, stands for the result's whole axis."""

    axes: str
    shape: Shape
    result_axes: str

    @classmethod
    def of(cls, spec: ImageSpec, result_axes: str) -> "Placement":
        return cls(spec.axes, spec.shape, result_axes)

    def required(self, box: Box) -> Box:
        spans = dict(zip(self.result_axes, box, strict=True))
        pairs = zip(self.axes, self.shape, strict=True)
        return tuple(range(1) if length == 1 else spans[letter] for letter, length in pairs)

    def arranged(self, pixels: Array) -> Array:
        """A view of the input's pixels with the result's axes, ready to be broadcast."""
        if self.axes == self.result_axes:
            return pixels
        pixels = pixels[tuple(slice(None) if a in self.result_axes else 0 for a in self.axes)]
        own = [letter for letter in self.axes if letter in self.result_axes]
        pixels = pixels.transpose([own.index(a) for a in self.result_axes if a in own])
        return pixels[tuple(slice(None) if a in own else None for a in self.result_axes)]


def position_of(letter: str, axes: str) -> int:
    """Where a new axis goes among `axes`, so that their order is the usual tczyx."""
    later = USUAL[USUAL.find(letter) + 1 :]
    return next((index for index, each in enumerate(axes) if each in later), len(axes))
