"""Decodes one tile or strip of a TIFF in bounded memory.

tifffile tells byte codecs, such as deflate and LZW, how large the result may be. Image codecs, such
as JPEG, allocate whatever size the data states. So either that size is checked here first, or the
codec is called here with a buffer of the right size.
"""

import math
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Shape
from pipeline.storage.codecs import decode_within, most_encoded

# Takes the bytes and index of a tile or strip, and returns pixels with the axes of `segment_shape`.
Decoder = Callable[[bytes, int], Array]

_JPEG = 6, 7, 33007, 34892
_JPEG_2000 = 33003, 33004, 33005, 34712
_LERC, _WEBP = 34887, 50001
# The other image codecs, each with the function of imagecodecs that decodes it into a given buffer.
_IMAGE_DECODERS = {
    _WEBP: "webp_decode",
    34933: "png_decode",
    22610: "jpegxr_decode",
    34934: "jpegxr_decode",
    50002: "jpegxl_decode",
    52546: "jpegxl_decode",
}
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd9\xff]")  # A marker that a length follows.
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_CODESTREAM = b"\xff\x4f\xff\x51"  # JPEG 2000 data starts with these markers.
_JP2_BOX = re.compile(rb"jp2c(?:.{8})??" + _CODESTREAM, re.DOTALL)
_JPEG_LONGEST_SIDE = 65500
_SLACK_ROWS = 512  # A writer may pad the only strip of a short image to its usual height.


def segment_shape(page: Any) -> Shape:
    """The depth, rows, columns and samples of a tile or strip."""
    *_, rows, columns, samples = page.shaped
    if page.is_tiled:
        return page.tiledepth, page.tilelength, page.tilewidth, samples
    return 1, max(min(page.rowsperstrip, rows), 1), columns, samples


def decoder(page: Any) -> Decoder:
    """Make the function that decodes the page's tiles or strips."""
    keyframe = page.keyframe
    tables, header, shape = page.jpegtables, keyframe.jpegheader, segment_shape(keyframe)
    compression, dtype, tifffile_decode = keyframe.compression, keyframe.dtype, keyframe.decode
    size, is_plain = math.prod(shape) * dtype.itemsize, keyframe.predictor == 1
    stored = dtype.newbyteorder(keyframe.parent.byteorder)
    max_samples = 2 * math.prod(shape) + _SLACK_ROWS * shape[2] * shape[3]

    def decode(data: bytes, number: int) -> Array:
        if compression in _IMAGE_DECODERS:
            return _as_segment(_decode_image(data, compression, shape[-1], size), shape)
        if compression == _LERC:
            pixels = _decode_lerc(data, size)
            if is_plain or dtype.kind == "f":  # libtiff hands LERC the bytes in the file's order
                return _as_segment(pixels if stored.isnative else pixels.byteswap(), shape)
        stated = 0
        if compression in _JPEG:
            stated = _jpeg_samples((header or b"") + data, shape)
        elif compression in _JPEG_2000:
            stated = _jpeg_2000_samples(data)
        if stated > max_samples:
            raise ValueError(
                f"tile or strip {number} holds {stated:,} samples, "
                f"where it should have {math.prod(shape):,}"
            )
        decoded: Array = tifffile_decode(data, number, jpegtables=tables, jpegheader=header)[0]
        return decoded

    return decode


def _as_segment(pixels: Array, shape: Shape) -> Array:
    """Give pixels the axes of `segment_shape`. A tile or strip at the edge may be smaller."""
    is_whole = pixels.size == math.prod(shape)
    return pixels.reshape(shape if is_whole else (1, *pixels.shape[:2], -1))


def _decode_image(data: bytes, compression: int, samples: int, size: int) -> Array:
    import imagecodecs

    # WebP leaves out an alpha channel that is opaque everywhere.
    options = {"hasalpha": True} if compression == _WEBP and samples == 4 else {}
    decode = getattr(imagecodecs, _IMAGE_DECODERS[compression])
    return np.asarray(decode(data, out=bytearray(size), **options))


def _decode_lerc(data: bytes, size: int) -> Array:
    """Decode LERC, and restore the NaNs that it stores as masks, which tifffile would drop.

    Where each sample has its own mask, LERC puts the sample axis first, so it is moved to the end.
    """
    import imagecodecs
    import numcodecs

    if not data.startswith((b"Lerc2", b"CntZ")):  # It has been compressed a second time.
        outer = numcodecs.Zlib() if data[0] == 0x78 else numcodecs.Zstd()
        data = bytes(decode_within(outer, data, most_encoded(2 * size)))
    if not data.startswith((b"Lerc2", b"CntZ")):
        raise ValueError("a tile or strip is not LERC")
    buffer: Any = bytearray(size)
    values, valid = imagecodecs.lerc_decode(data, masks=True, out=buffer)
    if valid is not None and values.dtype.kind == "f":
        values[~valid] = np.nan
    return np.moveaxis(values, 0, -1) if np.ndim(valid) == 3 else values


def _jpeg_samples(data: bytes, shape: Shape) -> int:
    """The number of samples that the frame header states (ITU-T T.81, section B.2.2).

    Data without a frame header gives 0, since it cannot be decoded at all.
    """
    position = 0
    while found := _JPEG_MARKER.search(data, position):
        position = found.end()
        if data[position - 1] in _JPEG_FRAMES:
            rows, columns, samples = struct.unpack_from(">3xHHB", data, position)
            if max(shape[1:3]) >= _JPEG_LONGEST_SIDE:  # The TIFF's size overrides the header's.
                rows, columns = shape[1:3]
            return int(rows * columns * samples)
        position += int.from_bytes(data[position : position + 2])
    return 0


def _jpeg_2000_samples(data: bytes) -> int:
    """The number of samples that the SIZ segment states (ITU-T T.800, section A.5.1).

    The data may be a bare codestream or a JP2 file.
    """
    starts = [4] if data.startswith(_CODESTREAM) else [f.end() for f in _JP2_BOX.finditer(data)]
    if not starts:
        raise ValueError("a tile or strip is not JPEG 2000")
    sizes = (struct.unpack_from(">4x4I16xH", data, start) for start in starts)
    return int(
        max((right - left) * (bottom - top) * count for right, bottom, left, top, count in sizes)
    )
