"""Whether a pass's chunks are decoded and encoded on the GPU or on the CPU."""

import math
from typing import NamedTuple

from pipeline.backends.cuda import codecs
from pipeline.graph import Node, origin
from pipeline.plan.passes import Pass
from pipeline.storage.codecs import Compressor

_LEAST_BYTES = 2**27  # of an image; a smaller one is done before the kernels are compiled
_LEAST_THREADS = 12
_BLOSC_STREAM = 2**17  # bytes, at the usual levels
_LARGEST_ZSTD_CHUNK = 2**24


class _Rates(NamedTuple):
    """In bytes of pixels a second."""

    core: float
    stream: float  # on a GPU, which needs many streams at once to reach its `peak`
    peak: float


_LZ4_DECODING, _LZ4_ENCODING = _Rates(1e9, 25e6, 130e9), _Rates(0.5e9, 25e6, 45e9)
_ZSTD_ENCODING = _Rates(0.17e9, 10e6, 8e9)


def compressor_of(source: Node) -> Compressor:
    files = (reader := origin(source).reader) and reader.batched_files
    return files.compressor if files else None


def gpu_decodes(pass_: Pass, in_work: int) -> bool:
    """`in_work` is how many bytes the batches of all threads hold together."""
    source = pass_.root.sources[0]
    if not (codecs.can_decode(compressor_of(source)) and pass_.read_chunk) or pass_.by_dask:
        return False
    chunk = math.prod(pass_.read_chunk) * source.spec.dtype.itemsize
    streams = in_work / min(chunk, _BLOSC_STREAM)
    return _gpu_wins(pass_, _LZ4_DECODING, streams, pass_.input_bytes(pass_.shape))


def gpu_encodes(pass_: Pass, in_work: int) -> bool:
    target, itemsize = pass_.target, pass_.dtype.itemsize
    if not (target and codecs.can_encode(target.compressor, pass_.resources.nvcomp)):
        return False
    assert target.compressor
    chunk, is_blosc = math.prod(target.chunks) * itemsize, target.compressor["id"] == "blosc"
    is_lz4 = codecs.algorithm(target.compressor) == "lz4"
    if not is_lz4 and (chunk % 4 or (chunk > _LARGEST_ZSTD_CHUNK and not is_blosc)):
        return False
    streams = in_work / (min(chunk, _BLOSC_STREAM) if is_blosc else chunk)
    rates = _LZ4_ENCODING if is_lz4 else _ZSTD_ENCODING
    return _gpu_wins(pass_, rates, streams, pass_.pixels(pass_.shape) * itemsize)


def _gpu_wins(pass_: Pass, rates: _Rates, streams: float, size: int) -> bool:
    resources = pass_.resources
    is_faster = min(streams * rates.stream, rates.peak) > resources.threads * rates.core
    return resources.device == "gpu" and size >= _LEAST_BYTES and is_faster


def threads(pass_: Pass) -> int:
    """How many work with a GPU's codecs. They sleep meanwhile, so they may outnumber the cores."""
    cores, target = pass_.resources.threads, pass_.target
    if target and codecs.algorithm(target.compressor) == "zstd":
        return cores + codecs.NVCOMP_BATCHES
    return max(cores, _LEAST_THREADS)


def codec_name(compressor: Compressor) -> str:
    """As users write it, such as "blosc-lz4"."""
    config = compressor or {}
    return "-".join(config[key] for key in ("id", "cname") if key in config)
