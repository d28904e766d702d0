"""The GPU's codecs for batches of chunks. Only compressed bytes cross the bus with them.

This module says which codecs there are, and needs no CuPy, so that the planner can ask.
"""

from collections.abc import Mapping
from typing import Any

Compressor = Mapping[str, Any] | None  # as `Codecs.compressor` gives it


def algorithm(compressor: Compressor) -> str | None:
    """The encoder that can stand in for this one, inside Blosc or not: "lz4", "zstd" or None."""
    config = compressor or {}
    if config.get("id") == "blosc" and config.get("clevel") != 0:
        return {"lz4": "lz4", "zstd": "zstd"}.get(config.get("cname", "lz4"))
    return "zstd" if config.get("id") == "zstd" and not config.get("checksum") else None


def can_decode(compressor: Compressor) -> bool:
    """The CPU decodes zstd, because nvCOMP leaves undefined what a damaged frame does."""
    return algorithm(compressor) == "lz4" or (compressor or {}).get("cname") == "lz4hc"


def can_encode(compressor: Compressor, has_nvcomp: bool) -> bool:
    return algorithm(compressor) == "lz4" or (algorithm(compressor) == "zstd" and has_nvcomp)
