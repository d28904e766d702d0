"""The volume V, held in memory with its Gaussian, to store it in many layouts and check results."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import volumes
import zarr
from harness import Array
from volumes import GAUSSIAN, Place, Shape

CHUNKS = (64, 256, 256)


def shape_of_v(shrink: int) -> Shape:
    return 512, 2048 // shrink, 2048 // shrink


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class Layout:
    codec: str  # a key of volumes.CODECS
    chunks: Shape
    shards: Shape | None = None

    def __str__(self) -> str:
        shards = f" in shards of {shape_text(self.shards)}" if self.shards else ""
        return f"{self.codec}, {shape_text(self.chunks)}{shards}"


USUAL = Layout("blosc-lz4", CHUNKS)
SMALL_IN_SHARDS = Layout("zstd 1", (32, 32, 32), (256, 512, 512))


def _layout_of(place: Place) -> tuple[object, ...]:
    """Return what must be the same in an input and its output. A checksum may be added."""
    array = zarr.open_array(place, mode="r")
    return array.shape, array.dtype, array.chunks, array.shards, array.compressors[0]


class Specimen:
    """An image on the host, and its Gaussian on the GPU if there is one.

    The Gaussian is computed in float64 and kept in float32, which leaves the GPU's memory to the
    job. That rounding is under a hundredth of what the tolerance allows beyond half a count.
    """

    def __init__(self, pixels: Array) -> None:
        self.pixels, self._allowed = pixels, 0.0
        self._expected = volumes.libraries()[0].empty(pixels.shape, "float32")
        step = max(volumes.SLAB // math.prod(pixels.shape[1:]), 1)
        self._slabs = [slice(a, min(a + step, len(pixels))) for a in range(0, len(pixels), step)]
        for slab in self._slabs:
            self._filter(slab)
        volumes.release()

    @classmethod
    def generated(cls, path: Path, shrink: int) -> Self:
        """Make V, and leave it at `path` in the usual layout."""
        shape = shape_of_v(shrink)
        volumes.generate(path, shape, "uint16", tuple(map(min, CHUNKS, shape)))
        return cls(volumes.opened(path).read().result())

    def _filter(self, slab: slice) -> None:
        first = max(slab.start - GAUSSIAN.halo, 0)
        around = volumes.on_device(self.pixels[first : slab.stop + GAUSSIAN.halo])
        filtered = GAUSSIAN.reference(around.astype("float64"))
        self._expected[slab] = filtered[slab.start - first : slab.stop - first]
        self._allowed = max(self._allowed, volumes.tolerance(around))

    def store(self, place: Place, layout: Layout) -> None:
        """Write the image as other software does, with no checksum on its chunks.

        Chunks and shards are cut down to an image that is smaller than they are.
        """
        shape, dtype = self.pixels.shape, self.pixels.dtype.name
        chunks = tuple(map(min, layout.chunks, shape))
        covered = [math.ceil(n / side) * side for n, side in zip(shape, chunks, strict=True)]
        shards = layout.shards and tuple(map(min, layout.shards, covered))
        target = volumes.create(place, shape, dtype, layout.codec, chunks=chunks, shards=shards)
        target.write(self.pixels, can_reference_source_data_indefinitely=True).result()

    def check(self, source: Place, result: Place) -> None:
        """Require the source's layout, and the Gaussian in every pixel that tensorstore reads."""
        if (written := _layout_of(result)) != (asked := _layout_of(source)):
            raise SystemExit(f"{result} is {written}, not {asked}")
        found = volumes.opened(result).read().result()
        for slab in self._slabs:
            where = f"{result}, from index {slab.start} on"
            volumes.compare(
                self._expected[slab], volumes.on_device(found[slab]), self._allowed, where
            )
        volumes.release()
