"""What a job makes: an array that its tiles are written to, and all that then goes around it."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.core import metadata as kinds
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError, brief
from pipeline.formats.pyramids import Derivation
from pipeline.formats.source import Source
from pipeline.storage import Folder, Layout, output_layout, zarr_metadata
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.output import RECORD_ATTRIBUTE


@dataclass(frozen=True)
class Result:
    """The image that is to be written."""

    source: Source
    axes: str
    spacing: Mapping[str, Length]
    dtype: DType
    nodata: float | None
    is_masked: bool
    is_categorical: bool
    masks: tuple[int, ...] = ()  # the channels that are masks, such as `threshold` gives
    transparent_by: int | None = None  # the alpha channel, if a 0 there makes a hole

    @property
    def shape(self) -> Shape:
        return self.source.shape

    def length(self, letter: str) -> int:
        return self.shape[self.axes.index(letter)] if letter in self.axes else 1

    @property
    def new_spacing(self) -> dict[str, Length]:
        """The sizes of a pixel that the user has given in place of the input's."""
        stated = dict(zip(self.axes, self.source.metadata.spacing or (), strict=False))
        return {letter: size for letter, size in self.spacing.items() if size != stated.get(letter)}

    @property
    def channels(self) -> tuple[str, ...]:
        return self.source.metadata.channel_names(self.length(CHANNEL))

    @property
    def alpha(self) -> int | None:
        alpha = self.source.metadata.alpha
        return alpha if alpha is not None and 0 < alpha < self.length(CHANNEL) else None

    def order(self, letters: str) -> Shape | None:
        """The axes, when those in `letters` come last and in that order. None if they do now."""
        order = sorted(range(len(self.axes)), key=lambda axis: letters.find(self.axes[axis]))
        return None if order == sorted(order) else tuple(order)

    def kinds(self) -> list[str]:
        """Of metadata that it has."""
        metadata = self.source.metadata
        present = {
            kinds.SPACING: self.spacing,
            kinds.INTERVAL: metadata.interval and self.length("t") > 1,
            kinds.CHANNELS: metadata.channels,
            kinds.COLOURS: any(metadata.colours),
            kinds.ALPHA: self.alpha,
            kinds.NODATA: self.nodata is not None,
            kinds.MASK: self.is_masked and self.nodata is None,
            kinds.LEVELS: metadata.levels,
            kinds.CATEGORICAL: self.is_categorical and kinds.PALETTE not in metadata.extras,
        }
        return [kind for kind, value in present.items() if value] + list(metadata.extras)


class WriteOptions(NamedTuple):
    """The user's, for the output's layout."""

    chunks: Any = None
    shards: Any = None
    codec: Any = None
    ome_version: Any = None

    def refuse(self, format: str, *names: str) -> None:
        for name in names:
            if str(getattr(self, name)).lower() != "none":
                raise InvalidValueError(f"{name} is not for {format}. Leave it out.")


class Copy(NamedTuple):
    """A file of the input that goes to the output as it is, if it is there."""

    folder: Folder
    key: str
    target: str
    most: int = 2**31  # bytes; a zip file or a server may have to unpack it


class OutputFormat(abc.ABC):
    format: str | None = None  # as the record has it; None for a plain array
    result: Result
    layout: Layout  # by the image's axes
    order: Shape | None = None  # in which those are stored
    key = ""  # of the array within the output
    keeps: frozenset[str] = frozenset()

    @property
    def dropped(self) -> tuple[str, ...]:
        return tuple(kind for kind in self.result.kinds() if kind not in self.keeps)

    @property
    def takes_nvcomp(self) -> bool:
        return False

    @property
    def has_special_levels(self) -> bool:
        """Whether it has pyramid levels of a mask, or of an image with alpha."""
        return False

    @abc.abstractmethod
    def files(self, folder: Folder) -> ChunkFiles:
        """Those of the array, for an output that grows in `folder`."""


class FileFormat(OutputFormat):
    @abc.abstractmethod
    def assemble(self, staged: ChunkFiles, record: Mapping[str, Any], path: str) -> None:
        """Write the file, from the finished array."""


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

    def __init__(self, result: Result, write_options: WriteOptions) -> None:
        write_options.refuse("an output that does not end in .ome.zarr", "ome_version")
        self.result = result
        layout = self._layout(result.source.layout, write_options)
        self.layout = layout.named(result.shape, result.axes, result.source.metadata.names)

    def _layout(self, like: Layout | None, write_options: WriteOptions, **more: Any) -> Layout:
        result, (chunks, shards, codec, _) = self.result, write_options
        given = {"chunks": chunks, "shards": shards, "codec": codec, "nodata": result.nodata}
        layout = output_layout(like, result.shape, result.axes, result.dtype, **given, **more)
        kept = {key: value for key, value in layout.attributes.items() if key != RECORD_ATTRIBUTE}
        return dataclasses.replace(layout, attributes=kept)

    @property
    def takes_nvcomp(self) -> bool:
        return self.layout.is_plain_zstd and self.order is None

    def stored(self) -> tuple[Shape, Layout]:
        """The array's shape and layout, by its own axes."""

        def turned(each: Any) -> Any:
            return each and tuple(each[axis] for axis in self.order or range(len(each)))

        layout = self.layout
        return turned(self.result.shape), dataclasses.replace(
            layout,
            chunks=turned(layout.chunks),
            shards=turned(layout.shards),
            dimension_names=turned(layout.dimension_names),
        )

    def files(self, folder: Folder) -> ChunkFiles:
        shape, layout = self.stored()
        return new_files(folder / self.key, shape, self.result.dtype, layout).turned(self.order)

    def derivations(self, folder: Folder) -> Iterator[Derivation]:
        """The other arrays, in the order in which they have to be made."""
        return iter(())

    def copies(self) -> Iterator[Copy]:
        return iter(())

    def documents(self, folder: Folder, record: Mapping[str, Any]) -> dict[str, bytes]:
        """The metadata, once all else is there. The file that opens the output is the last."""
        return self.array_documents(**{RECORD_ATTRIBUTE: record})

    def array_documents(self, **attributes: Any) -> dict[str, bytes]:
        shape, layout = self.stored()
        layout = dataclasses.replace(layout, attributes={**layout.attributes, **attributes})
        return zarr_metadata.new_array(shape, self.result.dtype, layout)[1]


def new_files(folder: Folder, shape: Shape, dtype: DType, layout: Layout) -> ChunkFiles:
    try:
        return ChunkFiles.of(zarr_metadata.new_array(shape, dtype, layout)[0], folder)
    except (TypeError, ValueError) as error:
        raise InvalidValueError(f"zarr-python refuses the layout: {brief(error)}") from error
