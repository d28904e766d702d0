"""Read pixels with GDAL."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from pipeline.core import dtypes
from pipeline.core.dtypes import Array
from pipeline.core.geometry import (
    Box,
    Shape,
    cell_indices,
    cells,
    cut_at_multiples,
    shape_of,
    slices,
    within,
)
from pipeline.formats.maps import gdal
from pipeline.storage import Folder
from pipeline.storage.layout import check_limits
from pipeline.storage.reader import FileReader

# It can be pickled. It yields a dataset that has at least these rows and columns, or all for None.
Opener = Callable[[Box | None], AbstractContextManager[Any]]


def opener(file: Folder, driver: str, page: int | None = None) -> Opener:
    """Return an opener of a file without its sidecars. `page` is the offset of a page in a TIFF."""
    return functools.partial(_opened, file, driver, page)


def _opened(
    file: Folder, driver: str, page: int | None, window: Box | None
) -> AbstractContextManager[Any]:
    return gdal.opened(file, driver, page=page, **gdal.NO_SIDECARS)


class GdalReader(FileReader):
    """Reads one dataset for each page, with the axes of `page_shape`, then band, row and column.

    A dataset is opened anew for each read. GDAL keeps decoded blocks until it is closed, and would
    otherwise fill a cache that no plan counts.

    Pixels that GDAL resamples depend on the window that it is asked for. With `cell`, it is asked
    only for the squares of a fixed grid with that side, so that they do not depend on our tiles.
    """

    makes_copies = True
    hides_changes = False  # whether GDAL also reads from places that `places` cannot list

    def __init__(
        self,
        file: Folder,
        pages: Sequence[Opener],
        dataset: Any,
        *,
        page_shape: Shape = (),
        block: tuple[int, int] | None = None,
        cell: int | None = None,
        others: Sequence[Folder] = (),
    ) -> None:
        if len(kinds := set(dataset.dtypes)) != 1:
            raise ValueError(f"its bands are of different types: {', '.join(sorted(kinds))}")
        dtype = dtypes.supported(kinds.pop().replace("complex_int16", "complex64"), "Its dtype")
        plane = map(min, block or dataset.block_shapes[0], dataset.shape)
        chunks = *[1] * len(page_shape), dataset.count, *plane
        check_limits(chunks, None, dtype, "Save the input in tiles.")
        super().__init__(file, (*page_shape, dataset.count, *dataset.shape), dtype, chunks)
        self._pages, self._cell, self._others = pages, cell, others

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        bands = [n + 1 for n in box[-3]]
        with self.wrap_errors():
            for index in np.ndindex(out.shape[:-3]) if out.size else ():
                page = [span[i] for span, i in zip(box, index, strict=False)]
                number = int(np.ravel_multi_index(page, self.shape[:-3])) if page else 0
                if self._cell:
                    self._read_cells(self._pages[number], bands, box[-2:], out[index], self._cell)
                else:
                    with self._pages[number](box[-2:]) as dataset:
                        self._read(dataset, bands, box[-2:], out[index])
        return self.chunks_in(box)

    def _read_cells(self, page: Opener, bands: list[int], box: Box, out: Array, side: int) -> None:
        def around(part: Box) -> Box:
            spans = zip(cell_indices(part, (side, side)), self.shape[-2:], strict=True)
            return tuple(range(s.start * side, min(s.stop * side, length)) for s, length in spans)

        for rows in cut_at_multiples(box[0], side):
            with page(around((rows, box[1]))) as dataset:
                for part in cells((rows, box[1]), (side, side)):
                    cell = around(part)
                    pixels = np.empty((len(bands), *shape_of(cell)), out.dtype)
                    self._read(dataset, bands, cell, pixels)
                    out[:, *slices(within(part, box))] = pixels[:, *slices(within(part, cell))]

    def _read(self, dataset: Any, bands: list[int], box: Box, out: Array) -> None:
        if out.flags.c_contiguous:
            dataset.read(bands, out, _window(box))
        else:
            out[...] = dataset.read(bands, window=_window(box))

    def why_changes_are_hidden(self) -> str | None:
        if self.hides_changes:
            return "a change to a source that only GDAL can reach would go unnoticed"
        return super().why_changes_are_hidden()

    def places(self) -> list[Folder]:
        return [self.file, *self._others]


class GdalMaskReader(GdalReader):
    """Reads the mask that all the bands share."""

    def __init__(self, pixels: GdalReader) -> None:
        vars(self).update(vars(pixels), dtype=np.dtype("uint8"))
        self.shape, self.chunks = (1, *pixels.shape[1:]), (1, *pixels.chunks[1:])

    def _read(self, dataset: Any, bands: list[int], box: Box, out: Array) -> None:
        out[...] = dataset.read_masks(1, window=_window(box))


def _window(box: Box) -> tuple[tuple[int, int], ...]:
    return tuple((span.start, span.stop) for span in box)
