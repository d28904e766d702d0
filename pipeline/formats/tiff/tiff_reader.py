"""Reads the pixels of a TIFF by tiles or strips. tifffile parses the file."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, ceil_div, cell_index, cells, folded, slices, within
from pipeline.errors import InvalidValueError
from pipeline.formats.maps import gdal_reader
from pipeline.formats.raw import RawReader, read_raw, row_chunks
from pipeline.formats.tiff import ome_companions, ome_xml, tiff_codecs
from pipeline.internals.tifffile_log import captured_messages
from pipeline.storage import Disk, Folder, Reader, streams, waiting
from pipeline.storage.codecs import most_encoded
from pipeline.storage.faults import retry
from pipeline.storage.folders import Entry, within_limit
from pipeline.storage.layout import check_limits
from pipeline.storage.places import inside
from pipeline.storage.reader import FileReader, Rearranged
from pipeline.util.transfers import watched

# After it logs one of these, tifffile goes on with pages left out or filled with zeros.
_SIGNS_OF_DAMAGE = (
    "corrupted",
    "invalid page offset",
    "invalid offset to",
    "missing",
    "OME series failed",
)
_MAX_EXPANSION = 2  # LZW and PackBits can make data longer.
_JPEG, _MINISBLACK = 7, 1
_MAX_PADDING_BYTES = 2**26  # A tile may be this much larger than its whole image.
_parse_lock = threading.Lock()


@contextlib.contextmanager
def parsed(file: Folder) -> Iterator[tuple[Any, list[Folder]]]:
    """Yield the open `TiffFile`, and the other files that hold its planes.

    If tifffile has found damage by the end of the block, a `ValueError` is raised.
    """
    import tifffile

    with captured_messages() as messages, contextlib.ExitStack() as stack:
        given = file.path if isinstance(file, Disk) else stack.enter_context(streams.streamed(file))
        tiff = stack.enter_context(tifffile.TiffFile(given))
        own = ome_xml.parsed(tiff.ome_metadata or "") if len(tiff.pages[:1]) else None
        companion = ome_companions.named_in(own, file)
        if own is not None and companion and retry(companion.entry):
            xml = ome_companions.for_file(ome_companions.read(companion), file, own)
            others = [companion, *_other_files(ome_xml.parsed(xml), file)]
            given = given if isinstance(file, Disk) else stack.enter_context(streams.streamed(file))
            yield stack.enter_context(tifffile.TiffFile(given, omexml=xml)), others
        else:
            yield tiff, _other_files(own, file)
    for message in messages:
        text = message.rpartition("> ")[2]  # tifffile starts with the repr of the object at fault.
        if any(sign in text for sign in _SIGNS_OF_DAMAGE) and "ByteCounts" not in text:
            raise ValueError(f"it is damaged or not whole: {text.partition('. Missing')[0]}")


def _other_files(root: Element | None, file: Folder) -> list[Folder]:
    """The other files of an OME-TIFF, which must lie in its folder or below.

    They are checked here because tifffile would open whatever path the OME-XML names.
    """
    names = [] if root is None else ome_xml.other_files(root, file.name)
    if names and not isinstance(file, Disk):
        raise InvalidValueError(f"{file} is one of several files, which are read from a disk only.")
    return [inside(file.parent, name) for name in names]


@dataclass(frozen=True)
class _Page:
    """Where a page's tiles or strips lie, and how to decode them."""

    file: Folder
    offsets: Array
    counts: Array
    decode: tiff_codecs.Decoder


def _locate_page(page: Any, file: Folder, tiff: Any) -> _Page:
    if page is None:
        raise ValueError("some of its planes are missing")
    if page.parent is not tiff:
        file = Disk(Path(page.parent.filehandle.path))
    offsets, counts = (np.array(each, np.int64) for each in (page.dataoffsets, page.databytecounts))
    return _Page(file, offsets, counts, tiff_codecs.decoder(page))


@functools.lru_cache(maxsize=64)
def _pages(file: Folder, entry: Entry, series: tuple[int, ...], level: int) -> list[_Page]:
    """Parse the pages of these series. With `entry` in the key, a changed file is reread."""
    with parsed(file) as (tiff, _):
        listed = (page for n in series for page in tiff.series[n].levels[level])
        return [_locate_page(page, file, tiff) for page in listed]


class _SegmentReader(FileReader):
    """Reads tiles or strips.

    The leading axes index the pages. The last five are a page's planes, depth, rows, columns and
    samples.
    """

    pages: list[_Page] | None = None  # known only in the process that has opened the file

    def __init__(
        self,
        file: Folder,
        series: tuple[int, ...],
        level: int,
        page_shape: Shape,
        page: Any,
        fill: float,
    ) -> None:
        shaped, segment = page.shaped, (1, *tiff_codecs.segment_shape(page))
        self._raw: DType | None = None
        # Uncompressed strips are read by rows, since a single strip may hold the whole image.
        if not page.is_tiled and page.is_final and page.dtype != bool:
            self._raw = page.dtype.newbyteorder(page.parent.byteorder)
        dtype = np.dtype("uint8") if page.dtype == bool else page.dtype
        if self._raw is None:
            check_limits(segment, None, dtype, "Save the input in tiles.")
        if (math.prod(segment) - math.prod(shaped)) * dtype.itemsize > _MAX_PADDING_BYTES:
            raise ValueError(f"its tiles of {segment[2:4]} are far larger than the image")
        chunks = (1,) * len(page_shape) + (
            segment if self._raw is None else row_chunks(shaped, dtype)
        )
        super().__init__(file, page_shape + shaped, dtype, chunks)
        self._series, self._level, self._segment, self.fill = series, level, segment, fill
        self.makes_copies = file.is_remote or self._raw is not None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pages": None}

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        count = self.chunks_in(box)
        with self.wrap_errors():
            if (pages := self.pages) is None:
                with _parse_lock:
                    pages = _pages(self.file, self.entry, self._series, self._level)
            for index in itertools.product(*box[:-5]):
                page = pages[int(np.ravel_multi_index(index, self.shape[:-5])) if index else 0]
                target = out[tuple(i - span.start for i, span in zip(index, box, strict=False))]
                with streams.opened(page.file) as file:
                    self._read_page(file, page, box[-5:], target, count)
        return count

    def _read_page(self, file: Any, page: _Page, box: Box, out: Array, batch_total: int) -> None:
        """Read a box of one page. Its batch has `batch_total` tiles or strips in all."""
        shaped, segment = self.shape[-5:], self._segment
        counts = tuple(map(ceil_div, shaped, segment))
        max_bytes = _MAX_EXPANSION * most_encoded(math.prod(segment) * self.dtype.itemsize)

        def read(cell: Box) -> None:
            number = int(np.ravel_multi_index(cell_index(cell, segment), counts))
            target, in_segment = out[slices(within(cell, box))], folded(cell, segment)
            if number >= min(len(page.offsets), len(page.counts)):
                raise ValueError("it lists too few tiles or strips")
            offset, count = int(page.offsets[number]), int(page.counts[number])
            if not (offset and count):  # GDAL leaves out tiles that hold only nodata.
                target[...] = self.fill
            elif self._raw is not None:
                read_raw(file, offset, segment[2:], self._raw, in_segment[2:], target[0, 0])
            else:
                data = streams.exactly(file, offset, within_limit(count, max_bytes))
                pixels = page.decode(data, number)[slices(in_segment[1:])]
                if pixels.shape != target.shape[1:]:
                    raise ValueError(f"tile or strip {number} is too small")
                target[0] = pixels

        is_remote = page.file.is_remote
        waiting.for_each(
            watched(read, batch_total) if is_remote else read, cells(box, segment), remote=is_remote
        )


class TiffReader(Rearranged):
    """One series of a TIFF, in the shape that tifffile gives it."""

    def __init__(self, inner: Reader, shape: Shape, companions: list[Folder]) -> None:
        super().__init__(inner, shape)
        self.companions = companions

    def places(self) -> list[Folder]:
        return self.inner.places() + self.companions

    def listing(self, *_: Any, **__: Any) -> Any:
        return Reader.listing(self)


def series_reader(
    file: Folder,
    tiff: Any,
    numbers: tuple[int, ...],
    companions: list[Folder],
    fill: float,
    level: int = 0,
) -> TiffReader:
    """Check that a series is complete and can be decoded, and make its reader.

    Several series, which must be alike, are read as a stack. Tiles that the file leaves out are
    read as `fill`.
    """
    series = tiff.series[numbers[0]].levels[level]
    page, shape = series.keyframe, (*[len(numbers)] * (len(numbers) > 1), *series.shape)
    is_sparse = not (all(page.dataoffsets) and all(page.databytecounts))
    is_in_pieces = series.is_multifile or is_sparse or len(numbers) > 1
    if not (is_in_pieces or page.dtype == bool or series.dataoffset is None):
        dtype = page.dtype.newbyteorder(tiff.byteorder)
        return TiffReader(RawReader(file, series.dataoffset, shape, dtype), shape, companions)
    try:
        page.decode(None, 0)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"no library here decodes it: {error}") from error
    listed = [each for number in numbers for each in tiff.series[number].levels[level]]
    pages = [_locate_page(each, file, tiff) for each in listed]
    # tifffile finds Micro-Manager's other files by their names, so no metadata need list them.
    others = dict.fromkeys([*companions, *(each.file for each in pages if each.file != file)])
    companions = list(others)
    page_axes = next((n for n in range(len(shape) + 1) if math.prod(shape[:n]) == len(pages)), None)
    if page_axes is None:
        raise ValueError(f"its {len(pages)} pages do not make up its shape, {shape}")
    reader = _SegmentReader(file, numbers, level, shape[:page_axes], page, fill)
    reader.pages = pages
    for each in pages:
        if each.file != file:
            continue
        end = int((each.offsets + each.counts[: len(each.offsets)]).max())
        if end > reader.entry.size:
            raise ValueError(f"it is cut short: {reader.entry.size:,} bytes, of at least {end:,}")
    if _needs_gdal(page):
        return TiffReader(_by_gdal(listed, pages, shape[:page_axes]), shape, companions)
    return TiffReader(reader, shape, companions)


def _needs_gdal(page: Any) -> bool:
    """Return whether tifffile would misread or fail on a JPEG page.

    It takes any three interleaved bands for YCbCr, and tries to convert the colours of planes.
    """
    if page.compression != _JPEG or page.samplesperpixel == 1:
        return False
    if page.shaped[0] > 1:
        return bool(page.photometric != _MINISBLACK)
    return bool(page.samplesperpixel == 3 and page.photometric <= _MINISBLACK and not page.is_jfif)


def _by_gdal(listed: list[Any], pages: list[_Page], page_shape: Shape) -> Reader:
    openers = [
        gdal_reader.opener(page.file, "GTiff", each.offset)
        for each, page in zip(listed, pages, strict=True)
    ]
    with openers[0](None) as dataset:
        reader = gdal_reader.GdalReader(pages[0].file, openers, dataset, page_shape=page_shape)
    if listed[0].keyframe.shaped[0] > 1:
        return reader
    *leading, bands, rows, columns = range(len(reader.shape))
    order = *leading, rows, columns, bands
    return Rearranged(reader, tuple(reader.shape[axis] for axis in order), order)
