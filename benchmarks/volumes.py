"""Stored images for the benchmarks: made, copied and checked through tensorstore."""

import functools
import math
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import fsspec
import numpy as np
import tensorstore as ts
import zarr
from harness import Array
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec

import pipeline as pl

Shape = tuple[int, ...]
Place = Path | str  # a folder, or an s3:// URL on the server that s3_server.py starts

CODECS = {
    "blosc-lz4": BloscCodec(cname="lz4", shuffle="shuffle"),
    "blosc-zstd 1, bitshuffle": BloscCodec(cname="zstd", clevel=1, shuffle="bitshuffle"),
    "blosc-zstd 3, shuffle": BloscCodec(cname="zstd", clevel=3, shuffle="shuffle"),
    "blosc-zstd 5, bitshuffle": BloscCodec(cname="zstd", clevel=5, shuffle="bitshuffle"),
    "zstd 1": ZstdCodec(level=1),
    "gzip 1": GzipCodec(level=1),
}
SLAB = 2**28  # pixels that are made or checked at a time


@functools.cache
def libraries() -> tuple[ModuleType, ModuleType]:
    """CuPy and its ndimage where there is a GPU, else NumPy and SciPy's."""
    try:
        import cupy
        import cupyx.scipy.ndimage

        cupy.zeros(1)
    except Exception:
        import scipy.ndimage

        return np, scipy.ndimage
    return cupy, cupyx.scipy.ndimage


@functools.cache
def _context(sync: bool) -> Any:
    """Give tensorstore a thread for each core that this process may use, as taskset may limit."""
    cores = len(os.sched_getaffinity(0))
    return ts.Context(
        {
            "data_copy_concurrency": {"limit": cores},
            "file_io_concurrency": {"limit": max(cores, 4)},
            "file_io_sync": sync,
        }
    )


def opened(place: Place, sync: bool = False, **spec: Any) -> Any:
    store: dict[str, Any] = {"driver": "file", "path": str(place)}
    if isinstance(place, str):
        bucket, _, path = place.removeprefix("s3://").partition("/")
        store = {
            "driver": "s3",
            "bucket": bucket,
            "path": path,
            "endpoint": os.environ["AWS_ENDPOINT_URL"],
            "aws_region": os.environ["AWS_DEFAULT_REGION"],
            "aws_credentials": {"type": "environment"},
        }
    return ts.open({"driver": "zarr3", "kvstore": store, **spec}, context=_context(sync)).result()


def create(place: Place, shape: Shape, dtype: str, codec: str, **layout: Any) -> Any:
    zarr.create_array(
        place, shape=shape, dtype=dtype, compressors=CODECS[codec], overwrite=True, **layout
    )
    return opened(place)


def generate(path: Path, shape: tuple[int, ...], dtype: str, chunks: tuple[int, ...]) -> Path:
    """Smooth blobs with shot noise, in blosc-lz4."""
    xp, _ = libraries()
    target, rng = create(path, shape, dtype, "blosc-lz4", chunks=chunks), xp.random.default_rng(0)
    brightest = min(np.iinfo(dtype).max * 0.6, 1500)
    step, writes = max(SLAB // math.prod(shape[1:]) // chunks[0], 1) * chunks[0], []
    for start in range(0, shape[0], step):
        spans = [xp.arange(start, min(start + step, shape[0])), *map(xp.arange, shape[1:])]
        waves = [xp.sin(s / (19 + 7 * a) + 1).astype("f4") ** 2 for a, s in enumerate(spans)]
        mean = brightest * (0.05 + functools.reduce(xp.multiply, xp.ix_(*waves)))
        noisy = mean + xp.sqrt(mean) * rng.standard_normal(mean.shape, dtype="float32")
        pixels = noisy.clip(0, np.iinfo(dtype).max).astype(dtype)
        writes.append(target[start : start + len(pixels)].write(_on_host(pixels)))
    for write in writes:
        write.result()
    release()
    return path


def copy(source: Place, out: Place, sync: bool = False) -> None:
    """Make the plain copy, which decodes every chunk and encodes it in the same layout."""
    array = opened(source)
    metadata = array.spec().to_json()["metadata"]
    target = opened(out, sync, metadata=metadata, create=True)
    if isinstance(source, str):
        # Outside a batch, tensorstore would send a request for each chunk of a shard.
        with ts.Batch() as batch:
            write = target.write(array, batch=batch)
    else:
        write = target.write(array)
    write.result()


def remove(place: Place) -> None:
    if isinstance(place, str):
        store = fsspec.filesystem("s3", use_listings_cache=False)
        if keys := store.find(place):
            store.rm(keys)
        return
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(shutil.rmtree, filter(Path.is_dir, place.glob("c/*/*"))))
    shutil.rmtree(place, ignore_errors=True)


def stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


@dataclass(frozen=True)
class Filter:
    apply: Callable[[pl.Image], pl.Image]
    halo: int  # along the first axis
    reference: Callable[[Array], Array]  # on float64

    def check(self, source: Path, result: Path, counts: float = 0.5) -> None:
        """Every pixel, slab by slab. `counts` is what rounding may add to the tolerance."""
        before, after = opened(source), opened(result)
        length, rest = before.shape[0], before.shape[1:]
        step = max(SLAB // math.prod(rest), 1)

        def read(start: int) -> list[tuple[Array, Any]]:
            stop, reads = min(start + step, length), []
            around = before[max(start - self.halo, 0) : min(stop + self.halo, length)]
            for number, region in enumerate((around, after[start:stop])):
                room = _buffer(2 * (start // step % 2) + number).view(before.dtype.name)
                pixels = room[: region.size].reshape(region.shape)
                target = ts.array(pixels, copy=False, write=True)
                reads.append((pixels, target.write(region[ts.d[:].translate_to[0]])))
            return reads

        coming = read(0)
        for start in range(0, length, step):
            reads, coming = coming, read(start + step) if start + step < length else []
            pixels, found = (read.result() or on_device(array) for array, read in reads)
            expected = self.reference(pixels.astype("float64"))[min(start, self.halo) :]
            allowed = tolerance(pixels, counts)
            compare(expected[: len(found)], found, allowed, f"{result}, from index {start} on")
        del pixels, found, expected
        release()


def tolerance(pixels: Array, counts: float = 0.5) -> float:
    return counts + 1e-5 * float(pixels.max())


def compare(expected: Array, found: Array, allowed: float, where: str) -> None:
    error = float(abs(expected - found).max())
    if not error <= allowed:
        raise SystemExit(f"{where}: pixels are off by {error}")


@functools.cache
def _buffer(number: int) -> Array:
    """Room for a slab with its halo, pinned if there is a GPU."""
    size = 3 * SLAB
    if libraries()[0] is np:
        return np.empty(size, "uint8")
    import cupyx

    return cupyx.empty_pinned(size, "uint8")


def on_device(array: Array) -> Array:
    xp, _ = libraries()
    if xp is np:
        return array
    resident = xp.empty(array.shape, array.dtype)
    resident.set(array)
    return resident


def _classic(image: Array) -> Array:
    xp, ndimage = libraries()
    return 255 - ndimage.correlate(image, xp.asarray(_PYRAMID)[..., None], mode="constant") / 35


_PYRAMID = 3.0 - np.maximum(*abs(np.mgrid[-2:3, -2:3]))
GAUSSIAN = Filter(
    lambda image: image.gaussian(2), 8, lambda image: libraries()[1].gaussian_filter(image, 2)
)
CLASSIC = Filter(
    lambda image: image.correlate(_PYRAMID, mode="constant").linear(-1 / 35, 255), 2, _classic
)


def release() -> None:
    """Leave the GPU's memory to what is being timed."""
    xp, _ = libraries()
    if xp is not np:
        xp.get_default_memory_pool().free_all_blocks()


def _on_host(array: Array) -> Array:
    return array if isinstance(array, np.ndarray) else array.get()


def evict(path: Path) -> None:
    """Drop every file from the page cache, which works only for those that are synced."""

    def one(file: Path) -> None:
        with file.open("rb") as opened_file:
            os.posix_fadvise(opened_file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(one, filter(Path.is_file, path.rglob("*"))))
