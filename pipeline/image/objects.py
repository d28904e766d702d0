"""The methods of an `Image` that give a table of its objects or its peaks. They run at once."""

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pipeline import graph
from pipeline.clusters.workers import DeviceChoice
from pipeline.diagnostics.progress import OnProgress, following
from pipeline.errors import InvalidValueError, PipelineError
from pipeline.execution.planning import RunOptions
from pipeline.formats import open_source
from pipeline.graph import Node
from pipeline.image.base import SECONDS_BEFORE_BAR, ImageBase
from pipeline.image.parts import Part, computed, members, names_of
from pipeline.outputs import object_tables
from pipeline.outputs.joined_tables import joined

if TYPE_CHECKING:
    import pandas


class ObjectTables(ImageBase):
    def measure(
        self,
        intensity: Any = None,
        *,
        device: DeviceChoice = "auto",
        tile: Any = None,
        memory: int | str | None = None,
        gpu_memory: int | str | None = None,
        progress: OnProgress | bool | None = None,
    ) -> "pandas.DataFrame":
        """Measure each object of this label image now.

        An object is all the pixels that have one value other than 0, within one channel and time
        point. The values can be any integers, such as those of `label`, `split` or Cellpose.

        Parameters
        ----------
        intensity : Image, array or path, optional
            The image whose values are measured within each object. For the labels of a plate or a
            series it is another one, with the same images.
        device, tile, memory, gpu_memory, progress : optional
            See the shared options of `Image`. The table too must fit in `memory`.

        Returns
        -------
        pandas.DataFrame
            A row for each object, with its label, pixels, size, centroid and bounding box, and the
            mean, min, max, sum and std of each channel of `intensity`. Sizes and centroids are in
            the image's unit. The columns well, image, t and channel come first, where they apply.
            docs/objects.md describes each column.

        Raises
        ------
        MemoryError
            If the table does not fit in memory.
        ValueError
            If this is not a label image, or `intensity` does not match it.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> labels = pl.open(np.array([[1, 1, 0, 7], [0, 0, 0, 7]], "uint8"), spacing="2um")
        >>> table = labels.measure(np.array([[2, 4, 0, 9], [0, 0, 0, 7]], "uint8"))
        >>> table[["label", "pixels", "size", "centroid_x", "mean"]]
           label  pixels  size  centroid_x  mean
        0      1       2   8.0         1.0   3.0
        1      7       2   8.0         6.0   8.0
        """
        other = None
        if intensity is not None:
            is_path = isinstance(intensity, str | os.PathLike)
            other = graph.opened(open_source(intensity)) if is_path else self._node_of(intensity)
            other = ImageBase(other)._for_a_job(device)
        parts = object_parts(self._for_a_job(device), other)
        return table_of(parts, RunOptions(device, tile, memory, "auto", gpu_memory), progress)

    def peaks(
        self,
        min_distance: float | str | Sequence[float | str] = 1,
        threshold: float | str | None = None,
        *,
        device: DeviceChoice = "auto",
        tile: Any = None,
        memory: int | str | None = None,
        gpu_memory: int | str | None = None,
        progress: OnProgress | bool | None = None,
    ) -> "pandas.DataFrame":
        """Find the image's local maxima now, such as spots. A plateau counts once.

        Parameters
        ----------
        min_distance : float or str, or one for each space axis, optional
            How far around a peak no pixel may be higher, in pixels or as a length such as "2um".
        threshold : float or {"otsu", "li", "triangle", "yen"}, optional
            The value that a peak must exceed, or the method that finds it. By default all count.
        device, tile, memory, gpu_memory, progress : optional
            See the shared options of `Image`. The table too must fit in `memory`.

        Returns
        -------
        pandas.DataFrame
            A row for each peak, with its position in the image's unit, its indices and its value.
            The columns well, image, t and channel come first, where they apply.

        Raises
        ------
        MemoryError
            If the table does not fit in memory.
        ValueError
            If `min_distance` or `threshold` is not valid for this image.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> image = pl.open(np.array([0, 5, 0, 1, 0, 8, 8, 8, 0.0]), spacing="2um")
        >>> image.peaks(threshold=2)[["x", "index_x", "value"]]
              x  index_x  value
        0   2.0        1    5.0
        1  12.0        6    8.0
        """
        parts = peak_parts(self._for_a_job(device), min_distance, threshold)
        return table_of(parts, RunOptions(device, tile, memory, "auto", gpu_memory), progress)


def table_of(
    parts: Sequence[Part], options: RunOptions, progress: OnProgress | bool | None
) -> "pandas.DataFrame":
    with following(progress, quiet_for=SECONDS_BEFORE_BAR) as tell:
        tables = (each.result() for each in computed(parts, options, tell))
        return joined(tables, [part.names for part in parts], options)


def peak_parts(image: Node, min_distance: Any, threshold: Any) -> list[Part]:
    object_tables.check_peaks(image, min_distance, threshold)
    return [
        Part(
            names_of(image, path),
            [own],
            functools.partial(object_tables.peaks, own, min_distance, threshold),
        )
        for path, own in members(image).items()
    ]


def object_parts(labels: Node, intensity: Node | None) -> list[Part]:
    """Pair each label image with its intensity image, and refuse a pair that cannot be measured."""
    if intensity:
        _check_same_images(labels, intensity)
    parts, others = [], members(intensity) if intensity else {}
    for path, own in members(labels).items():
        other = others.get(path)
        try:
            object_tables.check_measurable(own, other)
        except PipelineError as error:
            if not path:
                raise
            raise type(error)(f"The image {path}: {error}") from None
        compute = functools.partial(object_tables.measured, own, other)
        parts.append(Part(names_of(labels, path), [own, other] if other else [own], compute))
    return parts


def _check_same_images(labels: Node, intensity: Node) -> None:
    own, other = (graph.origin(each).source.collection for each in (labels, intensity))
    if own and other:
        if odd := sorted({*own.images} ^ {*other.images}):
            has, lacks = (own, other) if odd[0] in own.images else (other, own)
            raise InvalidValueError(
                f"The labels and the intensity must have the same images, but {has.folder} has "
                f"{odd[0]} and {lacks.folder} does not."
            )
    elif found := own or other:
        raise InvalidValueError(
            f"{found.folder} is a {found.kind} of images, but the "
            f"{'intensity is' if own else 'labels are'} a single image. Give two such "
            f"collections, or name one image, as in {found.folder / found.images[0]}"
        )
