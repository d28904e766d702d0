"""The pyramid levels of a TIFF output. Each is staged as encoded tiles, as the first one is."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.core.axes import CHANNEL
from pipeline.core.geometry import Shape, round_up
from pipeline.core.spec import ImageSpec
from pipeline.formats import pyramids
from pipeline.formats.pyramids import Derivation, LevelGeometry, SpecialChannels
from pipeline.formats.tiff.tiff_tiles import TILE_STEP, MaskCodecs, TileCodecs
from pipeline.storage import Reader
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.chunk_reader import ChunkReader

SMALL_ENOUGH = 512  # pixels along each side. A larger GeoTIFF needs overviews to be a valid COG.


def halvings(shape: Shape, letters: str, plane: str) -> list[LevelGeometry]:
    """Return every level that a TIFF can have. Readers expect both sides of a page to be halved."""
    every = pyramids.halvings(shape, [1.0 if letter in plane else None for letter in letters])
    return list(itertools.takewhile(lambda level: level.factors.count(2) == 2, every))


def usual_count(sides: Shape) -> int:
    """Return how many levels it takes until a page is small enough, with the first included."""
    halved = (count for count in itertools.count() if max(sides) >> count <= SMALL_ENOUGH)
    return min(1 + next(halved), min(sides).bit_length())


class StagedLevel(NamedTuple):
    pixels: ChunkFiles
    mask: ChunkFiles | None


@dataclass(frozen=True)
class TiffLevels:
    """The levels of one output. All shapes, files and readers have the axis order of the file."""

    result: ImageSpec
    letters: str
    plane: str  # the letters of a page's rows and columns
    smaller: Sequence[LevelGeometry]
    valid: Reader | None  # the mask, which is one plane for all the bands
    keeps_tile: bool  # whether the first level must keep the size of tile that it was staged with

    def staged(self, first: ChunkFiles) -> list[StagedLevel]:
        """Return the files of every level. `first` holds the filtered pixels."""
        levels = []
        for number, shape in enumerate([first.shape, *(level.shape for level in self.smaller)]):
            pixels = self._files(first, number, shape)
            levels.append(StagedLevel(pixels, self._mask(pixels, first, number)))
        return levels

    def derivations(self, first: ChunkFiles) -> Iterator[Derivation]:
        result, levels = self.result, self.staged(first)
        same, averages = (1,) * len(first.shape), not result.is_categorical
        factors = [level.factors for level in self.smaller]
        masks = [level.mask for level in levels if level.mask]
        if self.valid:
            yield Derivation(self.valid, masks[0], same)
            # A pixel is valid if any that it is made from is, so the mask takes the image's bins.
            is_max = len(result.masks) == result.length(CHANNEL)
            rule = averages, 0, SpecialChannels(masks=(0,) * is_max)
            for (larger, mask), own in zip(itertools.pairwise(masks), factors, strict=True):
                yield Derivation(ChunkReader(larger), mask, own, *rule)
        source, special, nodata = first, SpecialChannels.of(result, self.letters), result.nodata
        if self.valid and nodata is None and result.dtype.kind == "f":
            nodata = math.nan  # which the holes of a filtered level hold too
        for (before, level), own in zip(itertools.pairwise(levels), factors, strict=True):
            valid = ChunkReader(before.mask) if before.mask else None
            yield Derivation(
                ChunkReader(source), level.pixels, own, averages, nodata, special, valid
            )
            source = level.pixels
        if levels[0].pixels is not first:
            yield Derivation(ChunkReader(first), levels[0].pixels, same)

    def _files(self, first: ChunkFiles, number: int, shape: Shape) -> ChunkFiles:
        assert isinstance(first.codecs, TileCodecs)
        rows, columns = map(self.letters.index, self.plane)
        height, width, samples = first.codecs.tile
        # COG validators take a tall image for one in strips if it is exactly one tile wide.
        if shape[columns] == width and shape[rows] > SMALL_ENOUGH:
            width = round_up(width // 2, TILE_STEP) if width > TILE_STEP else 2 * width
        chunks = tuple(width if axis == columns else n for axis, n in enumerate(first.chunks))
        if number == 0 and (self.keeps_tile or chunks == first.chunks):
            return first
        pairs = zip(chunks, first.unit, first.chunks, strict=True)
        return dataclasses.replace(
            first,
            folder=first.folder / str(number),
            shape=shape,
            chunks=chunks,
            shards=first.shards and tuple(n * unit // chunk for n, unit, chunk in pairs),
            codecs=dataclasses.replace(first.codecs, tile=(height, width, samples)),
        )

    def _mask(self, pixels: ChunkFiles, first: ChunkFiles, number: int) -> ChunkFiles | None:
        def in_plane(lengths: Shape) -> Shape:
            pairs = zip(self.letters, lengths, strict=True)
            return tuple(length if letter in self.plane else 1 for letter, length in pairs)

        if self.valid is None:
            return None
        assert isinstance(pixels.codecs, TileCodecs)
        return dataclasses.replace(
            pixels,
            folder=first.folder / f"mask-{number}",
            shape=in_plane(pixels.shape),
            dtype=self.valid.dtype,
            chunks=in_plane(pixels.chunks),
            shards=pixels.shards and in_plane(pixels.shards),
            fill=0,
            codecs=MaskCodecs.like(pixels.codecs),
        )
