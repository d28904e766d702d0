"""Keep a GPU's chunks within 5% of the size that the level which was asked for would give.

The GPU's encoders have no levels, and how well they do depends on the pixels. So the blocks of a
batch are grouped by how far the GPU shrank them, the CPU encodes a sample of each group, and each
chunk's size on the CPU is estimated from those. Nothing carries over between batches, so a task
that runs twice makes the same choices.
"""

import numpy as np

from pipeline.core.geometry import ceil_div
from pipeline.storage import cpu_codecs
from pipeline.storage.batches import Bytes, Mask
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.frames import Frame
from pipeline.util.native import Integers

_MOST_EXCESS = 1.04  # which leaves 1% for the error of the estimate
_GROUP_WIDTH = 1.08  # the ratio of the largest to the smallest encoded block in a group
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

    def __init__(self, frame: Frame, lengths: Integers) -> None:
        self._frame, self._encoded = frame, frame.block_totals(lengths)
        full = self._encoded[:, : frame.size // frame.block]
        order = np.argsort(full, axis=None, kind="stable")
        ratios = full.max() / full.ravel()[order]
        groups = np.log(ratios) // np.log(_GROUP_WIDTH)
        lasts = np.flatnonzero(np.diff(groups, append=-1))
        self._group_ends = full.ravel()[order[lasts]]
        each, samples = ceil_div(_SAMPLE_BYTES, frame.block), []
        for members in np.split(order, lasts[:-1] + 1):
            count = min(each, len(members))
            samples.append(members[(2 * np.arange(count) + 1) * len(members) // (2 * count)])
        self._counts = np.array(list(map(len, samples)))
        self.chunks, self._blocks = np.unravel_index(np.concatenate(samples), full.shape)
        self.offsets = self._blocks * frame.block

    def passes(self, files: ChunkFiles, samples: Bytes) -> Mask:
        """Which chunks are small enough, given the pixels of the samples."""
        frame, firsts = self._frame, np.cumsum(self._counts) - self._counts
        assert files.codecs
        codec = cpu_codecs.for_cpu(
            files.codecs, (frame.block // files.dtype.itemsize,), files.dtype
        )
        by_cpu = codec.encode(samples, np.ones(len(samples), bool)).lengths - frame.header_bytes
        by_gpu = np.add.reduceat(self._encoded[self.chunks, self._blocks], firsts)
        gains = np.add.reduceat(by_cpu, firsts) / by_gpu
        shrunk = self._encoded / np.diff([*range(0, frame.size, frame.block), frame.size])
        groups = np.searchsorted(self._group_ends[:-1] / frame.block, shrunk)
        estimates = self._encoded * gains[groups]
        return np.asarray(self._encoded.sum(1) <= _MOST_EXCESS * estimates.sum(1))
