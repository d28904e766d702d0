"""Opens NIfTI-1 and NIfTI-2. nibabel parses the header.

The axes are in the order of storage, t, z, y, x, which is the reverse of nibabel's.
"""

import dataclasses
import re
from typing import Any

import numpy as np

from pipeline.core import dtypes
from pipeline.core.metadata import Metadata
from pipeline.core.units import Length, seconds
from pipeline.formats.attributes import dropping, placed, shortest, source_with
from pipeline.formats.entry import Format, Request
from pipeline.formats.mosaic import Member
from pipeline.formats.source import UNUSABLE_POSITION, Source
from pipeline.formats.volumes import gzipped
from pipeline.storage import Folder, Reader

# The attribute that keeps an affine which flips or turns the image. Like nibabel's, it takes the
# indices along x, y and z to the world.
AFFINE = "nifti_affine"

_AXES = "xyztcuv"  # The fifth holds the parts of a vector.
_LABELS, _CIFTI = (1002, 1003), range(3000, 3100)  # intent codes
_LENGTH_BITS, _TIME_BITS = 0o07, 0o70
_LENGTHS, _TIMES = {1: "m", 2: "mm", 3: "um"}, {8: "s", 16: "ms", 24: "us"}
_EXTENSION_FLAG_BYTES = 4


def _version(start: bytes) -> int | None:
    sizes = {int.from_bytes(start[:4], "little"), int.from_bytes(start[:4], "big")}
    if 348 in sizes and start[344:348] in (b"n+1\0", b"ni1\0"):
        return 1
    return 2 if 540 in sizes and start[4:8] in (b"n+2\0", b"ni2\0") else None


def _read(request: Request) -> Source:
    import nibabel

    start = gzipped.unpacked_start(request.start)
    kind: Any = nibabel.Nifti1Header if _version(start) == 1 else nibabel.Nifti2Header
    if len(start) < kind.sizeof_hdr:
        raise ValueError("it is cut short within its header")
    header = kind(start[: kind.sizeof_hdr], check=False)
    # nibabel makes these two corrections when it loads a file.
    header["pixdim"] = [-1 if header["pixdim"][0] == -1 else 1, *abs(header["pixdim"][1:])]
    intent, shape = int(header["intent_code"]), header.get_data_shape()[::-1]
    if intent in _CIFTI:
        raise ValueError("it is CIFTI, whose values do not lie on a grid")
    if not shape or min(shape) < 1:
        raise ValueError(f"its shape is {shape}")
    names, dtype = tuple(_AXES[: len(shape)][::-1]), header.get_data_dtype()
    if colours := len(dtype.names or ()):
        names = (*(name.replace("c", "w") for name in names), "c")
        shape, dtype = (*shape, colours), dtype[0]
    dtypes.supported(dtype, "The image's dtype")
    is_packed = request.start.startswith(gzipped.GZIP_START)
    metadata = Metadata(
        f"NIfTI-{_version(start)}",
        "gzip" if is_packed else "none",
        names,
        is_rgb=bool(colours),
        alpha=3 if colours == 4 else None,
        categorical=intent in _LABELS,
    )
    metadata, attributes = _calibrated(metadata, header), _attributes(header, bool(colours))
    if (
        UNUSABLE_POSITION in metadata.extras
        and np.isfinite(affine := header.get_best_affine()).all()
    ):
        attributes[AFFINE] = affine.tolist()
    if intent and intent not in _LABELS:
        metadata = dropping(metadata, "NIfTI's intent")
    if any(start[kind.sizeof_hdr :][:1]):
        metadata = dropping(metadata, "NIfTI's extensions")
    reader = _reader(request.place, header, shape, dtype, is_packed)
    return source_with(reader, metadata, attributes, is_chunked=False)


def _reader(file: Folder, header: Any, shape: Any, dtype: Any, is_packed: bool) -> Reader:
    offset = header.get_data_offset()
    if header["magic"].item() == header.single_magic:
        offset = max(offset, header.sizeof_hdr + _EXTENSION_FLAG_BYTES)
        return gzipped.raw_reader(file, offset, shape, dtype, is_packed=is_packed)
    name = re.sub(r"\.hdr(?=(\.gz)?$)", ".img", file.name)
    if name == file.name:
        raise ValueError("it is only a header, so its name must end in .hdr, beside an .img")
    pixels = file.parent / name
    reader = gzipped.raw_reader(pixels, max(offset, 0), shape, dtype, is_packed=is_packed)
    return Member(reader, file, [file, pixels])


def _attributes(header: Any, is_colour: bool) -> dict[str, Any]:
    found: dict[str, Any] = {}
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0) and not is_colour:
        found = {"scale_factor": slope, "add_offset": intercept}
    if text := header["descrip"].item().partition(b"\0")[0].decode(errors="replace"):
        found["description"] = text
    return found


def _calibrated(metadata: Metadata, header: Any) -> Metadata:
    names, units = metadata.names or (), int(header["xyzt_units"])
    sizes = {
        name: shortest(n.item()) for name, n in zip("xyzt", header["pixdim"][1:], strict=False)
    }
    unit, notes = _LENGTHS.get(units & _LENGTH_BITS), []
    has_affine = bool(header["sform_code"] or header["qform_code"])
    if unit is None and (has_affine or any(sizes[n] not in (0, 1) for n in "xyz" if n in names)):
        unit, notes = "mm", ["It states no unit of length, so its voxel size is taken to be in mm."]
    metadata = dataclasses.replace(
        metadata,
        spacing=tuple(
            Length.stated(sizes[n], unit) if n in ("x", "y", "z") else None for n in names
        ),
        interval=seconds(sizes["t"], _TIMES.get(units & _TIME_BITS)) if "t" in names else None,
        notes=tuple(notes),
    )
    if "t" in names and header["toffset"]:
        metadata = dropping(metadata, "the time of the first frame")
    if not has_affine:
        return metadata
    # A position can only say where an image lies whose axes are those of the world.
    affine, steps = header.get_best_affine(), [sizes[name] for name in "xyz"]
    if not np.allclose(affine[:3, :3], np.diag(steps), rtol=1e-5, atol=1e-6 * max(steps)):
        return dropping(metadata, UNUSABLE_POSITION)
    origin = dict(zip("xyz", map(shortest, affine[:3, 3].tolist()), strict=True))
    return placed(metadata, [origin.get(name or "", 0) for name in names])


FORMAT = Format(
    "NIfTI",
    (".nii", ".nii.gz"),
    lambda request: _version(gzipped.unpacked_start(request.start)) is not None,
    _read,
    extra="nifti",
    modules=("nibabel",),
)
