"""The package's top-level functions: `open`, `stack`, `apply` and `cluster`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from pipeline import graph
from pipeline.backends import Counts, filter_block
from pipeline.clusters.workers import DeviceChoice, current_client, local_device, read_device
from pipeline.core.dtypes import is_cupy
from pipeline.core.geometry import whole
from pipeline.core.holes import NONE
from pipeline.errors import DeviceMemoryError, InvalidTypeError, InvalidValueError
from pipeline.execution import computing, one_block
from pipeline.execution.planning import RunOptions, device_for
from pipeline.formats import is_dask, is_xarray, open_source
from pipeline.graph import Node, OpenOptions
from pipeline.graph.evaluate import evaluate
from pipeline.graph.metadata import data_arrays
from pipeline.image import Image
from pipeline.jobs.options import MOST_WORKERS
from pipeline.plan import fused
from pipeline.steps import StepLike, parse_steps
from pipeline.util import values

if TYPE_CHECKING:
    from distributed import Client

A = TypeVar("A")
_MIN_BYTES_TO_TILE = 2**28


def open(
    source: Any,
    *,
    axes: str | Sequence[str] | None = None,
    spacing: Any = None,
    nodata: float | str | None = None,
    categorical: bool | None = None,
    unpack: bool | None = None,
    variable: str | None = None,
    allow_external: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Image:
    """Open a stored image or wrap an array, without reading any pixels.

    Parameters
    ----------
    source : str, path or array
        The path or URL of an image in any of the formats in docs/formats.md, a folder or a glob of
        planes, or a NumPy, CuPy, Dask, Zarr, h5py or xarray array. A path may go on inside a file,
        as in "cells.h5/raw".
    axes : str or sequence of str, optional
        One letter for each axis, such as "czyx", if the source does not name its axes or has them
        wrong. Steps filter only along z, y and x, unless their `along` names other axes.
    spacing : str, or one for each space axis, optional
        The size of a pixel, such as "0.5um", ["2um", "0.5um", "0.5um"] or {"z": "2um"}, whose
        keys may be dimension names. It overrides the source's calibration. A step's sigma or size
        can be a physical length only if the pixel size is known.
    nodata : float or "none", optional
        The value that marks missing pixels, called holes. It overrides the source's nodata value,
        and "none" says that no value marks a hole. Holes stay holes, and steps leave them out when
        they compute the neighbouring pixels.
    categorical : bool, optional
        Whether the values are labels. Steps that would average labels are refused. By default the
        source's metadata decides.
    unpack : bool, optional
        True applies the scale and offset that the source declares, so that the image has physical
        values, as floats with NaN in the holes. False says that the stored values are meant. If the
        source is packed and neither is given, steps work on the stored values, and those that
        compare with a value, such as `threshold` and `clip`, are refused.
    variable : str, optional
        The variable to read from an xarray store or a NetCDF file that has several.
    allow_external : bool, optional
        Whether a VRT or an HDF5 file may refer to files outside its own folder, or to URLs.
    storage_options : mapping, optional
        Options for the source's object store, as fsspec takes them. For HTTP, give `headers`.

    Returns
    -------
    Image
        The image, with no steps yet.

    Raises
    ------
    FileNotFoundError
        If the path does not exist.
    TypeError
        If the kind of source or its dtype is not supported.
    ValueError
        If the path is not an image, an option does not suit it, or its axes cannot be inferred.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> image = pl.open(np.zeros((2, 64, 64), "uint16"), axes="cyx", spacing="0.5um")
    >>> image
    <Image 2x64x64 uint16 cyx>
    >>> image.gaussian(sigma="1um").plan(device="cpu").halo
    (0, 8, 8)
    """
    is_allowed = values.flag(allow_external, "allow_external")
    opened = open_source(source, variable, storage_options, allow_external=is_allowed, axes=axes)
    return Image(graph.opened(opened, OpenOptions(axes, spacing, nodata, categorical, unpack)))


def stack(images: Iterable[Any], along: str = "c", labels: Sequence[str] | None = None) -> Image:
    """Join images along an axis, lazily. This is the reverse of `Image.channel`.

    Parameters
    ----------
    images : sequence of Image, path or array
        Images that lack the axis are given it. Their other axes must agree, and the result lies
        where the first one does.
    along : str, optional
        The axis, such as "c", "t" or "z".
    labels : sequence of str, optional
        The names of the result's channels. The default is the names that the images have.

    Returns
    -------
    Image
        The joined image, in a dtype that holds the values of all.

    Raises
    ------
    ValueError
        If there is no image, or if the images differ in shape, spacing or position.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> plane = pl.open(np.zeros((40, 60), "uint8"))
    >>> both = pl.stack([plane, plane.median(size=3)])
    >>> both.shape, both.axes
    ((2, 40, 60), 'cyx')
    """
    if not isinstance(images, list | tuple | Iterator) or not (listed := list(images)):
        raise InvalidValueError("pl.stack takes a list of one or more images.")
    first, *others = (each if isinstance(each, Image) else open(each) for each in listed)
    return first.stack(others, along, labels)


def apply(
    array: A,
    steps: StepLike | Iterable[StepLike],
    *,
    axes: str | Sequence[str] | None = None,
    spacing: Any = None,
    dtype: DTypeLike | None = None,
    nodata: float | str | None = None,
    unpack: bool | None = None,
    device: DeviceChoice = "auto",
) -> A:
    """Apply steps to an array, and return a new array of the same kind.

    Parameters
    ----------
    array : NumPy, CuPy, Dask or xarray array
        A NumPy array is filtered immediately, in this process, and a masked array keeps its mask.
        A CuPy array is filtered on its own GPU, on the current stream. A Dask array stays lazy.
        An xarray `DataArray` is treated like the array inside it, and keeps its coordinates.
    steps : str, mapping, or a list of them
        The steps, as `Image.apply` takes them.
    axes, spacing, nodata, unpack : optional
        See `open`.
    dtype, device : optional
        See the shared options of `Image`.

    Returns
    -------
    array
        The result. It has the shape of `array`, unless a step such as `project` changes that.

    Raises
    ------
    TypeError
        If `array` is of another kind, or its dtype is not supported. For a path or a Zarr array,
        use `open`.
    ValueError
        If a step is not valid for this array.

    Warns
    -----
    PipelineWarning
        If the result's dtype could not hold some values. A lazy result warns when it is computed.
        Also if a `DataArray` loses attributes that the steps make untrue, such as its `units`.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> row = np.array([0, 0, 9, 0, 0], "uint8")
    >>> pl.apply(row, "uniform:size=3")
    array([0, 3, 3, 3, 0], dtype=uint8)
    >>> pl.apply(row, ["uniform:size=3", {"linear": {"scale": 0.5}}], dtype="float32")
    array([0. , 1.5, 1.5, 1.5, 0. ], dtype=float32)
    """
    if not (isinstance(array, np.ndarray) or is_cupy(array) or is_dask(array) or is_xarray(array)):
        raise InvalidTypeError(
            f"pl.apply takes a NumPy, CuPy, Dask or xarray array, not a {type(array).__name__}. "
            "For a path or a Zarr array, use pl.open."
        )
    parsed, is_labelled = parse_steps(steps), is_xarray(array)

    def finished() -> Node:
        node = open(array, axes=axes, spacing=spacing, nodata=nodata, unpack=unpack)._node
        if is_labelled and nodata is None and _has_no_holes(node):
            node = open(array, axes=axes, spacing=spacing, nodata=NONE, unpack=unpack)._node
        return graph.finished(graph.with_steps(node, parsed), dtype)

    is_on_gpu = is_cupy(array) and read_device(device) != "cpu"
    if is_on_gpu and not all(step.is_filter for step in parsed):
        pixels: Any = array
        given = repr([pixels.shape, pixels.dtype, axes, spacing, dtype, nodata, unpack])
        key = given, *((step.kind, *vars(step).values()) for step in parsed)
        job = one_block.prepared(key, finished)
        pixels, counts = job.run(pixels)
        counts.warn(job.last, stacklevel=2)
        return cast(A, pixels)
    node = finished()
    if is_dask(graph.origin(node).source.pixels):
        result: Any = computing.lazy(node, current_client(), RunOptions(device))
    else:
        result, counts = _filter_now(node, device)
        counts.warn(graph.last_stage(node), stacklevel=2)
    return cast(A, data_arrays.like_input(node.spec, result) if is_labelled else result)


def _has_no_holes(node: Node) -> bool:
    """Whether NaN is the only marker of holes, and the array contains no NaN.

    An integer result then needs no value to be reserved for nodata.
    """
    source, holes = graph.origin(node).source, node.spec.holes
    if is_dask(source.pixels) or holes is None or holes.masked or holes.value == holes.value:
        return False
    return "_FillValue" not in source.metadata.frame.attrs and not np.isnan(source.pixels).any()


def _filter_now(node: Node, device: DeviceChoice) -> tuple[Any, Counts]:
    """Filter an array in this process: as one block, or in tiles if it is large for the GPU."""
    source, choice = graph.origin(node).source, device_for(node, device)
    backend = "gpu" if source.on_gpu else local_device(choice)
    is_masked, op = node.spec.holes and node.spec.holes.masked, node.op
    if not (isinstance(op, graph.Filter) and isinstance(node.inputs[0].op, graph.Read)):
        if source.on_gpu:
            return one_block.OneBlock.of(node).run(source.pixels)
        return computing.compute(node, None, RunOptions(backend), every_gpu=False)
    # Copying a large array to and from the GPU takes longer than filtering it. Such an array is
    # cut into tiles, so that the copies overlap with each other and with the kernels.
    if source.on_gpu or backend == "cpu" or source.pixels.nbytes < _MIN_BYTES_TO_TILE:
        pixels = source.pixels
        if is_masked and all(source.shape):
            pixels, _ = evaluate(fused(node).inputs[0], whole(source.shape), (), "cpu")
        try:
            for stage in op.chain.stages:
                last = stage is op.chain.stages[-1]
                pixels, counts = filter_block(stage, pixels, backend, count=last)
            return computing.masked(node.spec, pixels), counts
        except DeviceMemoryError:
            if source.on_gpu:
                raise
    return computing.compute(node, None, RunOptions(backend), every_gpu=False)


def cluster(
    *,
    device: DeviceChoice = "auto",
    workers: int | None = None,
    workers_per_gpu: int = 1,
    **options: Any,
) -> "Client":
    """Start a Dask cluster on this machine, and return its client.

    While the client is open, `Image.compute` and `Image.save` run on the cluster. The workers
    import your script, so a script must call this under `if __name__ == "__main__":`.

    If a cluster that was started with the same arguments is still running, this says so and
    returns a client of that cluster. So a notebook's cell can be run again.

    By default every port listens on loopback only, and the scheduler and the workers use
    temporary TLS keys, so that other accounts on the machine cannot connect to them.

    Parameters
    ----------
    device : {"auto", "gpu", "cpu"}, optional
        "gpu" starts a dask-cuda `LocalCUDACluster`, and runs a test kernel on every worker. "cpu"
        starts a `LocalCluster`. "auto" tries the GPUs first, and falls back to the CPU.
    workers : int, optional
        The number of worker processes. The default is `workers_per_gpu` for each GPU, or on the
        CPU one for every eight cores, rounded up.
    workers_per_gpu : int, optional
        The number of workers that share each GPU.
    **options
        Passed to the cluster's class, such as `threads_per_worker=4`. If "auto" falls back to the
        CPU, the options that only dask-cuda knows are dropped.

    Returns
    -------
    distributed.Client
        The cluster's client. Closing it, or leaving its `with` block, also stops the cluster,
        unless another call's client is still using it. In a notebook, `close` also closes the
        clients that earlier runs of the cell have left behind.

    Raises
    ------
    RuntimeError
        If the cluster does not start, or `device` is "gpu" and no GPU works.
    ValueError
        If an option is not valid, or `workers` is more than `workers_per_gpu` allows.

    Warns
    -----
    PipelineWarning
        If "auto" takes the CPU on a machine that has a GPU, or if a cluster that was started with
        other arguments is still running on the same GPUs.

    Examples
    --------
    >>> import pipeline as pl
    >>> with pl.cluster():  # doctest: +SKIP
    ...     report = pl.open("raw.zarr").median(size=3).save("clean.zarr")
    """
    count = values.integer(1, MOST_WORKERS)
    choice = read_device(device)
    workers = None if workers is None else count(workers, "workers")
    workers_per_gpu = count(workers_per_gpu, "workers_per_gpu")

    from pipeline.clusters import lifecycle

    return lifecycle.start(choice, workers, workers_per_gpu, options)
