"""The lazy image that steps are added to."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pipeline import dtypes, halo_check, values
from pipeline.errors import InvalidTypeError, InvalidValueError
from pipeline.filters import Map, Spacing, Step, StepMethods, check_count, in_pixels, lower
from pipeline.geometry import Shape, slices, within
from pipeline.plan import ROUTES, Plan, Problem, RouteChoice, make_plan
from pipeline.provenance import Recipe
from pipeline.runtime import earlier, execute, graph, saving, workers
from pipeline.runtime.report import Report
from pipeline.runtime.saving import OnProgress
from pipeline.runtime.workers import DeviceChoice
from pipeline.stages import Chain, Stage
from pipeline.storage import Layout, Output, Place, Source, is_dask, output_layout
from pipeline.text import shape_text

if TYPE_CHECKING:
    import dask.array

Lengths = int | Sequence[int] | str
_WORTH_EVERY_GPU = 2**26  # pixels; starting up a GPU takes longer than filtering fewer


def refuse_unbuilt(**options: object) -> None:
    """Options whose names are settled, but which do nothing yet."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise InvalidValueError(f"{name} is not supported yet. Leave it out.")


@dataclass(frozen=True, repr=False, eq=False)
class Image(StepMethods):
    """An image and the steps to apply to it. Get one from `pl.open`.

    Each step's method returns a new `Image`. Nothing runs until `compute` or `save`, which use the
    current `distributed.Client` if there is one, and otherwise this process's threads.

    These options recur:

    device: "auto" takes the GPU if every worker has one that works; "gpu" fails if not; "cpu".
    dtype: the result's dtype, in place of the chain's.
    tile: the tiles' shape, in place of the planner's. It cannot change a pixel.
    route: where a tile gets its halo. "overlap" is from the other tiles, through `map_overlap`;
        "own-halo" is from the input; "auto" is the faster. It cannot change a pixel either.
    memory: the host memory that a worker's tiles may take, such as "8GB".
    """

    _source: Source
    _axes: str
    _notes: tuple[str, ...] = ()
    _spacing: Spacing = field(default_factory=dict)
    _steps: tuple[Step, ...] = ()  # in pixels

    @property
    def shape(self) -> Shape:
        return self._source.shape

    @property
    def dtype(self) -> dtypes.DType:
        """The result's dtype."""
        return self._stages()[-1].dtype

    @property
    def axes(self) -> str:
        """One letter for each axis, such as "czyx"."""
        return self._axes

    def __repr__(self) -> str:
        steps = "".join(f" {step}" for step in self._steps)
        return f"<Image {shape_text(self.shape)} {self.dtype} {self.axes}{steps}>"

    def map(
        self,
        function: Callable[[Any], Any],
        halo: int | Sequence[int] | Mapping[str, int] = 0,
        dtype: DTypeLike | None = None,
        *,
        along: str | Sequence[str] | None = None,
        channels: int | Sequence[int] | None = None,
        check: bool | DeviceChoice = False,
    ) -> Self:
        """Run your own function on each block.

        It gets a NumPy or CuPy array in the working float, and returns one of that kind and shape.
        The block has every channel, and `halo` more pixels on each side, except at the image's
        edge. If the function looks no further than that, it is as if it got the whole image.

        dtype: the chain's dtype from here on.
        channels: those that take the function's result. It sees the others too.
        check: try it now on a sample, whole and in tiles, and refuse a halo that leaves seams.
            True does so on the device "auto"; you can name another.
        """
        step = Map(function, halo, dtype, along=along, channels=channels)
        mapped = self._then(step)
        if check:
            self._check_halo(step, "auto" if check is True else check)
        return mapped

    def plan(
        self,
        *,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        chunks: Lengths | None = None,
        shards: Lengths | None = None,
        codec: str | None = None,
        tile: Lengths | None = None,
        route: RouteChoice = "auto",
        memory: int | str | None = None,
    ) -> Plan:
        """The halo, tiles, route, memory and device that `save` would use with these options."""
        layout = self._layout(dtype, chunks, shards, codec)
        return self._plan(workers.current_client(), device, dtype, tile, memory, route, layout)

    def to_dask(
        self,
        *,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        tile: Lengths | None = None,
        memory: int | str | None = None,
    ) -> "dask.array.Array":
        """The result as a lazy Dask array. Its blocks are NumPy, unless the input's were CuPy."""
        plan = self._plan(workers.current_client(), device, dtype, tile, memory, lazy=True)
        lazy: dask.array.Array = graph.lazy_result(self._source, plan)
        return lazy

    def compute(
        self,
        *,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        tile: Lengths | None = None,
        route: RouteChoice = "auto",
        memory: int | str | None = None,
        out: NDArray[Any] | None = None,
    ) -> NDArray[Any]:
        """The result as a NumPy array.

        out: an array of the result's shape and dtype to put it in. A GPU copies straight from a
            pinned input and into a pinned `out`.
        """
        if out is not None:
            self._check_out(out, self._stages(dtype)[-1].dtype)
        client = workers.current_client()
        plan = self._plan(client, device, dtype, tile, memory, route)
        result: NDArray[Any] = execute.compute(self._source, plan, client, out)
        return result

    def save(
        self,
        output: Place,
        *,
        dtype: DTypeLike | None = None,
        chunks: Lengths | None = None,
        shards: Lengths | None = None,
        codec: str | None = None,
        device: DeviceChoice = "auto",
        tile: Lengths | None = None,
        route: RouteChoice = "auto",
        memory: int | str | None = None,
        overwrite: bool = False,
        resume: bool = False,
        progress: OnProgress | None = None,
    ) -> Report:
        """Write the result to a Zarr array, which appears at `output` only once it is whole.

        chunks, shards, codec: the output's layout; by default the input's. `shards="none"` turns
            sharding off. A codec is zstd, blosc-lz4, blosc-zstd, gzip or none, with a level if
            you like: "zstd:9".
        overwrite: replace a Zarr array that is already there, and nothing else.
        resume: keep what an earlier run of this job has finished, be that all or nothing.
        progress: called with the pixels done and the pixels in all.
        """
        overwrite, resume = values.flag(overwrite, "overwrite"), values.flag(resume, "resume")
        place = Output(output, self._source.folders(), overwrite=overwrite)
        layout = self._layout(dtype, chunks, shards, codec)
        recipe = self._recipe(dtype, layout)
        if record := earlier.examine(place, recipe, resume):
            return saving.skipped(place, record)
        client = workers.current_client()
        plan = self._plan(client, device, dtype, tile, memory, route, layout)
        return saving.save(recipe, plan, place, layout, client, resume, progress)

    def _then(self, step: Step) -> Self:
        longer = self._with([step])
        longer._stages()  # a step that does not suit the image fails here, not at the end
        return longer

    def _with(self, steps: Sequence[Step]) -> Self:
        check_count(len(self._steps) + len(steps))
        added = (in_pixels(step, self._axes, self.shape, self._spacing) for step in steps)
        return dataclasses.replace(self, _steps=(*self._steps, *added))

    def _recipe(self, dtype: DTypeLike | None, layout: Layout) -> Recipe:
        result = self._stages(dtype)[-1].dtype
        return Recipe.of(self._source, self._steps, self._axes, self._spacing, result, layout)

    def _check_out(self, out: object, dtype: dtypes.DType) -> None:
        if not isinstance(out, np.ndarray):
            raise InvalidTypeError(f"out must be a NumPy array, not a {type(out).__name__}.")
        if (out.shape, out.dtype) != (self.shape, dtype) or not out.flags.writeable:
            raise InvalidValueError(f"out must be a writable {shape_text(self.shape)} {dtype}.")
        if any(np.may_share_memory(out, array) for array in self._source.host_arrays()):
            raise InvalidValueError("out shares memory with the input, which halos are read from.")

    def _check_halo(self, step: Map, device: DeviceChoice) -> None:
        halo = step.spread("halo", self._axes, 0)
        box = halo_check.sample_box(self.shape, self._axes, halo)
        work = self._stages()[-1].work
        reach = [sum(stage.halo(axis) for stage in self._stages()) for axis in range(len(box))]
        around = tuple(
            range(max(span.start - r, 0), min(span.stop + r, n))
            for span, r, n in zip(box, reach, self.shape, strict=True)
        )
        nearby = dataclasses.replace(self, _source=self._source.part(around))
        sample = nearby.compute(device=device, dtype=work)[slices(within(box, around))]
        for pixels in halo_check.trials(sample):
            trial = Image(Source(pixels), self._axes)._then(step)
            in_tiles = functools.partial(trial.compute, device=device, dtype="float64")
            halo_check.compare(in_tiles, sample.shape, self._axes)

    def _stages(self, dtype: DTypeLike | None = None) -> tuple[Stage, ...]:
        override = None if dtype is None else dtypes.supported(dtype)
        return lower(self._steps, self._axes, self.shape, self._source.dtype, override)

    def _layout(self, dtype: DTypeLike | None, chunks: Any, shards: Any, codec: Any) -> Layout:
        result = self._stages(dtype)[-1].dtype
        like = self._source.layout
        layout = output_layout(
            like, self.shape, self._axes, result, chunks=chunks, shards=shards, codec=codec
        )
        return layout.named(self.shape, self._axes, self._source.names)

    def _device(self, device: object) -> DeviceChoice:
        choice = workers.read_device(device)
        if not self._source.on_gpu:
            return choice
        if choice == "cpu":
            raise InvalidValueError(
                "A CuPy array is filtered on its own GPU. For the CPU, give a NumPy array."
            )
        return "gpu"

    def _plan(
        self,
        client: Any,
        device: object,
        dtype: DTypeLike | None,
        tile: object,
        memory: object,
        route: object = "auto",
        layout: Layout | None = None,
        *,
        lazy: bool = False,
        every_gpu: bool = True,
    ) -> Plan:
        source = self._source
        by_dask = lazy or is_dask(source.pixels)
        route = values.choice(ROUTES)(route, "route")
        if by_dask and route == "own-halo":
            raise InvalidValueError("A Dask array gets its halos by the route overlap only.")
        tiles = None if tile is None else values.lengths(tile, "tile", len(self.shape))
        large = math.prod(self.shape) >= _WORTH_EVERY_GPU
        chain = Chain(self._stages(dtype), self.shape, source.dtype)
        problem = Problem(
            chain,
            workers.resources(
                client,
                self._device(device),
                None if memory is None else values.byte_count(memory, "memory"),
                every_gpu=every_gpu and large and not (by_dask or source.on_gpu),
            ),
            read_chunk=source.reader.chunks if source.reader else None,
            write_chunk=layout.chunks if layout else None,
            write_unit=layout.unit if layout else None,
            plain_zstd=bool(layout and layout.is_plain_zstd),
            by_dask=by_dask,
            encoder_bytes=layout.encoder_bytes(chain.dtype) if layout else 0,
            by_zarr=bool(source.reader and source.reader.by_zarr),
        )
        return make_plan(
            problem,
            axes=self._axes,
            steps=[str(step) for step in self._steps],
            route=cast(RouteChoice, route),
            tile=tiles,
            blocks=None if layout else source.blocks,
            one_graph=lazy,
            notes=self._notes,
        )
