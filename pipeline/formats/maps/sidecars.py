"""Have GDAL interpret an image's GeoTIFF tags and its sidecars, such as .aux.xml and world files.

GDAL gets a TIFF of one pixel with the image's tags, and copies of the sidecars beside it. So it
needs neither the image's codec nor its store, and it opens no file that a sidecar names.
"""

import contextlib
import dataclasses
import functools
import io
import uuid
from collections.abc import Mapping
from xml.etree import ElementTree

import numpy as np

from pipeline.core.metadata import Metadata
from pipeline.errors import AccessError, InvalidValueError, brief
from pipeline.formats.maps import gdal, gdal_metadata
from pipeline.formats.maps.gdal_metadata import Stated
from pipeline.formats.maps.geotiff import Tag
from pipeline.storage import Folder
from pipeline.storage.faults import retry, wrap_errors
from pipeline.util import values

_MAX_BYTES = 2**27  # an attribute table can be long
_AUX, _PRJ, _TAB, _IMD = ".tif.aux.xml", ".prj", ".tab", ".imd"
_WORLD_FILES, _RPC_FILES = (".tfw", ".tifw", ".wld"), (".rpb", "_rpc.txt")
# The parts of an .aux.xml that rasterio reports.
_REPORTED = {"SRS", "GeoTransform", "GCPList", "Metadata", "PAMRasterBand", "NoDataValue"}
_REPORTED |= {"Description", "UnitType", "Offset", "Scale", "ColorInterp", "ColorTable"}


def described(
    metadata: Metadata,
    shape: tuple[int, int, int],
    found: Mapping[str, Folder],
    tags: tuple[Tag, ...] = (),
    nodata: str | None = None,
) -> Metadata:
    """Return `metadata`, completed from the image's `tags` and `nodata`, and from its sidecars.

    `shape` is its rows, columns and bands, and `found` is what `side_files.readable` has given.
    """
    # GDAL wants a world file's numbers on lines of their own, and takes a byte order mark for 0.
    texts = {end: "\n".join(_text(found[end]).split()) for end in _WORLD_FILES if end in found}
    texts |= {end: _text(found[end]) for end in (_TAB, *_RPC_FILES, _IMD) if end in found}
    if (aux := _parsed(found[_AUX]) if _AUX in found else None) is not None:
        texts[_AUX] = ElementTree.tostring(aux, "unicode")
    stated = own = _by_gdal(shape[2], tags, ()) if tags else Stated((None,) * shape[2])
    if texts:
        with wrap_errors(InvalidValueError, "read", " or ".join(str(found[end]) for end in texts)):
            stated = _by_gdal(shape[2], tags, tuple(texts.items()))
            if aux is not None:
                _check_placing(aux)
    georeference, dropped = stated.georeference, list(stated.dropped)
    is_placed = bool(georeference and georeference.transform)
    if georeference and is_placed and not georeference.crs:
        crs = own.georeference and own.georeference.crs  # GDAL hides it behind control points
        # GDAL leaves a .prj to its callers. One without a world file may be a shapefile's.
        if not crs and _PRJ in found and found.keys() & _WORLD_FILES:
            crs = _crs_in(found[_PRJ])
            dropped += [] if crs else [f"The CRS in {found[_PRJ].name}"]
        georeference = dataclasses.replace(georeference, crs=crs or None)
    if is_placed and own.georeference and own.georeference.control_points:
        dropped.append(gdal_metadata.CONTROL_POINTS)
    is_used = {_AUX: aux is not None, _PRJ: True, ".tif.msk": True, _IMD: True}
    is_used |= dict.fromkeys((*_WORLD_FILES, _TAB), is_placed)
    is_used |= dict.fromkeys(_RPC_FILES, bool(georeference and georeference.rpcs))
    dropped += [place.name for end, place in found.items() if not is_used.get(end)]
    if aux is not None:
        dropped += _unread_parts(aux, found[_AUX].name, stated)
        if shape[2] == 1 and aux.find("PAMRasterBand/CategoryNames/Category") is not None:
            metadata = dataclasses.replace(metadata, categorical=True)
    stated = stated._replace(
        nodata=tuple(each or nodata for each in stated.nodata),
        georeference=georeference,
        dropped=tuple(dropped),
    )
    return gdal_metadata.described(metadata, stated, shape[:2])


@functools.lru_cache(maxsize=4)  # the planes of a stack are often alike
def _by_gdal(bands: int, tags: tuple[Tag, ...], texts: tuple[tuple[str, str], ...]) -> Stated:
    import tifffile
    from rasterio import MemoryFile

    stand_in, folder = io.BytesIO(), uuid.uuid4().hex
    pixel = np.zeros((1, 1, bands) if bands > 1 else (1, 1))  # float64 holds any nodata value
    plain = {"photometric": "minisblack", "planarconfig": "contig" if bands > 1 else None}
    tifffile.imwrite(stand_in, pixel, extratags=[(*tag, True) for tag in tags], **plain)  # type: ignore[arg-type]
    with gdal.environment(GDAL_DISABLE_READDIR_ON_OPEN="FALSE"), contextlib.ExitStack() as stack:
        image, *_ = (
            stack.enter_context(MemoryFile(data, folder, f"image{end}"))
            for end, data in (
                (".tif", stand_in.getvalue()),
                *((end, text.encode()) for end, text in texts),
            )
            if data
        )
        return Stated.of(stack.enter_context(image.open("GTiff")))


def _check_placing(aux: ElementTree.Element) -> None:
    """Refuse a CRS or control points that GDAL passes over, which rasterio does not report."""
    for part in (*aux.findall("SRS"), *aux.findall("GCPList")):
        alone = f"<PAMDataset>{ElementTree.tostring(part, 'unicode')}</PAMDataset>"
        is_empty = not (len(part) or (part.text or "").strip())
        if not (is_empty or _by_gdal(1, (), ((_AUX, alone),)).georeference):
            raise ValueError(f"GDAL does not understand its {part.tag}")


def _content(sidecar: Folder) -> bytes:
    with wrap_errors(AccessError, "read", sidecar):
        return retry(sidecar.parent.read, sidecar.name, _MAX_BYTES) or b""


def _text(sidecar: Folder) -> str:
    return values.decoded(_content(sidecar), str(sidecar))


def _crs_in(prj: Folder) -> str | None:
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    with contextlib.suppress(CRSError):
        crs = CRS.from_wkt(_text(prj).strip())
        code = crs.to_epsg(min_confidence=90)  # ArcGIS leaves the code out
        return (CRS.from_epsg(code) if code else crs).to_wkt()
    return None


def _parsed(aux: Folder) -> ElementTree.Element | None:
    """Parse an .aux.xml, or return None if the file is something else, such as an error page.

    GDAL would pass over a damaged one. It is refused, because it may state the nodata value.
    """
    content = _content(aux).lstrip()  # GDAL allows blank lines before the XML declaration
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        if "<PAMDataset" not in values.decoded(content, str(aux)):
            return None
        raise InvalidValueError(
            f"Cannot read {aux}: {brief(error)}. Save it as well-formed XML with the encoding "
            "UTF-8, or move it away to read the image without it."
        ) from error
    return root if root.tag == "PAMDataset" else None


def _unread_parts(aux: ElementTree.Element, name: str, stated: Stated) -> list[str]:
    """Name the parts of an .aux.xml that rasterio does not report, or GDAL has not understood."""
    is_placed = stated.georeference and stated.georeference.transform
    understood = _REPORTED if is_placed else _REPORTED - {"GeoTransform"}
    parts = (part.tag for owner in (aux, *aux.iterfind("PAMRasterBand")) for part in owner)
    unread = [*dict.fromkeys(tag for tag in parts if tag not in understood)]
    return [f"parts of {name} ({', '.join(unread[:6])})"] if unread else []
