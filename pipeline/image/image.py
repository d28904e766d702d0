"""The lazy image that steps are added to."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pipeline import graph
from pipeline.clusters.workers import DeviceChoice, current_client
from pipeline.core import dtypes
from pipeline.core.geometry import Shape
from pipeline.core.holes import as_floats
from pipeline.diagnostics.dashboard import performance
from pipeline.diagnostics.progress import OnProgress, following
from pipeline.diagnostics.report import Report
from pipeline.diagnostics.watch import Audience
from pipeline.errors import InvalidTypeError, InvalidValueError, MissingPackageError
from pipeline.execution import computing
from pipeline.execution.planning import RunOptions
from pipeline.formats import WriteOptions, format_for
from pipeline.formats.maps.georeference import GEO
from pipeline.graph import Node
from pipeline.graph.crop import read_index
from pipeline.graph.metadata import data_arrays
from pipeline.image.arithmetic import Arithmetic
from pipeline.image.mapping import MapMethod
from pipeline.image.measuring import SECONDS_BEFORE_BAR, Measuring
from pipeline.jobs import job_writing
from pipeline.outputs.found_values import FoundValues
from pipeline.outputs.save_jobs import save_job
from pipeline.outputs.saving import plan_save
from pipeline.plan import Plan, RouteChoice
from pipeline.steps import StepLike, parse_steps
from pipeline.steps.other_names import meant
from pipeline.storage import Output, Place, locate
from pipeline.storage.output import Kind, kind_of
from pipeline.util import values
from pipeline.util.text import shape_text
from pipeline.views import summary
from pipeline.views.preview import Preview, preview

if TYPE_CHECKING:
    import dask.array
    import pyproj
    import xarray

Lengths = int | Sequence[int] | str


class Image(Arithmetic, MapMethod, Measuring):
    """An image and the steps to apply to it. `pl.open` returns one.

    Each step, such as `gaussian` or `project`, is a method that returns a new `Image`. So do
    operators and NumPy's ufuncs, as in `(raw - dark) / flat`. Nothing is computed until you ask
    for the result. `compute` and `save` run on the current `distributed.Client` if there is one,
    and otherwise on threads in this process.

    Notes
    -----
    The image is filtered in tiles. Each tile is read with a halo, the margin that the steps need
    around it, so the result has no seams.

    Several methods share the options below. `tile`, `route`, `memory` and `gpu_memory` affect
    only the speed and the memory use. They do not change the result, apart from the rounding
    errors of kernels that are so large that they are applied by FFT.

    device : {"auto", "gpu", "cpu"}
        Where to filter. "auto" uses the GPU if every worker has one that works, and otherwise the
        CPU. "gpu" raises a `RuntimeError` instead of falling back.
    dtype : dtype
        The dtype of the result, which is `Image.dtype` by default. Values are rounded and clipped
        to fit it, and never rescaled.
    tile : int or sequence of int
        The tile shape, as one length for all axes or one for each. It is rounded up to whole
        chunks or shards of the output. By default the planner chooses it.
    route : {"auto", "overlap", "own-halo"}
        Where a tile gets its halo. With "overlap" it comes from the neighbouring tiles, through
        Dask's `map_overlap`. With "own-halo" it is read from the input. "auto" takes the route
        that the planner expects to be faster.
    memory : int or str
        The most host memory that the job may take on each worker, in bytes or as text such as
        "8GB". The default is half of the worker's memory.
    gpu_memory : int or str
        The most memory that the job may allocate on each GPU, written like `memory`. The CUDA
        context is not counted. By default the job plans to use up to 80% of the free memory.
    progress : bool or callable
        Whether to show the job's progress. By default only a notebook shows it. A function is
        called as `progress(done, total)` at the start and whenever more is done. `total` is the
        number of the result's pixels, and `done` is the finished share of it, over all passes.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> image = pl.open(np.array([0, 0, 9, 0, 0], "uint8"))
    >>> widened = image.maximum(size=3)
    >>> widened
    <Image 5 uint8 x maximum:size=3>
    >>> widened.compute()
    array([0, 9, 9, 9, 0], dtype=uint8)
    """

    @property
    def shape(self) -> Shape:
        """The shape of the result. For a plate or a series, it is that of the first image.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> pl.open(np.zeros((40, 60)))[:10].shape
        (10, 60)
        """
        return self._node.spec.shape

    @property
    def dtype(self) -> dtypes.DType:
        """The dtype of the result, which follows from the input's dtype and the steps.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> image = pl.open(np.zeros((40, 60), "uint16"))
        >>> image.gaussian(sigma=1).dtype, image.gaussian(sigma=1, order=1).dtype
        (dtype('uint16'), dtype('float32'))
        """
        return self._node.spec.dtype

    @property
    def axes(self) -> str:
        """One letter for each axis of the result, such as "czyx".

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> pl.open(np.zeros((40, 60, 3), "uint8")).axes
        'yxc'
        """
        return self._node.spec.axes

    @property
    def ndim(self) -> int:
        """The number of the result's axes.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> pl.open(np.zeros((8, 40, 60))).project("max").ndim
        2
        """
        return len(self.shape)

    @property
    def spacing(self) -> dict[str, str]:
        """The size of the result's pixels along each axis where it is known, as `open` takes it.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> pl.open(np.zeros((40, 60)), spacing="0.5um").bin(2).spacing
        {'y': '1um', 'x': '1um'}
        """
        spec = self._node.spec
        return {a: str(spec.spacing[a]) for a in spec.axes if a in spec.spacing}

    @property
    def channels(self) -> tuple[str, ...]:
        """The names of the result's channels. It is empty if they have none.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> pl.stack([np.eye(4), np.eye(4)], labels=["red", "nir"]).channels
        ('red', 'nir')
        """
        return self._node.spec.channels

    @property
    def nodata(self) -> float | None:
        """The value that marks the result's holes, or None.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> (pl.open(np.zeros((40, 60), "uint8"), nodata=0) / 2).nodata
        nan
        """
        return self._node.spec.nodata

    @property
    def crs(self) -> "pyproj.CRS | None":
        """The coordinate reference system of a map, or None.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> pl.open(np.zeros((40, 60))).crs is None
        True
        """
        from pyproj import CRS

        geo = self._node.spec.metadata.extras.get(GEO)
        return CRS.from_wkt(geo.crs) if geo and geo.crs else None

    @property
    def steps(self) -> list[dict[str, Any]]:
        """The steps so far, as a list of mappings that `apply` and job files accept.

        The steps of a sliced image are rewritten to suit the whole image. For example, steps that
        were added to one plane of a volume filter each plane of the volume separately. If the steps
        branch or use other images, the list has its slices as `crop`, and names those images.

        Raises
        ------
        ValueError
            If one of the steps is a `map`, since a function cannot be written as a mapping.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> pl.open(np.zeros((40, 60))).median(size=3).gaussian(sigma=2).steps
        [{'median': {'size': 3}}, {'gaussian': {'sigma': 2}}]
        """
        return job_writing.written_steps(self._node)

    def __repr__(self) -> str:
        steps = "".join(f" {step}" for step in graph.texts(self._node))
        return f"<Image {shape_text(self.shape)} {self.dtype} {self.axes}{steps}>"

    def _repr_html_(self) -> str:
        return summary.html(self._node)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InvalidValueError("An image has to be computed, so it cannot be used in place.")
        pixels = self.compute()
        if np.ma.isMaskedArray(pixels):  # A plain array would show the holes as data.
            pixels = as_floats(pixels, self.nodata)
        return np.asarray(pixels, dtype)

    if not TYPE_CHECKING:  # or a type checker would take any misspelt name for a valid one

        def __getattr__(self, name: str) -> Any:
            found = None if name.startswith("_") else meant(name)
            hint = f" Did you mean {found.partition(':')[0]!r}?" if found else ""
            raise AttributeError(f"'Image' object has no attribute {name!r}.{hint}")

    def __getitem__(self, index: Any) -> Self:
        """Crop the result lazily.

        Only the region and its halo are read from the input. Steps that are added afterwards treat
        the crop as the whole image.

        Parameters
        ----------
        index : int, slice, or a tuple of them
            The region, as in NumPy. An integer drops its axis, and a slice may have a step.

        Returns
        -------
        Image
            The cropped image.

        Raises
        ------
        IndexError
            If an integer is out of range.
        TypeError
            If the index is of another kind, such as a list.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> pl.open(np.zeros((8, 40, 60), "uint8"))[3, :10]
        <Image 10x60 uint8 yx [3,0:10,0:60]>
        """
        return type(self)(graph.with_crop(self._node, read_index(index, self.shape, self.axes)))

    def apply(self, steps: StepLike | Iterable[StepLike], **images: Any) -> Self:
        """Add steps that are written as text or as mappings.

        Parameters
        ----------
        steps : str, mapping, or a list of them
            A step is text such as "gaussian:sigma=2,mode=wrap", or a mapping such as
            {"gaussian": {"sigma": 2}}. Another image's `steps` is such a list.
        **images : Image or array, optional
            Further images, by the names that the steps have for them.

        Returns
        -------
        Image
            A new image, with these steps after the existing ones.

        Raises
        ------
        ValueError
            If a step is unknown, or its parameters are not valid for this image.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> image = pl.open(np.zeros((40, 60), "uint8"))
        >>> image.apply(["median:size=3", {"gaussian": {"sigma": 2}}])
        <Image 40x60 uint8 yx median:size=3 gaussian:sigma=2>
        """
        return self._with(parse_steps(steps), self._named(images))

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
        """Work out how `save` would run with these options, without running it.

        Parameters
        ----------
        output : str or path, optional
            The output's name. Only its suffix matters, which chooses the format. The default is
            .zarr, or .ome.zarr for a plate or a series.
        chunks, shards, codec, levels : optional
            The output's layout. See `save`.
        device, dtype, tile, route, memory, gpu_memory : optional
            See the shared options of `Image`.

        Returns
        -------
        Plan
            The device, tiles, halo, route and memory use. Print it for a summary.

        Raises
        ------
        MemoryError
            If even the smallest tile does not fit in memory.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> image = pl.open(np.zeros((100, 100), "uint16")).median(size=3).gaussian(sigma=2)
        >>> plan = image.plan(device="cpu", chunks=50, tile=50)
        >>> plan.tiles, plan.halo
        (4, (9, 9))
        """
        node = graph.finished(self._for_a_job(device), dtype)
        default_kind: Kind = "ome-zarr" if graph.origin(node).source.collection else "zarr"
        kind = default_kind if output is None else kind_of(locate(output))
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
        """Filter one region of one plane, to compare it before and after the steps.

        Only the region and its halo are read. After `iterate`, that halo is deep enough for all the
        sweeps, and can be the whole image. A step such as `normalize` takes a pass over the whole
        image, but only in the first preview. For a plate or a series, the first image is shown.

        Parameters
        ----------
        size : int, optional
            The region's length in pixels, up to 4,096, along each axis that has no slice.
        device, dtype : optional
            See the shared options of `Image`.
        **position
            The region, by axis letter or dimension name, as in `z=118, y=slice(0, 300), time=4`. A
            number picks a plane or, along an axis of the picture, the region's centre. A slice
            gives a range, so `z=slice(None), y=100` is an xz section. `c` picks channels by index
            or name, as in `c="DAPI"`. The default is the middle of each space axis, the first time
            point, and up to six channels.

        Returns
        -------
        Preview
            The pixels before and after the steps. A notebook shows it as a picture.

        Raises
        ------
        ValueError
            If `position` names an axis that the image lacks, or is not a region of one plane.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> image = pl.open(np.zeros((8, 100, 100), "uint8")).gaussian(sigma=1)
        >>> image.preview(z=2, y=slice(0, 30), size=20)
        <Preview of z 2, y 0:30, x 40:60>
        """
        return preview(
            self._for_a_job(device), current_client(), dtype, RunOptions(device), size, position
        )

    def explore(
        self,
        *,
        size: int = 512,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        **position: Any,
    ) -> Any:
        """Show a preview in a notebook, with sliders for its position and the steps' parameters.

        Parameters
        ----------
        size, device, dtype, **position : optional
            See `preview`.

        Returns
        -------
        ipywidgets.VBox
            The widget. Its attribute `image` is an `Image` whose steps have the sliders' current
            values, and its attribute `preview` is the `Preview` that is shown. Reading either
            raises `ValueError` while a step refuses the sliders' values.

        Raises
        ------
        ImportError
            If ipywidgets is not installed.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> explorer = pl.open(np.eye(32, dtype="float32")).gaussian(sigma=2).explore()
        >>> explorer.image.steps  # read this after you have moved the sliders
        [{'gaussian': {'sigma': 2}}]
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
        """Return the result as a lazy Dask array.

        If a step needs a statistic of the whole image, as `normalize` does, that is found now.

        Parameters
        ----------
        device, dtype, tile, memory : optional
            See the shared options of `Image`. Each tile is a block of the array. `memory` cannot
            account for the blocks that Dask decides to keep.

        Returns
        -------
        dask.array.Array
            The result. Its blocks are NumPy arrays, unless the input's were CuPy arrays.

        Raises
        ------
        ValueError
            If the image is a plate or a series. Open one of its images instead.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> lazy = pl.open(np.ones((40, 60), "uint8")).uniform(size=3).to_dask(tile=(20, 30))
        >>> lazy.chunks
        ((20, 20), (30, 30))
        >>> int(lazy.sum().compute())
        2400
        """
        graph.check_is_one(self._node)
        node, options = (
            graph.finished(self._for_a_job(device), dtype),
            RunOptions(device, tile, memory),
        )
        lazy = computing.lazy(node, current_client(), options, FoundValues(node))
        return cast("dask.array.Array", lazy)

    def to_xarray(
        self,
        *,
        device: DeviceChoice = "auto",
        dtype: DTypeLike | None = None,
        tile: Lengths | None = None,
        memory: int | str | None = None,
    ) -> "xarray.DataArray":
        """Return the result as an xarray `DataArray` that wraps the lazy array of `to_dask`.

        Parameters
        ----------
        device, dtype, tile, memory : optional
            See `to_dask`.

        Returns
        -------
        xarray.DataArray
            The result, with the input's coordinates. If the input has none, they are made from
            its channel names, its pixel size, or a map's CRS and transform as rioxarray has them.

        Raises
        ------
        ImportError
            If xarray is not installed.
        ValueError
            If the image is a plate or a series.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> array = pl.open(np.zeros((4, 3), "uint8"), spacing="2um").to_xarray()
        >>> array.dims, array.x.values.tolist()
        (('y', 'x'), [0.0, 2.0, 4.0])
        """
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
        """Write a job file with which `pipeline batch` applies these steps to other images.

        The file also holds the options that were given to `pl.open`, except `storage_options`, and
        the paths of any further images. A kernel with more than 1,024 weights is saved beside it.

        Parameters
        ----------
        path : str or path
            The job file, ending in .yaml or .yml. An existing file is replaced only if this
            method wrote it and nobody has edited it since.
        output : str or path
            Where each result goes, such as "clean/{name}.ome.zarr", in which {name} stands for
            the input's name without its suffixes.
        input : str, path, or a list of them, optional
            The paths or globs of the images to filter. The default is this image's own path.
        **options
            Further keys of the job file, such as `dtype`, `codec`, `levels` or `gpu_memory`.

        Raises
        ------
        FileExistsError
            If `path` is a file that may not be replaced.
        ValueError
            If the image has a `map` step, if an input is an array in memory (for the main one, give
            `input`), or if the file would hold credentials or a URL with a query.

        Examples
        --------
        >>> import pathlib, tempfile, numpy as np, pipeline as pl
        >>> image = pl.open(np.zeros((40, 60), "uint8")).median(size=3)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     job = pathlib.Path(folder, "job.yaml")
        ...     image.write_job(job, input=f"{folder}/*.tif", output=f"{folder}/{{name}}.zarr")
        ...     print(*job.read_text().splitlines()[1:], sep="\\n")
        version: 1
        input: '*.tif'
        output: '{name}.zarr'
        steps:
          - median: {size: 3}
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
        """Run the steps, and return the whole result in memory.

        Parameters
        ----------
        device, dtype, tile, route, memory, gpu_memory, progress : optional
            See the shared options of `Image`.
        out : numpy.ndarray, optional
            An array to fill. It must have the result's shape and dtype, and share no memory with
            the input. Transfers to and from a GPU are fastest if both the input and `out` are in
            pinned memory, which `cupyx.empty_pinned` allocates.

        Returns
        -------
        numpy.ndarray
            The result. It is a masked array if the input has a mask.

        Raises
        ------
        MemoryError
            If the result does not fit in memory. Use `save` for such an image.
        ValueError
            If `out` is not suitable, or the image is a plate or a series.

        Warns
        -----
        PipelineWarning
            If values were clipped to the dtype's range, were NaN in an integer result, or had to
            be changed because they equalled the nodata value.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> image = pl.open(np.array([0, 0, 10, 0, 0], "uint8")).uniform(size=3)
        >>> image.compute()
        array([0, 3, 3, 3, 0], dtype=uint8)
        >>> image.compute(dtype="float32").round(2)
        array([0.  , 3.33, 3.33, 3.33, 0.  ], dtype=float32)
        """
        graph.check_is_one(self._node)
        node = graph.finished(self._for_a_job(device), dtype)
        options = RunOptions(device, tile, memory, route, gpu_memory)
        if out is not None:
            self._check_out(out, node.spec.dtype)
        source = graph.origin(node).source
        title = (
            f"{source.name or (source.reader.name if source.reader else 'an array')}, into memory"
        )
        with following(progress, quiet_for=SECONDS_BEFORE_BAR) as tell:
            pixels, counts = computing.compute(
                node, current_client(), options, out, tell, title, known=FoundValues(node)
            )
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
        """Run the steps, and write the result tile by tile.

        The output appears only when it is complete. If the job stops, its finished tiles are kept,
        and `resume=True` continues from them.

        Parameters
        ----------
        output : str or path
            A path or an object-store URL. Its suffix chooses the format: .zarr, .ome.zarr,
            .xr.zarr (an xarray store), .tif, .ome.tif or .png.
        chunks : int or sequence of int, optional
            The shape of the output's chunks or TIFF tiles. From Zarr to Zarr, the chunks, shards
            and codec are the input's by default.
        shards : int, sequence of int or "none", optional
            The shape of a Zarr output's shards in pixels, which must be a multiple of the chunk
            shape. "none" turns sharding off.
        codec : str, optional
            "zstd", "blosc-lz4", "blosc-zstd", "gzip" or "none", with an optional compression
            level, as in "zstd:9". A TIFF cannot use the blosc codecs.
        levels : int, optional
            The number of pyramid levels of an OME-Zarr or TIFF output. It counts the
            full-resolution level, so 1 writes no pyramid. By default an OME-Zarr output has as many
            as a whole OME-Zarr input, or else is halved until no space axis is longer than 256
            pixels. A GeoTIFF, and an OME-TIFF of over 2048 pixels, is halved down to 512.
        device, dtype, tile, route, memory, gpu_memory, progress : optional
            See the shared options of `Image`.
        overwrite : bool, optional
            Whether to replace an image of the same format at `output`. Anything else that is
            there is never replaced.
        resume : bool, optional
            Whether to keep the work of an earlier run of the same job. If there is none, the job
            starts from the beginning. If the output is finished, the job is skipped.
        ome_version : {"0.4", "0.5"}, optional
            The version of an OME-Zarr output. The default is "0.5", or "0.4" if the input is Zarr
            v2 and no shards are asked for.
        storage_options : mapping, optional
            Options for the output's object store, as fsspec takes them.
        performance_report : str or path, optional
            An .html file in which to save Dask's performance report. This needs a cluster.

        Returns
        -------
        Report
            What the job did, including how many values were clipped.

        Raises
        ------
        FileExistsError
            If something is already at `output`, and neither `overwrite` nor `resume` applies.
        MemoryError
            If even the smallest tile does not fit in memory.
        OSError
            If the input cannot be read, or the output cannot be written.
        ValueError
            If an option is not valid, or does not suit the output's format.

        Examples
        --------
        >>> import tempfile, numpy as np, pipeline as pl
        >>> image = pl.open(np.ones((64, 64), "uint8")).linear(scale=3)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     report = image.save(f"{folder}/out.ome.zarr", chunks=32, levels=2)
        ...     pl.open(f"{folder}/out.ome.zarr")[0, :4].compute()
        array([3, 3, 3, 3], dtype=uint8)
        >>> report.shape, report.clipped
        ((64, 64), 0)
        """
        overwrite, resume = values.flag(overwrite, "overwrite"), values.flag(resume, "resume")
        place, client = locate(output, options=storage_options), current_client()
        inputs = graph.folders(self._node)
        saving = save_job(
            self._for_a_job(device),
            Output(place, inputs, overwrite=overwrite),
            resume,
            dtype,
            WriteOptions(chunks, shards, codec, ome_version, levels),
            RunOptions(device, tile, memory, route, gpu_memory),
        )
        performance.check(performance_report, [*inputs, place], client is not None)
        with performance.recorded(performance_report), following(progress) as tell:
            return saving.run(client, Audience(tell))

    def _check_out(self, out: object, dtype: dtypes.DType) -> None:
        if not isinstance(out, np.ndarray):
            raise InvalidTypeError(f"out must be a NumPy array, not a {type(out).__name__}.")
        if (out.shape, out.dtype) != (self.shape, dtype) or not out.flags.writeable:
            raise InvalidValueError(f"out must be a writable {shape_text(self.shape)} {dtype}.")
        if any(
            np.may_share_memory(out, array)
            for source in graph.inputs(self._node)
            for array in source.host_arrays()
        ):
            raise InvalidValueError("out shares memory with the input, which halos are read from.")
