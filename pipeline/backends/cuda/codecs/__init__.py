"""The GPU's codecs for batches of chunks. Only compressed bytes cross the bus with them.

This module says which codecs there are, and needs no CuPy, so that the planner can ask.
"""

from importlib import resources

from pipeline.storage.codecs import Compressor

NVCOMP_BATCHES = 12  # the most that it encodes at once
NVCOMP_LONGEST_STREAM, NVCOMP_ALIGNMENT = 2**24, 4  # bytes


def algorithm(compressor: Compressor) -> str | None:
    """The encoder that can stand in for this one, inside Blosc or not: "lz4", "zstd" or None."""
    config = compressor or {}
    if config.get("id") == "blosc" and config.get("clevel") != 0:
        return {"lz4": "lz4", "zstd": "zstd"}.get(config.get("cname", "lz4"))
    return "zstd" if config.get("id") == "zstd" and not config.get("checksum") else None


def can_decode(compressor: Compressor) -> bool:
    """The CPU decodes zstd, because nvCOMP leaves undefined what a damaged frame does."""
    return algorithm(compressor) == "lz4" or (compressor or {}).get("cname") == "lz4hc"


def can_unshuffle(compressor: Compressor) -> bool:
    """Whether the CPU can decode only the streams of a Blosc chunk, and leave the rest to a GPU."""
    config = compressor or {}
    return (
        config.get("id") == "blosc" and config.get("cname") == "zstd" and config.get("shuffle") != 0
    )


def can_encode(compressor: Compressor, has_nvcomp: bool) -> bool:
    return algorithm(compressor) == "lz4" or (algorithm(compressor) == "zstd" and has_nvcomp)


def source(file: str) -> str:
    """The CUDA code of one of the files here."""
    folder = resources.files(__package__)
    return "".join((folder / name).read_text(encoding="utf-8") for name in ("types.cuh", file))
