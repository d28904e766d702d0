"""Opens MRC and CCP4 maps, tomograms and stacks. mrcfile describes the header."""

import dataclasses
import struct
from typing import Any

import numpy as np

from pipeline.core import dtypes
from pipeline.core.dtypes import DType
from pipeline.core.metadata import Metadata
from pipeline.core.units import Length
from pipeline.formats.attributes import dropping, placed, shortest
from pipeline.formats.entry import Format, Request
from pipeline.formats.source import UNUSABLE_POSITION, Source
from pipeline.formats.volumes import gzipped

_STACKS, _VOLUMES = (".mrcs", ".st", ".ali"), (".map", ".ccp4", ".rec")
_SUFFIXES = ".mrc", *_STACKS, *_VOLUMES
_HEADER_BYTES, _SIGNATURE_AT = 1024, 208
_BYTES, _RGB, _MODES = 0, 16, (0, 1, 2, 3, 4, 6, 12, 16, 101)
_VOLUME_STACKS = range(401, 631)  # space groups
_IMOD, _IMOD_AT = 1146047817, 152  # its stamp, which its flags follow
_SIGNED, _USUAL_ORIGIN, _HALF_BYTES = 1, 4, 16  # those flags


def _byte_order(start: bytes) -> str | None:
    """The order in which the header makes sense. Many writers do not state it."""
    if len(start) < _SIGNATURE_AT:
        return None
    fitting = {}
    for order in "<>":
        *lengths, mode = struct.unpack_from(f"{order}4i", start)
        axes = struct.unpack_from(f"{order}3i", start, 64)
        if min(lengths) > 0 and mode in _MODES and max(map(abs, axes)) <= 3:
            fitting[order] = max(lengths)
    return min(fitting, key=fitting.__getitem__, default=None)


def _name(request: Request) -> str:
    return request.place.name.lower().removesuffix(".gz")


def _recognises(request: Request) -> bool:
    start = gzipped.unpacked_start(request.start)
    is_named = start.startswith(b"MAP", _SIGNATURE_AT) or _name(request).endswith(_SUFFIXES)
    return is_named and _byte_order(start) is not None


def _read(request: Request) -> Source:
    from mrcfile.dtypes import HEADER_DTYPE

    start = gzipped.unpacked_start(request.start)
    if len(start) < _HEADER_BYTES:
        raise ValueError("it is cut short within its header")
    order: Any = _byte_order(start)
    header = np.frombuffer(start, HEADER_DTYPE.newbyteorder(order), 1).view(np.recarray)[0]
    stamp, flags = struct.unpack_from(f"{order}2i", start, _IMOD_AT)
    imod = flags if stamp == _IMOD else None
    if header.nsymbt < 0:
        raise ValueError(f"its extended header has {header.nsymbt} bytes")
    dtype = _dtype(header, imod).newbyteorder(order)
    axes, notes = _axes(header, _name(request))
    is_packed = request.start.startswith(gzipped.GZIP_START)
    metadata = Metadata(
        "MRC", "gzip" if is_packed else "none", tuple(axes), is_rgb="c" in axes, notes=notes
    )
    metadata = _calibrated(
        metadata, header, imod, has_origin=start.startswith(b"MAP", _SIGNATURE_AT)
    )
    others = {"MRC's extended header": header.nsymbt, "MRC's labels": header.nlabl}
    metadata = dropping(metadata, *(kind for kind, count in others.items() if count))
    offset, shape = _HEADER_BYTES + int(header.nsymbt), tuple(axes.values())
    reader = gzipped.raw_reader(request.place, offset, shape, dtype, is_packed=is_packed)
    return Source(reader, metadata=metadata)


def _dtype(header: Any, imod: int | None) -> DType:
    from mrcfile.utils import dtype_from_mode

    if header.mode == _RGB:
        return np.dtype("uint8")
    if header.mode != _BYTES:
        return dtypes.supported(dtype_from_mode(header.mode), "The image's dtype")
    if imod is not None and imod & _HALF_BYTES:
        raise ValueError("it has two pixels in each byte, which is not supported")
    # The standard's bytes are signed. Older files show by their range that theirs are not.
    is_unsigned = header.dmin >= 0 and header.dmax > 127 if imod is None else not imod & _SIGNED
    return np.dtype("uint8" if is_unsigned else "int8")


def _letters(header: Any) -> str:
    """The axes of space along which the sections, the rows and the columns run."""
    numbers = [abs(int(each)) for each in (header.maps, header.mapr, header.mapc)]
    return "".join("xyz"[n - 1] for n in numbers) if sorted(numbers) == [1, 2, 3] else "zyx"


def _axes(header: Any, name: str) -> tuple[dict[str, int], tuple[str, ...]]:
    """The length of each axis in the order of storage, and notes for the user."""
    sections, rows, columns = tuple(_letters(header))
    count, depth, notes = int(header.nz), int(header.mz), []
    if header.ispg in _VOLUME_STACKS:
        if depth < 1 or count % depth:
            raise ValueError(f"its {count} sections do not make volumes of {depth}")
        axes = {"t": count // depth, sections: depth}
    elif count == 1 and header.ispg == 0:
        axes = {}
    elif name.endswith(_STACKS) or (header.ispg == 0 and not name.endswith(_VOLUMES)):
        axes = {"t": count}
        notes = ["It is a stack of separate images, along t; set axes if it is a volume."]
    else:
        axes = {sections: count}
    axes |= {rows: int(header.ny), columns: int(header.nx)}
    return axes | ({"c": 3} if header.mode == _RGB else {}), tuple(notes)


def _calibrated(metadata: Metadata, header: Any, imod: int | None, *, has_origin: bool) -> Metadata:
    with np.errstate(all="ignore"):
        sizes = {a: float(f"{header.cella[a] / header[f'm{a}']:.7g}") for a in "xyz"}
    names = [name or "" for name in metadata.names or ()]
    spacing = tuple(Length.stated(sizes.get(name), "angstrom") for name in names)
    metadata = dataclasses.replace(metadata, spacing=spacing)
    if not np.isin(header.cellb.tolist(), (0, 90)).all():
        return dropping(metadata, "the angles of the unit cell", UNUSABLE_POSITION)
    # IMOD has long stored the origin with the opposite sign.
    sign = -1 if imod is not None and not imod & _USUAL_ORIGIN else 1
    origin = {a: sign * shortest(header.origin[a].item()) for a in "xyz"}
    if not (has_origin and any(origin.values())):
        starts = zip(
            _letters(header), (header.nzstart, header.nystart, header.nxstart), strict=True
        )
        origin = {
            letter: start and int(start) * (sizes[letter] or np.nan) for letter, start in starts
        }
    return placed(metadata, [origin.get(name, 0) for name in names])


FORMAT = Format("MRC", _SUFFIXES, _recognises, _read, extra="mrc", modules=("mrcfile",))
