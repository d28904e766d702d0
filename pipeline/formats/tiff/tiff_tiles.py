"""Encodes the tiles of a TIFF output, and hands them over in the order of the file."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape, size_of, whole
from pipeline.formats.output_format import Advance
from pipeline.storage import cpu_codecs
from pipeline.storage.batches import BatchCodec, Bytes, Encoded, Mask
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.codecs import Codecs
from pipeline.storage.fetching import Fetcher
from pipeline.storage.held import Held

COMPRESSIONS = {"none": 1, "gzip": 8, "zstd": 50000}  # our names, and TIFF's numbers
TILE_STEP = 16  # the sides of a tile are multiples of this
_BATCH_CODECS = {1: "none", 8: "zlib", 50000: "zstd"}
_MASK_LEVEL = 6


@dataclass(frozen=True)
class TileCodecs(Codecs):
    compression: int
    level: int
    predictor: int
    tile: Shape  # rows, columns and samples

    @property
    def compressor(self) -> None:
        return None

    @property
    def encoder_copies(self) -> int:
        """The predictor makes one. The second is a margin, fitted to a GPU job's peak memory."""
        return 2 * (self.predictor > 1)

    def for_batches(self, dtype: DType) -> BatchCodec | None:
        config = {"id": _BATCH_CODECS[self.compression], "level": self.level}
        return _Batches(self, dtype, cpu_codecs.for_cpu(Codecs([config]), self.tile, dtype))

    def encode(self, data: Any) -> Any:
        from tifffile import TIFF

        if self.compression == 1:
            return data
        if self.predictor > 1:
            data = TIFF.PREDICTORS[self.predictor](data.reshape(self.tile), axis=-2)
        return TIFF.COMPRESSORS[self.compression](data, level=self.level)

    def blank(self, fill: Any, dtype: DType) -> bytes:
        """An encoded tile that holds only the fill value."""
        key = self.compression, self.level, self.predictor, self.tile
        return _blank(key, np.array(fill, dtype).tobytes(), dtype)

    def decode(self, data: Any, out: Any) -> None:
        from tifffile import TIFF

        if self.compression != 1:
            data = TIFF.DECOMPRESSORS[self.compression](data)
        pixels = np.frombuffer(data, out.dtype).reshape(self.tile).copy()
        if self.predictor > 1:
            pixels = TIFF.UNPREDICTORS[self.predictor](pixels, axis=-2)
        out[...] = pixels.reshape(out.shape)


class MaskCodecs(TileCodecs):
    """The tiles of a mask as GDAL stores it, with one bit for each pixel."""

    @classmethod
    def like(cls, image: TileCodecs) -> "MaskCodecs":
        return cls([], COMPRESSIONS["gzip"], _MASK_LEVEL, 1, (*image.tile[:2], 1))

    def for_batches(self, dtype: DType) -> None:
        return None

    def encode(self, data: Any) -> Any:
        return super().encode(np.packbits(data != 0))  # Each row is a whole number of bytes.

    def blank(self, fill: Any, dtype: DType) -> bytes:
        return bytes(self.encode(np.full(self.tile, fill, dtype)))

    def decode(self, data: Any, out: Any) -> None:
        from tifffile import TIFF

        packed = np.frombuffer(TIFF.DECOMPRESSORS[self.compression](data), np.uint8)
        out[...] = np.unpackbits(packed).reshape(out.shape)


@functools.lru_cache(maxsize=8)
def _blank(settings: tuple[int, int, int, Shape], fill: bytes, dtype: DType) -> bytes:
    codecs = TileCodecs([], *settings)
    return bytes(codecs.encode(np.full(codecs.tile, np.frombuffer(fill, dtype)[0])))


@dataclass(frozen=True)
class _Batches:
    """Predicts and compresses all the tiles of a batch, in one call each."""

    codecs: TileCodecs
    dtype: DType
    compressor: BatchCodec

    def decode(self, encoded: Encoded, rows: Bytes) -> Mask:
        """Leave every tile to `TileCodecs.decode`."""
        return np.zeros(len(rows), bool)

    def encode(self, rows: Bytes, wanted: Mask) -> Encoded:
        from tifffile import TIFF

        if (predictor := self.codecs.predictor) > 1:
            tiles = rows.view(self.dtype).reshape(-1, *self.codecs.tile[1:])
            rows = TIFF.PREDICTORS[predictor](tiles, axis=-2).view(np.uint8).reshape(rows.shape)
        return self.compressor.encode(rows, wanted)


@dataclass(frozen=True, eq=False)
class Subfile:
    """One level of the image or of its mask, on its way into the file."""

    tiles: Iterator[bytes]
    options: dict[str, Any]  # for tifffile's `write`


def blank_of(staged: ChunkFiles) -> bytes:
    """Return the encoded tile that stands for those that were not staged."""
    assert isinstance(staged.codecs, TileCodecs)
    return staged.codecs.blank(staged.fill, staged.dtype)


def in_order(staged: ChunkFiles, advance: Advance) -> Iterator[bytes]:
    """Yield the encoded tiles. They are fetched a batch at a time."""
    fetcher, folder, blank = Fetcher(staged), staged.folder, blank_of(staged)
    for batch in staged.batches(whole(staged.shape)):
        advance(size_of(batch))
        if isinstance(folder, Held):
            yield from (
                folder.read(key, staged.most_bytes) or blank for key in staged.keys_in(batch)
            )
            continue
        encoded = fetcher.fetch(batch, [])
        for number, is_present in enumerate(encoded.present.tolist()):
            yield encoded.chunk(number).tobytes() if is_present else blank
