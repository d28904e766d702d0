"""Read and write the OME-XML of an OME-TIFF. ElementTree escapes names, so none becomes markup."""

import contextlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from pipeline.core import units
from pipeline.core.dtypes import DType
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.formats.source import UNUSABLE_POSITION

MOST_BYTES = 2**28
NAME, REST = "the image's name", "the rest of the OME-XML, such as the instrument and positions"
HEIGHT = "the position of its one plane along z"
BITS = "the number of significant bits"
TYPES = {f"{u}int{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32)}
TYPES |= {"float32": "float", "float64": "double"}

_NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_SCHEMA = "{http://www.w3.org/2001/XMLSchema-instance}schemaLocation"
_PLAIN = {"OME", "Image", "Pixels", "Channel", "LightPath", "TiffData", "UUID"}
_OF_PLANE = re.compile(r"The[ZCT]|Position[XYZ](Unit)?")
_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MICROMETRE = "\N{MICRO SIGN}m"


def parsed(text: str | bytes) -> Element | None:
    with contextlib.suppress(ElementTree.ParseError, ValueError, LookupError):
        return ElementTree.fromstring(text)
    return None


def other_files(root: Element, own: str) -> list[str]:
    """Return the names of the other files that hold some of the planes."""
    named = {
        each.get("FileName", ""): each.text for each in root.iterfind(".//{*}TiffData/{*}UUID")
    }
    return sorted(
        name
        for name, uuid in named.items()
        if uuid != root.get("UUID") and (root.get("UUID") or name.lower() != own.lower())
    )


def metadata(root: Element, image: Element, names: Sequence[str | None]) -> dict[str, Any]:
    """Return the fields of `Metadata` that the XML states for `image`."""
    pixels = image.find("{*}Pixels")
    stated = {} if pixels is None else pixels.attrib
    channels = image.findall("{*}Pixels/{*}Channel")
    labels = tuple(each.get("Name", "") for each in channels)
    spacing = tuple(
        Length.stated(stated.get(key), stated.get(f"{key}Unit", _MICROMETRE))
        for key in (f"PhysicalSize{str(name).upper()}" for name in names)
    )
    planes = image.findall("{*}Pixels/{*}Plane")
    position = _position(planes, dict(zip(names, spacing, strict=True)))
    extras = {NAME: image.get("Name")} if image.get("Name") else {}
    of_planes = {key for plane in planes for key in plane.attrib}
    if position is None or (not of_planes & {"PositionX", "PositionY"} and _is_placed(root, image)):
        position, extras[UNUSABLE_POSITION] = None, None
    elif "PositionZ" in of_planes and "z" not in names:
        extras[HEIGHT] = None
    plain = _PLAIN | {"Plane"} if all(map(_OF_PLANE.fullmatch, of_planes)) else _PLAIN
    if any(each.tag.rpartition("}")[2] not in plain for each in root.iter()) or any(
        each.attrib.keys() - {"ID", "Name", "Color", "SamplesPerPixel"} for each in channels
    ):
        extras[REST] = None
    bits = stated.get("SignificantBits", "")
    if "int" in (kind := stated.get("Type", "")) and bits and not kind.endswith(f"int{bits}"):
        extras[BITS] = None
    if "PhysicalSizeZ" in stated and "z" not in names:
        extras["the thickness of its one plane"] = None
    return {
        "spacing": spacing,
        "position": position if any(position or ()) else None,
        "interval": units.seconds(
            stated.get("TimeIncrement"), stated.get("TimeIncrementUnit", "s")
        ),
        "channels": labels if any(labels) else (),
        "colours": tuple(_colour(each.get("Color", "")) for each in channels),
        "extras": extras,
    }


def _position(
    planes: Sequence[Element], spacing: Mapping[str | None, Length | None]
) -> tuple[float, ...] | None:
    """Return the first pixel's position in pixels, or None if the planes' cannot be used.

    They cannot if they do not lie on the pixel grid, or are not lengths. A position without a unit
    is not one, since the schema's default unit is the microscope's own "reference frame".
    """
    starts: dict[str | None, float] = {}
    for plane in planes:
        for letter in (a for a in "xyz" if a in spacing and f"Position{a.upper()}" in plane.attrib):
            key, size, z = f"Position{letter.upper()}", spacing.get(letter), plane.get("TheZ", "0")
            place = Length.parse(f"{plane.get(key)} {plane.get(f'{key}Unit')}")
            if place is None or size is None or not z.isdecimal():
                return None
            start = place / size - int(z) * (letter == "z")
            if not math.isclose(starts.setdefault(letter, start), start, abs_tol=1e-3):
                return None
    return tuple(starts.get(name, 0.0) for name in spacing)


def _is_placed(root: Element, image: Element) -> bool:
    """Return whether a stage label or a well's field states a position for `image`."""
    fields = (
        each
        for each in root.iterfind(".//{*}WellSample")
        if any(link.get("ID") == image.get("ID") for link in each.iterfind("{*}ImageRef"))
    )
    holders = [*image.iterfind("{*}StageLabel"), *fields]
    return any(each.attrib.keys() & {"X", "Y", "Z", "PositionX", "PositionY"} for each in holders)


def _colour(rgba: str) -> str | None:
    return f"{int(rgba) >> 8 & 0xFFFFFF:06X}" if re.fullmatch(r"-?[0-9]{1,10}", rgba) else None


def written(
    name: str | None,
    sizes: dict[str, int],
    samples: int,
    dtype: DType,
    spacing: dict[str, Length],
    position: Mapping[str, float],
    interval: float | None,
    channels: Sequence[tuple[str | None, str | None]],
) -> bytes:
    """Return the OME-XML for a new image.

    `sizes` is by axis letter, from the slowest axis to x. Each channel is a name and a colour.
    """
    root = Element("OME", {"xmlns": _NAMESPACE, _SCHEMA: f"{_NAMESPACE} {_NAMESPACE}/ome.xsd"})
    image = SubElement(root, "Image", {"ID": "Image:0"} | ({"Name": legal(name)} if name else {}))
    order = "".join(dict.fromkeys([*reversed(sizes), *"czt"])).upper()
    stated = {"ID": "Pixels:0", "DimensionOrder": order, "Type": TYPES[dtype.name]}
    stated |= {
        f"Size{a.upper()}": str(sizes.get(a, 1) * (samples if a == "c" else 1)) for a in "xyzct"
    }
    stated["Interleaved"] = str(samples > 1).lower()
    for letter in "xyz":
        if length := spacing.get(letter):
            key = f"PhysicalSize{letter.upper()}"
            stated |= {key: repr(length.value), f"{key}Unit": length.symbol}
    if interval:
        stated |= {"TimeIncrement": repr(interval), "TimeIncrementUnit": "s"}
    pixels = SubElement(image, "Pixels", stated)
    for number, (label, colour) in enumerate(channels):
        own = {"ID": f"Channel:0:{number}", "SamplesPerPixel": str(samples)}
        if label:
            own["Name"] = legal(label)
        if colour:
            own["Color"] = str(int.from_bytes(bytes.fromhex(f"{colour}FF"), signed=True))
        SubElement(pixels, "Channel", own)
    planes = sizes.get("z", 1) * sizes.get("c", 1) * sizes.get("t", 1)
    SubElement(pixels, "TiffData", {"IFD": "0", "PlaneCount": str(planes)})
    placed = [letter for letter in "xyz" if letter in position and letter in spacing]
    for z, c, t in itertools.product(*(range(sizes.get(a, 1)) for a in "zct")) if placed else ():
        own = {"TheZ": str(z), "TheT": str(t), "TheC": str(c)}
        for letter in placed:
            key, size = f"Position{letter.upper()}", spacing[letter]
            place = (position[letter] + z * (letter == "z")) * size.value
            own |= {key: repr(place), f"{key}Unit": size.symbol}
        SubElement(pixels, "Plane", own)
    return b'<?xml version="1.0" encoding="UTF-8"?>%s' % ElementTree.tostring(root, "us-ascii")


class Changes(NamedTuple):
    """What a job changes about the images that a copied OME-XML describes."""

    dtype: DType | None = None
    spacing: Mapping[str, Length] = {}
    has_new_range: bool = False

    @classmethod
    def of(cls, result: ImageSpec) -> "Changes":
        dtype = None if result.dtype == result.content.origin else result.dtype
        return cls(dtype, dict(result.new_spacing), result.metadata.has_new_range)

    @classmethod
    def joined(cls, every: Sequence["Changes"]) -> "Changes":
        dtype = next((each.dtype for each in every if each.dtype is not None), None)
        spacing = {letter: size for each in every for letter, size in each.spacing.items()}
        return cls(dtype, spacing, any(each.has_new_range for each in every))

    def applied(self, xml: bytes) -> bytes:
        """Return `xml` with the attributes of `Pixels` updated, and every other byte unchanged."""
        stated = {"Type": TYPES.get(self.dtype.name, "double")} if self.dtype else {}
        for letter in sorted(self.spacing.keys() & set("xyz")):
            key, length = f"PhysicalSize{letter.upper()}", self.spacing[letter]
            stated |= {key: repr(length.value), f"{key}Unit": length.symbol}

        def changed(tag: re.Match[bytes]) -> bytes:
            attributes = tag[2]
            for key, value in stated.items():
                if (new := f' {key}="{value}"'.encode("ascii", "xmlcharrefreplace")) not in tag[0]:
                    old = "Type|SignificantBits" if key == "Type" else key
                    attributes = new + re.sub(
                        rf"""\s({old})=["'][^"']*["']""".encode(), b"", attributes
                    )
            if self.has_new_range:
                attributes = re.sub(rb"""\sSignificantBits=["'][^"']*["']""", b"", attributes)
            return tag[1] + attributes

        return re.sub(rb"(<(?:\w+:)?Pixels)(\s[^>]*>)", changed, xml)


def legal(name: str) -> str:
    """Replace the characters that XML cannot represent."""
    return _ILLEGAL.sub("\N{REPLACEMENT CHARACTER}", name)
