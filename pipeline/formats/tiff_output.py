"""Write a tiled TIFF. The workers encode the tiles, which are joined into one file at the end."""

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline._version import __version__
from pipeline.core import metadata as kinds
from pipeline.core.axes import CHANNEL, SPACE
from pipeline.core.geometry import Shape, ceil_div, cells, round_up, shape_of, whole
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.formats import contrast, geotiff, imagej, ome_xml, pictures, tiff_input
from pipeline.formats.output_format import Advance, FileFormat, WriteOptions, axis_order
from pipeline.formats.tiff_tiles import COMPRESSIONS, TileCodecs, in_order
from pipeline.storage import Folder, Layout, Reader, read_codec
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.chunk_reader import ChunkReader
from pipeline.storage.layout import check_limits
from pipeline.util import values
from pipeline.util.text import shape_text

_TILE, _TILE_STEP = 512, 16
_MANY_TILES = 4096  # with more tiles than this, they are staged four to a file
_MOST_CLASSIC_BYTES = 2**32 - 2**26
_DEFLATE, _MASK = 8, 4
_COMMON = {kinds.NODATA, tiff_input.TAGS, pictures.PROFILE, tiff_input.PREMULTIPLIED}
_KEEPS = {
    "GeoTIFF": {kinds.CHANNELS, geotiff.GEO, geotiff.GDAL, geotiff.SCALING, tiff_input.DESCRIPTION},
    "ImageJ TIFF": {kinds.SPACING, kinds.INTERVAL, kinds.CHANNELS, kinds.COLOURS, imagej.SETTINGS},
    "OME-TIFF": {kinds.SPACING, kinds.INTERVAL, ome_xml.NAME},
    "TIFF": {tiff_input.PRINT_SIZE, tiff_input.DESCRIPTION},
}


class Tiff(FileFormat):
    def __init__(
        self, result: ImageSpec, write_options: WriteOptions, *, must_be_ome: bool = False
    ) -> None:
        write_options.refuse("not for TIFF", "shards", "ome_version", "levels")
        self.result, metadata, axes = result, result.metadata, result.axes
        self._plane = "yx" if {"y", "x"} <= set(axes) else "".join(a for a in axes if a in SPACE)
        if len(self._plane) != 2 or not all(result.shape):
            raise InvalidValueError(
                f"A TIFF needs rows and columns, which {shape_text(result.shape)} {axes} has not. "
                "End the output in .zarr."
            )
        pages = "".join(a for a in axes if a not in self._plane and result.length(a) > 1)
        channels = result.length(CHANNEL)
        self._is_rgb = channels >= 3 and (
            metadata.is_rgb
            or (metadata.format == "array" and axes[-1] == CHANNEL and channels <= 4)
        )
        self.format = self._flavour(pages, must_be_ome)
        # Channels are interleaved samples, planar samples, or separate pages.
        is_for_gdal = self.format in ("GeoTIFF", "TIFF")
        self._is_interleaved = channels > 1 and (
            axes[-1] == CHANNEL if is_for_gdal else self._is_rgb
        )
        self._is_planar = is_for_gdal and pages[-1:] == CHANNEL and not self._is_interleaved
        self._is_rgb &= self._is_interleaved or self._is_planar
        pages = pages.replace(CHANNEL, "") if self._is_interleaved else pages
        self._pages = (
            "".join(sorted(pages, key="tzc".find)) if self.format == "ImageJ TIFF" else pages
        )
        self._stored = self._pages + self._plane + CHANNEL * self._is_interleaved
        self.order = axis_order(result, self._stored)

        name, level = read_codec(write_options.codec or "gzip")
        if name not in COMPRESSIONS:
            raise InvalidValueError(f"A TIFF cannot have {name}. Choose gzip, zstd or none.")
        tile = (*self._tile(write_options.chunks), channels if self._is_interleaved else 1)
        self._palette = self._colormap()
        predictor = 3 if result.dtype.kind == "f" else 2
        if (
            name == "none"
            or result.is_categorical
            or result.was_categorical  # unfinished jobs hold tiles that are encoded this way
            or result.dtype in (np.float16, np.int64, np.uint64)
        ):
            predictor = 1
        self._codecs = TileCodecs([], COMPRESSIONS[name], level, predictor, tile)
        lengths = dict(zip(self._plane + CHANNEL, tile, strict=True))
        chunks = tuple(lengths.get(letter, 1) for letter in axes)
        check_limits(chunks, None, result.dtype, "Set smaller {}.")
        shards = tuple(n * (1 + (a in self._plane)) for a, n in zip(axes, chunks, strict=True))
        are_many = math.prod(map(ceil_div, result.shape, chunks)) > _MANY_TILES
        stated = () if name == "none" else ({"id": name, "level": level},)
        self.layout = Layout(chunks, shards if are_many else None, compressors=stated)

        valid = result.valid if result.is_masked else None
        self._valid = valid if isinstance(valid, Reader) and self.format == "GeoTIFF" else None
        has_samples = self._is_interleaved or self._is_planar
        kept = {
            kinds.MASK: self._valid,
            kinds.PALETTE: self._palette is not None,
            kinds.ALPHA: has_samples,
            kinds.POSITION: self.format == "ImageJ TIFF"
            or (
                self.format == "OME-TIFF" and result.position.keys() - {"t"} <= set(result.spacing)
            ),
            geotiff.STATISTICS: metadata.extras.get(geotiff.STATISTICS)
            and self.format == "GeoTIFF",
            tiff_input.COLOUR_SPACE: has_samples or channels == 1,
            kinds.SPACING: metadata.extras.get(geotiff.GEO) and self.format == "GeoTIFF",
            kinds.CHANNELS: self.format == "OME-TIFF" and not has_samples,
            kinds.COLOURS: self.format == "OME-TIFF" and not has_samples,
        }
        self.keeps = frozenset({*_COMMON, *_KEEPS[self.format], *(k for k in kept if kept[k])})

    def _flavour(self, pages: str, must_be_ome: bool) -> str:
        result, metadata = self.result, self.result.metadata
        is_usual = set(pages) <= set("tzc") and self._plane == "yx"
        can_be_ome = is_usual and result.dtype.name in ome_xml.TYPES
        if must_be_ome and not can_be_ome:
            raise InvalidValueError(
                f"OME-TIFF cannot hold {result.dtype} along the axes {result.axes}. Give --dtype "
                "or --axes, or end the output in plain .tif."
            )
        if must_be_ome:
            return "OME-TIFF"
        if (
            metadata.format == "ImageJ TIFF"
            and is_usual
            and (
                not result.spacing or result.spacing.keys() >= {"y", "x"}
            )  # ImageJ has one unit for all axes
            and result.dtype.name in imagej.DTYPES[: 1 if self._is_rgb else None]
            and math.prod(result.shape) * result.dtype.itemsize <= imagej.MOST_BYTES
        ):
            return "ImageJ TIFF"
        is_calibrated = (
            result.spacing or metadata.interval or metadata.channels or any(metadata.colours)
        )
        is_ome = can_be_ome and (is_calibrated or metadata.format == "OME-TIFF")
        has_holes = result.is_masked or result.nodata is not None
        is_geo = metadata.extras.keys() & {geotiff.GEO, geotiff.GDAL} or isinstance(
            result.valid, Reader
        )
        if pages in ("", CHANNEL) and (is_geo or (has_holes and not is_ome)):
            return "GeoTIFF"
        return "OME-TIFF" if is_ome else "TIFF"

    def _tile(self, chunks: object) -> Shape:
        lengths = [self.result.length(letter) for letter in self._plane]
        if chunks is None:
            return tuple(min(round_up(length, _TILE_STEP), _TILE) for length in lengths)
        tile = values.shape(chunks, "chunks")
        if len(tile) != 2:
            every = values.lengths(chunks, "chunks", len(self.result.axes))
            tile = tuple(every[self.result.axes.index(letter)] for letter in self._plane)
        if any(length % _TILE_STEP for length in tile):
            raise InvalidValueError(
                f"chunks are a TIFF's tiles, whose sides must be multiples of {_TILE_STEP}."
            )
        return tile

    def _colormap(self) -> Any:
        result = self.result
        if (palette := result.metadata.extras.get(kinds.PALETTE)) is None:
            return None
        if result.dtype not in (np.uint8, np.uint16) or self._is_interleaved or self._is_planar:
            return None
        count = 256**result.dtype.itemsize
        return np.pad(palette[:, :count], ((0, 0), (0, max(count - palette.shape[1], 0))))

    def files(self, folder: Folder) -> ChunkFiles:
        result, layout = self.result, self.layout
        sizes = result.shape, result.dtype, layout.chunks, layout.shards
        return ChunkFiles(folder, *sizes, result.nodata or 0, ("c/", "/"), self._codecs, self.order)

    def assemble(
        self, staged: ChunkFiles, record: Mapping[str, Any], path: str, advance: Advance
    ) -> None:
        import tifffile

        staged, codecs = staged.as_stored(), self._codecs
        blank = codecs.blank(staged.fill, staged.dtype)
        count = math.prod(map(ceil_div, staged.shape, staged.chunks))
        size = sum(entry.size for entry in staged.folder.entries()) + count * (len(blank) + 256)
        is_big = size > _MOST_CLASSIC_BYTES and self.format != "ImageJ TIFF"
        if codecs.compression == 1:
            is_big = count * (len(blank) + 256) > _MOST_CLASSIC_BYTES
        flavour = {"imagej": self.format == "ImageJ TIFF", "ome": False, "bigtiff": is_big}
        with Path(path).open("wb") as file:
            with tifffile.TiffWriter(file, **flavour) as writer:  # type: ignore[arg-type]
                writer.write(in_order(staged, blank, advance), **self._options(staged, record))
                if self._valid:
                    self._write_mask(writer, self._valid)
            file.flush()
            os.fsync(file.fileno())

    def _options(self, staged: ChunkFiles, record: Mapping[str, Any]) -> dict[str, Any]:
        result, metadata, codecs = self.result, self.result.metadata, self._codecs
        tags = [*metadata.extras.get(tiff_input.TAGS, ())]
        tags.append((tiff_input.RECORD_TAG, 2, 0, json.dumps(record)))
        if result.nodata is not None:
            tags.append((geotiff.NODATA_TAG, 2, 0, repr(result.nodata)))
        if self.format == "GeoTIFF":
            tags += geotiff.tags(metadata, metadata.channels)
        options = {
            "shape": tuple(map(result.length, self._stored)),
            "dtype": result.dtype,
            "tile": codecs.tile[:2],
            "compression": codecs.compression,
            "predictor": codecs.predictor,
            "software": f"halo-pipeline {__version__}",
            "iccprofile": metadata.extras.get(pictures.PROFILE),
            "extratags": [(*tag, True) for tag in tags],
            "metadata": None,
        }
        return options | self._colours() | self._description(staged)

    def _colours(self) -> dict[str, Any]:
        result, extras = self.result, self.result.metadata.extras
        photometric = 2 if self._is_rgb else 1
        if tiff_input.COLOUR_SPACE in self.keeps:
            photometric = extras.get(tiff_input.COLOUR_SPACE, photometric)
        if self._palette is not None:
            return {"photometric": "palette", "colormap": self._palette}
        if not (self._is_interleaved or self._is_planar):
            return {"photometric": photometric}
        first = {0: 1, 1: 1, 5: 4}.get(photometric, 3)  # the index of the first extra sample
        alpha = 1 if tiff_input.PREMULTIPLIED in extras else 2
        return {
            "photometric": photometric,
            "planarconfig": "contig" if self._is_interleaved else "separate",
            "extrasamples": [
                alpha * (c == result.alpha) for c in range(first, result.length(CHANNEL))
            ],
        }

    def _description(self, staged: ChunkFiles) -> dict[str, Any]:
        result, metadata = self.result, self.result.metadata
        axes = self._stored.upper()
        if self._is_interleaved or self._is_planar:
            axes = axes.replace("C", "S")
        if self.format == "ImageJ TIFF":
            letters = "".join(result.axes[a] for a in self.order or range(len(result.axes)))
            reader = ChunkReader(staged)
            return imagej.options(
                result, axes, lambda c: contrast.measured_range([reader], letters, c, result.nodata)
            )
        if self.format == "OME-TIFF":
            sizes = {letter: result.length(letter) for letter in self._pages + self._plane}
            count, blanks = sizes.get(CHANNEL, 1), itertools.repeat(None)
            stated = (itertools.chain(each, blanks) for each in (result.channels, metadata.colours))
            channels = list(itertools.islice(zip(*stated, strict=False), count))
            channels = [(None, None)] if self._is_interleaved else channels
            calibration = dict(result.spacing), result.position, metadata.interval
            name, samples = metadata.extras.get(ome_xml.NAME), self._codecs.tile[2]
            xml = ome_xml.written(name, sizes, samples, result.dtype, *calibration, channels)
            return {"description": xml}
        options: dict[str, Any] = {}
        if axes.replace("S", "") != "YX":
            options["metadata"] = {"axes": axes}
        if text := metadata.extras.get(tiff_input.DESCRIPTION):
            options["description"] = text.encode()
        if tiff_input.PRINT_SIZE in self.keeps & metadata.extras.keys():
            options["resolution"] = metadata.extras[tiff_input.PRINT_SIZE]
        return options

    def _write_mask(self, writer: Any, valid: Reader) -> None:
        """Write the mask as GDAL does, in a page of one bit per pixel."""
        from tifffile import TIFF

        tile, axes = self._codecs.tile[:2], self.result.axes
        lengths = dict(zip(self._plane, tile, strict=True))

        def tiles() -> Iterator[bytes]:
            for box in cells(whole(valid.shape), [lengths.get(letter, 1) for letter in axes]):
                bits, own = np.zeros(tile, np.uint8), np.empty(shape_of(box), valid.dtype)
                valid.read(box, own)
                rows, columns = (len(box[axes.index(letter)]) for letter in self._plane)
                bits[:rows, :columns] = own.reshape(rows, columns) != 0
                yield bytes(TIFF.COMPRESSORS[_DEFLATE](np.packbits(bits, axis=1)))

        shape = tuple(map(self.result.length, self._plane))
        stated = {"photometric": "mask", "subfiletype": _MASK, "metadata": None, "software": False}
        writer.write(tiles(), shape=shape, dtype=bool, tile=tile, compression=_DEFLATE, **stated)
