"""Codecs for one chunk at a time, through numcodecs and with a limit on the decoded size."""

import contextlib
import math
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array

Compressor = Mapping[str, Any] | None  # a numcodecs configuration, if a single one compresses

# These codecs are lossless and suit any dtype. Arrays with other codecs are read by zarr-python.
BYTE_CODECS = "blosc zstd gzip zlib lz4 bz2 lzma crc32c crc32 adler32 fletcher32".split()
_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
_ZSTD_MAGIC = bytes.fromhex("28b52ffd")
BLOSC_HEADER = 16  # bytes
_BLOSC_SIZES = struct.Struct("<4xI4xI")  # the decoded and the encoded size, in that header
_BLOSC_BLOCK = 2**21
# The bytes of an encoder's tables. For zstd, each pair is a level and the size up to that level.
_ZSTD_TABLES = (3, 2**20), (6, 2**22), (9, 2**24), (19, 84 * 2**20), (22, 660 * 2**20)
_OTHER_TABLES = {"bz2": 2**23, "lzma": 100 * 2**20}


def numcodecs_config(codec: Mapping[str, Any]) -> dict[str, Any]:
    """Translate a codec's entry in Zarr v2 or v3 metadata into a numcodecs configuration."""
    if "id" in codec:
        return dict(codec)
    config = {**codec.get("configuration", {}), "id": codec["name"].removeprefix("numcodecs.")}
    if codec["name"] == "blosc":
        config.pop("typesize", None)  # numcodecs takes it from the array.
        config["shuffle"] = _SHUFFLES[config["shuffle"]]
    return config


def crc32c(data: Any) -> int:
    import google_crc32c

    return int(google_crc32c.value(np.frombuffer(data, np.uint8)))


class _Crc32c:
    """Zarr's checksum codec. Unlike numcodecs' own, it does not copy what it decodes."""

    codec_id = "crc32c"

    def encode(self, data: Any) -> bytes:
        return b"".join([data, self.checksum(data)])

    @staticmethod
    def checksum(data: Any) -> bytes:
        return crc32c(data).to_bytes(4, "little")

    def decode(self, data: Any) -> memoryview:
        view = memoryview(data).cast("B")
        if self.checksum(view[:-4]) != view[-4:]:
            raise ValueError("its CRC-32C checksum does not match")
        return view[:-4]


@dataclass(frozen=True)
class Codecs:
    """A chain of byte codecs, given as numcodecs configurations in the order of encoding."""

    configs: Sequence[Mapping[str, Any]]

    @cached_property
    def _codecs(self) -> list[Any]:
        import numcodecs

        return [
            _Crc32c() if config == {"id": "crc32c"} else numcodecs.get_codec(dict(config))
            for config in self.configs
        ]

    @property
    def has_checksum(self) -> bool:
        """Whether the last codec is CRC-32C."""
        return bool(self.configs) and self.configs[-1] == {"id": "crc32c"}

    @cached_property
    def without_checksum(self) -> "Codecs":
        return Codecs(self.configs[:-1]) if self.has_checksum else self

    @property
    def compressor(self) -> Compressor:
        """The one codec before the checksum, which may be "none". None if there are several."""
        first, *others = self.without_checksum.configs or [{"id": "none"}]
        return None if others else first

    @property
    def encoder_copies(self) -> int:
        """How many copies of a batch its encoder makes before it compresses them."""
        return 0

    def for_batches(self, dtype: Any) -> Any:
        """Return a `BatchCodec` of a subclass's own, or None to choose one by the `configs`."""
        return None

    def encode(self, data: Any) -> Any:
        """Encode the contiguous array `data`."""
        for codec in self._codecs:
            data = codec.encode(data)
        return data

    def decode(self, data: Any, chunk: Array) -> None:
        """Decode `data` into the contiguous array `chunk`.

        Data of any other size is an error, which is found before it takes much more memory.
        """
        target = chunk.reshape(-1).view(np.uint8)
        for number, codec in reversed(list(enumerate(self._codecs))):
            if number == 0 and _may_decode_in_place(codec, data, len(target)):
                codec.decode(data, target)
                return
            data = decode_within(codec, data, most_encoded(len(target)) if number else len(target))
        data = np.frombuffer(data, np.uint8)
        if len(data) != len(target):
            raise ValueError(f"it holds {len(data):,} bytes, where a chunk has {len(target):,}")
        np.copyto(target, data)


def most_encoded(size: int) -> int:
    """An upper bound on the size of `size` bytes after a compressor or a checksum."""
    return size + size // 4 + 2**16


def most_encoded_by(codec: Any, size: int) -> int:
    """Like `most_encoded` for any numcodecs codec, including filters that widen the values."""
    if codec.codec_id in _CONVERSIONS:
        encoded, decoded = _itemsizes(codec)
        size = size * encoded // decoded
    return most_encoded(2 * size if codec.codec_id == "base64" else size)


def _itemsizes(codec: Any) -> list[int]:
    """The bytes per value that a converting filter has when encoded and when decoded."""
    return [max(getattr(codec, name).itemsize, 1) for name in _CONVERSIONS[codec.codec_id]]


def _may_decode_in_place(codec: Any, data: Any, size: int) -> bool:
    """Whether the codec can decode straight into a buffer of `size` bytes.

    It cannot if the data states a smaller size, since it would silently fill only a part.
    """
    stated_size = _STATED_SIZES.get(codec.codec_id)
    return stated_size is not None and stated_size(data) in (size, None)


def can_bound(codec_id: str) -> bool:
    """Whether we know how to keep this codec's output to a limit."""
    known = {*BYTE_CODECS, *_STATED_SIZES, *_CONVERSIONS, *_NEVER_EXPANDING, "packbits", "pcodec"}
    return codec_id in known or codec_id.startswith("imagecodecs_")


def decode_within(codec: Any, data: Any, most: int) -> Any:
    """Decode with a numcodecs codec, but raise an error rather than allocate over `most` bytes."""
    kind = codec.codec_id
    stated = _STATED_SIZES[kind](data) if kind in _STATED_SIZES else None
    if kind in _CONVERSIONS:
        encoded, decoded = _itemsizes(codec)
        stated = _length(data) // encoded * decoded
    elif kind == "packbits":
        stated = 8 * (_length(data) - 2)
    if stated is not None and stated > most:
        raise ValueError(f"it holds {stated:,} bytes, where a chunk has {most:,}")
    if kind in _STREAMS:
        return _decompress_streams(codec, data, most)
    if kind == "zstd":
        return _decompress_zstd(codec, data, stated, most)
    if kind.startswith("imagecodecs_"):
        return codec.decode(data, out=bytearray(most))
    return codec.decode(data)


def _length(data: Any) -> int:
    return int(getattr(data, "nbytes", None) or len(data))


def _decompress_zstd(codec: Any, data: Any, stated: int | None, most: int) -> Any:
    """Decompress zstd within a limit.

    numcodecs needs the exact size, which a single frame usually states. imagecodecs does the rest.
    """
    if stated:
        with contextlib.suppress(ValueError):  # More frames follow the first.
            return codec.decode(data, np.empty(stated, np.uint8))
    import imagecodecs

    return imagecodecs.zstd_decode(data, out=most)


def _decompress_streams(codec: Any, data: Any, most: int) -> bytes:
    """Decompress data that does not state its size. It may hold several streams in a row."""
    found = b""
    while len(data) or not found:
        stream = _STREAMS[codec.codec_id](codec)
        found += stream.decompress(data, most + 1 - len(found))
        if len(found) > most:
            raise ValueError(f"it holds over {most:,} bytes, which is more than a chunk")
        if not stream.eof:
            raise ValueError("it is cut short")
        data = stream.unused_data.lstrip(b"\0")
    return found


def _lzma_stream(codec: Any) -> Any:
    import lzma

    return lzma.LZMADecompressor(codec.format, filters=codec.filters if codec.format == 3 else None)


def _bz2_stream(codec: Any) -> Any:
    import bz2

    return bz2.BZ2Decompressor()


def _zstd_size(data: Any) -> int | None:
    """The decoded size that the first frame states, if it does (RFC 8878, section 3.1.1.1)."""
    header = bytes(data[:18])
    if len(header) < 6 or header[:4] != _ZSTD_MAGIC:
        raise ValueError("it is not zstd")
    if (flags := header[4]) < 0x20:
        return None
    start, length = 5 + (not flags & 0x20) + (0, 1, 2, 4)[flags & 3], 1 << (flags >> 6)
    return int.from_bytes(header[start : start + length], "little") + 256 * (length == 2)


def _blosc_size(data: Any) -> int:
    """The decoded size. Truncated data is refused here, since Blosc would read past its end."""
    if len(data) < BLOSC_HEADER:
        raise ValueError(f"it is cut short: {len(data)} bytes")
    decoded, encoded = _BLOSC_SIZES.unpack_from(data)
    if encoded > len(data):
        raise ValueError(f"it is cut short: {len(data):,} bytes of {encoded:,}")
    return int(decoded)


def _zfp_size(data: Any) -> int:
    import zfpy  # type: ignore[import-not-found]

    header = zfpy.header(bytes(data))
    count = math.prod(max(header[axis], 1) for axis in ("nx", "ny", "nz", "nw"))
    return int(count * np.dtype(header["type"]).itemsize)


def _pointers_size(data: Any) -> int:
    """Variable-length strings start with their count, and decode to that many pointers."""
    return 8 * int.from_bytes(bytes(data[:4]), "little")


# For each codec whose data states its decoded size, the function that reads that size.
_STATED_SIZES: Mapping[str, Callable[[Any], int | None]] = {
    "blosc": _blosc_size,
    "zstd": _zstd_size,
    "lz4": lambda data: int.from_bytes(bytes(data[:4]), "little"),
    "zfpy": _zfp_size,
    "vlen-utf8": _pointers_size,
    "vlen-bytes": _pointers_size,
}
# Filters that change the dtype, with their attributes for the encoded and the decoded one.
_CONVERSIONS = {
    "astype": ("encode_dtype", "decode_dtype"),
    **dict.fromkeys(("delta", "fixedscaleoffset", "quantize", "categorize"), ("astype", "dtype")),
}
_NEVER_EXPANDING = "shuffle", "bitround", "base64", "jenkins_lookup3"
_STREAMS: Mapping[str, Callable[[Any], Any]] = {
    "gzip": lambda codec: zlib.decompressobj(31),
    "zlib": lambda codec: zlib.decompressobj(),
    "bz2": _bz2_stream,
    "lzma": _lzma_stream,
}


def encoder_bytes(config: Mapping[str, Any], chunk: int) -> int:
    """An upper bound on the memory of one thread's encoder, for a chunk of `chunk` bytes."""
    level = config.get("level") or 0
    if config["id"] == "blosc" and config.get("cname") == "zstd":
        level, chunk = 2 * config.get("clevel", 5), min(chunk, _BLOSC_BLOCK)
    elif config["id"] != "zstd":
        return _OTHER_TABLES.get(config["id"], 0)
    return min(next(size for top, size in _ZSTD_TABLES if level <= top), 32 * chunk)
