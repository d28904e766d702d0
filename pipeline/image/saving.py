"""The methods of an `Image` that write its result, or prepare to."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from pipeline import graph
from pipeline.clusters.workers import DeviceChoice, current_client
from pipeline.diagnostics.dashboard import performance
from pipeline.diagnostics.progress import OnProgress, following
from pipeline.diagnostics.report import Report
from pipeline.diagnostics.watch import Audience
from pipeline.execution.planning import RunOptions
from pipeline.formats import WriteOptions, format_for
from pipeline.image.base import ImageBase, Lengths
from pipeline.jobs import job_writing
from pipeline.outputs.save_jobs import save_job
from pipeline.outputs.saving import plan_save
from pipeline.plan import Plan, RouteChoice
from pipeline.storage import Output, Place, locate
from pipeline.storage.output import Kind, kind_of, label_place
from pipeline.util import values

if TYPE_CHECKING:
    pass


class SaveMethods(ImageBase):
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
            .xr.zarr (an xarray store), .tif, .ome.tif or .png. IMAGE.ome.zarr/labels/NAME adds
            a label image to that image, or to each image of a plate or a series.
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
            .zarr, or .ome.zarr for a plate or a series. For IMAGE.ome.zarr/labels/NAME, that image
            must exist.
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
        write_options = WriteOptions(chunks, shards, codec, None, levels)
        options, node = RunOptions(device, tile, memory, route, gpu_memory), self._for_a_job(device)
        if output is not None and label_place(locate(output)):
            place = Output(output, graph.folders(node), overwrite=False)
            return save_job(node, place, False, dtype, write_options, options).plan()
        node = graph.finished(node, dtype)
        default_kind: Kind = "ome-zarr" if graph.origin(node).source.collection else "zarr"
        kind = default_kind if output is None else kind_of(locate(output))
        output_format = format_for(kind, node.spec, write_options)
        return plan_save(node, output_format, current_client(), options)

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
            the input's name without its suffixes. Or one table of all the objects, as .csv or
            .parquet.
        input : str, path, or a list of them, optional
            The paths or globs of the images to filter. The default is this image's own path.
        **options
            Further keys of the job file, such as `dtype`, `codec`, `table` or `intensity`.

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
