"""Read a series of files, each with one plane or one stack of planes, as one image."""

import dataclasses
import glob
import hashlib
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent import futures
from pathlib import Path
from typing import TypeVar

import numpy as np

from pipeline.core.axes import letters
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, Shape, ceil_div
from pipeline.errors import InvalidValueError, PipelineError, ReadError
from pipeline.formats.attributes import dropping, source_with
from pipeline.formats.pictures import PictureReader
from pipeline.formats.planes import stack_metadata
from pipeline.formats.planes.plane_names import Arrangement, Names, check_order
from pipeline.formats.source import UNUSABLE_POSITION, Source
from pipeline.storage import Disk, Folder, Reader
from pipeline.storage.reader import head
from pipeline.util import transfers
from pipeline.util.text import natural_key, plural

T = TypeVar("T")
R = TypeVar("R")

_MAX_CHECKED = 1000  # planes that are checked on opening; the rest are checked when read
_AT_ONCE = 16  # planes that one thread reads from a remote store
_COMPANION = re.compile(
    r"\.(ovr|msk|aux|rrd|xml|companion\.ome|prj|wld|tfw|tifw|pgw|jgw|j2w|rpb|txt|json|nd|db)$"
    r"|(?<![a-z])thumb(nail)?(?![g-z])[^/]*$",
    re.IGNORECASE,
)
# Planes are exported in these formats, often into the folder of the file that they come from.
EXPORTED = ".tif", ".tiff", ".png", ".jpg", ".jpeg", ".npy"
_HOW_TO_STACK = (
    "To stack all the files along one axis in the order of their names, give the axes, as in "
    "--axes zyx."
)

Opener = Callable[[Folder], Source]


class StackReader(Reader):
    """Reads files that fill a `grid`, whose axes come before the files' own."""

    def __init__(
        self, place: Folder, files: list[Folder], grid: Shape, first: Source, opener: Opener
    ) -> None:
        assert first.reader
        self.folder, self.name, self._opener = place, str(place), opener
        self.shape, self.dtype = (*grid, *first.shape), first.dtype
        self.chunks = (*(1 for _ in grid), *first.reader.chunks)
        self.makes_copies = first.reader.makes_copies or place.is_remote
        self._files, self._grid, self._traits = files, grid, stack_metadata.traits(first)
        self._channel_step, self._channels = 1, [self._traits[stack_metadata.CHANNELS]]
        self.description = hashlib.sha256(str([file.name for file in files]).encode()).hexdigest()

    def open_channels(self, axis: int) -> list[Source]:
        """Open the first file of each channel along `axis`. Each may state a name of its own."""
        self._channel_step = step = math.prod(self._grid[axis + 1 :])
        firsts = self.each(self._opener, self._files[: self._grid[axis] * step : step])
        self._channels = [stack_metadata.traits(each)[stack_metadata.CHANNELS] for each in firsts]
        return firsts

    def checked(self, number: int) -> Source:
        source = self._opener(self._files[number])
        channel = number // self._channel_step % len(self._channels)
        first = channel * self._channel_step
        wanted = {**self._traits, stack_metadata.CHANNELS: self._channels[channel]}
        like = self._files[0 if number == first else first]
        stack_metadata.check(self._files[number], source, like, wanted)
        return source

    def each(self, action: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Map `action` over planes, concurrently if they are remote.

        The pool of `storage.waiting` will not do, since a plane's own reader waits for it.
        """
        if not self._files[0].is_remote:
            return list(map(action, items))
        with futures.ThreadPoolExecutor(_AT_ONCE, "pipeline-plane") as pool:
            return list(pool.map(action, items))

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        count = len(self._grid)
        planes = {index: transfers.Transfer() for index in itertools.product(*box[:count])}
        transfers.watch(lambda: sum(each.share for each in planes.values()), len(planes))

        def read(index: Shape) -> int:
            reader = self.checked(int(np.ravel_multi_index(index, self._grid))).reader
            assert reader
            if isinstance(reader, PictureReader):
                reader.is_shared = False
            target = out[tuple(n - span.start for n, span in zip(index, box, strict=False))]
            with planes[index].in_this_thread():
                decoded = reader.read(box[count:], target)
                transfers.watch(lambda: 1, 1)  # not every reader reports its progress
            return decoded

        try:
            return sum(self.each(read, planes))
        except PipelineError as error:  # this is a failure of a running job, not a refusal
            raise ReadError(str(error)) from error

    def fingerprint(self) -> str:
        with self.wrap_errors():
            ends = (head(file.parent, file.name) for file in (self._files[0], self._files[-1]))
            return hashlib.sha256(b"".join(ends)).hexdigest()

    def places(self) -> list[Folder]:
        return self._files


def planes_in(folder: Folder, suffixes: tuple[str, ...]) -> list[Folder]:
    names = (n for n in folder.children() if n.lower().endswith(suffixes) and n[0] != ".")
    return [folder / name for name in sorted(names, key=natural_key)]


def planes_like(pattern: Folder) -> list[Folder]:
    if not isinstance(pattern, Disk):
        return []
    paths = sorted(glob.glob(str(pattern), recursive=True), key=natural_key)  # noqa: PTH207
    return [file for path in paths if (file := Disk(Path(path))).entry()]


def _without_companions(files: list[Folder]) -> list[Folder]:
    files = [file for file in files if not _COMPANION.search(file.name)] or files
    exported = [file for file in files if file.name.lower().endswith(EXPORTED)]
    others = Counter(Path(file.name).suffix for file in set(files) - set(exported))
    return exported if len(exported) >= max(others.values(), default=0) else files


def _arranged(place: Folder, files: list[Folder], *, is_one_axis: bool) -> Arrangement:
    """Arrange files by their names. If the user says that they lie along one axis, they do."""
    folder, names = None, [file.name for file in files]
    if isinstance(place, Disk):
        paths = list(map(str, files))
        folder = "".join(os.path.commonprefix(paths).rpartition(os.sep)[:2])  # noqa: RUF071
        names = [path.removeprefix(folder) for path in paths]
    check_order(str(place), names)
    in_order = Arrangement(list(range(len(files))), (len(files),), (None,))
    try:
        arrangement = Names(str(place), folder, names).arranged()
    except InvalidValueError as error:
        if is_one_axis:
            return in_order
        raise InvalidValueError(f"{error} {_HOW_TO_STACK}") from None
    if is_one_axis:
        return arrangement if len(arrangement.shape) == 1 else in_order
    # With a pattern, the user has chosen the planes.
    if arrangement.gap and all(file.parent == place for file in files):
        pattern = f"{glob.escape(str(place))}/*{Path(names[0]).suffix}"
        advice = f"To use those that are there, name them as '{pattern}'. " if folder else ""
        raise InvalidValueError(
            f"{place} lacks some of its planes. {arrangement.gap} {advice}{_HOW_TO_STACK}"
        )
    return arrangement


def open_stack(
    place: Folder, files: list[Folder], opener: Opener, given_axes: object = None
) -> Source:
    given, files = files, _without_companions(files)
    first = opener(files[0])
    assert first.reader
    if len(files) > 1 and set(files) <= set(first.reader.places()):
        return first  # they are the files of one OME-TIFF
    count = 0 if given_axes is None else len(letters(given_axes, "axes"))
    arrangement = _arranged(place, files, is_one_axis=count == len(first.shape) + 1)
    if arrangement.order[0]:
        first = opener(files[arrangement.order[0]])
    files = [files[number] for number in arrangement.order]
    reader = StackReader(place, files, arrangement.shape, first, opener)
    axes = stack_metadata.letters(first, arrangement)
    firsts = reader.open_channels(axes.index("c")) if "c" in axes else [first]
    metadata = stack_metadata.described(firsts, axes, arrangement.channels)

    step = ceil_div(len(files), _MAX_CHECKED) * (100 if place.is_remote else 1)
    positions = reader.each(
        lambda n: reader.checked(n).metadata.position, range(0, len(files), step)
    )
    if len(set(positions)) > 1:
        metadata = dropping(dataclasses.replace(metadata, position=None), UNUSABLE_POSITION)
    notes = [
        f"{plural(len(files), 'file')}, {files[0].name} to {files[-1].name}, are the "
        f"{'axes' if axes[1:] else 'axis'} {axes}; set axes if that is wrong."
    ]
    if left_out := sorted(set(given) - set(files), key=str):
        notes.append(f"It leaves out {plural(len(left_out), 'file')}, such as {left_out[0].name}.")
    notes += filter(None, [arrangement.gap])
    metadata = dataclasses.replace(metadata, notes=(*metadata.notes, *notes))
    layout = None
    if attributes := stack_metadata.attributes(first):
        layout = source_with(reader, metadata, attributes, is_chunked=False).layout
    return Source(reader, layout, metadata, variable=first.variable)
