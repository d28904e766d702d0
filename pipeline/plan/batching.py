"""How much one thread reads or writes at a time."""

import math

from pipeline.core.geometry import Shape, ceil_div, grown
from pipeline.graph import Node, origin
from pipeline.plan.memory import GPU_CODEC_BUFFERS
from pipeline.plan.passes import Pass
from pipeline.storage.batches import MOST_CHUNKS

# In bytes. Each batch costs some milliseconds of Python, which no other thread can overlap, so the
# faster the codecs are, the larger it must be.
_CPU_BATCH, _GPU_BATCH, _MEMORY_BATCH, _GPU_CODEC_BATCH = 2**23, 2**24, 2**24, 2**27
_MOST_PINNED = 2**31  # for all the threads of a worker


def for_gpu_codecs(pass_: Pass, threads: int) -> int:
    """The bytes of a batch. Each thread gets at least two, unless that would make them tiny."""
    resources, size = pass_.resources, pass_.volume * pass_.dtype.itemsize
    share = max(size // (2 * resources.workers * min(threads, resources.threads)), _GPU_BATCH)
    on_host = min(resources.memory // 4, _MOST_PINNED) // threads
    on_device = resources.device_memory // (3 * GPU_CODEC_BUFFERS * threads)
    return min(_GPU_CODEC_BATCH, share, on_host, on_device)


def read_batch(pass_: Pass, source: Node, within: Shape, size: int | None) -> Shape:
    """`size` is that of a batch for a GPU's codecs, if the pass uses those."""
    reader, itemsize = origin(source).reader, source.spec.dtype.itemsize
    if reader is None:
        return _of_memory(pass_, within, itemsize)
    files = reader.batched_files
    size = size if size and files else _for_cpu_codecs(pass_)
    return _of_chunks(
        reader.chunks, files.unit if files else reader.chunks, within, size // itemsize
    )


def write_batch(pass_: Pass, within: Shape, size: int | None) -> Shape:
    target, itemsize = pass_.target, pass_.dtype.itemsize
    if target is None:
        return _of_memory(pass_, within, itemsize)
    size = size or _for_cpu_codecs(pass_)
    return _of_chunks(target.chunks, target.unit, within, size // itemsize)


def _for_cpu_codecs(pass_: Pass) -> int:
    return _affordable(pass_, _GPU_BATCH if pass_.resources.device == "gpu" else _CPU_BATCH)


def _affordable(pass_: Pass, size: int) -> int:
    resources = pass_.resources
    if resources.device == "gpu":  # each thread has a buffer of this size there
        size = min(size, resources.device_memory // (8 * resources.threads))
    return min(size, resources.memory // (16 * resources.threads))


def _of_memory(pass_: Pass, within: Shape, itemsize: int) -> Shape:
    return grown((1,) * len(within), within, _affordable(pass_, _MEMORY_BATCH) // itemsize)


def _of_chunks(chunk: Shape, file: Shape, within: Shape, pixels: int) -> Shape:
    """Whole chunks, of about so many pixels together. They fill one shard before the next."""
    most = min(pixels // math.prod(chunk), MOST_CHUNKS)
    counts = tuple(max(count, 1) for count in map(ceil_div, within, chunk))
    in_file = tuple(map(min, map(ceil_div, file, chunk), counts))
    if (batch := grown((1,) * len(chunk), in_file, most)) == in_file:
        batch = grown(in_file, counts, most)
    return tuple(count * length for count, length in zip(batch, chunk, strict=True))
