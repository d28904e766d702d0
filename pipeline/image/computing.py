"""The methods of an `Image` that give its result as an array."""

from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pipeline import graph
from pipeline.clusters.workers import DeviceChoice, current_client
from pipeline.core import dtypes
from pipeline.core.holes import as_floats
from pipeline.diagnostics.progress import OnProgress, following
from pipeline.errors import InvalidTypeError, InvalidValueError
from pipeline.execution import computing
from pipeline.execution.planning import RunOptions
from pipeline.graph.metadata import data_arrays
from pipeline.image.base import SECONDS_BEFORE_BAR, ImageBase, Lengths
from pipeline.outputs.found_values import FoundValues
from pipeline.plan import RouteChoice
from pipeline.util.text import shape_text

if TYPE_CHECKING:
    import dask.array
    import xarray


class Computing(ImageBase):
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

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InvalidValueError("An image has to be computed, so it cannot be used in place.")
        pixels = self.compute()
        if np.ma.isMaskedArray(pixels):  # A plain array would show the holes as data.
            pixels = as_floats(pixels, self._node.spec.nodata)
        return np.asarray(pixels, dtype)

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
        node = graph.finished(self._for_a_job(device), dtype)
        options = RunOptions(device, tile, memory)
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

    def _check_out(self, out: object, dtype: dtypes.DType) -> None:
        if not isinstance(out, np.ndarray):
            raise InvalidTypeError(f"out must be a NumPy array, not a {type(out).__name__}.")
        shape = self._node.spec.shape
        if (out.shape, out.dtype) != (shape, dtype) or not out.flags.writeable:
            raise InvalidValueError(f"out must be a writable {shape_text(shape)} {dtype}.")
        if any(
            np.may_share_memory(out, array)
            for source in graph.inputs(self._node)
            for array in source.host_arrays()
        ):
            raise InvalidValueError("out shares memory with the input, which halos are read from.")
