"""What a setting takes on one worker: a plain sum of the arrays that can be alive at once."""

import math
from typing import NamedTuple

from pipeline.backends.cuda.codecs import NVCOMP_BATCHES, algorithm, can_unshuffle
from pipeline.core.geometry import Shape, ceil_div, size_of
from pipeline.graph import origin
from pipeline.plan.codecs import compressor_of
from pipeline.plan.model import Setting, window_order
from pipeline.plan.passes import Pass
from pipeline.util.heap import LARGEST_REUSED

_LEAST_SCRATCH = 2**16  # bytes of a thread
_HEAP_SLACK = 1.5  # for the gaps that a thread's freed scratch leaves
_ARRAYS_IN_A_GAP = 4
_ZARR_COPIES, _REQUEST_COPIES = 8, 4  # that zarr-python and a remote store make of what they read
GPU_CODEC_BUFFERS = 4  # of a batch's size, for each thread: rows, planes, streams and frames
# nvCOMP works in a gigabyte on an H100, and in more on a larger GPU. Each byte to encode adds some.
_NVCOMP_BYTES, _NVCOMP_PER_BYTE = 1.5e9, 1.7


class Memory(NamedTuple):
    host: int
    device: int


def projected(pass_: Pass, setting: Setting) -> Memory:
    at_once, target, result = setting.tiles_at_once, pass_.target, pass_.dtype.itemsize
    tile, sub_tile = pass_.pixels(setting.tile), pass_.pixels(setting.sub_tile)
    block = pass_.input_bytes(setting.tile)

    # Tiles with their halos, and the blocks that `map_overlap` is still to join to them.
    blocks, waiting = at_once * block, 0
    if setting.route == "overlap" and math.prod(setting.window) > 1:
        count = at_once if pass_.by_dask else _waiting_blocks(pass_, setting)
        # A block holds the halo only along an axis where it lies at the window's border.
        lengths = zip(setting.tile, pass_.halo, setting.window, pass_.shape, strict=True)
        read = math.prod(t + (t < n) * h * 2 / tiles for t, h, tiles, n in lengths)
        waiting = round(count * read * pass_.input_bytes_per_pixel)
    results = at_once * min(setting.sub_tiles_at_once * sub_tile, tile) * result
    results += at_once * sum(pass_.level_bytes(setting.tile, n + 1) for n in range(setting.levels))
    beside = 0 if target or pass_.reduction else at_once * tile * result
    if target and target.unit != target.chunks:  # the shards' indices
        beside = at_once * 16 * (tile + math.prod(target.unit)) // math.prod(target.chunks)
    beside += pass_.resources.reserved

    if pass_.staged and (
        pass_.by_dask or not pass_.resources.is_local
    ):  # arrays come with the task
        given = ((n, box) for n, box in pass_.streamed(setting.tile) if not origin(n).reader)
        beside += at_once * sum(size_of(box) * node.spec.dtype.itemsize for node, box in given)

    # A codec works on whole chunks, even those that stick out of the image. A thread on a CPU holds
    # a batch as stored and as rows. On a GPU the rows are in the thread's staging buffer.
    on_cpu = pass_.resources.device == "cpu"
    batch, coding = pass_.pixels(setting.write_batch) * result, _LEAST_SCRATCH
    for node, own in zip(pass_.root.sources, setting.read_batches, strict=True):
        if pass_.staged and node not in dict(pass_.held(setting.tile)):
            continue
        reader, itemsize = origin(node).reader, node.spec.dtype.itemsize
        size = math.prod(map(min, own, node.spec.shape)) * itemsize
        if reader:
            chunk = math.prod(reader.chunks) * itemsize
            copies = _REQUEST_COPIES if reader.batched_files else _ZARR_COPIES
            beside += setting.threads * copies * size * reader.makes_copies
            size = math.prod(own) * itemsize if reader.batched_files else size
            coding = max(coding, 3 * chunk, (1 + on_cpu) * size * bool(reader.batched_files))
        batch = max(batch, size)
    if target:
        written = math.prod(setting.write_batch) * result
        copies = 1 + on_cpu + target.encoder_copies
        batch, coding = max(batch, written), max(coding, copies * written)
        beside += setting.threads * target.encoder_bytes

    if on_cpu:
        scratch = pass_.scratch_bytes(setting.cpu_block) + pass_.pixels(setting.cpu_block) * result
        computing = min(
            setting.threads, at_once * ceil_div(sub_tile, pass_.pixels(setting.cpu_block))
        )
        # A large array is returned to the system as soon as it is freed, so it leaves no gap.
        slack = min(scratch * (_HEAP_SLACK - 1), _ARRAYS_IN_A_GAP * LARGEST_REUSED)
        helpers = round(computing * max(coding * _HEAP_SLACK, scratch + slack))
        helpers += round((setting.threads - computing) * coding * _HEAP_SLACK)
        if waiting and block <= LARGEST_REUSED:  # Dask joins it in the heap of any task's thread
            blocks += min(setting.threads + 1, math.prod(setting.window)) * block
        return Memory(blocks + waiting + results + beside + helpers, 0)

    staging = setting.threads * batch
    host = beside + staging + round(setting.threads * coding * _HEAP_SLACK)
    device = blocks + results + staging + at_once * pass_.scratch_bytes(setting.sub_tile)
    if not keeps_blocks_on_gpu(pass_):
        host += blocks + waiting
    elif waiting:
        device += waiting + blocks  # Dask joins CuPy blocks one axis at a time
        faces = max(block - round(tile * pass_.input_bytes_per_pixel), 0)
        host += faces * at_once * (pass_.resources.workers > 1)
    if setting.has_gpu_codecs:
        device += (GPU_CODEC_BUFFERS - 1) * staging
    elif any(can_unshuffle(compressor_of(node)) for node in pass_.root.sources):
        device += staging
    if target and setting.gpu_encodes and algorithm(target.compressor) == "zstd":
        device += round(_NVCOMP_BYTES + _NVCOMP_PER_BYTE * NVCOMP_BATCHES * written)
    return Memory(host, device)


def keeps_blocks_on_gpu(pass_: Pass) -> bool:
    """Whether the blocks that `map_overlap` joins are read straight to a GPU."""
    return pass_.read_chunk is not None and not pass_.by_dask


def lookahead(window: Shape) -> int:
    """How many tiles after a tile its last neighbour comes."""
    ahead, stride = 0, 1
    for axis in reversed(window_order(window)):
        ahead += stride * (window[axis] > 1)
        stride *= window[axis]
    return ahead


def _waiting_blocks(pass_: Pass, setting: Setting) -> int:
    """A block is kept from its first neighbour's start to its last neighbour's end."""
    window, workers = setting.window, pass_.resources.workers
    running = setting.tiles_at_once * workers  # they do not end in the order in which they began
    alive = min(2 * lookahead(window), math.prod(window)) + 2 * running
    return ceil_div(min(alive, math.prod(window) + running), workers)
