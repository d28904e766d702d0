"""The step that undoes a blur."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Annotated, Any, Literal, NamedTuple, get_args

from numpy.typing import ArrayLike

from pipeline.core.axes import CHANNEL
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.steps import psf_cleaning, psf_sampling
from pipeline.steps.back_projector import wiener_butterworth
from pipeline.steps.kernels import Weights
from pipeline.steps.psf import of_channel, read_psf
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import AxesStep, GraphStep
from pipeline.util import values

Method = Literal["richardson-lucy", "wiener-butterworth"]
METHODS: tuple[Method, ...] = get_args(Method)
Psf = ArrayLike | PathLike[str] | Mapping[str, Any] | Chain

_COUNT = values.integer(1, 10**6)
_MOST_AXES = 3
# The radius of a Gaussian PSF, in standard deviations. The back projector is wider than the PSF.
_TRUNCATE = {"richardson-lucy": 4.0, "wiener-butterworth": 8.0}


def _method(value: Any, name: str) -> Method:
    found: Method = values.choice(METHODS)(str(value).replace("_", "-"), name)
    return found


def _background(value: Any, name: str) -> float | tuple[float, ...]:
    read = values.number()
    if values.is_sequence(value):
        return tuple(read(item, name) for item in value)
    return read(value, name)


class Projectors(NamedTuple):
    """The weights of one channel, with one dimension for each of the image's axes."""

    psf: Weights  # to convolve the estimate with
    back: Weights  # to correlate the ratio with
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Deconvolve(GraphStep, AxesStep):
    """Undo the blur of a known point spread function (PSF).

    The result is a float. However the image is cut into tiles, it is that of the whole image with
    reflected edges.

    Parameters
    ----------
    psf : array_like, path, Image or mapping
        An array, any image that `pl.open` reads, or a Gaussian such as {"sigma": 2} or
        {"fwhm": ["800nm", "250nm", "250nm"]}. An image with another pixel size is resampled. For
        several channels, give a list, a mapping by channel name, or an image with channels.
    iterations : int, optional
        More iterations give more detail, and more noise. Wiener-Butterworth needs only 1 or 2.
    method : {"richardson-lucy", "wiener-butterworth"}, optional
        The second replaces the PSF by a sharper back projector (Guo et al., Nature Biotechnology
        2020), so that one iteration does the work of many.
    background : float, or one for each channel, optional
        The camera's offset, which is subtracted first. Values below it count as 0.
    adjust : bool, optional
        Whether to centre a measured PSF and to remove a flat background from it, if it needs that.
        The plan's notes say what was done.
    alpha : float, optional
        Wiener-Butterworth's regularisation. A smaller value sharpens more.
    order : int, optional
        The steepness of Wiener-Butterworth's cutoff.
    depth : int, optional
        The number of iterations between two halo exchanges. By default the planner chooses it.
    checkpoint : int, optional
        The number of iterations between two checkpoints. The default is about a minute's worth.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> blurred = pl.open(np.array([0, 0, 25, 50, 25, 0, 0], "uint8"))
    >>> blurred.deconvolve([1, 2, 1], iterations=10).compute().round()
    array([ 0.,  0.,  2., 96.,  2.,  0.,  0.], dtype=float32)
    """

    takes_channels = True
    hidden = frozenset({"depth", "checkpoint"})

    psf: Annotated[Psf | Sequence[Psf], read_psf]
    iterations: Annotated[int, _COUNT] = 10
    method: Annotated[Method, _method] = "richardson-lucy"
    background: Annotated[float | Sequence[float], _background] = 0.0
    _: KW_ONLY
    adjust: Annotated[bool, values.flag] = True
    alpha: Annotated[float, values.number(1e-6, 1e3)] = 0.05
    order: Annotated[int, values.integer(1, 50)] = 10
    depth: Annotated[int | None, _COUNT] = None
    checkpoint: Annotated[int | None, _COUNT] = None

    def background_of(self, channel: int, chosen: tuple[int, ...], count: int) -> float:
        if isinstance(given := self.background, int | float):
            return given
        if len(given) not in (count, len(chosen)):
            raise InvalidValueError(
                f"background has {len(given)} values, but the image has {count} channels."
            )
        return given[chosen.index(channel) if len(given) == len(chosen) else channel]

    def projectors(self, channel: int, chosen: tuple[int, ...], spec: ImageSpec) -> Projectors:
        """The weights for one of the `chosen` channels. The step must have its axes as letters."""
        filtered, notes = self.in_order(spec.axes, "psf"), list[str]()
        if CHANNEL in filtered or len(filtered) > _MOST_AXES:
            raise InvalidValueError("along must be at most three axes, and cannot include c.")
        given = of_channel(self.psf, channel, chosen, spec, len(filtered))

        def noted(result: tuple[Weights, list[str]]) -> Weights:
            notes.extend(result[1])
            return result[0]

        if "values" in given:
            psf = noted(psf_sampling.arranged(given, filtered, spec)).clip(min=0)
            if self.adjust:
                psf = noted(psf_cleaning.without_background(psf))
                psf = noted(psf_cleaning.centred(psf, spec.axes))
            psf = noted(psf_sampling.on_pixels(psf / psf.max(), given, filtered, spec))
        else:
            psf = psf_sampling.gaussian(given, self, spec, _TRUNCATE[self.method])
        psf = psf / psf.sum()
        if self.method == "wiener-butterworth":
            return Projectors(psf, wiener_butterworth(psf, self.alpha, self.order), (*notes,))
        return Projectors(psf := psf_cleaning.trimmed(psf), psf, (*notes,))


class DeconvolutionMethods(Chain):
    deconvolve = method(Deconvolve)
