"""Keep a GPU's chunks within 5% of the size that the level which was asked for would give.

The GPU's encoders have no levels, and how well they do depends on the pixels. So the blocks of a
batch are grouped by how far the GPU shrank them, the CPU encodes a sample of each group, and each
chunk's size on the CPU is estimated from those. Nothing carries over between batches, so a task
that runs twice makes the same choices.
"""

import math

import numpy as np

from pipeline.core.geometry import ceil_div
from pipeline.storage import cpu_codecs
from pipeline.storage.batches import Bytes, Mask, packed
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.frames import Frame
from pipeline.util.native import Integers

_MOST_EXCESS = 1.04  # which leaves 1% for the error of the estimate
# The ratio of the largest to the smallest encoded block in a group. LZ4 has no entropy coding and
# searches alike at all levels, so the GPU's result follows the CPU's more closely.
_GROUP_WIDTHS = {"lz4": 1.3, "zstd": 1.08}
_SAMPLE_BYTES = 2**17  # of each group, or one block if that is more
_MOST_SHRINKING = 16


def is_ordinary(totals: Integers, size: int) -> Mask:
    """Which chunks are worth checking. The CPU is quick with those that shrink a lot or not at all.

    Blosc has another frame for the latter, and no sample predicts the size of the former.
    """
    return np.asarray((totals < size) & (totals * _MOST_SHRINKING >= size))


class Check:
    """Made from the lengths of the streams, with a row for each chunk.

    The blocks that it needs as samples start at `offsets` in the `chunks`.
    """

    def __init__(self, frame: Frame, lengths: Integers, algorithm: str) -> None:
        self._frame, self._encoded = frame, frame.block_totals(lengths)
        full = self._encoded[:, : frame.size // frame.block]
        order = np.argsort(full, axis=None, kind="stable")
        sizes = full.ravel()[order]
        groups = np.log(sizes[-1] / sizes) // math.log(_GROUP_WIDTHS[algorithm])
        ends = np.flatnonzero(np.diff(groups, append=-1)) + 1
        members, self._group_ends = np.diff(ends, prepend=0), sizes[ends - 1]
        # A group's samples are spread evenly over its members.
        counts = np.minimum(members, ceil_div(_SAMPLE_BYTES, frame.block))
        self._firsts, group = packed(counts), np.repeat(np.arange(len(ends)), counts)
        shares = (np.arange(len(group)) - self._firsts[group] + 0.5) / counts[group]
        chosen = (ends - members)[group] + (shares * members[group]).astype(np.int64)
        self._by_gpu = np.add.reduceat(sizes[chosen], self._firsts)
        self.chunks, blocks = np.divmod(order[chosen], full.shape[1])
        self.offsets = blocks * frame.block

    def passes(self, files: ChunkFiles, samples: Bytes) -> Mask:
        """Which chunks are small enough, given the pixels of the samples."""
        frame, block = self._frame, (self._frame.block // files.dtype.itemsize,)
        assert files.codecs
        codec = cpu_codecs.for_cpu(files.codecs, block, files.dtype)
        by_cpu = codec.encode(samples, np.ones(len(samples), bool)).lengths - frame.header_bytes
        gains = np.add.reduceat(by_cpu, self._firsts) / self._by_gpu
        as_if_full = self._encoded.astype(float)
        as_if_full[:, -1] *= frame.block / (frame.size % frame.block or frame.block)
        estimates = self._encoded * gains[np.searchsorted(self._group_ends[:-1], as_if_full)]
        return np.asarray(self._encoded.sum(1) <= _MOST_EXCESS * estimates.sum(1))
