"""OME-TIFFs whose metadata is in another file: a .companion.ome, or one of the other TIFFs."""

from xml.etree import ElementTree

from pipeline.formats.tiff import ome_xml
from pipeline.storage import Folder, streams
from pipeline.storage.output import TIFF_STARTS
from pipeline.storage.places import inside


def is_companion(start: bytes) -> bool:
    return b"openmicroscopy.org/Schemas/OME" in start and b"\0" not in start


def named_in(own: ElementTree.Element | None, file: Folder) -> Folder | None:
    """Return the file to which a TIFF's `own` OME-XML refers for the rest, if it does."""
    stated = None if own is None else own.find("{*}BinaryOnly")
    return None if stated is None else inside(file.parent, stated.get("MetadataFile"))


def read(companion: Folder) -> ElementTree.Element:
    import tifffile

    with streams.streamed(companion) as stream:
        if stream.read(4).startswith(TIFF_STARTS) and not stream.seek(0):
            with tifffile.TiffFile(stream) as tiff:
                text: str | bytes = tiff.ome_metadata or ""
        else:
            text = companion.parent.read(companion.name, ome_xml.MOST_BYTES) or ""
    if (root := ome_xml.parsed(text)) is None:
        raise ValueError(f"the OME-XML in {companion.name} is cut short or damaged")
    return root


def first_files(root: ElementTree.Element) -> list[str]:
    """Return the name of one file of each image."""
    links = (image.find("{*}Pixels/{*}TiffData/{*}UUID") for image in root.iterfind("{*}Image"))
    return ["" if link is None else link.get("FileName", "") for link in links]


def for_file(root: ElementTree.Element, file: Folder, own: ElementTree.Element) -> str:
    """Return the companion's XML as `file` would hold it, with only the images that are in it."""
    for image in root.findall("{*}Image"):
        links = image.iterfind("{*}Pixels/{*}TiffData/{*}UUID")
        mine = (e for e in links if e.text == own.get("UUID") or e.get("FileName") == file.name)
        if (link := next(mine, None)) is None:
            root.remove(image)
        else:
            root.set("UUID", link.text or "")
    if root.find("{*}Image") is None:
        raise ValueError("its companion file does not list it")
    return ElementTree.tostring(root, "unicode")
