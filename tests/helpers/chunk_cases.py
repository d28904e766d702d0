"""Pixels that compress as real ones do, and Blosc chunks with seeded damage."""

import numcodecs
import numpy as np

from pipeline.storage import Disk
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.codecs import Codecs


def textured(shape, dtype="uint16", seed=0):
    """Slow waves with a little noise, in steps, so that even single bytes repeat."""
    rng, count = np.random.default_rng(seed), int(np.prod(shape))
    waves = 60 + 50 * np.sin(np.arange(count // 3 + 1) / 300) + rng.normal(0, 0.6, count // 3 + 1)
    return waves.round().repeat(3)[:count].astype(dtype).reshape(shape)


def blosc(cname="lz4", clevel=5, shuffle=1, blocksize=0):
    return {
        "id": "blosc",
        "cname": cname,
        "clevel": clevel,
        "shuffle": shuffle,
        "blocksize": blocksize,
    }


def chunk_files(chunks, dtype, *configs, shape=None, fill=0):
    sizes = shape or chunks, np.dtype(dtype), chunks, None
    return ChunkFiles(Disk(None), *sizes, fill, ("c/", "/"), Codecs(configs))


def sound_chunks(rng):
    """Return a few chunks' pixels, and their Blosc-LZ4 bytes. The last does not compress."""
    dtype = np.dtype(rng.choice(["uint8", "uint16", "float32", "float64"]))
    count = int(rng.choice([200, 1024, 4099, 8192, 70_000], p=[0.3, 0.3, 0.2, 0.17, 0.03]))
    pixels = [textured(count, dtype, int(seed)) for seed in rng.integers(0, 99, 3)]
    pixels[1][count // 4 : count // 2] = 0
    pixels.append(rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype))
    how = rng.choice(["lz4", "lz4hc"]), rng.integers(1, 10), rng.integers(3), rng.choice([0, 4096])
    codec = numcodecs.get_codec(blosc(str(how[0]), *map(int, how[1:])))
    return np.stack(pixels), [codec.encode(each) for each in pixels]


def damaged(chunk, rng):
    """Damage the header, the table of blocks, a stream's length, or any place at all."""
    data = bytearray(chunk)
    first_stream = min(int.from_bytes(chunk[16:20], "little"), len(chunk) - 8)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        near = rng.choice(
            [0, 8, 16, first_stream, len(data) - 16, *rng.choices(range(len(data)), k=4)]
        )
        at, kind = min(max(near + rng.randrange(16), 0), len(data) - 1), rng.randrange(8)
        if kind < 2:
            data[at] ^= 1 << rng.randrange(8)
        elif kind == 2:
            data[at] = rng.choice([0, 15, 240, 255, rng.randrange(256)])
        elif kind == 3:
            number = rng.choice([0, 1, len(data), len(data) - 4, 2**31 - 1, 2**31, 2**32 - 1])
            data[at & ~3 : (at & ~3) + 4] = (number % 2**32).to_bytes(4, "little")
        elif kind == 4:
            data[at : at + 40] = rng.choice([b"\0", b"\xff"]) * len(data[at : at + 40])
        elif kind == 5:
            del data[at + 1 :]
        elif kind == 6:
            del data[at + 1 : at + rng.randrange(2, 6)]
        else:
            data[at:at] = rng.randbytes(rng.randrange(1, 5))
    if len(data) >= 16 and rng.random() < 0.7:  # so that a changed length gets past the header
        data[12:16] = len(data).to_bytes(4, "little")
    return bytes(data)


def by_numcodecs(chunk, size):
    """The decoded bytes. It is only given chunks that our parser has accepted."""
    assert int.from_bytes(chunk[4:8], "little") == size
    assert int.from_bytes(chunk[12:16], "little") <= len(chunk)
    return bytes(numcodecs.Blosc().decode(chunk))
