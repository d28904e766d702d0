"""The tags that make a TIFF a GeoTIFF. GDAL encodes the georeference, and we copy its tags."""

import functools
import io
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from pipeline.core.metadata import Metadata
from pipeline.formats.maps import gdal
from pipeline.formats.maps.georeference import GEO as GEO
from pipeline.formats.maps.georeference import Georeference
from pipeline.formats.tiff import ome_xml

Tag = tuple[int, int, int, Any]  # code, type, count, value

# Keys of `Metadata.extras`. `GDAL` and `STATISTICS` hold items as GDAL's TIFF tag has them.
GDAL, STATISTICS = "GDAL's metadata", "the bands' statistics"
SCALING = "the bands' scale and offset"
# The pixel scale, the tie points, the matrix, the three tags of the GeoKeys, and the RPCs.
PLACING_TAGS = 33550, 33922, 34264, 34735, 34736, 34737, 50844
METADATA_TAG, NODATA_TAG = 42112, 42113


def copied_tags(page: Any, codes: Sequence[int]) -> tuple[Tag, ...]:
    """Return the page's tags with these codes. Text is not decoded, since keys point into it."""
    found, file = [], page.parent.filehandle
    for tag in (page.tags[code] for code in codes if code in page.tags):
        if tag.dtype in (1, 2, 7):
            file.seek(tag.valueoffset)
            value = file.read(tag.count)
        else:
            value = tuple(tag.value.tolist()) if hasattr(tag.value, "tolist") else tag.value
        found.append((tag.code, int(tag.dtype), tag.count, value))
    return tuple(found)


def item(name: str, text: str, band: int | None, **kinds: str | None) -> ElementTree.Element:
    """Return an item of GDAL's metadata. GDAL escapes its text once more than XML needs."""
    stated = {"name": name, "sample": None if band is None else str(band), **kinds}
    made = ElementTree.Element("Item", {key: value for key, value in stated.items() if value})
    made.text = escape(ome_xml.legal(text))
    return made


def band_item(role: str, band: int, text: str) -> ElementTree.Element:
    """Return the item for one property of a band, such as its scale or description."""
    return item(role.upper(), text, band, role=role)


def tags(metadata: Metadata, channels: Sequence[str]) -> Iterator[Tag]:
    if georeference := metadata.extras.get(GEO):
        yield from _encoded(georeference)[0]
    root = ElementTree.Element("GDALMetadata")
    root.extend([*metadata.extras.get(GDAL, ()), *(metadata.extras.get(STATISTICS) or ())])
    if not any(each.get("role") in ("description", "colorinterp") for each in root):
        root.extend([band_item("description", band, name) for band, name in enumerate(channels)])
    if len(root):
        yield METADATA_TAG, 2, 0, ElementTree.tostring(root, "unicode").encode()


def lost_part(georeference: Georeference) -> str | None:
    """Name the part of the CRS that a GeoTIFF's keys cannot hold, or return None."""
    from rasterio import CRS

    if georeference.crs is None or (kept := _encoded(georeference)[1]) == georeference.crs:
        return None
    if kept is None:
        return "the CRS"
    before, after = (CRS.from_wkt(each).to_dict() for each in (georeference.crs, kept))
    lost = [key for key in before if key not in after and key != "axis"]
    return f"parts of the CRS ({', '.join(lost)})" if lost else None


@functools.lru_cache(maxsize=16)  # each output asks several times
def _encoded(georeference: Georeference) -> tuple[tuple[Tag, ...], str | None]:
    """Have GDAL write a GeoTIFF of one pixel. Return its tags, and the CRS that they state."""
    import rasterio
    import tifffile

    stated: dict[str, Any] = {"crs": georeference.crs}
    # For samples at points, the tags count from the first pixel's centre. GDAL 3.10 would move
    # control points there in the wrong direction, so it is told to move nothing.
    stored = georeference.moved(0.5, 0.5) if georeference.is_point else georeference
    options = {"GTIFF_POINT_GEO_IGNORE": True, "GDAL_PAM_ENABLED": False}
    if stored.transform:
        stated["transform"] = rasterio.Affine(*stored.transform)
    elif points := stored.control_points:
        stated["gcps"] = [rasterio.control.GroundControlPoint(*each) for each in points]
        stated["crs"] = georeference.crs or rasterio.CRS()
    with gdal.environment(**options), rasterio.MemoryFile() as memory:
        with memory.open("GTiff", 1, 1, 1, dtype="uint8", **stated) as dataset:
            dataset.update_tags(ns="RPC", **georeference.rpcs or {})
            if georeference.is_point:
                dataset.update_tags(AREA_OR_POINT="Point")
        with memory.open() as dataset, tifffile.TiffFile(io.BytesIO(memory.read())) as tiff:
            crs = dataset.crs or dataset.gcps[1]
            tags = copied_tags(tiff.pages.first, PLACING_TAGS)
    # With a vertical CRS, GDAL writes a scale of 1 along z, which would override the band's own.
    tags = tuple((*t[:3], (*t[3][:2], 0.0)) if t[0] == PLACING_TAGS[0] else t for t in tags)
    return tags, crs.to_wkt() if crs else None
