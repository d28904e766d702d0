"""Stages, a layout and a budget in; tiles and projected memory, or a refusal, out. Nothing runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from pipeline.dtypes import DType
from pipeline.errors import TooLargeError
from pipeline.geometry import Grid, Shape, ceil_div, cut, merge_thin, round_up
from pipeline.stages import Stage
from pipeline.text import plural, shape_text, size_text

# A 3-D tile costs Dask some 30 tasks, so small tiles starve the workers. Beyond the upper figure
# there is nothing left to gain.
_SMALLEST_TILE = 2**21  # pixels
_LARGEST_TILE = 2**26
_CODEC_COPIES = 6  # of a chunk, measured while zarr-python pads, compares and encodes one


@dataclass(frozen=True)
class Resources:
    """What a job may use. The figures are those of the smallest worker."""

    device: Literal["cpu", "gpu"]
    description: str  # the device's name, or why it is not a GPU
    workers: int
    threads: int
    memory: int
    device_memory: int | None = None


@dataclass(frozen=True, repr=False)
class Plan:
    """How a job will run. Print it, or read `shape`, `dtype`, `axes`, `halo`, `tile`, `tiles`,
    `memory`, `device` and `notes`.
    """

    shape: Shape
    dtype: DType
    axes: str
    halo: Shape  # of the whole chain, for each axis
    memory: int  # host bytes that the tiles in work take on one worker
    notes: tuple[str, ...]
    _steps: tuple[str, ...]
    _stages: tuple[Stage, ...]
    _grid: Grid
    _resources: Resources
    _lanes: int  # tiles that a worker filters at once
    _device_memory: int

    @property
    def device(self) -> Literal["cpu", "gpu"]:
        return self._resources.device

    @property
    def tile(self) -> Shape:
        """The first tile's shape. The last along an axis can be shorter or longer."""
        return tuple(lengths[0] for lengths in self._grid.lengths)

    @property
    def tiles(self) -> int:
        return self._grid.size

    def __repr__(self) -> str:
        overlaps = f", in {len(self._stages)} overlaps" if len(self._stages) > 1 else ""
        on_gpu = f", {size_text(self._device_memory)} on its GPU" if self.device == "gpu" else ""
        rows = [
            ("result", f"{shape_text(self.shape)} {self.dtype}, axes {self.axes}"),
            ("steps", " ".join(self._steps) or "none"),
            ("device", f"{self.device}: {self._resources.description}"),
            ("halo", shape_text(self.halo) + overlaps),
            ("tiles", f"{self.tiles:,} of {shape_text(self.tile)}"),
            (
                "memory",
                f"{size_text(self.memory)} a worker{on_gpu}, {plural(self._lanes, 'tile')} at once",
            ),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{name:<10} {text}" for name, text in rows)


def make_plan(
    *,
    shape: Shape,
    source_dtype: DType,
    axes: str,
    steps: Sequence[str],
    stages: tuple[Stage, ...],
    resources: Resources,
    read_unit: Shape | None = None,
    write_unit: Shape | None = None,
    write_chunk: Shape | None = None,
    tile: Shape | None = None,
    blocks: Grid | None = None,
    notes: Sequence[str] = (),
) -> Plan:
    """Tiles are whole multiples of `write_unit`, so that each file has one writer.

    They follow `tile` if there is one, else the input's own `blocks`, else the planner's choice.
    """
    ndim = len(shape)
    halo = tuple(max(stage.halo(axis) for stage in stages) for axis in range(ndim))
    unit = write_unit or (1,) * ndim

    def grid_of(tile: Shape) -> Grid:
        return Grid(
            tuple(merge_thin(cut(*pair), h) for *pair, h in zip(shape, tile, halo, strict=True))
        )

    def cost(grid_tile: Shape) -> tuple[int, int]:
        host, device = _tile_memory(grid_tile, shape, halo, source_dtype, stages, resources.device)
        # A codec works on whole chunks, even those that stick out of the image.
        for chunk, dtype in ((read_unit, source_dtype), (write_chunk, stages[-1].dtype)):
            if chunk is not None:
                overhang = math.prod(chunk) - math.prod(map(min, chunk, shape))
                host += _CODEC_COPIES * overhang * dtype.itemsize
        return host, device

    def lanes_for(tile: Shape) -> int:
        host, device = cost(tile)
        return min(
            resources.memory // host,
            (resources.device_memory or device) // device if device else resources.threads,
            resources.threads,
        )

    if tile is not None:
        whole_units = tuple(map(round_up, tile, unit))
        if any(a != b and a < n for a, b, n in zip(tile, whole_units, shape, strict=True)):
            notes = (*notes, f"Tiles are rounded up to whole files of {shape_text(unit)}.")
        grid = grid_of(whole_units)
    elif blocks is not None:
        grid = Grid(tuple(map(merge_thin, blocks.lengths, halo)))
    else:
        grid = grid_of(_choose_tile(shape, halo, unit, read_unit or unit, resources, lanes_for))

    host, device = cost(grid.largest)
    lanes = min(lanes_for(grid.largest), grid.size)
    if lanes < 1:
        need, have, kind = (host, resources.memory, "memory")
        if host <= resources.memory:
            need, have, kind = (device, resources.device_memory or 0, "GPU memory")
        raise TooLargeError(
            f"A tile of {shape_text(grid.largest)} with a halo of {shape_text(halo)} needs "
            f"{size_text(need)} of {kind}, but a worker may use {size_text(have)}. "
            "Use a smaller window, tile, chunks or shards, or allow more memory."
        )
    return Plan(
        shape=shape,
        dtype=stages[-1].dtype,
        axes=axes,
        halo=tuple(sum(stage.halo(axis) for stage in stages) for axis in range(ndim)),
        memory=lanes * host,
        notes=tuple(notes),
        _steps=tuple(steps),
        _stages=stages,
        _grid=grid,
        _resources=resources,
        _lanes=lanes,
        _device_memory=lanes * device,
    )


def _tile_memory(
    tile: Shape, shape: Shape, halo: Shape, source: DType, stages: Sequence[Stage], device: str
) -> tuple[int, int]:
    """Bytes on the host and on the GPU while one tile is in work."""
    inner = max(1, math.prod(tile))
    outer = max(
        1, math.prod(t + 2 * h * (t < n) for t, h, n in zip(tile, halo, shape, strict=True))
    )
    read = (source if len(stages) == 1 else stages[0].work).itemsize
    result = stages[-1].dtype.itemsize
    host = (inner + outer) * read + 2 * inner * result  # as read, with its halo, filtered, encoded
    arrays = 3 + max((op.scratch for stage in stages for op in stage.ops), default=0)
    scratch = arrays * outer * stages[0].work.itemsize  # 3: the block, a pass's input and result
    if device == "cpu":
        return host + scratch, 0
    return host, scratch + inner * result


def _choose_tile(
    shape: Shape,
    halo: Shape,
    unit: Shape,
    read_unit: Shape,
    resources: Resources,
    lanes_for: Callable[[Shape], int],
) -> Shape:
    """Start from the smallest tile that is allowed, and double it while that pays."""

    def longest(tile: Sequence[int]) -> Shape:
        """A last piece that is thinner than the halo joins the one before it."""
        return tuple(
            min(n, t + (n % t if n % t < h else 0))
            for t, h, n in zip(tile, halo, shape, strict=True)
        )

    def fits(tile: Sequence[int]) -> bool:
        return lanes_for(longest(tile)) >= resources.threads

    def can_grow(tile: Sequence[int]) -> list[int]:
        return [axis for axis, length in enumerate(shape) if tile[axis] < length]

    tile = [round_up(max(h, 1), u) for h, u in zip(halo, unit, strict=True)]
    # Cover whole input chunks if there is room, so that each is decoded once.
    covering = [round_up(max(t, r), u) for t, r, u in zip(tile, read_unit, unit, strict=True)]
    if lanes_for(longest(covering)) >= min(resources.threads, lanes_for(longest(tile))):
        tile = covering

    lanes = resources.workers * resources.threads
    while axes := can_grow(tile):
        # First where the halo adds most, then the last axes, which are contiguous.
        axis = max(axes, key=lambda a: (halo[a] / tile[a] * (1 + a / len(shape)), a))
        grown = [2 * length if a == axis else length for a, length in enumerate(tile)]
        pixels = math.prod(longest(grown))
        count = math.prod(map(ceil_div, shape, grown))
        thin = halo[axis] * 2 > tile[axis]
        enough = pixels > _LARGEST_TILE or (pixels > _SMALLEST_TILE and count < 2 * lanes)
        if not fits(grown) or (enough and not thin):
            break
        tile = grown
    return tuple(tile)
