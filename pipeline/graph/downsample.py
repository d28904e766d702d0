"""The op that makes a smaller level of a pyramid from the level before it."""

import dataclasses
import itertools
from dataclasses import dataclass, field

from pipeline.backends import Counts, Device, binning
from pipeline.core.dtypes import Array, namespace
from pipeline.core.geometry import Box, Shape, ceil_div, shape_of, size_of
from pipeline.core.spec import ImageSpec
from pipeline.formats.pyramids import SpecialChannels
from pipeline.graph import metadata
from pipeline.graph.blank import Blank
from pipeline.graph.node import Op

_BYTES_PER_PIXEL = 12  # of the input, for the sums and counts as floats


@dataclass(frozen=True)
class Downsample(Op):
    """Each pixel comes from a bin of `factors` pixels of the input.

    It is the mean of the bin's valid pixels, or its first pixel if the op does not average. A mask
    takes the bin's maximum, and there the last bin also takes any pixels that are left over.

    If there is a `valid_shape`, a second input of that shape is 0 in the holes of the first.
    """

    source: Shape
    shape: Shape
    factors: Shape
    averages: bool = False
    nodata: float | None = None
    special: SpecialChannels = field(default_factory=SpecialChannels)
    valid_shape: Shape | None = None  # a length of 1 stands for a whole axis

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        result = dataclasses.replace(inputs[0], shape=self.shape, unrounded=None)
        return metadata.after_downsampling(result, self.factors)

    def underlying(self, box: Box) -> tuple[Box, ...]:
        spans = zip(box, self.factors, self.source, strict=True)
        return (tuple(range(s.start * f, min(s.stop * f, length)) for s, f, length in spans),)

    def required(self, box: Box) -> tuple[Box, ...]:
        spans, (axis, masks, alpha) = list(self.underlying(box)[0]), self.special
        for each, (span, length) in enumerate(zip(box, self.shape, strict=True)):
            if masks and span.stop == length:
                spans[each] = range(spans[each].start, self.source[each])
        if axis is not None and alpha is not None:
            spans[axis] = range(self.source[axis])
        if self.valid_shape is None:
            return (tuple(spans),)
        pairs = zip(spans, self.valid_shape, strict=True)
        return tuple(spans), tuple(span if length > 1 else range(1) for span, length in pairs)

    def covered(self, box: Box) -> Box:
        """The box of the result that comes from `box` of the input, which starts at a bin."""
        spans = zip(box, self.factors, self.shape, strict=True)
        return tuple(range(n)[s.start // f : ceil_div(s.stop, f)] for s, f, n in spans)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        block, (axis, masks, _) = inputs[0], self.special
        valid = inputs[1] != 0 if self.valid_shape else None
        if axis is None:
            return self._binned(block, box, valid, is_mask=bool(masks)), Counts()
        before, first, parts = (slice(None),) * axis, self.required(box)[0][axis].start, []
        for is_mask, run in itertools.groupby(box[axis], self._kind):
            channels = list(run)
            own = (*box[:axis], range(channels[0], channels[-1] + 1), *box[axis + 1 :])
            values = block[*before, channels[0] - first : channels[-1] + 1 - first]
            counted = valid
            if is_mask is False and (alpha := self.special.alpha) is not None:
                is_opaque = block[*before, alpha : alpha + 1] != 0
                counted = is_opaque if valid is None else is_opaque & valid
            parts.append(self._binned(values, own, counted, is_mask=bool(is_mask)))
        return parts[0] if len(parts) == 1 else namespace(block).concatenate(parts, axis), Counts()

    def _kind(self, channel: int) -> bool | None:
        """Whether a channel is a mask. None for alpha, which has no holes of its own making."""
        is_mask = channel in self.special.masks
        return None if channel == self.special.alpha and not is_mask else is_mask

    def _binned(self, block: Array, box: Box, valid: Array | None, *, is_mask: bool) -> Array:
        if is_mask:
            if valid is not None:
                block = namespace(block).where(valid, block, block.dtype.type(self.nodata or 0))
            return binning.maxima(block, self.factors, shape_of(box), self.nodata)
        bins = tuple(slice(len(span)) for span in self.underlying(box)[0])
        if not self.averages:
            return block[bins][tuple(slice(None, None, factor) for factor in self.factors)]
        valid = None if valid is None else valid[bins]
        return binning.means(block[bins], self.factors, self.nodata, valid)

    def memory(self, box: Box, device: Device) -> int:
        has_holes = self.nodata is not None or self.valid_shape is not None
        return _BYTES_PER_PIXEL * (1 + has_holes) * size_of(self.required(box)[0])

    def on_blank(self, blank: Blank, device: Device) -> Blank | None:
        """A constant stays as it is, unless it is a hole that has to become the nodata value."""
        if (value := blank.value) is None:
            return None
        is_hole = value != value or (value == 0 and self.special.alpha is not None)
        if is_hole and self.nodata is not None and repr(float(value)) != repr(float(self.nodata)):
            return None
        return Blank.constant(value, blank.pixels.dtype, self.shape)
