"""What a setting takes on one worker: a plain sum of the arrays that can be alive at once."""

import functools
import math
from typing import NamedTuple

from pipeline.core.chain import Chain
from pipeline.core.geometry import Shape, ceil_div
from pipeline.core.primitives import Correlation, Window
from pipeline.plan.model import Problem, Setting, sweep_order

PARTS_IN_FLIGHT = 2  # of a lane: one is written while the next is filtered
_LEAST_SCRATCH = 2**16  # bytes of a thread
_HEAP_SLACK = 1.5  # for the gaps that a thread's freed scratch leaves
_ZARR_COPIES = 8  # of a piece
_NVCOMP_ARRAYS = 8  # of a part: by chunk, encoded, and nvCOMP's scratch


class Memory(NamedTuple):
    host: int
    device: int


def projected(problem: Problem, setting: Setting) -> Memory:
    chain, lanes = problem.chain, setting.lanes
    source, result = chain.source.itemsize, chain.dtype.itemsize
    tile, part = pixels(chain, setting.tile), pixels(chain, setting.part)
    block = with_halo(chain, setting.tile) * source

    # Tiles with their halos, and the blocks that `map_overlap` is still to join to them.
    blocks, waiting = lanes * block, 0
    if setting.route == "overlap" and math.prod(setting.window) > 1:
        count = lanes if problem.by_dask else waiting_blocks(problem, setting)
        # A block holds the halo only along an axis where it lies at the window's border.
        lengths = zip(setting.tile, chain.halo, setting.window, chain.shape, strict=True)
        read = math.prod(t + (t < n) * h * 2 / max(tiles, 1) for t, h, tiles, n in lengths)
        waiting = round(count * read * source)
    results = lanes * min(PARTS_IN_FLIGHT * part, tile) * result
    if problem.write_chunk and problem.write_unit != problem.write_chunk:
        beside = lanes * 16 * (tile + math.prod(problem.write_unit or ()))  # shards' indices
        beside //= math.prod(problem.write_chunk)
    else:
        beside = 0 if problem.write_chunk else lanes * tile * result

    # A codec works on whole chunks, even those that stick out of the image.
    decoding = 3 * math.prod(problem.read_chunk or (0,)) * source  # as stored, decoded, spare
    encoding = 2 * math.prod(problem.write_chunk or (0,)) * result  # gathered, encoded
    if problem.makes_copies:  # on threads of its own, which keep their scratch too
        beside += setting.threads * _ZARR_COPIES * math.prod(setting.read_piece) * source
    beside += setting.threads * problem.encoder_bytes
    coding = max(decoding, encoding, _LEAST_SCRATCH)

    if problem.resources.device == "cpu":
        grain = scratch(problem, setting.grain) + pixels(chain, setting.grain) * result
        helpers = round(setting.threads * max(coding, grain) * _HEAP_SLACK)
        return Memory(blocks + waiting + results + beside + helpers, 0)

    staging = setting.threads * max(
        pixels(chain, setting.read_piece) * source, pixels(chain, setting.write_piece) * result
    )
    host = beside + staging + round(setting.threads * coding * _HEAP_SLACK)
    device = blocks + results + staging + lanes * scratch(problem, setting.part)
    if problem.by_dask or problem.read_chunk is None:
        host += blocks + waiting
    elif waiting:
        device += waiting + blocks  # Dask joins CuPy blocks one axis at a time
        host += (block - tile * source) * lanes * (sharers(problem, setting) > 1)
    if setting.nvcomp:
        device += lanes * _NVCOMP_ARRAYS * part * result
    return Memory(host, device)


def pixels(chain: Chain, shape: Shape) -> int:
    return max(1, math.prod(map(min, shape, chain.shape)))


def with_halo(chain: Chain, shape: Shape) -> int:
    lengths = (
        own + 2 * halo if wraps and own < length else min(own + 2 * halo, length)
        for own, halo, length, wraps in zip(
            shape, chain.halo, chain.shape, chain.periodic, strict=True
        )
    )
    return max(1, math.prod(lengths))


@functools.lru_cache(maxsize=4)
def scratch_per_pixel(chain: Chain) -> int:
    """The pixels, a pass's input and its result, and what the hungriest primitive adds."""
    arrays = (
        3
        + (len(chain.stages) > 1)
        + max((primitive.scratch for primitive in chain.primitives), default=0)
    )
    arrays += chain.stages[-1].holes is not None
    return arrays * max(stage.work.itemsize for stage in chain.stages)


def scratch(problem: Problem, shape: Shape) -> int:
    """Some primitives pad their input, which counts where a window is longer than an axis."""
    chain, on_cpu = problem.chain, problem.resources.device == "cpu"
    sizes = [with_halo(chain, shape)]
    for primitive in chain.primitives:
        if (
            primitive.by_fft
            if isinstance(primitive, Correlation)
            else on_cpu and isinstance(primitive, Window)
        ):
            lengths = enumerate(map(min, shape, chain.shape))
            sizes.append(math.prod(own + 2 * primitive.reach.get(axis, 0) for axis, own in lengths))
    return scratch_per_pixel(chain) * max(sizes)


def sharers(problem: Problem, setting: Setting) -> int:
    """The workers that one window is spread over."""
    return 1 if setting.private else problem.resources.workers


def front(window: Shape) -> int:
    """How far ahead of a tile, in the sweep of a window, its last neighbour lies."""
    ahead, stride = 0, 1
    for axis in reversed(sweep_order(window)):
        ahead += stride * (window[axis] > 1)
        stride *= window[axis]
    return ahead


def waiting_blocks(problem: Problem, setting: Setting) -> int:
    """A block is kept from its first neighbour's start to its last neighbour's end."""
    window, lanes, workers = setting.window, setting.lanes, sharers(problem, setting)
    in_work = 2 * lanes * workers  # tiles do not end in the order in which they began
    alive = min(2 * front(window), math.prod(window)) + in_work
    return ceil_div(min(alive, math.prod(window) + lanes * workers), workers)
