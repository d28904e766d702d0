"""The lazy image that steps are added to."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pipeline import dtypes, halo_check, values
from pipeline.errors import InvalidTypeError, InvalidValueError
from pipeline.filters import Map, Step, StepMethods, check_count, lower
from pipeline.formats import Product, Result, Source, Wishes, is_dask, product_for
from pipeline.geometry import Shape, slices, within
from pipeline.holes import Nodata, held
from pipeline.plan import ROUTES, Plan, Problem, RouteChoice, make_plan
from pipeline.provenance import Recipe
from pipeline.reading import Reading
from pipeline.runtime import earlier, execute, graph, workers
from pipeline.runtime.collecting import Collecting
from pipeline.runtime.report import Report
from pipeline.runtime.saving import OnProgress, Saving
from pipeline.runtime.workers import DeviceChoice
from pipeline.stages import Chain, Stage
from pipeline.storage import Output, Place, locate
from pipeline.storage.output import Kind, kind_of
from pipeline.text import shape_text

if TYPE_CHECKING:
    import dask.array

Lengths = int | Sequence[int] | str
_WORTH_EVERY_GPU = 2**26  # pixels; starting up a GPU takes longer than filtering fewer


class How(NamedTuple):
    device: Any = "auto"
    tile: Any = None
    memory: Any = None
    route: Any = "auto"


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

    _reading: Reading
    _written: tuple[Step, ...] = ()
    _steps: tuple[Step, ...] = ()  # in pixels, and with channels by index

    @property
    def shape(self) -> Shape:
        """Of a plate or a series, that of its first image."""
        return self._reading.source.shape

    @property
    def dtype(self) -> dtypes.DType:
        """The result's dtype."""
        return self._stages()[-1].dtype

    @property
    def axes(self) -> str:
        """One letter for each axis, such as "czyx"."""
        return self._reading.axes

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
        channels: int | str | Sequence[int | str] | None = None,
        check: bool | DeviceChoice = False,
    ) -> Self:
        """Run your own function on each block.

        It gets a NumPy or CuPy array in the working float, and returns one of that kind and shape.
        The block has every channel, and `halo` more pixels on each side, except at the image's
        edge. If the function looks no further than that, it is as if it got the whole image.
        If the image has holes, they are NaN in the block, and stay holes whatever it returns.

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
        output: Place | None = None,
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
        """The halo, tiles, route, memory and device that `save` would use with these options.

        output: only its suffix counts. With none, that is .zarr, or for a plate .ome.zarr.
        """
        usual: Kind = "ome-zarr" if self._reading.source.collection else "zarr"
        kind = usual if output is None else kind_of(locate(output))
        product = self._product(kind, dtype, Wishes(chunks, shards, codec))
        return self._plan(workers.current_client(), device, dtype, tile, memory, route, product)

    def to_dask(
        self,
        *,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        tile: Lengths | None = None,
        memory: int | str | None = None,
    ) -> "dask.array.Array":
        """The result as a lazy Dask array. Its blocks are NumPy, unless the input's were CuPy."""
        self._check_is_one()
        plan = self._plan(workers.current_client(), device, dtype, tile, memory, lazy=True)
        lazy: dask.array.Array = graph.lazy_result(self._input(dtype), plan)
        if self._is_masked:
            import dask.array as da

            valid = (
                self._valid.to_dask(device="cpu")
                if self._reading.source.reader
                else self._reading.source.valid
            )
            lazy = da.ma.masked_array(
                lazy, da.broadcast_to(da.asarray(valid) == 0, lazy.shape).rechunk(lazy.chunks)
            )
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
        """The result as a NumPy array; a masked one if the input has a mask.

        out: an array of the result's shape and dtype to put it in. A GPU copies straight from a
            pinned input and into a pinned `out`.
        """
        self._check_is_one()
        if out is not None:
            self._check_out(out, self._stages(dtype)[-1].dtype)
        client = workers.current_client()
        plan = self._plan(client, device, dtype, tile, memory, route)
        result: NDArray[Any] = execute.compute(self._input(dtype), plan, client, out)
        return self._masked(result)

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
        ome_version: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Report:
        """Write the result, which appears at `output` only once it is whole.

        The name ends in .zarr, .ome.zarr, .tif, .ome.tif or .png, which decides the format.

        chunks, shards, codec: the output's layout; by default the input's. `shards="none"` turns
            sharding off. A codec is zstd, blosc-lz4, blosc-zstd, gzip or none, with a level if
            you like: "zstd:9".
        overwrite: replace an image of that format that is already there, and nothing else.
        resume: keep what an earlier run of this job has finished, be that all or nothing.
        progress: called with the pixels done and the pixels in all.
        ome_version: "0.4" or "0.5"; by default the first for a Zarr v2 input, else the second.
        storage_options: for the object store, as fsspec takes them.
        """
        overwrite, resume = values.flag(overwrite, "overwrite"), values.flag(resume, "resume")
        place = locate(output, options=storage_options)
        saving = self._saving(
            Output(place, self._reading.source.folders(), overwrite=overwrite),
            resume,
            dtype,
            Wishes(chunks, shards, codec, ome_version),
            How(device, tile, memory, route),
        )
        return saving.run(workers.current_client(), progress)

    def _saving(
        self, output: Output, resume: bool, dtype: DTypeLike | None, wishes: Wishes, how: How
    ) -> Saving | Collecting:
        def one(image: Image, output: Output, resume: bool) -> Saving:
            product = image._product(output.kind, dtype, wishes)
            if how.tile is not None:
                values.lengths(how.tile, "tile", len(image.shape))

            def plan() -> Plan:
                client = workers.current_client()
                return image._plan(client, dtype=dtype, product=product, **how._asdict())

            recipe = Recipe.of(product, image._steps, image._reading.nodata)
            return Saving(recipe, product, image._input(dtype), output, resume, plan)

        reading = self._reading
        if collection := reading.source.collection:

            def member(path: str, output: Output) -> Saving:
                image = Image(Reading.of(collection.source(path), reading.said))
                return one(image._with(self._written), output, resume=True)

            if output.kind != "ome-zarr":
                self._check_is_one("end the output in .ome.zarr")
            return Collecting(collection, member, output, resume)
        if (
            resume
            and reading.nodata
            and reading.said.nodata is None
            and earlier.ignores_holes(output)
        ):
            note = "The job began with a release that filters holes as data, and goes on so."
            old = dataclasses.replace(reading, nodata=None, notes=(*reading.notes, note))
            return one(dataclasses.replace(self, _reading=old), output, resume)
        return one(self, output, resume)

    def _then(self, step: Step) -> Self:
        longer = self._with([step])
        longer._stages()  # a step that does not suit the image fails here, not at the end
        return longer

    def _with(self, steps: Sequence[Step]) -> Self:
        check_count(len(self._steps) + len(steps))
        fitted = (*self._steps, *map(self._reading.fitted, steps))
        return dataclasses.replace(self, _written=(*self._written, *steps), _steps=fitted)

    def _check_is_one(self, fix: str = "use save") -> None:
        if found := self._reading.source.collection:
            raise InvalidValueError(
                f"{found.folder} is a {found.kind} of images. To filter them all, {fix}. "
                f"Or name one, as in {found.folder / found.images[0]}"
            )

    @property
    def _is_masked(self) -> bool:
        return bool(self._reading.nodata and self._reading.nodata.masked)

    @property
    def _valid(self) -> "Image":
        return Image(Reading(Source(self._reading.source.valid), self.axes))

    def _masked(self, result: NDArray[Any]) -> NDArray[Any]:
        if not self._is_masked:
            return result
        valid = self._reading.source.valid
        valid = (
            self._valid.compute(device="cpu") if self._reading.source.reader else np.asarray(valid)
        )
        return np.ma.MaskedArray(result, np.broadcast_to(valid == 0, result.shape).copy())

    def _input(self, dtype: DTypeLike | None = None) -> Source:
        """As the stages take it."""
        needs_nan = self._is_masked and self._stages(dtype)[0].holes
        return self._reading.with_nan if needs_nan else self._reading.source

    def _check_out(self, out: object, dtype: dtypes.DType) -> None:
        if not isinstance(out, np.ndarray):
            raise InvalidTypeError(f"out must be a NumPy array, not a {type(out).__name__}.")
        if (out.shape, out.dtype) != (self.shape, dtype) or not out.flags.writeable:
            raise InvalidValueError(f"out must be a writable {shape_text(self.shape)} {dtype}.")
        if any(np.may_share_memory(out, array) for array in self._reading.source.host_arrays()):
            raise InvalidValueError("out shares memory with the input, which halos are read from.")

    def _check_halo(self, step: Map, device: DeviceChoice) -> None:
        halo = step.spread("halo", self.axes, 0)
        box = halo_check.sample_box(self.shape, self.axes, halo)
        work = self._stages()[-1].work
        reach = [sum(stage.halo(axis) for stage in self._stages()) for axis in range(len(box))]
        around = tuple(
            range(max(span.start - r, 0), min(span.stop + r, n))
            for span, r, n in zip(box, reach, self.shape, strict=True)
        )
        reading = self._reading
        nodata = reading.nodata and Nodata(
            math.nan if reading.nodata.value is None else reading.nodata.value
        )
        part = dataclasses.replace(reading, source=self._input().part(around), nodata=nodata)
        nearby = dataclasses.replace(self, _reading=part)
        sample = nearby.compute(device=device, dtype=work)[slices(within(box, around))]
        for pixels in halo_check.trials(sample):
            trial = Image(Reading(Source(pixels), self.axes))._then(self._reading.fitted(step))
            in_tiles = functools.partial(trial.compute, device=device, dtype="float64")
            halo_check.compare(in_tiles, sample.shape, self.axes)

    def _stages(self, dtype: DTypeLike | None = None) -> tuple[Stage, ...]:
        override = None if dtype is None else dtypes.supported(dtype)
        source, nodata = self._reading.source, self._reading.nodata
        return lower(self._steps, self.axes, self.shape, source.dtype, override, nodata)

    def _product(self, kind: Kind, dtype: DTypeLike | None, wishes: Wishes) -> Product:
        reading, last = self._reading, self._stages(dtype)[-1]
        nodata = last.holes.mark if last.holes else reading.nodata and reading.nodata.value
        if reading.nodata is None and reading.said.nodata is None:  # declared, but not in use
            stated = reading.source.facts.nodata
            nodata = None if stated is None else held(stated, last.dtype)
        facts = last.dtype, nodata, self._is_masked, reading.is_categorical
        return product_for(kind, Result(reading.source, self.axes, reading.spacing, *facts), wishes)

    def _device(self, device: object) -> DeviceChoice:
        choice = workers.read_device(device)
        if not self._reading.source.on_gpu:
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
        product: Product | None = None,
        *,
        lazy: bool = False,
        every_gpu: bool = True,
    ) -> Plan:
        source, layout = self._input(dtype), product and product.layout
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
            plain_zstd=bool(product and product.takes_nvcomp),
            by_dask=by_dask,
            encoder_bytes=layout.encoder_bytes(chain.dtype) if layout else 0,
            makes_copies=bool(source.reader and source.reader.makes_copies),
        )
        return make_plan(
            problem,
            axes=self.axes,
            steps=[str(step) for step in self._steps],
            route=cast(RouteChoice, route),
            tile=tiles,
            blocks=None if layout else source.blocks,
            one_graph=lazy,
            notes=[*self._reading.notes, *self._remarks(chain, product)],
        )

    def _remarks(self, chain: Chain, product: Product | None) -> Iterator[str]:
        nodata, holes = self._reading.nodata, chain.stages[-1].holes
        if nodata and holes:
            kinds = ["masked"] * nodata.masked + (
                [] if nodata.value is None else [f"{nodata.value:g}"]
            )
            is_new = holes.mark is not None and repr(holes.mark) != repr(nodata.value)
            marked = f" In the result they are {holes.mark:g}." if is_new else ""
            yield f"Pixels that are {' or '.join(kinds)} are holes.{marked}"
        if product and product.dropped:
            yield f"The output drops: {'; '.join(product.dropped)}."
