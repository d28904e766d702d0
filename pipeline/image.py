"""The lazy image that steps are added to."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pipeline import dtypes, halo_check, values
from pipeline.errors import InvalidValueError
from pipeline.filters import Map, Step, StepMethods, lower
from pipeline.geometry import Shape, slices, within
from pipeline.plan import Plan, make_plan
from pipeline.runtime import execute, graph, workers
from pipeline.runtime.execute import OnProgress, Report
from pipeline.runtime.workers import DeviceChoice
from pipeline.stages import Stage
from pipeline.storage import Layout, Output, Source, output_layout
from pipeline.text import shape_text

if TYPE_CHECKING:
    import dask.array

Lengths = int | Sequence[int] | str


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
    memory: the host memory that a worker's tiles may take, such as "8GB".
    """

    _source: Source
    _axes: str
    _notes: tuple[str, ...] = ()
    _steps: tuple[Step, ...] = ()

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
        tile: Lengths | None = None,
        memory: int | str | None = None,
    ) -> Plan:
        """The halo, tiles, memory and device that `save` would use with these options."""
        layout = self._layout(dtype, chunks, shards, None)
        return self._plan(workers.current_client(), device, dtype, tile, memory, layout)

    def to_dask(
        self,
        *,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        tile: Lengths | None = None,
        memory: int | str | None = None,
    ) -> "dask.array.Array":
        """The result as a lazy Dask array. Its blocks are NumPy, unless the input's were CuPy."""
        plan = self._plan(workers.current_client(), device, dtype, tile, memory)
        lazy: dask.array.Array = graph.build(self._source.to_dask(plan._grid), plan)
        return lazy

    def compute(
        self,
        *,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        tile: Lengths | None = None,
        memory: int | str | None = None,
    ) -> NDArray[Any]:
        """The result as a NumPy array."""
        client = workers.current_client()
        plan = self._plan(client, device, dtype, tile, memory)
        return np.asarray(execute.compute(self._source, plan, client))

    def save(
        self,
        output: str | os.PathLike[str],
        *,
        dtype: DTypeLike | None = None,
        chunks: Lengths | None = None,
        shards: Lengths | None = None,
        codec: str | None = None,
        device: DeviceChoice = "auto",
        tile: Lengths | None = None,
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
        progress: called with the pixels done and the pixels in all.
        """
        refuse_unbuilt(resume=resume)
        place = Output(output, self._source.paths(), overwrite=values.flag(overwrite, "overwrite"))
        layout = self._layout(dtype, chunks, shards, codec)
        client = workers.current_client()
        plan = self._plan(client, device, dtype, tile, memory, layout)
        return execute.save(self._source, plan, place, layout, client, progress)

    def _then(self, step: Step) -> Self:
        longer = dataclasses.replace(self, _steps=(*self._steps, step))
        longer._stages()  # a step that does not suit the image fails here, not at the end
        return longer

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
        trial = Image(Source(halo_check.varied(sample)), self._axes)._then(step)
        halo_check.compare(
            lambda tile: trial.compute(device=device, dtype="float64", tile=tile),
            sample.shape,
            self._axes,
        )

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
        layout: Layout | None = None,
    ) -> Plan:
        source = self._source
        return make_plan(
            shape=self.shape,
            source_dtype=source.dtype,
            axes=self._axes,
            steps=[str(step) for step in self._steps],
            stages=self._stages(dtype),
            tile=None if tile is None else values.lengths(tile, "tile", len(self.shape)),
            resources=workers.resources(
                client,
                self._device(device),
                None if memory is None else values.byte_count(memory, "memory"),
            ),
            read_unit=source.layout.chunks if source.layout else None,
            write_unit=layout.unit if layout else None,
            write_chunk=layout.chunks if layout else None,
            blocks=None if layout else source.blocks,
            notes=self._notes,
        )
