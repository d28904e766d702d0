"""What counts as a mask or as labels, and the ops that give the kernels those as plain integers."""

from dataclasses import dataclass

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array, DType, namespace
from pipeline.core.geometry import Box, ceil_div, size_of
from pipeline.core.holes import Nodata
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.graph import results
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.node import Node, Op
from pipeline.graph.read import Read, origin

MASK = np.dtype("uint8")
IF_LABELS = "If its values are labels, give --categorical yes (categorical=True in Python)."
WHITE = 255  # ImageJ's masks have this in place of 1
_SAMPLE_SIDE = 32
_THRESHOLD_FIRST = (
    "Make a mask with threshold first, as in threshold:value=otsu. To take every pixel above 0, "
    "use threshold:value=0."
)


@dataclass(frozen=True, eq=False)
class AsMask(Op):
    """Gives 1 where a pixel is neither 0 nor a hole. With a `refusal`, it must be 0, 1 or 255."""

    refusal: str | None = None

    @property
    def takes_samples(self) -> bool:
        return self.refusal is None

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return ImageSpec.plain(inputs[0].shape, MASK, inputs[0].axes)

    def required(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        (pixels,) = inputs
        inside = pixels != 0
        if pixels.dtype.kind == "f":
            inside &= pixels == pixels
        if self.refusal and (others := inside & (pixels != 1) & (pixels != WHITE)).any():
            raise InvalidValueError(self.refusal.format(pixels[others][0].item()))
        return inside.view(MASK), Counts()

    def memory(self, box: Box, device: Device) -> int:
        return 4 * size_of(box)


@dataclass(frozen=True, eq=False)
class AsLabels(Op):
    """Gives labels as integers with 0 in the holes, which are NaN or else `nodata`."""

    dtype: DType
    nodata: float | None = None

    takes_samples = False

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return ImageSpec.plain(inputs[0].shape, self.dtype, inputs[0].axes)

    def required(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        (pixels,), kind = inputs, inputs[0].dtype.type
        is_hole = pixels != pixels if self.nodata is None else pixels == kind(self.nodata)
        pixels = namespace(pixels).where(is_hole, kind(0), pixels)
        with np.errstate(invalid="ignore"):
            labels = pixels.astype(self.dtype)
        if (others := labels != pixels).any():
            raise InvalidValueError(
                f"The image has values such as {pixels[others][0].item():g}, so it holds no "
                f"labels. {_THRESHOLD_FIRST} Then use label or split."
            )
        return labels, Counts()

    def memory(self, box: Box, device: Device) -> int:
        return size_of(box) * (self.dtype.itemsize + 18)


def is_mask(spec: ImageSpec) -> bool:
    return results.merged(spec.content.channels).kind == "mask"


def is_labels(spec: ImageSpec) -> bool:
    return results.merged(spec.content.channels).kind == "labels"


def as_mask(image: Node, kind: str, *, takes_labels: bool = False) -> Node:
    """Return the image as uint8 that is 0 in the background, for the step called `kind`.

    A file from another program does not say that it is a mask. So 8-bit images, labels and arrays
    of integers are accepted for as long as the job finds only the values of a mask in them.
    """
    spec = image.spec
    if is_mask(spec) or (takes_labels and is_labels(spec)):
        is_ready = spec.passed == MASK and not spec.holes
        return image if is_ready else Node.of(AsMask(), with_nan_holes(image))
    channel, array = results.merged(spec.content.channels), _array_of(image)
    is_narrow = spec.dtype.itemsize == 1 or is_labels(spec) or array is not None
    advice = f"{_THRESHOLD_FIRST} {IF_LABELS}" if takes_labels else _THRESHOLD_FIRST
    if spec.masks:
        raise InvalidValueError("only some channels are masks. Choose one with channel:name=NAME.")
    if not (is_narrow and channel.is_exact and spec.dtype.kind != "f"):
        one = " Choose a channel with channel:name=NAME." * (spec.length(CHANNEL) > 1)
        raise InvalidValueError(f"the image is grey, and a mask is needed.{one} {advice}")
    what = "labels" if is_labels(spec) else "grey values"
    op = AsMask(f"{kind}: the image has {what} such as {{}}, and a mask is needed. {advice}")
    if array is not None and not spec.holes:  # Say so at once, where that costs nothing.
        steps = (ceil_div(max(length, 1), _SAMPLE_SIDE) for length in array.shape)
        op.apply((), "cpu", array[tuple(slice(None, None, step) for step in steps)])
    return Node.of(op, with_nan_holes(image))


def _array_of(image: Node) -> Array | None:
    pixels = image.op.source.pixels if isinstance(image.op, Read) else None
    return pixels if isinstance(pixels, np.ndarray) else None


def as_labels(image: Node) -> Node:
    """Return the image as integers, of which 0 is the background. Any stored integers will do."""
    spec = image.spec
    if spec.masks:
        raise InvalidValueError(
            "the image is a mask, whose objects have no numbers yet. Use label or split first."
        )
    if not (is_labels(spec) or results.merged(spec.content.channels).is_exact):
        raise InvalidValueError(
            f"the image is grey, and labels are needed. {_THRESHOLD_FIRST} Then use label or split."
        )
    if _is_grey_file(image):
        raise InvalidValueError(
            f"the image has several channels, so it is taken to be grey. {_THRESHOLD_FIRST} Then "
            f"use label or split. {IF_LABELS}"
        )
    dtype = spec.dtype if spec.dtype.kind != "f" else np.dtype("int64")
    if spec.holes and spec.passed == dtype and spec.holes == Nodata(spec.nodata):
        return Node.of(AsLabels(dtype, spec.nodata), image)  # No float could hold 64-bit labels.
    image = with_nan_holes(image)
    return image if image.spec.passed == dtype else Node.of(AsLabels(dtype), image)


def _is_grey_file(image: Node) -> bool:
    source = image.sources[0].spec
    is_stored = origin(image).reader is not None
    return is_stored and source.length(CHANNEL) > 1 and not is_labels(image.spec)
