"""Before, after and their difference, for one region."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pipeline.core.holes import as_floats
from pipeline.filtering import Filtering, RunOptions
from pipeline.slicing import cropped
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
    _image: Filtering
    _nodata: tuple[float | None, float | None]

    @cached_property
    def difference(self) -> NDArray[np.float64]:
        """After less before, with NaN in the holes."""
        with np.errstate(all="ignore"):
            before, after = map(as_floats, (self.before, self.after), self._nodata)
            return np.asarray(after - before)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture as a PNG. It replaces an earlier preview, and nothing else."""
        check_place(path, self._image.origin.folders())
        write_side_file(expanded(path), "preview", self._repr_png_())

    def __repr__(self) -> str:
        return f"<Preview of {self._view}>"

    def _repr_png_(self) -> bytes:
        from PIL.PngImagePlugin import PngInfo

        view, reading = self._view, self._image.reading
        before, after = map(view.plane, (self.before, self.after), self._nodata)
        sizes = [reading.spacing.get(letter) for letter in view.shown.rjust(2)]
        caption = f"{view}     {' '.join(self._image.texts(as_written=True)) or 'no steps'}"
        (text := PngInfo()).add_text("Software", _MARK)
        return painting.png(sheet.draw(before, after, view.inks, sizes, caption), pnginfo=text)


def check_place(path: str | os.PathLike[str], inputs: list[Folder]) -> None:
    def is_one(file: Disk) -> bool:
        with file.path.open("rb") as opened:
            return _MARK.encode() in opened.read(128)

    check_side_file(expanded(path), "preview", (".png",), inputs, is_one)


def preview(
    image: Filtering,
    client: Any,
    dtype: DTypeLike | None,
    how: RunOptions,
    size: object,
    position: Mapping[str, Any],
) -> Preview:
    image = image.first_image()
    view = View.of(image, size, position)
    before, after = cropped(unfiltered(image), view.crop), cropped(image, view.crop)
    pixels = before.compute(client, None, how)[0], after.compute(client, dtype, how)[0]
    nodata = before.nodata(), after.nodata(dtype)
    return Preview(*pixels, view.crop.index, view, image, nodata)


def unfiltered(image: Filtering) -> Filtering:
    """With its crops and no other step."""
    return image.on(image.links()[0].reading, lambda steps: ())
