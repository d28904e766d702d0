"""What ND2, CZI and LIF have in common: several images in a file, each stored plane by plane.

Their readers all work on the six `AXES`, and `source` drops those of length one.
"""

import abc
import dataclasses
import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.core import dtypes
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, Shape, cut_at_multiples, slices, within
from pipeline.core.metadata import Metadata
from pipeline.core.units import Length
from pipeline.formats.entry import Request
from pipeline.formats.source import Source, refuse_several
from pipeline.formats.tiff.ome_xml import NAME
from pipeline.storage import Folder, Reader, streams, waiting
from pipeline.storage.folders import File
from pipeline.storage.layout import check_limits
from pipeline.storage.reader import FileReader, Rearranged
from pipeline.util.text import plural
from pipeline.util.transfers import watched

AXES = "tczyxs"  # s is the red, green and blue of a colour camera
UNEVEN_TIMES = "the frames' times, which are not evenly spaced"

_MOST_IMAGES = 10**6
_MAX_WASTE, _SMALL_BYTES = 4, 2**14
_JITTER = 0.1  # the share of the interval by which one step may differ from it


class PlaneReader(FileReader):
    """Reads an image with the six `AXES`, one plane at a time.

    A plane holds as many channels as `chunks` says. `samples` gives the stored index of red, green
    and blue.
    """

    makes_copies = True

    def __init__(
        self, file: Folder, shape: Shape, dtype: DType, chunks: Shape, samples: Sequence[int] = (0,)
    ) -> None:
        dtypes.supported(dtype, "The image's dtype")
        if min(shape) < 1:
            raise ValueError("its image has no pixels")
        check_limits(chunks, None, dtype, "Export the image in tiles, or without compression.")
        super().__init__(file, shape, dtype, chunks)
        self._samples = list(samples)

    @abc.abstractmethod
    def plane(self, file: File, t: int, c: int, z: int, rows: range, columns: range) -> Array:
        """Return a part of the plane whose first channel is `c`, with the axes c, y, x and s."""

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        rows, columns, samples = box[3:]
        together = self.chunks[1]
        order = self._samples[samples.start : samples.stop] if self.shape[-1] > 1 else slice(None)
        parts = list(itertools.product(*map(cut_at_multiples, box[:3], (1, together, 1))))

        def read(part: Box) -> None:
            t, c, z = part
            first = c.start - c.start % together
            pixels = self.plane(file, t.start, first, z.start, rows, columns)
            target = out[slices(within(part, box[:3]))][0, :, 0]
            target[...] = pixels[c.start - first : c.stop - first, ..., order]

        with self.wrap_errors(), streams.opened(self.file) as file:
            waiting.for_each(watched(read, len(parts)), parts, remote=self.file.is_remote)
        return self.chunks_in(box)


def read_rows(
    file: File, start: int, strides: Shape, dtype: DType, rows: range, columns: range, depth: int
) -> Array:
    """Read a part of an uncompressed plane, whose pixels have `depth` adjacent values each.

    `strides` are the bytes from one row and from one column to the next.
    """
    start += rows.start * strides[0] + columns.start * strides[1]
    length = (len(columns) - 1) * strides[1] + depth * dtype.itemsize

    def read(first: int, count: int) -> Array:
        data = streams.exactly(file, start + first * strides[0], (count - 1) * strides[0] + length)
        shape = count, len(columns), depth
        return np.ndarray(shape, dtype, data, strides=(*strides, dtype.itemsize))

    if strides[0] <= max(_MAX_WASTE * length, _SMALL_BYTES):
        return read(0, len(rows))
    return np.concatenate([read(row, 1) for row in range(len(rows))])


def variants(name: str, others: Mapping[str, Sequence[int]]) -> list[tuple[str, dict[str, int]]]:
    """Split an image along the dimensions that are no axis of ours, such as tiles or views.

    Return the name of each part, such as "scan/tile2", and its index along those dimensions.
    """
    if math.prod(map(len, others.values())) > _MOST_IMAGES:
        raise ValueError(f"it claims to hold over {_MOST_IMAGES:,} images")
    found = []
    for indices in itertools.product(*others.values()):
        at = dict(zip(others, indices, strict=True))
        words = [f"{word}{index}" for word, index in at.items() if len(others[word]) > 1]
        found.append(("/".join(filter(None, [name, *words])), at))
    return found


def choose(request: Request, kind: str, names: Sequence[str]) -> int:
    """Return the index of the image that the user asked for, by its number or by its name."""
    if not names:
        raise ValueError("it holds no image that can be read")
    if not request.member and len(names) == 1:
        return 0
    counts = Counter(names)

    def can_be_typed(name: str) -> bool:
        is_path = all(re.search(r"[^.]", part) for part in name.split("/"))
        return counts[name] == 1 and is_path and not name.isdecimal()

    numbers = list(map(str, range(len(names))))
    members = [n if can_be_typed(n) else number for n, number in zip(names, numbers, strict=True)]
    if request.member not in (*numbers, *members):
        what = f"{kind} of {plural(len(names), 'image')}, numbered from 0"
        lack = f", and has no {request.member!r}" if request.member else ""
        refuse_several(request.place, what + lack, members)
    return (numbers if request.member in numbers else members).index(request.member)


def with_times(metadata: Metadata, times: Array, planned: float | None = None) -> Metadata:
    """Set the interval from the seconds at which the frames were taken, if they are evenly spaced.

    The `planned` interval is used if the microscope kept to it, or if no times were recorded.
    """
    if not (steps := np.diff(times)).any():
        return dataclasses.replace(metadata, interval=planned)
    mean = float(steps.mean())
    if not (np.abs(steps - mean) < _JITTER * mean).all():
        return dataclasses.replace(metadata, extras={**metadata.extras, UNEVEN_TIMES: None})
    is_kept = planned is not None and math.isclose(planned, mean, rel_tol=0.01)
    return dataclasses.replace(metadata, interval=planned if is_kept else float(f"{mean:.6g}"))


def micrometres(metres: object) -> Length | None:
    size = Length.stated(metres, "m")
    return size and Length(size.to(-6), -6)


def source(
    request: Request,
    number: int,
    name: str,
    reader: PlaneReader,
    metadata: Metadata,
    recorded: PlaneReader | None = None,
) -> Source:
    """Return the file's image `number`. The spacing and position in `metadata` are along z, y, x.

    `recorded` is a mask that is 0 where the file has no pixels.
    """
    kept = [axis for axis, n in enumerate(reader.shape) if n > 1 or AXES[axis] == "x"]
    letters = [AXES[axis] for axis in kept]
    is_rgb = "s" in letters and "c" not in letters
    spacing = dict(zip("zyx", metadata.spacing or (), strict=False))
    start = dict(zip("zyx", metadata.position or (), strict=False))
    position = tuple(float(start.get(letter, 0)) for letter in letters)
    has_names = not is_rgb and len(metadata.channels) == reader.shape[1] and any(metadata.channels)
    has_colours = "s" not in letters and len(metadata.colours) == reader.shape[1]
    metadata = dataclasses.replace(
        metadata,
        names=tuple("c" if is_rgb and letter == "s" else letter for letter in letters),
        spacing=tuple(map(spacing.get, letters)),
        position=position if any(position) else None,
        interval=metadata.interval if "t" in letters else None,
        channels=metadata.channels if has_names else (),
        colours=metadata.colours if has_colours and any(metadata.colours) else (),
        is_rgb=is_rgb,
        extras={**metadata.extras, **({NAME: name} if name else {})},
    )

    def squeezed(inner: Reader) -> Reader:
        if request.member:
            inner.folder = request.place / str(number)
            inner.name = f"{request.place}/{request.member}"
        return Rearranged(inner, tuple(inner.shape[axis] for axis in kept))

    return Source(squeezed(reader), metadata=metadata, valid=recorded and squeezed(recorded))
