"""Before, after and their difference, for one region."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pipeline import graph
from pipeline.core.holes import as_floats
from pipeline.execution.computing import compute
from pipeline.execution.planning import RunOptions
from pipeline.graph import Node
from pipeline.storage import Disk, Folder
from pipeline.storage.side_files import check_side_file, write_side_file
from pipeline.util.values import expanded
from pipeline.views import painting, sheet
from pipeline.views.regions import View

_MARK = "halo-pipeline preview"


@dataclass(frozen=True, repr=False, eq=False)
class Preview:
    """A region before and after an image's steps. A notebook shows it as a picture.

    `after` equals `image.compute()[region]`.
    """

    before: NDArray[Any]
    after: NDArray[Any]
    region: tuple[int | slice, ...]
    _view: View
    _image: Node
    _nodata: tuple[float | None, float | None]

    @cached_property
    def difference(self) -> NDArray[np.float64]:
        """After less before, with NaN in the holes."""
        with np.errstate(all="ignore"):
            before, after = map(as_floats, (self.before, self.after), self._nodata)
            return np.asarray(after - before)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture as a PNG. It replaces an earlier preview, and nothing else."""
        check_place(path, graph.origin(self._image).source.folders())
        write_side_file(expanded(path), "preview", self._repr_png_())

    def __repr__(self) -> str:
        return f"<Preview of {self._view}>"

    def _repr_png_(self) -> bytes:
        from PIL.PngImagePlugin import PngInfo

        view, spec = self._view, self._image.spec
        before, after = map(view.plane, (self.before, self.after), self._nodata)
        sizes = [spec.spacing.get(letter) for letter in view.shown.rjust(2)]
        caption = f"{view}     {' '.join(graph.texts(self._image, as_written=True)) or 'no steps'}"
        (text := PngInfo()).add_text("Software", _MARK)
        return painting.png(sheet.draw(before, after, view.inks, sizes, caption), pnginfo=text)


def check_place(path: str | os.PathLike[str], inputs: list[Folder]) -> None:
    def is_one(file: Disk) -> bool:
        with file.path.open("rb") as opened:
            return _MARK.encode() in opened.read(128)

    check_side_file(expanded(path), "preview", (".png",), inputs, is_one)


def preview(
    image: Node,
    client: Any,
    dtype: DTypeLike | None,
    options: RunOptions,
    size: object,
    position: Mapping[str, Any],
) -> Preview:
    image = graph.first_image(image)
    view = View.of(image, size, position)
    before = graph.finished(graph.with_crop(unfiltered(image), view.crop))
    after = graph.finished(graph.with_crop(image, view.crop), dtype)
    pixels = compute(before, client, options)[0], compute(after, client, options)[0]
    return Preview(*pixels, view.crop.index, view, image, (before.spec.nodata, after.spec.nodata))


def unfiltered(image: Node) -> Node:
    """The graph with its crops, and without its steps."""
    return graph.replayed(image, rewrite=lambda steps: ())
