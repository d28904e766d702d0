"""A preview: one region of an image before and after its steps, and the difference."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pipeline import graph
from pipeline.core.axes import CHANNEL
from pipeline.core.geometry import Selection, shape_of, within
from pipeline.core.holes import as_floats
from pipeline.diagnostics.progress import following
from pipeline.errors import InvalidValueError, warn
from pipeline.execution.computing import compute
from pipeline.execution.planning import RunOptions, device_for, resources_for
from pipeline.graph import Crop, Node, Read
from pipeline.graph.deconvolution import Deconvolve
from pipeline.outputs.found_values import FoundValues, finders
from pipeline.steps import geometry, selection
from pipeline.storage import Disk, Folder
from pipeline.storage.side_files import check_side_file, write_side_file
from pipeline.util.text import shape_text
from pipeline.util.values import expanded
from pipeline.views import objects, painting, sheet
from pipeline.views.approximation import quickened
from pipeline.views.painting import Colouring
from pipeline.views.regions import View

_SOFTWARE_TAG = "halo-pipeline preview"  # It marks a PNG as a preview, which may be replaced.
_WORTH_A_WARNING = 2**27  # pixels of a whole pass, which the user would otherwise wait for unawares
_SHAPING = (
    *(selection.Crop, selection.Channel, selection.Stack),
    *(geometry.Project, geometry.Bin, geometry.Interpolating),
)


@dataclass(frozen=True, repr=False, eq=False)
class Preview:
    """One region of an image before and after its steps. `Image.preview` returns one.

    A notebook shows it as a picture with three panels: before, after, and their difference. If the
    steps make labels, the panels are the image, the labels over it, and the labels alone.

    Attributes
    ----------
    before : numpy.ndarray
        The input's pixels in the region. Steps that change the geometry are applied to them too.
    after : numpy.ndarray
        The result's pixels in the region. They equal `image.compute()[region]`, unless the
        preview is approximate.
    region : tuple of int and slice
        The index of the region in the image.
    notes : tuple of str
        What the preview took beyond its region, such as a pass over the whole image, and how many
        objects run out of the region.
    is_approximate : bool
        Whether, to save time, a deconvolution was given a shallower halo than it needs, or objects
        were found within the region alone.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> image = pl.open(np.eye(40, dtype="float32")).gaussian(sigma=1)
    >>> preview = image.preview(y=10, x=slice(0, 16), size=8)
    >>> preview.region
    (slice(6, 14, None), slice(0, 16, None))
    >>> np.array_equal(preview.after, image.compute()[preview.region])
    True
    """

    before: NDArray[Any]
    after: NDArray[Any]
    region: tuple[int | slice, ...]
    _view: View
    _image: Node
    _nodata: tuple[float | None, float | None]
    notes: tuple[str, ...] = ()
    is_approximate: bool = False
    _cut_labels: Sequence[int] = ()  # of the objects that run out of the region

    @cached_property
    def difference(self) -> NDArray[np.float64]:
        """`after` minus `before`, as a float64 array with NaN at the holes.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> pl.open(np.array([0, 0, 9, 0, 0], "uint8")).uniform(size=3).preview().difference
        array([ 0.,  3., -6.,  3.,  0.])
        """
        with np.errstate(all="ignore"):
            before, after = map(as_floats, (self.before, self.after), self._nodata)
            return np.asarray(after - before)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the picture with the three panels as a PNG file.

        Parameters
        ----------
        path : str or path
            The file, ending in .png. An existing file is replaced only if it is a preview too.

        Raises
        ------
        FileExistsError
            If `path` exists and is not a preview.
        ValueError
            If `path` does not end in .png, or is the input or lies inside it.

        Examples
        --------
        >>> import os, tempfile, numpy as np, pipeline as pl
        >>> preview = pl.open(np.eye(32, dtype="float32")).gaussian(sigma=1).preview()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     preview.save(f"{folder}/check.png")
        ...     os.listdir(folder)
        ['check.png']
        """
        check_place(path, graph.folders(self._image))
        write_side_file(expanded(path), "preview", self._repr_png_())

    def __repr__(self) -> str:
        return "\n".join([f"<Preview of {self._view}>", *self.notes])

    def _repr_png_(self) -> bytes:
        from PIL.PngImagePlugin import PngInfo

        view, spec = self._view, self._image.spec
        before, after = map(view.plane, (self.before, self.after), self._nodata)
        sizes = [spec.spacing.get(letter) for letter in view.shown.rjust(2)]
        steps = " ".join(graph.texts(self._image, as_written=True)) or "no steps"
        caption = f"{view}{' (approximate)' * self.is_approximate}     {steps}"
        (text := PngInfo()).add_text("Software", _SOFTWARE_TAG)
        source = unfiltered(self._image).spec
        if spec.is_categorical and not source.is_categorical:
            colourings = Colouring.of(source, view.colouring.channels), view.colouring
            panels = sheet.with_labels(before, after, colourings, self._cut_labels)
        else:
            panels = sheet.with_difference(before, after, view.colouring)
        return painting.png(sheet.draw(panels, sizes, caption), pnginfo=text)


def check_place(path: str | os.PathLike[str], inputs: list[Folder]) -> None:
    """Raise an error if a preview may not be saved at `path`."""

    def is_preview(file: Disk) -> bool:
        with file.path.open("rb") as opened:
            return _SOFTWARE_TAG.encode() in opened.read(128)

    check_side_file(expanded(path), "preview", (".png",), inputs, is_preview)


def preview(
    image: Node,
    client: Any,
    dtype: DTypeLike | None,
    options: RunOptions,
    size: object,
    position: Mapping[str, Any],
) -> Preview:
    image, notes = graph.first_image(image), list[str]()
    view = View.of(image, size, position)
    before = graph.finished(graph.with_crop(unfiltered(image), view.crop))
    region = view.crop
    if is_regional := objects.is_large(image):
        region = Selection(objects.slab(view, image.spec), (*range(len(region.box)),))
    after = graph.finished(graph.with_crop(image, region), dtype)
    after = objects.within_region(after) if is_regional else after

    if any(isinstance(node.op, Deconvolve) for node in after.nodes):
        own = options._replace(device=device_for(after, options.device))
        after, notes = quickened(after, resources_for(client, own, every_gpu=False))
    if is_regional:
        notes.append(
            "Objects were found within the region alone. The job numbers them differently, and "
            "may give another result for those that run out of it."
        )
    is_approximate = bool(notes)

    def on_miss(node: Node) -> None:
        spec, step = node.inputs[0].spec, node.applied and node.applied.written[0]
        notes.append(
            f"{step} needs a pass over the whole image, of {shape_text(spec.shape)}. Later "
            "previews reuse what it finds."
        )
        if math.prod(spec.shape) >= _WORTH_A_WARNING:
            warn(notes[-1])

    known = FoundValues(after, on_miss=on_miss)
    with following(None if finders(after) else False, quiet_for=1) as tell:
        source = compute(before, client, options)[0]
        result = compute(after, client, options, tell=tell, known=known)[0]
    result = result.reshape(shape_of(region.box))
    shown, cut = result[Selection(within(view.crop.box, region.box), view.crop.kept).index], []
    if objects.has_objects(image):
        cut = objects.running_out(result, region.box, image.spec).tolist()
        notes += objects.remark(cut, shown, image.spec)
    nodata, about = (before.spec.nodata, after.spec.nodata), (tuple(notes), is_approximate, cut)
    return Preview(source, shown.copy(), view.crop.index, view, image, nodata, *about)


def unfiltered(image: Node) -> Node:
    """Return the image's graph with only the steps that shape it, and so its input's values."""
    made: dict[Node, Node] = {}
    for node in image.nodes:
        if isinstance(op := node.op, Read):
            made[node] = graph.opened(op.source, op.options)
        elif (applied := node.applied) and isinstance(applied.written[0], _SHAPING):
            others = {name: made[each] for name, each in applied.others.items()}
            try:
                made[node] = graph.with_steps(made[applied.image], applied.written, others)
            except InvalidValueError:  # such as the mean of labels, which were a mask here
                made[node] = node
        elif isinstance(op, Crop):
            made[node] = Node.of(op, made[node.inputs[0]])
        else:
            made[node] = _shaped_like(made[node.inputs[0]], node)
    return made[image]


def _shaped_like(source: Node, node: Node) -> Node:
    """If a model or broadcasting has made other channels, each is compared with the first."""
    spec = node.spec
    if (source.spec.axes, source.spec.shape) == (spec.axes, spec.shape):
        return source
    if any(source.spec.length(a) != spec.length(a) for a in spec.axes if a != CHANNEL):
        return node
    has_channels = CHANNEL in source.spec.axes
    first = graph.with_steps(source, [selection.Channel(0)] * has_channels)
    others = ["first"] * (spec.length(CHANNEL) - 1)
    if CHANNEL not in spec.axes or not others:
        index = ",".join(":1" if letter == CHANNEL else ":" for letter in source.spec.axes)
        first = graph.with_steps(source, [selection.Crop(index)])
    else:
        first = graph.with_steps(first, [selection.Stack(others)], {"first": first})
    return first if first.spec.axes == spec.axes else node
