"""The op at the start of a graph: an input as its file describes it, or as the user overrides."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pipeline.backends import Counts, Device, gather
from pipeline.core import holes
from pipeline.core.axes import CHANNEL, resolve
from pipeline.core.axis_names import AxisNames
from pipeline.core.content import Content
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, cells, folded, shape_of, slices, whole, within
from pipeline.core.holes import Nodata
from pipeline.core.metadata import NODATA_BY_BAND, Metadata
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.formats import Source
from pipeline.formats.zarr.ome_zarr import PYRAMID
from pipeline.graph.metadata import after_new_nodata, packing
from pipeline.graph.node import Node, Op
from pipeline.steps import calibration
from pipeline.storage import Reader
from pipeline.util import values


class OpenOptions(NamedTuple):
    """Overrides passed to `pl.open`."""

    axes: Any = None
    spacing: Any = None
    nodata: Any = None
    categorical: Any = None
    unpack: Any = None  # `Read` gives stored values, and `opened` adds the step that unpacks them

    @property
    def unpacks(self) -> bool:
        return self.unpack is not None and values.flag(self.unpack, "unpack")


@dataclass(frozen=True, eq=False)
class Read(Op):
    source: Source
    options: OpenOptions = field(default_factory=OpenOptions)

    @property
    def reader(self) -> Reader | None:
        return self.source.reader

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        source, options, metadata = self.source, self.options, self.source.metadata
        shape, dtype = source.shape, source.dtype
        axes, notes = resolve(shape, options.axes, metadata.names)
        spacing = {a: size for a, size in zip(axes, metadata.spacing or (), strict=False) if size}
        if options.spacing is not None:
            given = calibration.read_spacing(options.spacing, "spacing")
            spacing |= calibration.by_axis(given, AxisNames(axes, metadata.names))
        nodata, more = _nodata(source, options.nodata)
        labels = metadata.categorical or _are_labels(metadata)
        if options.categorical is not None:
            labels = values.flag(options.categorical, "categorical")
        channels = shape[axes.index(CHANNEL)] if CHANNEL in axes else 1
        has_alpha = metadata.alpha and metadata.alpha < channels
        if has_alpha and (nodata or options.nodata is None):  # transparent pixels are holes too
            nodata = (nodata or Nodata(None))._replace(alpha=metadata.alpha)
        notes += tuple(n for n in metadata.notes if options.axes is None or "set axes" not in n)
        stated = metadata.nodata if options.nodata is None else None
        if (notes + more, stated) != (metadata.notes, metadata.nodata):
            metadata = dataclasses.replace(metadata, notes=notes + more, nodata=stated)
        spec = ImageSpec(
            shape,
            dtype,
            axes,
            Content.of(dtype, channels, labels=labels, masks=_masks(metadata, channels)),
            spacing,
            is_categorical=labels,
            nodata=nodata.value if nodata else None,
            holes=nodata,
            valid=source.valid,
            metadata=metadata,
            layout=source.layout,
        )
        spec = spec if options.unpacks else packing.noted(spec)
        return spec if options.nodata is None else after_new_nodata(spec)

    def required(self, box: Box) -> tuple[Box, ...]:
        return ()

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        return self.pixels_in(box), Counts()

    def pixels_in(self, box: Box) -> Array:
        """A stored image is read now. For an array, it is a view unless `box` wraps around."""
        shape = self.source.shape
        if self.reader is None:
            return gather(self.source.pixels, whole(shape), box)
        pixels = np.empty(shape_of(box), self.reader.dtype)
        for lap in cells(box, shape):
            self.reader.read(folded(lap, shape), pixels[slices(within(lap, box))])
        return pixels

    def for_workers(self) -> "Read":
        """An array in memory does not travel whole: each task is given its own blocks."""
        return Read(Source(self.reader or np.empty(0, self.source.dtype)))


def lineage(node: Node) -> list[Node]:
    """The nodes from the main input to `node`."""
    nodes = [node]
    while nodes[-1].inputs:
        nodes.append(nodes[-1].inputs[0])
    return nodes[::-1]


def origin(node: Node) -> Read:
    """The op that reads the main input."""
    op = node.sources[0].op
    assert isinstance(op, Read)
    return op


def _are_labels(metadata: Metadata) -> bool:
    """Whether it is one of our outputs that holds labels. A TIFF says so only in its record."""
    match metadata.record:
        case {"image": {"categorical": True}}:
            return True
    return False


def _masks(metadata: Metadata, count: int) -> tuple[int, ...]:
    """The mask channels of booleans, or of one of our outputs. Format 1 only lists its steps."""
    if metadata.is_boolean:
        return tuple(range(count))
    pyramid = metadata.extras.get(PYRAMID)  # one of its levels has no record of its own
    match metadata.record or (pyramid and pyramid.stated):
        case {"metadata": {"max_channels": [*indices]}}:
            return tuple(index for index in range(count) if index in indices)
        case {"image": {"masks": [*flags]}} if len(flags) == count:
            return tuple(index for index, is_mask in enumerate(flags) if is_mask)
        case {"version": 1, "steps": [*_, {"threshold": {**given}}]} if "channels" not in given:
            return tuple(range(count))
    return ()


def _nodata(source: Source, given: Any) -> tuple[Nodata | None, tuple[str, ...]]:
    if given is None and (by_band := source.metadata.extras.get(NODATA_BY_BAND)):
        raise InvalidValueError(
            f"{by_band} Only one value for each band alike can mark holes: give it as --nodata, "
            "or --nodata none."
        )
    stated = source.metadata.nodata if given is None else holes.read_nodata(given, "nodata")
    if isinstance(stated, str):
        return None, ()
    value, notes = None if stated is None else holes.held(stated, source.dtype), []
    if value is None and given is not None:
        raise InvalidValueError(f"nodata is {stated}, which no pixel of {source.dtype} can be.")
    if value is None and stated is not None:
        notes.append(
            f"Its nodata value, {stated}, is none that {source.dtype} holds: it is ignored."
        )
    masked = source.valid is not None
    return Nodata(value, masked) if masked or value is not None else None, tuple(notes)
