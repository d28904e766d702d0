"""What the planner answers: a setting for each pass, and the `Plan` that users see."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from pipeline.core.dtypes import DType
from pipeline.core.geometry import Grid, Shape
from pipeline.core.primitives import Sweeps
from pipeline.graph import Filter, Node
from pipeline.graph.deconvolution import Deconvolve
from pipeline.plan.codecs import codec_name, compressor_of
from pipeline.plan.drawing import tile_grid
from pipeline.plan.passes import Pass, Resources
from pipeline.util import markup
from pipeline.util.text import plural, printable, shape_text, size_text

Route = Literal["overlap", "own-halo"]
RouteChoice = Literal["auto", "overlap", "own-halo"]
ROUTES: tuple[RouteChoice, ...] = get_args(RouteChoice)

_MOST_NAMED = 4  # steps


def task_name(steps: Sequence[str]) -> str:
    """A name for tasks. Dask shows a key's words up to the first that is not all letters."""
    names = dict.fromkeys(re.findall(r"^[a-z_]+", "\n".join(steps), re.MULTILINE))
    return "-".join(list(names)[:_MOST_NAMED]).replace("_", "-") or "copy"


class Tiling(NamedTuple):
    usual: Shape
    largest: Shape  # a last tile that is thinner than the halo joins the one before it
    counts: Shape


@dataclass(frozen=True)
class Setting:
    """How a pass is cut up, from the largest unit to the smallest."""

    route: Route
    window: Shape  # the tiles along each axis that share one graph
    tiling: Tiling  # a tile is one task
    sub_tile: Shape  # is computed while the next is read and the last is written
    cpu_block: Shape  # the part of a sub-tile that one CPU thread computes
    read_batches: tuple[Shape, ...]  # what one thread reads at a time, for each source
    write_batch: Shape
    levels: int  # the smaller pyramid levels that are made from each tile
    tiles_at_once: int  # on one worker
    sub_tiles_at_once: int  # of one tile: the last is computed while the others are written
    threads: int  # that decode, copy and encode for those tiles, and on a CPU compute them
    gpu_decodes: bool
    gpu_encodes: bool

    @property
    def tile(self) -> Shape:
        return self.tiling.largest

    @property
    def has_gpu_codecs(self) -> bool:
        return self.gpu_decodes or self.gpu_encodes

    @property
    def shares_no_halo(self) -> bool:
        """Whether there are several tiles, but none gets its halo from another."""
        return math.prod(self.window) == 1 < math.prod(self.tiling.counts)


def window_order(window: Shape) -> Shape:
    """The axes from the slowest to the fastest, so that the fewest blocks wait for a neighbour."""
    return tuple(sorted(range(len(window)), key=lambda axis: -window[axis]))


@dataclass(frozen=True)
class PassPlan:
    pass_: Pass
    grid: Grid
    setting: Setting
    halo_overhead: float
    decodes: float
    memory: int
    device_memory: int
    inner: tuple["Staged", ...] = ()

    @property
    def has_gpu_codecs(self) -> bool:
        return self.setting.has_gpu_codecs or any(each.plan.has_gpu_codecs for each in self.inner)

    @property
    def reading(self) -> "PassPlan":
        """The pass that reads the main input, which is this one or an inner one."""
        main = self.pass_.root.sources[0].key
        inner = (each.plan for each in self.inner if each.node.sources[0].key == main)
        return next((each.reading for each in inner), self)

    @property
    def tile(self) -> Shape:
        return tuple(lengths[0] for lengths in self.grid.lengths)

    @property
    def sweeps(self) -> int:
        """How many a pass does that is one round of a loop."""
        if isinstance(op := self.pass_.root.op, Deconvolve):
            return op.iterations
        assert isinstance(op, Filter) and op.chain.stages[0].sweeps
        return op.chain.stages[0].sweeps.n


class Staged(NamedTuple):
    """A node that an inner pass builds for each tile. The inner pass's tiles are its pieces."""

    node: Node
    folds: bool  # whether the pieces are slabs of a projection's input, or else of the node itself
    plan: PassPlan


class LoopPlan(NamedTuple):
    """One `iterate` or `deconvolve`. Its tiles stay on the workers, or else are streamed."""

    sweeps: Sweeps
    before: PassPlan | None  # makes its first state. A deconvolution starts from its data instead.
    resident: PassPlan | None
    streaming: PassPlan | None

    @property
    def usual(self) -> PassPlan:
        plan = self.resident or self.streaming
        assert plan
        return plan

    @property
    def first(self) -> PassPlan:
        """The pass that reads what leads up to the loop."""
        return self.before or self.usual

    def __str__(self) -> str:
        plan, most = self.usual, "" if self.sweeps.tol is None else "up to "
        memory = "GPU memory" if plan.pass_.resources.device == "gpu" else "the workers' memory"
        how = f"kept in {memory}" if self.resident else "streamed, since the image does not fit"
        return (
            f"{most}{self.sweeps.n:,}, {plan.sweeps:,} at a time with a halo of "
            f"{shape_text(plan.pass_.halo)}; {plural(plan.grid.size, 'tile')} of "
            f"{shape_text(plan.tile)}, {how}"
        )


@dataclass(frozen=True, repr=False)
class Plan:
    """How a job will run. `Image.plan` returns one, and printing it gives a summary.

    Attributes
    ----------
    notes : tuple of str
        What the user should know before the job runs, such as metadata that the output drops.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> image = pl.open(np.zeros((100, 100), "uint16")).gaussian(sigma=2)
    >>> plan = image.plan(device="cpu", chunks=50, tile=50)
    >>> plan.tiles, plan.tile, plan.halo
    (4, (50, 50), (8, 8))
    """

    notes: tuple[str, ...]
    _steps: tuple[str, ...]
    _main: PassPlan  # the last pass, which gives the result
    _loops: tuple[LoopPlan, ...] = ()
    # The passes that find a statistic or keep an image, by the key of the node that needs it.
    _earlier: Mapping[int, PassPlan] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        """The result's shape."""
        return self._main.pass_.shape

    @property
    def dtype(self) -> DType:
        """The result's dtype."""
        return self._main.pass_.dtype

    @property
    def axes(self) -> str:
        """One letter for each axis of the result."""
        return self._main.pass_.root.spec.axes

    @property
    def halo(self) -> Shape:
        """How far all the steps together look along each axis."""
        return self._main.pass_.halo

    @property
    def halo_overhead(self) -> float:
        """The pixels in all tiles' halos, as a share of the image's."""
        return self._main.halo_overhead

    @property
    def decodes(self) -> float:
        """How often an input chunk is decoded, on average. It is 0 if the input is no store."""
        return self._main.decodes

    @property
    def memory(self) -> int:
        """The most host memory that the job takes on one worker, in bytes."""
        return max(each.memory for each in self._passes)

    @property
    def device_memory(self) -> int:
        """The most memory that the job takes on one GPU, in bytes."""
        return max(each.device_memory for each in self._passes)

    @property
    def device(self) -> Literal["cpu", "gpu"]:
        """The back end that computes the pixels."""
        return self._resources.device

    @property
    def route(self) -> Route:
        """Where halos come from: other tiles, through `map_overlap`, or the input."""
        return self._main.setting.route

    @property
    def tile(self) -> Shape:
        """The first tile's shape. The last along an axis can be shorter or longer."""
        return self._main.tile

    @property
    def tiles(self) -> int:
        """The number of tiles."""
        return self._main.grid.size

    @property
    def _resources(self) -> Resources:
        return self._main.pass_.resources

    @property
    def _passes(self) -> list[PassPlan]:
        loops = (each for loop in self._loops for each in (loop.first, loop.usual))
        return [*self._earlier.values(), *loops, self._main]

    @property
    def _name(self) -> str:
        return task_name(self._steps)

    @property
    def _codecs(self) -> str:
        """Where a job on GPUs decodes and encodes its chunks."""
        first, last, found = self._passes[0].reading, self._main, []
        for verb, compressor, on_gpu in (
            ("decoded", compressor_of(first.pass_.root.sources[0]), first.setting.gpu_decodes),
            (
                "encoded",
                last.pass_.target and last.pass_.target.compressor,
                last.setting.gpu_encodes,
            ),
        ):
            if self.device == "gpu" and compressor and compressor["id"] != "none":
                found.append(f"{codec_name(compressor)} {verb} on the {'GPU' if on_gpu else 'CPU'}")
        return ", ".join(found)

    def __repr__(self) -> str:
        return "\n".join(f"{name:<10} {printable(text)}" for name, text in self._rows())

    def _repr_html_(self) -> str:
        drawn = self._loops[0].usual if self._loops else self._main
        picture = tile_grid(drawn.grid, drawn.pass_.halo, drawn.pass_.root.spec.axes)
        return markup.card("Plan", self._rows(), picture)

    def _rows(self) -> list[tuple[str, str]]:
        setting, op = self._main.setting, self._main.pass_.root.op
        route = "own-halo: each tile reads its halo from the input"
        if self.route == "overlap":
            route = f"overlap: map_overlap on {shape_text(setting.window)} tiles at a time"
        on_gpu = f", {size_text(self.device_memory)} on its GPU" if self.device == "gpu" else ""
        at_once = f"{plural(setting.tiles_at_once, 'tile')} at once"
        at_once += f" on {plural(setting.threads, 'thread')}"
        tiles = [
            ("tiles", f"{self.tiles:,} of {shape_text(self.tile)}"),
            ("halo", f"{shape_text(self.halo)}, an overhead of {self.halo_overhead:.0%}"),
            ("route", route),
            *(("pieces", _pieces(each)) for each in self._main.inner),
            *([("decodes", f"{self.decodes:.2f} per chunk")] if self.decodes else []),
        ]
        only_copies = self._loops and isinstance(op, Filter) and not op.chain.primitives
        levels = f"{plural(setting.levels, 'smaller level')} made from each tile"
        return [
            ("result", f"{shape_text(self.shape)} {self.dtype}, axes {self.axes}"),
            ("steps", " ".join(self._steps) or "none"),
            ("device", f"{self.device}: {self._resources.description}"),
            *(("first", _purpose(each)) for each in self._earlier.values()),
            *(("sweeps", str(loop)) for loop in self._loops),
            *(() if only_copies else tiles),
            *([("pyramid", levels)] if setting.levels else []),
            *([("codecs", self._codecs)] if self._codecs else []),
            ("memory", f"{size_text(self.memory)} a worker{on_gpu}; {at_once}"),
            *(("note", note) for note in self.notes),
        ]


def _purpose(plan: PassPlan) -> str:
    reduction, image = plan.pass_.reduction, shape_text(plan.pass_.shape)
    if store := plan.pass_.store:
        size = size_text(math.prod(store.shape) * plan.pass_.dtype.itemsize)
        place = "compressed files" if store.chunks else "memory"
        return f"a pass over all of {image} for {store.doing}, which keeps {size} in {place}"
    if reduction is None:
        return f"a pass that keeps a projection of {image} in memory"
    count = "a pass" if reduction.passes == 1 else f"{reduction.passes} passes"
    return f"{count} over all of {image} {reduction.purpose}"


def _pieces(staged: Staged) -> str:
    what = "projects its input in slabs" if staged.folds else "is put together from pieces"
    return f"each tile {what} of {shape_text(staged.plan.tile)}"
