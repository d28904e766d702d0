"""The layouts 1 and 2 of bioformats2raw, which it wrote before its version 0.3.

Their `multiscales` have neither axes nor scales. The axes are in the order of the file that was
converted, which only the OME-XML states, and that lies beside the store or at its root.
"""

import contextlib
import functools
import itertools
from xml.dom import minidom
from xml.etree.ElementTree import Element

import numpy as np

from pipeline.core.geometry import Shape
from pipeline.errors import InvalidValueError
from pipeline.formats.tiff import ome_xml
from pipeline.formats.zarr.ome_zarr_groups import (
    LAYOUT,
    Document,
    Group,
    groups_above,
    shape_at,
    usual_scale,
)
from pipeline.storage.places import inside

XML = "METADATA.ome.xml"
_AXES = "tczyx"


def is_old(root: Group) -> bool:
    return str(root.ome.get(LAYOUT)) in ("1", "2")


def completed(image: Group, entry: Document) -> Document:
    """Add the axes and scales from the OME-XML to an entry of `multiscales` of an old layout."""
    if "axes" in entry:
        return entry
    folder = image.folder.resolved()
    root = image if LAYOUT in image.ome else next(groups_above(folder, 1), None)
    if not (root and is_old(root) and (xml := _old_xml(root))):
        return entry
    images, name = _images(xml), "0" if root is image else folder.name
    shapes = [shape_at(inside(folder, level["path"])) for level in entry["datasets"]]
    if not (name.isdecimal() and int(name) < len(images) and len(shapes[0]) == len(_AXES)):
        raise InvalidValueError(f"The {XML} of {root.folder} does not describe the image {name}.")
    pixels = images[int(name)].find("{*}Pixels")
    order = _order({} if pixels is None else pixels.attrib, shapes[0])
    letters = order or "???yx"
    known = ome_xml.metadata(images[int(name)], images[int(name)], letters)
    lengths = zip(letters, known["spacing"], strict=True)
    sizes = {letter: (length.value, length.unit) for letter, length in lengths if length}
    sizes |= {"t": (known["interval"], "second")} if known["interval"] else {}
    # If the order is in doubt, the axes get no names, and so the user is asked for them.
    axes = [{"name": order and a} | ({"unit": sizes[a][1]} if a in sizes else {}) for a in letters]
    datasets = list(entry["datasets"])
    for number, shape in enumerate(shapes):
        if len(shape) == len(_AXES):
            first = [sizes.get(letter, (1.0,))[0] for letter in letters]
            scale = np.multiply(first, usual_scale(shapes[0], shape)).tolist()
            steps = [{"type": "scale", "scale": scale}]
            datasets[number] = {"coordinateTransformations": steps} | datasets[number]
    return entry | {"axes": axes, "datasets": datasets}


def _order(pixels: dict[str, str], shape: Shape) -> str | None:
    """Return the axes of an array, or None if they are in doubt.

    The option --dimension-order changed the arrays but not the OME-XML, so the sizes must agree.
    """
    fitting = [
        letters
        for letters in ("".join(each) + "yx" for each in itertools.permutations("tcz"))
        if [pixels.get(f"Size{letter.upper()}") for letter in letters] == list(map(str, shape))
    ]
    if (stated := pixels.get("DimensionOrder", "").lower()[::-1]) in fitting:
        return stated
    long = {tuple(a for a, n in zip(each, shape, strict=True) if n > 1) for each in fitting}
    return fitting[0] if len(long) == 1 else None


def _old_xml(root: Group) -> bytes | None:
    folder = root.folder.resolved()
    for place in (folder / "OME", folder, folder.parent):
        with contextlib.suppress(NotADirectoryError):
            if (xml := place.read_optional(XML, ome_xml.MOST_BYTES)) is not None:
                if not _images(xml):
                    raise InvalidValueError(f"{place / XML} is damaged, or describes no image.")
                return xml
    return None


@functools.lru_cache(1)  # Every image of a series needs the same file.
def _images(xml: bytes) -> list[Element]:
    root = ome_xml.parsed(xml)
    return [] if root is None else root.findall("{*}Image")


def xml_for_output(root: Group) -> bytes | None:
    """Return a store's OME-XML, brought up to layout 3: tczyx, with no reference to pixel data."""
    if not is_old(root):
        return (root.folder / "OME").read_optional(XML, ome_xml.MOST_BYTES)
    if (xml := _old_xml(root)) is None:
        return None
    document = minidom.parseString(xml)  # ElementTree would rename the namespaces' prefixes.
    for pixels in document.getElementsByTagNameNS("*", "Pixels"):
        pixels.setAttribute("DimensionOrder", _AXES[::-1].upper())
        for kind in ("BinData", "TiffData", "MetadataOnly"):
            for each in pixels.getElementsByTagNameNS("*", kind):
                pixels.removeChild(each)
        mark = document.createElement(pixels.tagName.removesuffix("Pixels") + "MetadataOnly")
        pixels.insertBefore(mark, next(iter(pixels.getElementsByTagNameNS("*", "Plane")), None))
    return document.toxml("utf-8")
