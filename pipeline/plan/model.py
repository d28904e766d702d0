"""What the planner is told, and what it answers."""

import math
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from pipeline.core.chain import Chain
from pipeline.core.dtypes import DType
from pipeline.core.geometry import Grid, Shape
from pipeline.core.primitives import Sweeps
from pipeline.plan.drawing import tile_grid
from pipeline.util import markup
from pipeline.util.text import plural, printable, shape_text, size_text

Route = Literal["overlap", "own-halo"]
RouteChoice = Literal["auto", "overlap", "own-halo"]
ROUTES: tuple[RouteChoice, ...] = get_args(RouteChoice)

_SMALL = 2**28  # bytes
_MOST_NAMED = 4  # steps
FOR_A_WORKER, MOST_AT_ONCE = 4, 32


@dataclass(frozen=True)
class Resources:
    """What a job may use. The figures are those of the smallest worker."""

    device: Literal["cpu", "gpu"]
    description: str  # the device's name, or why it is not a GPU
    names: tuple[str, ...]  # of the workers: addresses, or in one process the numbers of its GPUs
    threads: int
    memory: int
    device_memory: int = 0
    nvcomp: bool = False

    @property
    def workers(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class Problem:
    chain: Chain
    resources: Resources
    read_chunk: Shape | None = None  # None unless the pixels come from a store
    write_chunk: Shape | None = None  # None unless they go to one
    write_unit: Shape | None = None  # what one file of it holds
    plain_zstd: bool = False  # its first codec is one that nvCOMP can stand in for
    by_dask: bool = False  # the input or the result is a Dask array, whose blocks Dask looks after
    encoder_bytes: int = 0  # the tables of one thread's encoder
    makes_copies: bool = False  # the input's reader does, as zarr-python would


class Tiling(NamedTuple):
    usual: Shape
    largest: Shape  # a last tile that is thinner than the halo joins the one before it
    counts: Shape


@dataclass(frozen=True)
class Setting:
    """How the work is cut up, from the largest unit to the smallest."""

    route: Route
    window: Shape  # tiles along each axis that share one graph
    tiling: Tiling  # a tile is a task
    part: Shape  # what of a tile is filtered while the next is read and the last is written
    grain: Shape  # what of a part one CPU thread filters
    read_piece: Shape  # what one thread reads
    write_piece: Shape
    lanes: int  # tiles that a worker has in work at once
    threads: int  # that decode, copy and encode for them, and on a CPU filter
    nvcomp: bool
    private: bool = False  # whether each worker sweeps windows of its own, and so sends no faces

    @property
    def tile(self) -> Shape:
        return self.tiling.largest

    @property
    def order(self) -> Shape:
        """The axes from the slowest to the fastest, in the sweep of a window."""
        return sweep_order(self.window)


def sweep_order(window: Shape) -> Shape:
    """Along the longest axis, so that the fewest blocks wait for their neighbours."""
    return tuple(sorted(range(len(window)), key=lambda axis: -window[axis]))


class LoopPlan(NamedTuple):
    """One `iterate` of a chain. Its rounds go by the first of the two plans that there is."""

    sweeps: Sweeps
    before: "Plan"  # of the steps that lead up to it
    resident: "Plan | None"
    streaming: "Plan | None"

    @property
    def usual(self) -> "Plan":
        plan = self.resident or self.streaming
        assert plan
        return plan

    @staticmethod
    def depth_of(plan: "Plan") -> int:
        one_round = plan._problem.chain.stages[0].sweeps
        assert one_round
        return one_round.n

    def __str__(self) -> str:
        plan, most = self.usual, "" if self.sweeps.tol is None else "up to "
        memory = "GPU memory" if plan.device == "gpu" else "the workers' memory"
        how = f"kept in {memory}" if self.resident else "streamed, since the image does not fit"
        return (
            f"{most}{self.sweeps.n:,}, {self.depth_of(plan):,} at a time with a halo of "
            f"{shape_text(plan.halo)}; {plural(plan.tiles, 'tile')} of {shape_text(plan.tile)}, "
            f"{how}"
        )


@dataclass(frozen=True, repr=False)
class Plan:
    """How a job will run. Print it, or read `shape`, `dtype`, `axes`, `halo`, `tile`, `tiles`,
    `route`, `halo_overhead`, `decodes`, `memory`, `device_memory`, `device` and `notes`.
    """

    shape: Shape
    dtype: DType
    axes: str
    halo: Shape  # of the whole chain, for each axis
    halo_overhead: float  # the pixels in all tiles' halos, as a share of the image's
    decodes: float  # how often an input chunk is decoded, on average; 0 if there is no store
    memory: int  # host bytes that the job takes on one worker
    device_memory: int  # and bytes on its GPU
    notes: tuple[str, ...]
    _steps: tuple[str, ...]
    _grid: Grid
    _problem: Problem
    _setting: Setting
    _legs: tuple[LoopPlan, ...] = ()  # with any, the rest is of the pass that follows them

    @property
    def device(self) -> Literal["cpu", "gpu"]:
        return self._problem.resources.device

    @property
    def route(self) -> Route:
        """Where halos come from: other tiles, through `map_overlap`, or the input."""
        return self._setting.route

    @property
    def tile(self) -> Shape:
        """The first tile's shape. The last along an axis can be shorter or longer."""
        return tuple(lengths[0] for lengths in self._grid.lengths)

    @property
    def tiles(self) -> int:
        return self._grid.size

    @property
    def _name(self) -> str:
        """For tasks, of whose keys Dask shows the words up to the first that is not all letters."""
        names = dict.fromkeys(re.findall(r"^[a-z_]+", "\n".join(self._steps), re.MULTILINE))
        return "-".join(list(names)[:_MOST_NAMED]).replace("_", "-") or "copy"

    def _at_once(self) -> int:
        """How many such jobs may run side by side: they must fit even if all meet on one worker."""
        resources = self._problem.resources
        width = min(FOR_A_WORKER * resources.workers, MOST_AT_ONCE)
        is_small = (
            math.prod(self.shape) * self.dtype.itemsize <= _SMALL
            and not self._legs
            and self.memory * width <= resources.memory
            and self.device_memory * width <= resources.device_memory
        )
        return width if is_small else 1

    def __repr__(self) -> str:
        return "\n".join(f"{name:<10} {printable(text)}" for name, text in self._rows())

    def _repr_html_(self) -> str:
        drawn = self._legs[0].usual if self._legs else self
        return markup.card("Plan", self._rows(), tile_grid(drawn._grid, drawn.halo, self.axes))

    def _rows(self) -> list[tuple[str, str]]:
        setting = self._setting
        route = "own-halo: each tile reads its halo from the input"
        if self.route == "overlap":
            route = f"overlap: map_overlap on {shape_text(setting.window)} tiles at a time"
            route += " on each worker" if setting.private else ""
        on_gpu = f", {size_text(self.device_memory)} on its GPU" if self.device == "gpu" else ""
        at_once = f"{plural(setting.lanes, 'tile')} at once on {plural(setting.threads, 'thread')}"
        tiles = [
            ("tiles", f"{self.tiles:,} of {shape_text(self.tile)}"),
            ("halo", f"{shape_text(self.halo)}, an overhead of {self.halo_overhead:.0%}"),
            ("route", route),
            *([("decodes", f"{self.decodes:.2f} per chunk")] if self.decodes else []),
        ]
        return [
            ("result", f"{shape_text(self.shape)} {self.dtype}, axes {self.axes}"),
            ("steps", " ".join(self._steps) or "none"),
            ("device", f"{self.device}: {self._problem.resources.description}"),
            *(("sweeps", str(leg)) for leg in self._legs),
            *(tiles if self._problem.chain.primitives or not self._legs else ()),
            *([("encoder", "zstd on the GPU, by nvCOMP")] if setting.nvcomp else []),
            ("memory", f"{size_text(self.memory)} a worker{on_gpu}; {at_once}"),
            *(("note", note) for note in self.notes),
        ]
