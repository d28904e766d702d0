"""Read PNG and JPEG files, which can only be decoded whole."""

import contextlib
import functools
import json
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, slices
from pipeline.core.metadata import PALETTE, TRANSPARENCY, Metadata
from pipeline.formats.maps import masks, sidecars
from pipeline.formats.source import Source
from pipeline.storage import Folder, side_files, streams
from pipeline.storage.folders import Entry
from pipeline.storage.output import PNG_START, RECORD_ATTRIBUTE
from pipeline.storage.reader import FileReader

JPEG_START = b"\xff\xd8\xff"
PROFILE, EXIF, TEXT = "the colour profile", "EXIF data", "the picture's text"
_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
_KEPT_BYTES = 2**28  # up to this size, a picture stays decoded for the next tile
_ORIENTATION = 274
_decoding = threading.Lock()


class PictureReader(FileReader):
    is_shared = True  # whether tiles share one decoded copy; false for the planes of a stack
    companions: Sequence[Folder] = ()

    def places(self) -> list[Folder]:
        return [self.file, *self.companions]

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        with self.wrap_errors():
            if self.is_shared and math.prod(self.shape) * self.dtype.itemsize <= _KEPT_BYTES:
                with _decoding:
                    pixels = _kept(self.file, self.entry)
            else:
                pixels = _decoded(self.file)
            out[...] = pixels.reshape(self.shape)[slices(box)]
        return 1


@functools.lru_cache(maxsize=1)
def _kept(file: Folder, entry: Entry) -> Array:
    return _decoded(file)


def _parsed(stream: Any) -> tuple[Any, int, int]:
    """Return the picture with its bit depth and channel count. `Image.open` refuses large ones."""
    from PIL import JpegImagePlugin, PngImagePlugin

    start = stream.read(26)
    stream.seek(0)
    if start.startswith(PNG_START):
        return PngImagePlugin.PngImageFile(stream), start[24], _PNG_CHANNELS[start[25]]
    picture = JpegImagePlugin.JpegImageFile(stream)
    return picture, 8, len(picture.getbands())


def _decoded(file: Folder) -> Array:
    with streams.streamed(file) as stream:
        picture, bits, channels = _parsed(stream)
        if bits == 16 and channels > 1:  # Pillow would keep 8 bits of each
            import imagecodecs

            stream.seek(0)
            return imagecodecs.png_decode(stream.read())[..., :channels]
        pixels = np.asarray(picture)
        if pixels.dtype == bool:
            return (pixels.view(np.uint8) != 0).view(np.uint8)
        return pixels // (255 // (2**bits - 1)) if bits < 8 and picture.mode == "L" else pixels


def open_picture(file: Folder) -> Source:
    from PIL.Image import Exif

    with streams.streamed(file) as stream:
        picture, bits, channels = _parsed(stream)
        info, mode = dict(picture.info), picture.mode
    extras: dict[str, Any] = {PROFILE: info["icc_profile"]} if info.get("icc_profile") else {}
    notes = []
    if mode == "P":
        colours = np.frombuffer(picture.palette.getdata()[1], np.uint8).reshape(-1, 3)
        extras[PALETTE] = colours.T.astype(np.uint16) * 257
    if "exif" in info:
        extras[EXIF] = info["exif"]
        with contextlib.suppress(Exception):
            exif = Exif()
            exif.load(info["exif"])
            if exif.get(_ORIENTATION, 1) != 1:
                notes.append("Its EXIF data has it shown turned. The pixels are taken as stored.")
    record = None
    with contextlib.suppress(KeyError, ValueError):
        record = json.loads(info.pop(RECORD_ATTRIBUTE))
    if text := {key: value for key, value in info.items() if isinstance(value, str)}:
        extras[TEXT] = text
    if "dpi" in info:
        extras["the picture's dots per inch"] = None
    if "transparency" in info:
        extras[TRANSPARENCY] = None
    if getattr(picture, "n_frames", 1) > 1:
        extras["the frames after the first"] = None
    shape = (*picture.size[::-1], *([channels] if channels > 1 else []))
    metadata = Metadata(
        picture.format,
        "deflate" if picture.format == "PNG" else "jpeg",
        names=("y", "x", "c")[: len(shape)],
        channels=("cyan", "magenta", "yellow", "black") if mode == "CMYK" else (),
        is_rgb=channels >= 3 and mode != "CMYK",
        alpha=channels - 1 if channels in (2, 4) and mode != "CMYK" else None,
        categorical=mode == "P",
        notes=tuple(notes),
        record=record,
        extras=extras,
    )
    beside = side_files.readable(file)
    metadata = sidecars.described(metadata, (shape[0], shape[1], channels), beside)
    dtype = np.dtype("uint16" if bits == 16 else "uint8")
    reader, mask = PictureReader(file, shape, dtype, shape), masks.beside(beside)
    reader.companions = mask.places() if mask else []
    return masks.source(reader, "YXS"[: len(shape)], metadata, mask)
