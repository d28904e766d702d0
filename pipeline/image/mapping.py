"""`Image.map`, which runs the user's own function."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from numpy.typing import DTypeLike

from pipeline.clusters.workers import DeviceChoice
from pipeline.image.base import ImageBase
from pipeline.steps import Map
from pipeline.steps.step import PerAxis


class MapMethod(ImageBase):
    def map(
        self,
        function: Callable[..., Any],
        halo: PerAxis[int | str] = 0,
        dtype: DTypeLike | None = None,
        *,
        inputs: Sequence[Any] = (),
        setup: Callable[..., Any] | None = None,
        block: PerAxis[int] | None = None,
        blend: PerAxis[int] = False,
        out_channels: int | Sequence[str] | None = None,
        position: bool = False,
        memory: int | str | None = None,
        along: str | Sequence[str] | None = None,
        channels: int | str | Sequence[int | str] | None = None,
        check: bool | DeviceChoice | None = None,
    ) -> Self:
        """Add a step that calls your own function, or your own model, on each block of the image.

        Parameters
        ----------
        function : callable
            It is called as `function(block, *inputs, model)`, where `model` is the result of
            `setup` if there is one. A block is a NumPy array on the CPU and a CuPy array on the
            GPU, and `torch.from_dlpack` takes either without a copy. It has all the image's axes
            and channels, and its dtype is the working float. The function returns an array or a
            tensor of the block's shape. Holes are NaN in the block, and stay holes whatever it
            returns. It may be called from several threads at once.
        halo : int or str, or one for each axis, optional
            The margin on each side of a block, in pixels or with a unit, such as "2um". If the
            function looks no further than this, the result is the same as if it had been given the
            whole image. Otherwise the result has seams.
        dtype : dtype, optional
            The image's dtype from this step on. The default is the working float.
        inputs : sequence of Image or array, optional
            Further images. The function gets the same region of each, with that image's own axes.
        setup : callable, optional
            It runs once on each worker, for example to load a model. If it has a parameter
            `device`, that is "cpu" or the worker's GPU, such as "cuda:0".
        block : int, or one for each axis, optional
            The shape of every block, halo included. Along the axes that are not in `along`, a block
            is one pixel long. An image that is smaller than a block is reflected at its end.
        blend : bool or int, optional
            How the results of neighbouring blocks fade into each other, which hides the seams of a
            model that looks further than any halo. True fades across both halos. A number of
            pixels is a further overlap, and the halos are dropped as usual. It needs `block`.
        out_channels : int or sequence of str, optional
            The number or the names of the result's channels, if they are not the image's. If the
            image has no channel axis, the function returns one before the space axes.
        position : bool, optional
            Whether the function also gets `position=`, the index of the block's first pixel.
        memory : int or str, optional
            What the function allocates: with `block` the size for one call, such as "2GB", and
            otherwise the bytes for each pixel. By default it is measured on a sample, which sees
            NumPy on the CPU, and CuPy and PyTorch on the GPU.
        along : str or sequence of str, optional
            The axes that `halo` and `block` apply to. The default is the space axes.
        channels : int, str, or a sequence of them, optional
            The channels that take the function's result, by index or name. The others keep their
            values, although the function sees them too. The default is all channels.
        check : bool or {"auto", "gpu", "cpu"}, optional
            By default, a job first calls the function on a few blocks of noise, and warns if the
            halo is too narrow. True or a device does that now, and raises an error. With False,
            the function only ever gets the image's own pixels, and its memory is not measured.

        Returns
        -------
        Image
            A new image with the step added.

        Raises
        ------
        ValueError
            If the options do not suit the image, or `check` finds that the halo is too narrow.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> def rise(block):
        ...     result = block.copy()
        ...     result[1:] -= block[:-1]
        ...     return result
        >>> squares = pl.open(np.array([0, 1, 4, 9, 16, 25], "float32"))
        >>> squares.map(rise, halo=1).compute(tile=2)
        array([0., 1., 3., 5., 7., 9.], dtype=float32)
        """
        is_empty = isinstance(inputs, list | tuple) and not inputs
        step = Map(
            function,
            halo,
            dtype,
            inputs=None if is_empty else inputs,
            setup=setup,
            block=block,
            out_channels=out_channels,
            blend=blend or None,
            position=position or None,
            memory=memory,
            check=check is not False,
            along=along,
            channels=channels,
        )
        mapped = self._then(step)
        if check:
            device = "auto" if check is True else check
            mapped._for_a_job(device, is_strict=True)
        return mapped
