"""Write a TIFF in the order of a Cloud Optimized GeoTIFF (COG).

All the IFDs come first, so that one request tells a reader where every tile is. The tiles follow,
from the smallest overview to the full resolution.
"""

import itertools
import os
from collections.abc import Sequence
from typing import BinaryIO

from pipeline.formats.tiff.tiff_tiles import COMPRESSIONS, Subfile


def write(file: BinaryIO, levels: Sequence[Sequence[Subfile]], *, is_big: bool) -> None:
    """Write to an empty file that can also be read.

    Each level is an image and, if it has one, its mask. The first is the full resolution.

    tifffile puts each image's tiles right after its IFD. So it is given empty tiles, and their
    offsets and sizes are filled in once the real ones have been appended.
    """
    import tifffile

    full, *overviews = levels
    listed = [*full, *itertools.chain(*zip(*overviews, strict=True))]  # in GDAL's order
    with tifffile.TiffWriter(file, bigtiff=is_big, ome=False) as writer:
        for each in listed:
            # tifffile takes a tile of no bytes only if it is said to be compressed.
            options = each.options | {"compression": COMPRESSIONS["gzip"]}
            writer.write(itertools.repeat(b""), **options)
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        tags = {each: page.aspage().tags for each, page in zip(listed, tiff.pages, strict=True)}
        for each in itertools.chain(*reversed(levels)):
            start = file.seek(0, os.SEEK_END)
            sizes = [file.write(tile) for tile in each.tiles]
            tags[each]["TileOffsets"].overwrite([*itertools.accumulate(sizes[:-1], initial=start)])
            tags[each]["TileByteCounts"].overwrite(sizes)
            tags[each]["Compression"].overwrite(each.options["compression"])
