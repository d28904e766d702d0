"""Read Leica's LIF. liffile parses the file, and the pixels are read from where it says.

An image is one uncompressed block. Its XML gives the bytes from one index to the next along each
dimension, and the offset of each channel.
"""

from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from pipeline.core import units
from pipeline.core.dtypes import Array, DType
from pipeline.core.metadata import Metadata
from pipeline.core.units import Length
from pipeline.formats.entry import Format, Request
from pipeline.formats.raw import row_chunks
from pipeline.formats.source import UNUSABLE_POSITION, Source
from pipeline.formats.vendors import microscopes
from pipeline.formats.vendors.microscopes import PlaneReader
from pipeline.storage import streams
from pipeline.storage.folders import File

REST = "the rest of the LIF metadata, such as the instrument and the stage"
SCALE = "the scale and unit of the values"

_START, _ROOT = b"p\0\0\0", "<LMSDataContainerHeader".encode("utf-16-le")
_XML_START = 13
_AXES = "t", "z", "y", "x"
_SPECTRA = "emission", "excitation"
_DIMENSIONS = dict(
    enumerate(["x", "y", "z", "t", "emission", "rotation", "slice", "part", "excitation"], 1)
) | {10: "tile", 11: "loop"}
_COLOURS = {"red": "FF0000", "green": "00FF00", "blue": "0000FF", "gray": "FFFFFF"}
_COLOURS |= {"cyan": "00FFFF", "magenta": "FF00FF", "yellow": "FFFF00"}
_RGB_TAGS = "1", "2", "3"


class _Dimension(NamedTuple):
    length: int = 1
    stride: int = 0  # in bytes
    origin: float = 0
    step: float = 0
    unit: str = ""


class _Channel(NamedTuple):
    offset: int  # in bytes
    dtype: DType
    name: str = ""
    colour: str | None = None
    samples: tuple[int, ...] = (0,)  # for RGB, where red, green and blue lie within a pixel


class _Image(NamedTuple):
    name: str
    element: Element
    dimensions: dict[str, _Dimension]
    channels: list[_Channel]
    at: dict[str, int]  # its index along the dimensions that are no axes


class _Pixels(PlaneReader):
    starts: list[int]  # the offset in the file of each channel's first pixel
    strides: tuple[int, ...]  # along `_AXES`

    def plane(self, file: File, t: int, c: int, z: int, rows: range, columns: range) -> Array:
        start = self.starts[c] + t * self.strides[0] + z * self.strides[1]
        strides, depth = self.strides[2:], self.shape[-1]
        return microscopes.read_rows(file, start, strides, self.dtype, rows, columns, depth)[None]


def _elements(parent: Element, path: str = "") -> Iterator[tuple[str, Element]]:
    """Yield the images below `parent` with their paths.

    liffile's own list leaves out an image that has another's name, and opens files that the XML
    refers to.
    """
    for each in parent.iterfind("Children/Element"):
        name = path + each.get("Name", "")
        if each.find("Data/Image/ImageDescription/Channels/ChannelDescription") is not None:
            yield name, each
        yield from _elements(each, f"{name}/")


def _dimensions(element: Element) -> dict[str, _Dimension]:
    found: dict[str, _Dimension] = {}
    for number, each in enumerate(element.iterfind("Data/Image/*/Dimensions/DimensionDescription")):
        if (length := int(each.attrib["NumberOfElements"])) == 1:
            continue
        word = _DIMENSIONS.get(int(each.attrib["DimID"]))
        step = float(each.get("Length", 0)) / (length - 1)  # it spans from centre to centre
        found[word if word and word not in found else f"dimension{number}-"] = _Dimension(
            length,
            int(each.attrib["BytesInc"]),
            float(each.get("Origin", 0)),
            step,
            each.get("Unit", ""),
        )
    return found


def _dtype(channel: Element) -> DType:
    size = next((n for n in (1, 2, 4) if int(channel.attrib["Resolution"]) <= 8 * n), 8)
    return np.dtype(f"<{'f' if channel.get('DataType') == '1' else 'u'}{size}")


def _channels(element: Element) -> list[_Channel]:
    stated = element.findall("Data/Image/*/Channels/ChannelDescription")
    stated.sort(key=lambda each: int(each.attrib["BytesInc"]))
    names = [each.findtext("ChannelProperty[Key='DyeName']/Value") or "" for each in stated]
    # Older files name the dyes only at the detectors, in the channels' order if all scan at once.
    if not any(names) and element.find("Data/Image/*/LDM_Block_Sequential") is None:
        bands = element.iterfind("Data/Image/*/ATLConfocalSettingDefinition//MultiBand")
        dyes = [dye for each in bands if (dye := each.get("DyeName"))]
        names = dyes if len(dyes) == len(stated) else names
    channels = [
        _Channel(
            int(each.attrib["BytesInc"]),
            _dtype(each),
            name.removeprefix("Leica/"),
            _COLOURS.get(each.get("LUTName", "").lower()),
        )
        for each, name in zip(stated, names, strict=True)
    ]
    tags, firsts = [each.get("ChannelTag", "") for each in stated], channels[::3]
    interleaved = [(c.offset + n * c.dtype.itemsize, c.dtype) for c in firsts for n in range(3)]
    is_rgb = sorted(tags[:3]) == list(_RGB_TAGS) and tags == tags[:3] * len(firsts)
    if is_rgb and interleaved == [each[:2] for each in channels]:
        samples = tuple(map(tags.index, _RGB_TAGS))
        return [_Channel(each.offset, each.dtype, samples=samples) for each in firsts]
    return channels


def _images(name: str, element: Element) -> Iterator[_Image]:
    """Yield one image for each tile and so on, and for each channel if their types differ."""
    dimensions, channels = _dimensions(element), _channels(element)
    others = {word: range(each.length) for word, each in dimensions.items() if word not in _AXES}
    spectra = [word for word in _SPECTRA if word in others]
    if len(spectra) == len(channels) == 1 and len(others[spectra[0]]) < 2**16:
        (_, stride, origin, step, unit), (own,) = dimensions[spectra[0]], channels
        channels = [
            own._replace(
                offset=own.offset + n * stride,
                name=f"{(origin + n * step) * 1e9:.6g} nm" if unit == "m" else "",
                colour=None,
            )
            for n in others.pop(spectra[0])
        ]
    if len({each.dtype for each in channels}) > 1:
        others["channel"] = range(len(channels))
    for path, at in microscopes.variants(name, others):
        chosen = [channels[at.pop("channel")]] if "channel" in at else channels
        yield _Image(path, element, dimensions, chosen, at)


def open_lif(request: Request) -> Source:
    import liffile

    with streams.opened(request.place) as file:
        xml_bytes = 2 * int.from_bytes(request.start[_XML_START - 4 : _XML_START], "little")
        streams.exactly(file, _XML_START + xml_bytes - 1, 1)
    with streams.streamed(request.place) as stream, liffile.LifFile(stream) as opened:
        root, blocks = opened.xml_element, opened.memory_blocks
    elements = (each for project in root.iterfind("Element") for each in _elements(project))
    images = [image for each in elements for image in _images(*each)]
    number = microscopes.choose(request, "a LIF file", [image.name for image in images])
    image = images[number]
    memory = image.element.find("Memory")
    block = blocks.get("" if memory is None else memory.get("MemoryBlockID", ""))
    if block is None:
        raise ValueError(f"it is cut short or damaged: the pixels of {image.name} are missing")
    reader = _reader(request, image, block.offset, block.size)
    return microscopes.source(request, number, image.name, reader, _metadata(image))


def _reader(request: Request, image: _Image, offset: int, size: int) -> _Pixels:
    t, z, y, x = axes = [image.dimensions.get(letter, _Dimension()) for letter in _AXES]
    dtype, samples = image.channels[0].dtype, image.channels[0].samples
    shape = t.length, len(image.channels), z.length, y.length, x.length, len(samples)
    chunks = 1, 1, 1, *row_chunks(shape[3:], dtype)[:1], *shape[4:]
    reader = _Pixels(request.place, shape, dtype, chunks, samples)
    start = offset + sum(image.dimensions[word].stride * n for word, n in image.at.items())
    reader.starts = [start + each.offset for each in image.channels]
    reader.strides = tuple(each.stride for each in axes)
    pixel = len(samples) * dtype.itemsize
    is_by_rows = y.length == 1 or y.stride >= x.stride * x.length
    if not is_by_rows or any(each.stride < pixel for each in image.dimensions.values()):
        raise ValueError(f"the pixels of {image.name} are not stored in rows of whole bytes")
    end = max(reader.starts) + sum(each.stride * (each.length - 1) for each in axes) + pixel
    if min(reader.starts) < offset or end > offset + size:
        raise ValueError(
            f"{image.name} was not recorded to its end: it has {size:,} of {end - offset:,} bytes"
        )
    if end > reader.entry.size:
        raise ValueError(f"it is cut short: {reader.entry.size:,} bytes, of at least {end:,}")
    return reader


def _metadata(image: _Image) -> Metadata:
    t, *space = (image.dimensions.get(letter, _Dimension()) for letter in _AXES)
    sizes = [Length.stated(abs(each.step), each.unit) for each in space]
    extras: dict[str, None] = {REST: None}
    # An axis that runs backwards has no position in our terms. Nor has a tile, since the stage's
    # axes may be turned or mirrored against the image's.
    if any(each.step < 0 for each in space) or "tile" in image.at:
        extras[UNUSABLE_POSITION] = None
    stated = image.element.iterfind("Data/Image/*/Channels/ChannelDescription")
    if any(each.get("Unit") for each in stated):
        extras[SCALE] = None
    starts = (a.origin / a.step if size else 0 for a, size in zip(space, sizes, strict=True))
    return Metadata(
        "LIF",
        spacing=tuple(size and microscopes.micrometres(size.to(0)) for size in sizes),
        position=None if UNUSABLE_POSITION in extras else tuple(round(n, 6) for n in starts),
        interval=units.seconds(f"{t.step:.12g}", t.unit),
        channels=tuple(each.name for each in image.channels),
        colours=tuple(each.colour for each in image.channels),
        extras=extras,
    )


FORMAT = Format(
    "Leica's LIF",
    (".lif",),
    lambda request: request.start.startswith(_START) and _ROOT in request.start,
    open_lif,
    has_members=True,
    extra="vendor",
    modules=("liffile",),
)
