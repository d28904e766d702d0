"""Gives the table of contents of an ND2 file, which nd2 keeps in `ND2File._rdr.chunkmap`.

The public `read_frame` will not do. It returns zeros for a frame that is missing or cut short, and
reads a whole frame at once, although a stitched one may be larger than the memory.
"""

from typing import Any


def chunk_offsets(opened: Any) -> dict[bytes, int]:
    """Return where each chunk of an open `ND2File` starts, by its name."""
    return {name: offset for name, (offset, _) in opened._rdr.chunkmap.items()}
