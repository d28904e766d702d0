"""The lazy image that steps are added to."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from pipeline import graph
from pipeline.core import dtypes
from pipeline.core.geometry import Shape
from pipeline.formats.maps.georeference import GEO
from pipeline.graph.crop import read_index
from pipeline.image.arithmetic import Arithmetic
from pipeline.image.computing import Computing
from pipeline.image.mapping import MapMethod
from pipeline.image.measuring import Measuring
from pipeline.image.objects import ObjectTables
from pipeline.image.saving import SaveMethods
from pipeline.image.viewing import Viewing
from pipeline.jobs import job_writing
from pipeline.steps import StepLike, parse_steps
from pipeline.steps.other_names import meant
from pipeline.util.text import shape_text
from pipeline.views import summary

if TYPE_CHECKING:
    import pyproj


class Image(Arithmetic, MapMethod, Measuring, ObjectTables, Viewing, Computing, SaveMethods):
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
