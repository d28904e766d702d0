"""Decoding one tile or strip of a TIFF, in no more memory than it should take.

tifffile gives the size to codecs for bytes, such as deflate and LZW. But codecs for images, such as
JPEG, make whatever size the data states, so they are checked or called here.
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

# From the bytes and the number of a tile or strip to its pixels, with the axes of `segment_shape`.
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
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd9\xff]")  # one that has a length
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_CODESTREAM = b"\xff\x4f\xff\x51"  # how JPEG 2000 starts
_JP2_BOX = re.compile(rb"jp2c(?:.{8})??" + _CODESTREAM, re.DOTALL)
_JPEG_LONGEST_SIDE = 65500
_SLACK_ROWS = 512  # a writer may pad the only strip of a low image to its usual height


def segment_shape(page: Any) -> Shape:
    """The depth, rows, columns and samples of a tile or strip."""
    *_, rows, columns, samples = page.shaped
    if page.is_tiled:
        return page.tiledepth, page.tilelength, page.tilewidth, samples
    return 1, max(min(page.rowsperstrip, rows), 1), columns, samples


def decoder(page: Any) -> Decoder:
    key = page.keyframe
    tables, header, shape = page.jpegtables, key.jpegheader, segment_shape(key)
    kind, dtype, by_tifffile = key.compression, key.dtype, key.decode
    size, is_plain = math.prod(shape) * dtype.itemsize, key.predictor == 1
    is_plain &= dtype.newbyteorder(key.parent.byteorder).isnative
    most = 2 * math.prod(shape) + _SLACK_ROWS * shape[2] * shape[3]

    def decode(data: bytes, number: int) -> Array:
        if kind in _IMAGE_DECODERS:
            return _shaped(_image(data, kind, shape[-1], size), shape)
        if kind == _LERC:
            pixels = _lerc(data, size)
            if is_plain or dtype.kind == "f":
                return _shaped(pixels, shape)
        stated = 0
        if kind in _JPEG:
            stated = _jpeg_samples((header or b"") + data, shape)
        elif kind in _JPEG_2000:
            stated = _jpeg_2000_samples(data)
        if stated > most:
            raise ValueError(
                f"tile or strip {number} holds {stated:,} samples, "
                f"where it should have {math.prod(shape):,}"
            )
        decoded: Array = by_tifffile(data, number, jpegtables=tables, jpegheader=header)[0]
        return decoded

    return decode


def _shaped(pixels: Array, shape: Shape) -> Array:
    """One at the image's edge may be smaller than the others."""
    is_whole = pixels.size == math.prod(shape)
    return pixels.reshape(shape if is_whole else (1, *pixels.shape[:2], -1))


def _image(data: bytes, compression: int, samples: int, size: int) -> Array:
    import imagecodecs

    # WebP leaves out an alpha that is all opaque.
    options = {"hasalpha": True} if compression == _WEBP and samples == 4 else {}
    decode = getattr(imagecodecs, _IMAGE_DECODERS[compression])
    return np.asarray(decode(data, out=bytearray(size), **options))


def _lerc(data: bytes, size: int) -> Array:
    """LERC keeps NaN as masks, which tifffile drops. With one for each sample, those come first."""
    import imagecodecs
    import numcodecs

    if not data.startswith((b"Lerc2", b"CntZ")):  # it is compressed a second time
        outer = numcodecs.Zlib() if data[0] == 0x78 else numcodecs.Zstd()
        data = bytes(decode_within(outer, data, most_encoded(2 * size)))
    if not data.startswith((b"Lerc2", b"CntZ")):
        raise ValueError("a tile or strip is not LERC")
    room: Any = bytearray(size)
    values, valid = imagecodecs.lerc_decode(data, masks=True, out=room)
    if valid is not None and values.dtype.kind == "f":
        values[~valid] = np.nan
    return np.moveaxis(values, 0, -1) if np.ndim(valid) == 3 else values


def _jpeg_samples(data: bytes, shape: Shape) -> int:
    """From the frame header (ITU-T T.81, section B.2.2). 0 if there is none, so nothing decodes."""
    position = 0
    while found := _JPEG_MARKER.search(data, position):
        position = found.end()
        if data[position - 1] in _JPEG_FRAMES:
            rows, columns, samples = struct.unpack_from(">3xHHB", data, position)
            if max(shape[1:3]) >= _JPEG_LONGEST_SIDE:  # the TIFF's size then overrides the header's
                rows, columns = shape[1:3]
            return int(rows * columns * samples)
        position += int.from_bytes(data[position : position + 2])
    return 0


def _jpeg_2000_samples(data: bytes) -> int:
    """From the SIZ segment (ITU-T T.800, section A.5.1), of a bare codestream or a JP2 file."""
    starts = [4] if data.startswith(_CODESTREAM) else [f.end() for f in _JP2_BOX.finditer(data)]
    if not starts:
        raise ValueError("a tile or strip is not JPEG 2000")
    sizes = (struct.unpack_from(">4x4I16xH", data, start) for start in starts)
    return int(max((right - left) * (low - top) * count for right, low, left, top, count in sizes))
