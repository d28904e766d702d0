"""Whether a pass's chunks are decoded and encoded on the GPU or on the CPU."""

import math
from typing import NamedTuple

from pipeline.backends.cuda import codecs
from pipeline.graph import Node, origin
from pipeline.plan.passes import Pass
from pipeline.storage.codecs import Compressor

_LEAST_BYTES = 2**27  # of an image; a smaller one is done before the kernels are compiled
_LEAST_THREADS = 8
_BLOSC_STREAM, _DOUBLY_SLOW = 2**17, 2**22  # bytes of a stream, the first at Blosc's usual levels
_CALLS = 0.004  # seconds for the copies and launches of a batch


class _Speed(NamedTuple):
    """Roughly, on a Xeon and an H100. The rates are in bytes of pixels a second."""

    core: float
    gpu: float  # with enough streams at once
    seconds: float  # that the GPU takes for a batch, however few streams of the usual size it has


_LZ4_DECODING, _LZ4_ENCODING = _Speed(1e9, 60e9, 0.006), _Speed(0.6e9, 35e9, 0.012)
_ZSTD_ENCODING = _Speed(0.17e9, 10e9, 0.035)


def compressor_of(source: Node) -> Compressor:
    files = (reader := origin(source).reader) and reader.batched_files
    return files.compressor if files else None


def gpu_decodes(pass_: Pass, in_work: int) -> bool:
    """`in_work` is the bytes in the batches of all threads. About half are on the GPU at a time."""
    source = pass_.root.sources[0]
    reader, itemsize = origin(source).reader, source.spec.dtype.itemsize
    if not (reader and codecs.can_decode(compressor_of(source))) or pass_.by_dask or pass_.staged:
        return False
    stream = min(math.prod(reader.chunks) * itemsize, _BLOSC_STREAM)
    size = pass_.volume * max(itemsize, pass_.dtype.itemsize)
    return _gpu_wins(pass_, _LZ4_DECODING, stream, in_work, size)


def gpu_encodes(pass_: Pass, in_work: int) -> bool:
    target, itemsize = pass_.target, pass_.dtype.itemsize
    if not (target and codecs.can_encode(target.compressor, pass_.resources.nvcomp)):
        return False
    assert target.compressor
    chunk, is_blosc = math.prod(target.chunks) * itemsize, target.compressor["id"] == "blosc"
    is_lz4 = codecs.algorithm(target.compressor) == "lz4"
    stream = min(chunk, _BLOSC_STREAM) if is_blosc else chunk
    if not is_lz4 and (chunk % codecs.NVCOMP_ALIGNMENT or stream > codecs.NVCOMP_LONGEST_STREAM):
        return False
    speed, size = _LZ4_ENCODING if is_lz4 else _ZSTD_ENCODING, pass_.pixels(pass_.shape) * itemsize
    return _gpu_wins(pass_, speed, stream, in_work, size)


def _gpu_wins(pass_: Pass, speed: _Speed, stream: int, in_work: int, size: int) -> bool:
    # A longer stream takes longer, though nvCOMP works on the parts of a large one side by side.
    seconds = speed.seconds * (min(stream / _BLOSC_STREAM, 1) + stream / _DOUBLY_SLOW) + _CALLS
    resources = pass_.resources
    is_faster = min(min(in_work / 2, size) / seconds, speed.gpu) > resources.threads * speed.core
    # In a stream, every core has an image of its own to decode and encode.
    return resources.device == "gpu" and size >= _LEAST_BYTES and is_faster and not resources.stream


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
