"""Write a tiled TIFF. The workers encode the tiles, which are joined into one file at the end."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core import metadata as kinds
from pipeline.core.axes import CHANNEL
from pipeline.core.geometry import Shape, ceil_div, cells, round_up, shape_of, slices, whole
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.formats import pictures
from pipeline.formats.maps import geotiff
from pipeline.formats.output_format import Advance, FileFormat, WriteOptions
from pipeline.formats.pyramids import Derivation, read_levels
from pipeline.formats.tiff import cog, imagej, ome_xml, tiff_input, tiff_levels, tiff_tags
from pipeline.formats.tiff.tiff_form import TiffForm
from pipeline.formats.tiff.tiff_levels import StagedLevel, TiffLevels
from pipeline.formats.tiff.tiff_tiles import (
    COMPRESSIONS,
    TILE_STEP,
    MaskCodecs,
    Subfile,
    TileCodecs,
    blank_of,
    in_order,
)
from pipeline.storage import Folder, Layout, Reader, read_codec
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.layout import check_limits
from pipeline.storage.reader import Rearranged
from pipeline.util import values
from pipeline.util.text import shape_text

_TILE = 512
_MANY_TILES = 4096  # with more tiles than this, they are staged four to a file
_MOST_CLASSIC_BYTES = 2**32 - 2**26
_CAMERA_FRAME = 2048  # An OME-TIFF with no longer side than this is quick to show without levels.
_REDUCED, _MASK = 1, 4  # flags of the tag NewSubfileType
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
        write_options.refuse("not for TIFF", "shards", "ome_version")
        self._form = form = TiffForm(result, must_be_ome=must_be_ome)
        self.result, self.format, self.order = result, form.format, form.order
        metadata, axes, channels = result.metadata, result.axes, result.length(CHANNEL)

        name, level = read_codec(write_options.codec or "gzip")
        if name not in COMPRESSIONS:
            raise InvalidValueError(f"A TIFF cannot have {name}. Choose gzip, zstd or none.")
        tile = (*self._tile(write_options.chunks), channels if form.is_interleaved else 1)
        predictor = 3 if result.dtype.kind == "f" else 2
        if (
            name == "none"
            or result.is_categorical
            or result.was_categorical  # unfinished jobs hold tiles that are encoded this way
            or result.dtype in (np.float16, np.int64, np.uint64)
        ):
            predictor = 1
        self._codecs = TileCodecs([], COMPRESSIONS[name], level, predictor, tile)
        lengths = dict(zip(form.plane + CHANNEL, tile, strict=True))
        chunks = tuple(lengths.get(letter, 1) for letter in axes)
        check_limits(chunks, None, result.dtype, "Set smaller {}.")
        shards = tuple(n * (1 + (a in form.plane)) for a, n in zip(axes, chunks, strict=True))
        are_many = math.prod(map(ceil_div, result.shape, chunks)) > _MANY_TILES
        stated = () if name == "none" else ({"id": name, "level": level},)
        self.layout = Layout(chunks, shards if are_many else None, compressors=stated)

        self._valid = self._mask()
        if write_options.levels is not None:
            self.levels = read_levels(write_options.levels, "levels")
        self._pyramid = self._levels(has_chosen_tile=write_options.chunks is not None)
        kept = {
            kinds.MASK: self._valid,
            kinds.LEVELS: self._pyramid,
            kinds.PALETTE: form.palette is not None,
            kinds.ALPHA: form.has_samples,
            kinds.POSITION: self.format == "ImageJ TIFF"
            or (
                self.format == "OME-TIFF" and result.position.keys() - {"t"} <= set(result.spacing)
            ),
            geotiff.STATISTICS: metadata.extras.get(geotiff.STATISTICS)
            and self.format == "GeoTIFF",
            tiff_input.COLOUR_SPACE: form.has_samples or channels == 1,
            kinds.SPACING: metadata.extras.get(geotiff.GEO) and self.format == "GeoTIFF",
            kinds.CHANNELS: self.format == "OME-TIFF" and not form.has_samples,
            kinds.COLOURS: self.format == "OME-TIFF" and not form.has_samples,
        }
        self.keeps = frozenset({*_COMMON, *_KEEPS[self.format], *(k for k in kept if kept[k])})

    @property
    def dropped(self) -> tuple[str, ...]:
        is_placed = geotiff.GEO in self.keeps and self.result.metadata.extras.get(geotiff.GEO)
        lost = is_placed and geotiff.lost_part(self.result.metadata.extras[geotiff.GEO])
        return (*super().dropped, lost) if lost else super().dropped

    def _tile(self, chunks: object) -> Shape:
        lengths = [self.result.length(letter) for letter in self._form.plane]
        if chunks is None:
            return tuple(min(round_up(length, TILE_STEP), _TILE) for length in lengths)
        tile = values.shape(chunks, "chunks")
        if len(tile) != 2:
            every = values.lengths(chunks, "chunks", len(self.result.axes))
            tile = tuple(every[self.result.axes.index(letter)] for letter in self._form.plane)
        if any(length % TILE_STEP for length in tile):
            raise InvalidValueError(
                f"chunks are a TIFF's tiles, whose sides must be multiples of {TILE_STEP}."
            )
        return tile

    def _mask(self) -> Reader | None:
        """Return the mask in the file's axis order. GDAL's is one plane for all the bands."""
        result, valid = self.result, self.result.valid
        if not (self.format == "GeoTIFF" and result.is_masked and isinstance(valid, Reader)):
            return None
        plane = tuple(result.length(a) if a in self._form.plane else 1 for a in self._form.letters)
        is_plane = math.prod(valid.shape) == math.prod(plane)
        return Rearranged(valid, plane, self.order) if is_plane else None

    @property
    def _can_have_levels(self) -> bool:
        """OME-TIFF has SubIFDs for each page. GDAL's overviews are for a file of one page."""
        is_one_page = self._form.is_planar if self._form.pages == CHANNEL else not self._form.pages
        return self.format == "OME-TIFF" or (is_one_page and self.format != "ImageJ TIFF")

    @property
    def default_levels(self) -> int:
        sides = tuple(map(self.result.length, self._form.plane))
        are_wanted = (
            self.format == "GeoTIFF"
            or self.result.metadata.levels
            or (self.format == "OME-TIFF" and max(sides) > _CAMERA_FRAME)
        )
        return tiff_levels.usual_count(sides) if are_wanted and self._can_have_levels else 1

    def _levels(self, *, has_chosen_tile: bool) -> TiffLevels | None:
        result, count = self.result, self.levels or self.default_levels
        if count == 1:
            return None
        if not self._can_have_levels:
            kind = "an ImageJ TIFF" if self.format == "ImageJ TIFF" else "a TIFF of several pages"
            raise InvalidValueError(
                f"levels is {count}, but this output is {kind}, which cannot hold a pyramid. "
                "End it in .ome.tif or .ome.zarr."
            )
        shape = tuple(map(result.length, self._form.letters))
        smaller = tiff_levels.halvings(shape, self._form.letters, self._form.plane)[: count - 1]
        if len(smaller) < count - 1:
            sides = shape_text(tuple(map(result.length, self._form.plane)))
            raise InvalidValueError(
                f"levels is {count}, but halving both sides of {sides} gives only "
                f"{len(smaller) + 1}."
            )
        keeps_tile = has_chosen_tile or self.format != "GeoTIFF"
        return TiffLevels(
            result, self._form.letters, self._form.plane, smaller, self._valid, keeps_tile
        )

    def files(self, folder: Folder) -> ChunkFiles:
        result, layout = self.result, self.layout
        sizes = result.shape, result.dtype, layout.chunks, layout.shards
        return ChunkFiles(folder, *sizes, result.nodata or 0, ("c/", "/"), self._codecs, self.order)

    def derivations(self, folder: Folder) -> Iterator[Derivation]:
        pyramid = self._pyramid
        return pyramid.derivations(self.files(folder).as_stored()) if pyramid else iter(())

    @property
    def staged_pixels(self) -> int:
        smaller = self._pyramid.smaller if self._pyramid else ()
        pixels = math.prod(self.result.shape) + sum(math.prod(level.shape) for level in smaller)
        return pixels + (pixels // self.result.length(CHANNEL) if smaller and self._valid else 0)

    def assemble(
        self, staged: ChunkFiles, record: Mapping[str, Any], path: str, advance: Advance
    ) -> None:
        import tifffile

        staged = staged.as_stored()
        levels = self._pyramid.staged(staged) if self._pyramid else [StagedLevel(staged, None)]
        subfiles = [self._subfiles(level, number, advance) for number, level in enumerate(levels)]
        subfiles[0][0].options.update(tiff_tags.of_first_level(self._form, staged, record))
        is_big = self._most_bytes(staged.folder, levels) > _MOST_CLASSIC_BYTES
        with Path(path).open("w+b") as file:
            if self._pyramid and self.format != "OME-TIFF":
                cog.write(file, subfiles, is_big=is_big)
            else:
                subfiles[0][0].options["subifds"] = len(levels) - 1
                is_imagej = self.format == "ImageJ TIFF"
                is_big &= not is_imagej
                with tifffile.TiffWriter(file, bigtiff=is_big, imagej=is_imagej, ome=False) as tiff:
                    for each in itertools.chain(*subfiles):
                        tiff.write(each.tiles, **each.options)
            file.flush()
            os.fsync(file.fileno())

    def _most_bytes(self, folder: Folder, levels: list[StagedLevel]) -> int:
        """Return a bound on the size of the file's tiles and of the tables that list them."""
        is_compressed = self._codecs.compression != COMPRESSIONS["none"]
        size = sum(entry.size for entry in folder.entries()) if is_compressed else 0
        for files, _ in levels:
            each = len(blank_of(files)) + 256
            each += math.prod(self._codecs.tile[:2]) // 8 if self._valid else 0
            size += files.count(whole(files.shape)) * each
        return size

    def _subfiles(self, level: StagedLevel, number: int, advance: Advance) -> list[Subfile]:
        """Return a level's image, and then its mask if it has one."""
        pixels, codecs = level.pixels, level.pixels.codecs
        assert isinstance(codecs, TileCodecs)
        lengths = dict(zip(self._form.letters, pixels.shape, strict=True))
        common = {"tile": codecs.tile[:2], "metadata": None, "software": False}
        image = {
            "shape": tuple(lengths[letter] for letter in self._form.stored),
            "dtype": pixels.dtype,
            "compression": codecs.compression,
            "predictor": codecs.predictor,
            "subfiletype": _REDUCED if number else None,
            "extratags": [(*tag, True) for tag in tiff_tags.nodata_tags(self._form)],
        }
        subfiles = [
            Subfile(in_order(pixels, advance), common | image | tiff_tags.colours(self._form))
        ]
        if self._valid:
            mask = {
                "shape": tuple(lengths[letter] for letter in self._form.plane),
                "dtype": bool,
                "compression": MaskCodecs.like(codecs).compression,
                "photometric": "mask",
                "subfiletype": _MASK | (_REDUCED if number else 0),
            }
            tiles = in_order(level.mask, advance) if level.mask else self._mask_tiles(self._valid)
            subfiles.append(Subfile(tiles, common | mask))
        return subfiles

    def _mask_tiles(self, valid: Reader) -> Iterator[bytes]:
        """Read and encode the mask of an output without levels, which has not been staged."""
        codecs = MaskCodecs.like(self._codecs)
        lengths = dict(zip(self._form.plane, codecs.tile[:2], strict=True))
        chunks = [lengths.get(letter, 1) for letter in self._form.letters]
        for box in cells(whole(valid.shape), chunks):
            tile, own = np.zeros(chunks, valid.dtype), np.empty(shape_of(box), valid.dtype)
            valid.read(box, own)
            tile[slices(whole(own.shape))] = own
            yield bytes(codecs.encode(tile))
