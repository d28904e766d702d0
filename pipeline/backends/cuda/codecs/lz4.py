"""LZ4 on a GPU, for many streams at once. The streams are given by addresses on the device."""

from pipeline.backends.cuda.codecs.launching import launch
from pipeline.backends.cuda.transfer import Lane
from pipeline.core.dtypes import Array
from pipeline.storage.batches import packed
from pipeline.util.native import Integers

_WARP, _LONGEST_STREAM = 32, 2**23 - 1  # as in lz4.cu


def decode(lane: Lane, *streams: Integers) -> Integers:
    """Queue the decoding of streams, each with its source, length, target and size.

    Once the lane settles, the result has the size of each stream that was sound, and else -1.
    """
    return _launch("lz4_decode", lane, *streams)


def takes(sizes: Integers) -> bool:
    return bool(sizes.max() <= _LONGEST_STREAM)


def encode(lane: Lane, sources: Integers, sizes: Integers) -> tuple[Array, Integers, Integers]:
    """Return a buffer, and each stream's place and length in it. One that would grow has -1."""
    room, places = lane.on_device("streams", int(sizes.sum())), packed(sizes)
    lengths = _launch("lz4_encode", lane, sources, sizes, room.data.ptr + places, sizes)
    lane.settle()
    return room, places, lengths.copy()


def _launch(name: str, lane: Lane, *columns: Integers) -> Integers:
    streams = lane.table("streams", *columns)
    launch("lz4.cu", name, len(streams), _WARP, streams.ctypes.data)
    return streams[:, -1]
