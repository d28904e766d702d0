"""The lazy image that steps are added to."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pipeline import graph
from pipeline.clusters.workers import DeviceChoice, current_client
from pipeline.core import dtypes
from pipeline.core.geometry import Shape
from pipeline.diagnostics.dashboard import performance
from pipeline.diagnostics.progress import OnProgress, following
from pipeline.diagnostics.report import Report
from pipeline.errors import InvalidTypeError, InvalidValueError, MissingPackageError
from pipeline.execution import computing
from pipeline.execution.halo_check import check_halo
from pipeline.execution.planning import RunOptions
from pipeline.formats import WriteOptions, format_for
from pipeline.graph import Node
from pipeline.graph.crop import read_index
from pipeline.graph.metadata import data_arrays
from pipeline.jobs import job_writing
from pipeline.outputs.save_jobs import save_job
from pipeline.outputs.saving import plan_save
from pipeline.plan import Plan, RouteChoice
from pipeline.steps import Map, Step, StepLike, StepMethods, parse_steps
from pipeline.storage import Output, Place, locate
from pipeline.storage.output import Kind, kind_of
from pipeline.util import values
from pipeline.util.text import shape_text
from pipeline.views import summary
from pipeline.views.preview import Preview, preview

if TYPE_CHECKING:
    import dask.array
    import xarray

Lengths = int | Sequence[int] | str
_QUICK = 1  # second; a notebook shows no bar for a `compute` that takes less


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
    progress: whether to show how far the job is; by default only in a notebook. Or a function,
        which is called with the pixels done and the pixels in all.
    """

    _node: Node

    @property
    def shape(self) -> Shape:
        """Of a plate or a series, that of its first image."""
        return self._node.spec.shape

    @property
    def dtype(self) -> dtypes.DType:
        """The result's dtype."""
        return self._node.spec.dtype

    @property
    def axes(self) -> str:
        """One letter for each axis, such as "czyx"."""
        return self._node.spec.axes

    @property
    def steps(self) -> list[dict[str, Any]]:
        """As they were given, in the form that `apply` and job files take.

        Those of a sliced image are for the whole one: if it is a plane, they keep to planes.
        """
        return job_writing.written_steps(self._node)

    def __repr__(self) -> str:
        steps = "".join(f" {step}" for step in graph.texts(self._node))
        return f"<Image {shape_text(self.shape)} {self.dtype} {self.axes}{steps}>"

    def _repr_html_(self) -> str:
        return summary.html(self._node)

    def __getitem__(self, index: Any) -> Self:
        """A crop of the result, by whole numbers and slices as in NumPy.

        It takes only that region of the input, and its halo. To later steps it is the whole image.
        """
        return type(self)(graph.with_crop(self._node, read_index(index, self.shape, self.axes)))

    def apply(self, steps: StepLike | Iterable[StepLike]) -> Self:
        """Add steps that are written as text or as mappings, such as another image's `steps`."""
        return self._with(parse_steps(steps))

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

        dtype: the chain's dtype from here on; by default the working float.
        channels: those that take the function's result. It sees the others too.
        check: try it now on a sample, whole and in tiles, and refuse a halo that leaves seams.
            True does so on the device "auto"; you can name another.
        """
        step = Map(function, halo, dtype, along=along, channels=channels)
        mapped = self._then(step)
        if check:
            check_halo(self._node, step, current_client(), "auto" if check is True else check)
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
        levels: int | None = None,
        tile: Lengths | None = None,
        route: RouteChoice = "auto",
        memory: int | str | None = None,
        gpu_memory: int | str | None = None,
    ) -> Plan:
        """The halo, tiles, route, memory and device that `save` would use with these options.

        output: only its suffix counts. With none, that is .zarr, or for a plate .ome.zarr.
        """
        node = graph.finished(self._node, dtype)
        usual: Kind = "ome-zarr" if graph.origin(node).source.collection else "zarr"
        kind = usual if output is None else kind_of(locate(output))
        output_format = format_for(
            kind, node.spec, WriteOptions(chunks, shards, codec, None, levels)
        )
        options = RunOptions(device, tile, memory, route, gpu_memory)
        return plan_save(node, output_format, current_client(), options)

    def preview(
        self,
        *,
        size: int = 512,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        **position: Any,
    ) -> Preview:
        """One region before and after the steps, and the difference. Reads only that and its halo.

        position: by axis, as in `z=118, y=slice(0, 300), c="DAPI"`. A number is the plane to show
            or, along y and x, the region's centre. By default that is the middle of the image.
        size: the region's side, where no slice gives it.
        """
        return preview(self._node, current_client(), dtype, RunOptions(device), size, position)

    def explore(
        self,
        *,
        size: int = 512,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        **position: Any,
    ) -> Any:
        """A `preview` with sliders for its position and for the steps' parameters.

        The widget's attribute `image` is this image with the parameters as the sliders have them.
        """
        try:
            from pipeline.views.explorer import Explorer
        except ImportError as error:
            raise MissingPackageError("explore needs ipywidgets: pip install ipywidgets") from error

        def show(image: Node, position: Mapping[str, Any]) -> Preview:
            return preview(image, current_client(), dtype, RunOptions(device), size, position)

        return Explorer(self._node, position, show, type(self))

    def to_dask(
        self,
        *,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        tile: Lengths | None = None,
        memory: int | str | None = None,
    ) -> "dask.array.Array":
        """The result as a lazy Dask array. Its blocks are NumPy, unless the input's were CuPy."""
        graph.check_is_one(self._node)
        lazy = computing.lazy(
            graph.finished(self._node, dtype), current_client(), RunOptions(device, tile, memory)
        )
        return cast("dask.array.Array", lazy)

    def to_xarray(
        self,
        *,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        tile: Lengths | None = None,
        memory: int | str | None = None,
    ) -> "xarray.DataArray":
        """`to_dask` in a `DataArray`, with the input's coordinates or ones from its calibration."""
        lazy = self.to_dask(device=device, dtype=dtype, tile=tile, memory=memory)
        array = data_arrays.data_array(graph.finished(self._node, dtype).spec, lazy)
        return cast("xarray.DataArray", array)

    def write_job(
        self,
        path: str | os.PathLike[str],
        *,
        output: Place,
        input: Place | Sequence[Place] | None = None,
        **options: Any,
    ) -> None:
        """Write the steps, and what `pl.open` was told, as a job file for `pipeline batch`.

        output: as in "clean/{name}.ome.zarr".
        input: a path, a glob or a list of them; by default this image's.
        options: further keys of the file, such as dtype or codec.
        """
        job_writing.write_job(self._node, values.expanded(path), input, output, options)

    def compute(
        self,
        *,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        tile: Lengths | None = None,
        route: RouteChoice = "auto",
        memory: int | str | None = None,
        gpu_memory: int | str | None = None,
        out: NDArray[Any] | None = None,
        progress: OnProgress | bool | None = None,
    ) -> NDArray[Any]:
        """The result as a NumPy array; a masked one if the input has a mask.

        It gives a `PipelineWarning` if any value is clipped or moved off the nodata value.

        out: an array of the result's shape and dtype to put it in. A GPU copies straight from a
            pinned input and into a pinned `out`.
        """
        graph.check_is_one(self._node)
        node, options = (
            graph.finished(self._node, dtype),
            RunOptions(device, tile, memory, route, gpu_memory),
        )
        if out is not None:
            self._check_out(out, node.spec.dtype)
        reader = graph.origin(node).reader
        title = f"{reader.name if reader else 'an array'}, into memory"
        with following(node.spec.dtype.itemsize, progress, quiet_for=_QUICK) as update:
            pixels, counts = computing.compute(node, current_client(), options, out, update, title)
        counts.warn(graph.last_stage(node), stacklevel=2)
        return cast(NDArray[Any], pixels)

    def save(
        self,
        output: Place,
        *,
        dtype: DTypeLike | None = None,
        chunks: Lengths | None = None,
        shards: Lengths | None = None,
        codec: str | None = None,
        levels: int | None = None,
        device: DeviceChoice = "auto",
        tile: Lengths | None = None,
        route: RouteChoice = "auto",
        memory: int | str | None = None,
        gpu_memory: int | str | None = None,
        overwrite: bool = False,
        resume: bool = False,
        progress: OnProgress | bool | None = None,
        ome_version: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        performance_report: str | os.PathLike[str] | None = None,
    ) -> Report:
        """Write the result, which appears at `output` only once it is whole.

        The name ends in .zarr, .ome.zarr, .tif, .ome.tif or .png, which decides the format.

        chunks, shards, codec: the output's layout; by default the input's. `shards="none"` turns
            sharding off. A codec is zstd, blosc-lz4, blosc-zstd, gzip or none, with a level if
            you like: "zstd:9".
        overwrite: replace an image of that format that is already there, and nothing else.
        resume: keep what an earlier run of this job has finished, be that all or nothing.
        ome_version: "0.4" or "0.5"; by default the first for a Zarr v2 input, else the second.
        storage_options: for the object store, as fsspec takes them.
        performance_report: an .html file for Dask's report of the job, which needs a cluster.
        """
        overwrite, resume = values.flag(overwrite, "overwrite"), values.flag(resume, "resume")
        node, client = self._node, current_client()
        place, inputs = locate(output, options=storage_options), graph.origin(node).source.folders()
        saving = save_job(
            node,
            Output(place, inputs, overwrite=overwrite),
            resume,
            dtype,
            WriteOptions(chunks, shards, codec, ome_version, levels),
            RunOptions(device, tile, memory, route, gpu_memory),
        )
        performance.check(performance_report, [*inputs, place], client is not None)
        with (
            performance.recorded(performance_report),
            following(graph.finished(node, dtype).spec.dtype.itemsize, progress) as update,
        ):
            return saving.run(client, update)

    def _then(self, step: Step) -> Self:
        return self._with([step])

    def _with(self, steps: Sequence[Step]) -> Self:
        return type(self)(graph.with_steps(self._node, steps))

    def _check_out(self, out: object, dtype: dtypes.DType) -> None:
        if not isinstance(out, np.ndarray):
            raise InvalidTypeError(f"out must be a NumPy array, not a {type(out).__name__}.")
        if (out.shape, out.dtype) != (self.shape, dtype) or not out.flags.writeable:
            raise InvalidValueError(f"out must be a writable {shape_text(self.shape)} {dtype}.")
        if any(
            np.may_share_memory(out, array)
            for array in graph.origin(self._node).source.host_arrays()
        ):
            raise InvalidValueError("out shares memory with the input, which halos are read from.")
