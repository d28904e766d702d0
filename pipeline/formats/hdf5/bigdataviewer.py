"""What BigDataViewer's layout of an HDF5 file, and the XML beside it, say about one volume."""

import dataclasses
import re
from typing import Any

import numpy as np

from pipeline.core.metadata import Metadata
from pipeline.core.units import Length
from pipeline.formats.attributes import dropping
from pipeline.formats.hdf5.hdf5_files import Files, Found, is_elsewhere
from pipeline.formats.source import UNUSABLE_POSITION
from pipeline.formats.tiff import ome_xml

_VOLUME = re.compile(r"/t\d{5}/s(\d{2,})/(\d+)/cells")
_MOST_XML_BYTES, _MOST_LEVELS = 2**26, 64


def described(
    files: Files, found: Found, metadata: Metadata, attributes: dict[str, Any]
) -> tuple[Metadata, dict[str, Any]]:
    """Add to the metadata and attributes of a dataset, if it is such a volume."""
    if not (named := _VOLUME.fullmatch(found.path)) or found.node.ndim != 3:
        return metadata, attributes
    setup, level = named[1], int(named[2])
    with files.root(files.file) as root:
        if not root.id.links.exists(f"s{setup}".encode()):
            return metadata, attributes
    with files.find(f"s{setup}") as group, files.find(f"s{setup}/resolutions") as levels:
        # Unless a type is stated, 16-bit pixels are unsigned, though they are stored as signed.
        if found.node.dtype.name == "int16" and "dataType" not in group.node.attrs:
            attributes = attributes | {"_Unsigned": "true"}
        if is_elsewhere(levels.node) or not level < len(levels.node) <= _MOST_LEVELS:
            raise ValueError(f"{levels.path} does not list level {level}")
        factors = np.ravel(levels.node[level]).tolist()
    metadata = dataclasses.replace(metadata, names=tuple("zyx"))
    name = f"{files.file.name.rpartition('.')[0]}.xml"
    root = ome_xml.parsed(files.file.parent.read_optional(name, _MOST_XML_BYTES) or b"")
    voxel = None if root is None else root.find(f".//ViewSetup[id='{int(setup)}']/voxelSize")
    if voxel is None:
        return metadata, attributes
    sizes = zip(voxel.findtext("size", "").split(), factors, strict=True)
    spacing = [
        Length.stated(float(size) * factor, voxel.findtext("unit")) for size, factor in sizes
    ]
    metadata = dataclasses.replace(metadata, spacing=tuple(spacing[::-1]))
    return dropping(metadata, "BigDataViewer's registration", UNUSABLE_POSITION), attributes
