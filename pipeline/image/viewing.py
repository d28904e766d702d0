"""The methods of an `Image` that show a region before and after its steps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from pipeline.clusters.workers import DeviceChoice, current_client
from pipeline.errors import MissingPackageError
from pipeline.execution.planning import RunOptions
from pipeline.graph import Node
from pipeline.image.base import ImageBase
from pipeline.views.preview import Preview, preview

if TYPE_CHECKING:
    pass


class Viewing(ImageBase):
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

        return Explorer(self._for_a_job(device), position, show, type(self))
