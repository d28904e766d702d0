"""The base classes of output formats: an array that tiles are written to, and its metadata."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from pipeline.core import metadata as kinds
from pipeline.core.axes import SPACE
from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError, brief
from pipeline.formats.pyramids import Derivation
from pipeline.storage import Folder, Layout, output_layout, zarr_metadata
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.output import RECORD_ATTRIBUTE

Advance = Callable[[int], None]  # is told how many more pixels are done


def axis_order(spec: ImageSpec, letters: str) -> Shape | None:
    """Return the permutation that puts `letters` last, in order, or None if they already are."""
    order = sorted(range(len(spec.axes)), key=lambda axis: letters.find(spec.axes[axis]))
    return None if order == sorted(order) else tuple(order)


def _kinds(spec: ImageSpec) -> list[str]:
    """Return the kinds of metadata that an image has."""
    metadata = spec.metadata
    present = {
        kinds.SPACING: spec.spacing,
        kinds.POSITION: spec.position.keys() & set(SPACE),
        kinds.INTERVAL: metadata.interval and spec.length("t") > 1,
        kinds.CHANNELS: metadata.channels,
        kinds.COLOURS: any(metadata.colours),
        kinds.ALPHA: spec.alpha,
        kinds.NODATA: spec.nodata is not None,
        kinds.MASK: spec.is_masked and spec.nodata is None,
        kinds.LEVELS: metadata.levels,
        kinds.CATEGORICAL: spec.is_categorical and kinds.PALETTE not in metadata.extras,
    }
    extras = (k for k, each in metadata.extras.items() if not isinstance(each, list | dict) or each)
    return list(dict.fromkeys([*filter(present.get, present), *extras]))


class WriteOptions(NamedTuple):
    """The user's choices for the output's layout."""

    chunks: Any = None
    shards: Any = None
    codec: Any = None
    ome_version: Any = None
    levels: Any = None

    def refuse(self, reason: str, *names: str) -> None:
        """Raise if one of these options is set. `reason` follows "is" in the message."""
        for name in names:
            if str(getattr(self, name)).lower() != "none":
                raise InvalidValueError(f"{name} is {reason}. Leave it out.")


class Copy(NamedTuple):
    """An input file that is copied to the output unchanged, if it exists."""

    folder: Folder
    key: str
    target: str
    most: int = 2**31  # a limit in bytes, since a zip file or a server may decompress it


class OutputFormat(abc.ABC):
    format: str | None = None  # the name in the record; None for a plain array
    result: ImageSpec
    layout: Layout  # in the image's axis order
    order: Shape | None = None  # the order in which the axes are stored, if different
    levels: int | None = None  # the number of pyramid levels, if the user chose it
    key = ""  # the path of the filtered array within the output
    keeps: frozenset[str] = frozenset()

    @property
    def dropped(self) -> tuple[str, ...]:
        """The metadata that this format cannot hold, and then what the steps have invalidated."""
        untrue = self.result.metadata.untrue
        lost = [kind for kind in _kinds(self.result) if kind not in (*self.keeps, *untrue)]
        if untrue:
            lost.append(f"what the steps make untrue ({', '.join(untrue)})")
        return tuple(lost)

    @property
    def default_levels(self) -> int | None:
        """The number of pyramid levels if the user chooses none. None if it has no pyramid."""
        return None

    @property
    def has_special_levels(self) -> bool:
        """Whether the output has pyramid levels of a mask, or of an image with alpha."""
        return False

    def derivations(self, folder: Folder) -> Iterator[Derivation]:
        """Yield the derived arrays, such as pyramid levels, in the order they must be made."""
        return iter(())

    @abc.abstractmethod
    def files(self, folder: Folder) -> ChunkFiles:
        """Return the array's chunk files, for an output that is being written in `folder`."""


class FileFormat(OutputFormat):
    @property
    def staged_pixels(self) -> int:
        """How many pixels `assemble` puts in the file, on all its levels."""
        return math.prod(self.result.shape)

    @abc.abstractmethod
    def assemble(
        self, staged: ChunkFiles, record: Mapping[str, Any], path: str, advance: Advance
    ) -> None:
        """Write the file at `path` from the staged chunks."""


class ZarrArray(OutputFormat):
    keeps = frozenset(
        {
            kinds.SPACING,
            kinds.CHANNELS,
            kinds.ALPHA,
            kinds.NODATA,
            kinds.ATTRIBUTES,
            kinds.CATEGORICAL,
        }
    )

    def __init__(self, result: ImageSpec, write_options: WriteOptions) -> None:
        write_options.refuse("only for an output that ends in .ome.zarr", "ome_version")
        write_options.refuse("only for an output that ends in .ome.zarr or .tif", "levels")
        self.result = result
        layout = self._layout(result.layout, write_options)
        self.layout = layout.named(result.shape, result.axes, result.metadata.names)

    def _layout(self, like: Layout | None, write_options: WriteOptions, **more: Any) -> Layout:
        result, (chunks, shards, codec, *_) = self.result, write_options
        given = {"chunks": chunks, "shards": shards, "codec": codec, "nodata": result.nodata}
        layout = output_layout(like, result.shape, result.axes, result.dtype, **given, **more)
        kept = {key: value for key, value in layout.attributes.items() if key != RECORD_ATTRIBUTE}
        return dataclasses.replace(layout, attributes=kept)

    def stored(self) -> tuple[Shape, Layout]:
        """Return the array's shape and layout in the stored axis order."""

        def turned(each: Any) -> Any:
            return each and tuple(each[axis] for axis in self.order or range(len(each)))

        if self.order is None:
            return self.result.shape, self.layout
        layout = self.layout
        return turned(self.result.shape), dataclasses.replace(
            layout,
            chunks=turned(layout.chunks),
            shards=turned(layout.shards),
            dimension_names=turned(layout.dimension_names),
        )

    def files(self, folder: Folder) -> ChunkFiles:
        shape, layout = self.stored()
        return self._new_files(folder / self.key, shape, layout).turned(self.order)

    def _new_files(self, folder: Folder, shape: Shape, layout: Layout) -> ChunkFiles:
        return new_files(folder, shape, self.result.dtype, layout)

    def copies(self) -> Iterator[Copy]:
        return iter(())

    def documents(self, folder: Folder, record: Mapping[str, Any]) -> dict[str, bytes]:
        """Return the metadata files in writing order. The last makes the output readable."""
        return self.array_documents(**{RECORD_ATTRIBUTE: record})

    def array_documents(self, **attributes: Any) -> dict[str, bytes]:
        shape, layout = self.stored()
        layout = dataclasses.replace(layout, attributes={**layout.attributes, **attributes})
        return zarr_metadata.array_documents(shape, self.result.dtype, layout)


def new_files(folder: Folder, shape: Shape, dtype: DType, layout: Layout) -> ChunkFiles:
    try:
        return zarr_metadata.new_files(folder, shape, dtype, layout)
    except (TypeError, ValueError) as error:
        raise InvalidValueError(f"zarr-python refuses the layout: {brief(error)}") from error
