"""The sources that a plan has in place of images which earlier passes are still to make."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape
from pipeline.formats import Source
from pipeline.formats.output_format import new_files
from pipeline.graph import Node, Read
from pipeline.graph.store import Store
from pipeline.storage import Disk, Folder, Layout, output_layout
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.chunk_reader import ChunkReader


class State(Read):
    """Reads the image as the last loop of `iterate` has left it."""


class Kept(Read):
    """Stands for an array that an earlier pass will fill."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PendingStore(Read):
    """Stands for a `Store`, whose pass is still to run."""

    store: Node

    @classmethod
    def of(cls, store: Node) -> "PendingStore":
        shape, dtype, chunks = store.spec.shape, store.spec.dtype, cast(Store, store.op).chunks
        if chunks is None:
            return cls(Source(np.broadcast_to(np.zeros((), dtype), shape)), store=store)
        files = stored_files(Disk("stored"), shape, dtype, chunks)
        return cls(Source(ChunkReader(files)), store=store)


def stored_files(folder: Folder, shape: Shape, dtype: DType, chunks: Shape) -> ChunkFiles:
    """The files of a `Store`. Their codec is quick on either device, and has a checksum."""
    layout = output_layout(Layout(chunks), shape, "", dtype, codec="blosc-lz4")
    return new_files(folder, shape, dtype, layout)
