"""The package's functions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from pipeline import graph
from pipeline.backends import Counts, filter_block
from pipeline.clusters.workers import DeviceChoice, current_client, local_device, read_device
from pipeline.core.dtypes import is_cupy
from pipeline.core.geometry import whole
from pipeline.core.holes import NONE
from pipeline.errors import DeviceMemoryError, InvalidTypeError
from pipeline.execution import computing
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
_WORTH_OVERLAPPING = 2**28  # bytes


def open(
    source: Any,
    *,
    axes: str | Sequence[str] | None = None,
    spacing: Any = None,
    nodata: float | str | None = None,
    categorical: bool | None = None,
    variable: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Image:
    """Open a path, a URL, or a NumPy, CuPy, Dask, Zarr or xarray array. Reads no pixel.

    A path leads to Zarr, OME-Zarr, TIFF, PNG, JPEG or .npy, or is a folder or a glob of planes.

    axes: one letter for each axis, such as "czyx", where the source does not say. Only z, y and x
        are filtered, unless a step's `along` names others.
    spacing: the size of a pixel, such as "0.5um" or ["2um", "0.5um", "0.5um"], in place of the
        source's. A sigma or a size can then be such a length too.
    nodata: the value of the pixels that are holes, in place of the source's; "none" for no holes.
    categorical: whether the values are labels, which no step may average; by default as the source
        says.
    variable: which one, of an xarray store that has several.
    storage_options: for an object store, as fsspec takes them; for HTTP, `headers`.

    >>> import numpy as np, pipeline as pl
    >>> pl.open(np.zeros((2, 64, 64), "uint16"), axes="cyx").gaussian(sigma=2)
    <Image 2x64x64 uint16 cyx gaussian:sigma=2>
    """
    opened = open_source(source, variable, storage_options)
    return Image(graph.opened(opened, OpenOptions(axes, spacing, nodata, categorical)))


def apply(
    array: A,
    steps: StepLike | Iterable[StepLike],
    *,
    axes: str | Sequence[str] | None = None,
    dtype: DTypeLike | None = None,
    nodata: float | str | None = None,
    device: DeviceChoice = "auto",
) -> A:
    """Apply steps to an array, and return a new one of the same kind.

    NumPy and CuPy arrays are filtered at once. A CuPy array stays on its GPU and uses the current
    stream. A Dask array stays lazy. An xarray DataArray keeps its coordinates, and a masked
    array its mask. It gives a `PipelineWarning` if any value is clipped or moved off `nodata`.

    >>> import numpy as np, pipeline as pl
    >>> pl.apply(np.array([0, 1, 1, 0, 0], "uint8"), ["uniform:size=3"])
    array([0, 1, 1, 0, 0], dtype=uint8)
    """
    if not (isinstance(array, np.ndarray) or is_cupy(array) or is_dask(array) or is_xarray(array)):
        raise InvalidTypeError(
            f"pl.apply takes a NumPy, CuPy, Dask or xarray array, not a {type(array).__name__}. "
            "For a path or a Zarr array, use pl.open."
        )
    node = open(array, axes=axes, nodata=nodata)._node
    if is_xarray(array) and nodata is None and _has_no_holes(node):
        node = open(array, axes=axes, nodata=NONE)._node
    node = graph.finished(graph.with_steps(node, parse_steps(steps)), dtype)
    if is_dask(graph.origin(node).source.pixels):
        result: Any = computing.lazy(node, current_client(), RunOptions(device))
    else:
        result, counts = _at_once(node, device)
        counts.warn(graph.last_stage(node), stacklevel=2)
    return cast(A, data_arrays.like_input(node.spec, result) if is_xarray(array) else result)


def _has_no_holes(node: Node) -> bool:
    """Whether only a NaN would be a hole, and there is none. Then no value need be kept for one."""
    source, holes = graph.origin(node).source, node.spec.holes
    if is_dask(source.pixels) or holes is None or holes.masked or holes.value == holes.value:
        return False
    return "_FillValue" not in source.metadata.frame.attrs and not np.isnan(source.pixels).any()


def _at_once(node: Node, device: DeviceChoice) -> tuple[Any, Counts]:
    """Compute the whole image as one block in this thread, if that is the fastest way."""
    source, choice = graph.origin(node).source, device_for(node, device)
    backend = "gpu" if source.on_gpu else local_device(choice)
    is_masked, op = node.spec.holes and node.spec.holes.masked, node.op
    assert isinstance(op, graph.Filter)
    # A large array takes longer to copy than to filter, so its copies are made to overlap.
    if source.on_gpu or backend == "cpu" or source.pixels.nbytes < _WORTH_OVERLAPPING:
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
    """Start a cluster on this machine, and return its client. Closing the client stops both.

    With GPUs it is a dask-cuda `LocalCUDACluster` with a worker for each, and every worker has run
    a test kernel. Otherwise, or with device="cpu", it is a `LocalCluster`. Other options go to
    that class. Every port listens on loopback, and throw-away TLS keys shut out other accounts.
    In a script, call this under `if __name__ == "__main__":`.
    """
    count = values.integer(1, MOST_WORKERS)
    choice = read_device(device)
    workers = None if workers is None else count(workers, "workers")
    workers_per_gpu = count(workers_per_gpu, "workers_per_gpu")

    from pipeline.clusters import lifecycle

    return lifecycle.start(choice, workers, workers_per_gpu, options)
