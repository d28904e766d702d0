"""Small files that unpack to far more than they should, and the check that they are refused."""

import functools
import struct
import zlib
from pathlib import Path

import numcodecs
import numpy as np
import pytest
from peaks import peak_of

import pipeline as pl

BOMB_BYTES = 10**8  # A bomb unpacks to this many bytes.
LITTLE = 25e6  # Refusing one must take fewer bytes of memory than this.


@functools.cache
def bomb(name):
    """Return `BOMB_BYTES` zeros, compressed with the codec of that name."""

    def zeros(count):
        codec = numcodecs.get_codec({"id": name, **({"preset": 0} if name == "lzma" else {})})
        return bytes(codec.encode(np.zeros(count, "u1")))

    if name == "zstd, no stated size":  # Each block repeats one byte 2**17 times.
        block = (2**17 << 3 | 2).to_bytes(3, "little") + b"\0"
        return bytes.fromhex("28b52ffd0058") + block * (BOMB_BYTES >> 17) + b"\x0b\0\0\0"
    if name == "zstd, a small frame first":
        return numcodecs.Zstd().encode(bytes(8)) + bomb("zstd")
    return zeros(BOMB_BYTES // 50) * 50 if name in ("bz2", "lzma") else zeros(BOMB_BYTES)


@functools.cache
def large_segment(name, samples):
    """Return a huge black picture in the codec of that name, to serve as a tile of a TIFF."""
    imagecodecs = pytest.importorskip("imagecodecs")
    pixels = np.zeros((4000, 4000, 3) if samples == 3 else (7000, 7000), "u1")
    if name == "lerc and zstd":
        return bomb("zstd")
    if name == "packbits":
        return b"\x81\0" * 500
    options = {"jpegxl": {"effort": 1}, "lzma": {"level": 0}, "webp": {"method": 0}}.get(name, {})
    return bytes(getattr(imagecodecs, f"{name}_encode")(pixels, **options))


def shard(data, *, index_first, length=None):
    """Return a shard of one chunk, whose index has no checksum."""
    index = struct.pack("<2Q", 16 * index_first, length or len(data))
    return index + data if index_first else data + index


def png(side, *chunks):
    """Write in.png, a square grey picture that has these chunks after its header."""
    header = b"IHDR" + struct.pack(">2I5B", side, side, 8, 0, 0, 0, 0)
    parts = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in (header, *chunks, b"IEND")
    )
    Path("in.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    return "in.png"


def assert_refused(source, says="Cannot read", **options):
    peak, error = peak_of(lambda: pl.open(source).compute(device="cpu", **options))
    assert says in str(error)
    assert peak < LITTLE
