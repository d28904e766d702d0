"""The codecs that turn bytes into bytes, called through numcodecs with no copy in between."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.dtypes import Array

# These suit any dtype and lose nothing. zarr-python is left to read the others.
BYTE_CODECS = "blosc zstd gzip zlib lz4 bz2 lzma crc32c crc32 adler32 fletcher32".split()
_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
_ZSTD_MAGIC = bytes.fromhex("28b52ffd")
_BLOSC_HEADER = struct.Struct("<4xI4xI")  # the decoded and the encoded size
_BLOSC_BLOCK = 2**21
_ZSTD_TABLES = (3, 2**20), (6, 2**22), (9, 2**24), (19, 84 * 2**20), (22, 660 * 2**20)  # by level
_OTHER_TABLES = {"bz2": 2**23, "lzma": 100 * 2**20}


def numcodecs_config(codec: Mapping[str, Any]) -> dict[str, Any]:
    """A codec as it stands in v2 or v3 metadata, in numcodecs' terms."""
    if "id" in codec:
        return dict(codec)
    config = {**codec.get("configuration", {}), "id": codec["name"].removeprefix("numcodecs.")}
    if codec["name"] == "blosc":
        config.pop("typesize", None)  # numcodecs takes it from the array
        config["shuffle"] = _SHUFFLES[config["shuffle"]]
    return config


@dataclass(frozen=True)
class Codecs:
    configs: Sequence[Mapping[str, Any]]

    @cached_property
    def _codecs(self) -> list[Any]:
        import numcodecs

        return [numcodecs.get_codec(dict(config)) for config in self.configs]

    def encode(self, data: Any, first: int = 0) -> Any:
        """`data`, a contiguous array, through the codecs from `first` on."""
        for codec in self._codecs[first:]:
            data = codec.encode(data)
        return data

    def decode(self, data: Any, chunk: Array) -> None:
        """Fill the contiguous array `chunk`. Data of any other size is an error."""
        target = chunk.reshape(-1).view(np.uint8)
        for codec in reversed(self._codecs):
            stated = (
                _STATED_SIZES[codec.codec_id](data) if codec.codec_id in _STATED_SIZES else None
            )
            if stated == len(target) and codec is self._codecs[0]:
                codec.decode(data, target)  # given less, it would fill a part and not say so
                return
            data = codec.decode(data)
        data = np.frombuffer(data, np.uint8)
        if len(data) != len(target):
            raise ValueError(f"it holds {len(data):,} bytes, where a chunk has {len(target):,}")
        np.copyto(target, data)


def _zstd_size(data: Any) -> int | None:
    """The decoded size that the first frame states, if it does (RFC 8878, section 3.1.1.1)."""
    header = bytes(data[:18])
    if len(header) < 18 or header[:4] != _ZSTD_MAGIC or header[4] < 0x80:
        return None  # frames under 64 kB too
    flags = header[4]
    start = 5 + (not flags & 0x20) + (0, 1, 2, 4)[flags & 3]
    return int.from_bytes(header[start : start + (1 << (flags >> 6))], "little")


def _blosc_size(data: Any) -> int:
    """Blosc trusts its header, and would read past the end of a torn file."""
    decoded, encoded = _BLOSC_HEADER.unpack_from(data)
    if encoded > len(data):
        raise ValueError(f"it is cut short: {len(data):,} bytes of {encoded:,}")
    return int(decoded)


_STATED_SIZES = {"blosc": _blosc_size, "zstd": _zstd_size}


def encoder_bytes(config: Mapping[str, Any], chunk: int) -> int:
    """At most what one thread's encoder keeps in tables, for a chunk of so many bytes."""
    level = config.get("level") or 0
    if config["id"] == "blosc" and config.get("cname") == "zstd":
        level, chunk = 2 * config.get("clevel", 5), min(chunk, _BLOSC_BLOCK)
    elif config["id"] != "zstd":
        return _OTHER_TABLES.get(config["id"], 0)
    return min(next(size for top, size in _ZSTD_TABLES if level <= top), 32 * chunk)
