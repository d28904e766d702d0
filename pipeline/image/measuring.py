"""The methods of an `Image` that give numbers for the whole image. They run at once."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline import graph
from pipeline.clusters.workers import DeviceChoice, current_client
from pipeline.core.axes import CHANNEL
from pipeline.core.spec import ImageSpec
from pipeline.diagnostics.progress import OnProgress, Tell, following
from pipeline.errors import InvalidValueError
from pipeline.execution import computing
from pipeline.execution.planning import RunOptions
from pipeline.graph import Node, Reduction, statistics
from pipeline.graph.finding import letters_of
from pipeline.graph.measuring import as_measured
from pipeline.image.base import SECONDS_BEFORE_BAR, ImageBase
from pipeline.image.parts import Part, computed, members, names_of
from pipeline.outputs.found_values import FoundValues
from pipeline.steps.pointwise import read_per
from pipeline.util import values
from pipeline.util.text import encodable

if TYPE_CHECKING:
    import pandas

_MOST_PERCENTILES, _MOST_BINS = 101, 2**20


class Histogram(NamedTuple):
    counts: NDArray[np.int64]
    edges: NDArray[np.float64]


class Measuring(ImageBase):
    def stats(
        self,
        percentiles: float | Sequence[float] = (),
        per: str | Sequence[str] | None = None,
        *,
        device: DeviceChoice = "auto",
        tile: Any = None,
        memory: int | str | None = None,
        gpu_memory: int | str | None = None,
        progress: OnProgress | bool | None = None,
    ) -> "pandas.DataFrame":
        """Measure the whole image now, without its holes and NaN.

        The values are those that `compute` would give. Counts, extremes and percentiles are exact.

        Parameters
        ----------
        percentiles : float or sequence of float, optional
            Percentiles from 0 to 100, which are interpolated as in `numpy.percentile`.
        per : str or sequence of str, optional
            The axes along which each position gets a row, or "none" for one row. By default each
            channel and time point has one.
        device, tile, memory, gpu_memory, progress : optional
            See the shared options of `Image`.

        Returns
        -------
        pandas.DataFrame
            The columns count, min, max, mean and std, and one such as p99.8 for each percentile.
            The index has the positions along `per`, and for a plate or a series also the image.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> pl.open(np.array([1, 3, 5, 7], "uint8")).stats(percentiles=50).round(2)
           count  min  max  mean   std  p50
        0      4    1    7   4.0  2.24  4.0
        """
        import pandas

        given = percentiles if values.is_sequence(percentiles) else [percentiles]
        wanted = tuple(
            dict.fromkeys(values.number(0, 100)(q, "percentiles") for q in np.ravel(given).tolist())
        )
        if len(wanted) > _MOST_PERCENTILES:
            raise InvalidValueError(f"percentiles has more than {_MOST_PERCENTILES} values.")
        options = RunOptions(device, tile, memory, "auto", gpu_memory)
        node = self._for_a_job(device)

        def table(image: Node, *how: Any) -> "pandas.DataFrame":
            found = _measure(image, per, lambda each: statistics.Summary(each, wanted), *how)
            columns = {name: found[name].ravel() for name in ("count", "min", "max", "mean", "std")}
            if image.spec.dtype.kind != "f" and columns["count"].all():
                columns |= {end: columns[end].astype(image.spec.dtype) for end in ("min", "max")}
            columns |= {
                f"p{q:.12g}": found["percentiles"][..., n].ravel() for n, q in enumerate(wanted)
            }
            return pandas.DataFrame(columns, index_for(image.spec, per))

        images = members(node)
        parts = [
            Part(names_of(node, path), [own], functools.partial(table, own))
            for path, own in images.items()
        ]
        with following(progress, quiet_for=SECONDS_BEFORE_BAR) as tell:
            found = (each.result() for each in computed(parts, options, tell))
            tables = dict(zip(images, found, strict=True))
        if "" in tables:
            return tables[""]
        joined = pandas.concat(tables, names=["image"])
        return joined.droplevel(-1) if joined.index.names[-1] is None else joined

    def histogram(
        self,
        bins: int | Sequence[float] = 256,
        range: tuple[float, float] | None = None,
        per: str | Sequence[str] | None = None,
        *,
        device: DeviceChoice = "auto",
        tile: Any = None,
        memory: int | str | None = None,
        gpu_memory: int | str | None = None,
        progress: OnProgress | bool | None = None,
    ) -> Histogram:
        """Count the whole image's values now, as `numpy.histogram` does, without holes and NaN.

        Parameters
        ----------
        bins : int or sequence of float, optional
            The number of equal bins, or their edges.
        range : (float, float), optional
            The ends of equal bins. The default is the image's least and greatest finite value.
        per : str or sequence of str, optional
            The axes along which each position is counted by itself. See `stats`.
        device, tile, memory, gpu_memory, progress : optional
            See the shared options of `Image`.

        Returns
        -------
        counts : numpy.ndarray
            It has the axes of `per` in the image's order, and then one for the bins.
        edges : numpy.ndarray
            The edges of the bins, which all rows of `counts` share.

        Raises
        ------
        ValueError
            If the bins are not valid, or the image is a plate or a series.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> pl.open(np.array([0, 1, 1, 7, 8], "uint8")).histogram(bins=2)
        Histogram(counts=array([3, 2]), edges=array([0., 4., 8.]))
        """
        graph.check_is_one(self._node, "use stats")
        edges = _ascending(bins, "bins") if values.is_sequence(bins) else None
        ends = None if range is None else _ascending(range, "range")
        if ends and (edges or len(ends) != 2):
            raise InvalidValueError(
                "range is the two ends of equal bins, so bins must be a number."
            )
        how: Any = edges or values.integer(1, _MOST_BINS)(bins, "bins"), ends
        options = RunOptions(device, tile, memory, "auto", gpu_memory)
        node = self._for_a_job(device)
        with following(progress, quiet_for=SECONDS_BEFORE_BAR) as tell:
            where = current_client(), options, tell
            found = _measure(node, per, lambda each: statistics.Histogram(each, *how), *where)
        return Histogram(*found)


def _ascending(given: Any, name: str) -> tuple[float, ...]:
    numbers = tuple(values.any_number(each, name) for each in np.ravel(given).tolist())
    is_finite = name == "bins" or np.isfinite(numbers).all()
    if not (1 < len(numbers) <= _MOST_BINS and is_finite and (np.diff(numbers) > 0).all()):
        raise InvalidValueError(f"{name} must be ascending numbers, not {values.shown(given)}.")
    return numbers


def _measure(
    image: Node,
    per: Any,
    reduction: Callable[[statistics.Population], Reduction],
    client: Any,
    options: RunOptions,
    tell: Tell | None,
) -> Any:
    node, population = as_measured(image, _letters(per, image.spec))
    title = f"{graph.origin(node).source.name or 'an array'}, measured"
    how = client, options, tell, title, FoundValues(node)
    return computing.reduce(node, reduction(population), *how)


def _letters(per: Any, spec: ImageSpec) -> str:
    return letters_of(None if per is None else read_per(per, "per"), spec)


def index_for(spec: ImageSpec, per: Any) -> Any:
    """The pandas index of the positions along `per`. It is None if there is just the one."""
    import pandas

    levels = {
        "channel" if letter == CHANNEL else letter: (
            encodable(spec.channels)
            if letter == CHANNEL and all(spec.channels or [""])
            else range(spec.length(letter))
        )
        for letter in _letters(per, spec)
    }
    if len(levels) > 1:
        return pandas.MultiIndex.from_product(list(levels.values()), names=list(levels))
    return next((pandas.Index(list(own), name=name) for name, own in levels.items()), None)
