"""Open a VRT with only the sources that one read needs.

GDAL parses the whole VRT each time that it opens it, which is slow for a mosaic of many sources.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box
from pipeline.formats.maps import gdal
from pipeline.formats.maps.gdal_reader import Opener

_CUT = "\0"  # which no XML holds
_MARGIN = 1  # pixels, since GDAL rounds a source's edges outwards


def opener(xml: str) -> Opener:
    """Return an opener that takes the XML to the workers, so that they read what was checked."""
    return functools.partial(_opened, zlib.compress(xml.encode()))


@contextlib.contextmanager
def _opened(packed: bytes, window: Box | None) -> Iterator[Any]:
    import rasterio

    pieces, edges = _pieces(packed)
    spans = [(s.start, s.stop) for s in window] if window else [(-math.inf, math.inf)] * 2
    starts, stops = np.transpose(spans)
    is_near = (edges[:, 0] < stops + _MARGIN) & (edges[:, 1] > starts - _MARGIN)
    xml = "".join(pieces[number] for number in np.flatnonzero(is_near.all(axis=1)))
    with gdal.environment(), rasterio.open(xml, driver="VRT") as dataset:
        yield dataset


@functools.lru_cache(maxsize=4)
def _pieces(packed: bytes) -> tuple[list[str], Array]:
    """Cut the XML into pieces, and return the (y, x) at which each one's pixels start and stop.

    A piece is either a source or what lies between two. The latter applies everywhere.
    """
    root = ElementTree.fromstring(zlib.decompress(packed))
    placed = {}
    for band in root.iter("VRTRasterBand"):
        kinds = {value for key, value in band.items() if key.lower() == "subclass"}
        if kinds <= {"VRTSourcedRasterBand"}:  # a pixel function knows its sources by their order
            for number, source in enumerate(band):
                if found := _edges(source):
                    wrapper = ElementTree.Element(None)  # type: ignore[type-var]  # it has no tags
                    wrapper.text = source.tail = _CUT
                    wrapper.append(source)
                    band[number], placed[source] = wrapper, found
    pieces = ElementTree.tostring(root, "unicode").split(_CUT)
    edges = np.tile([[-math.inf], [math.inf]], (len(pieces), 1, 2))
    edges[1::2] = np.reshape([placed[each] for each in root.iter() if each in placed], (-1, 2, 2))
    is_blank = [not piece.strip() for piece in pieces]
    return [piece for piece in pieces if piece.strip()], edges[np.logical_not(is_blank)]


def _edges(source: ElementTree.Element) -> list[float] | None:
    """Return a source's top, left, bottom and right, or None if it does not clearly state them."""
    with contextlib.suppress(KeyError, ValueError):
        (stated,) = source.findall("DstRect")
        y, x, rows, columns = (float(stated.attrib[k]) for k in ("yOff", "xOff", "ySize", "xSize"))
        if rows > 0 and columns > 0 and math.isfinite(y + x):
            return [y, x, y + rows, x + columns]
    return None
