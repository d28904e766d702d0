"""The GPU's codecs and rearrangements, one batch at a time, against numcodecs and NumPy."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import generate
import numcodecs
import numpy as np
import pytest
from chunk_cases import blosc, by_numcodecs, chunk_files, damaged, sound_chunks, textured

from pipeline.clusters import gpus
from pipeline.storage.batches import Encoded, new_bytes
from pipeline.storage.cpu_codecs import with_checksums

pytestmark = pytest.mark.gpu
DTYPES = ["uint8", "uint16", "float32", "float64"]
# Each of five tests tries this many. Fewer suit compute-sanitizer.
MUTATIONS = int(os.environ.get("PIPELINE_MUTATIONS", 20_000))


@pytest.fixture
def lane():
    from pipeline.backends.cuda import transfer

    with transfer.lane(0) as lane:
        yield lane


def decode(lane, pixels, chunks, cname="lz4"):
    import cupy

    from pipeline.backends.cuda.codecs.chunks import GpuCodec

    rows = cupy.full((len(chunks), pixels[0].nbytes), 0xAB, np.uint8)
    codec = GpuCodec(lane, chunk_files(pixels[0].shape, pixels.dtype, blosc(cname)))
    encoded = Encoded.of(chunks, lane.staging if cname == "lz4" else new_bytes)
    return codec.decode(encoded, rows), rows.get()


def encode(lane, pixels, config, wanted=None):
    import cupy

    from pipeline.backends.cuda.codecs.chunks import GpuCodec

    codec = GpuCodec(lane, chunk_files(pixels[0].shape, pixels.dtype, config))
    wanted = np.ones(len(pixels), bool) if wanted is None else wanted
    encoded = codec.encode(cupy.asarray(pixels.view(np.uint8)), wanted)
    summed = with_checksums(encoded)
    return [
        bytes(numcodecs.CRC32C().decode(summed.chunk(n))) if here else None
        for n, here in enumerate(encoded.present)
    ]


@pytest.mark.parametrize("seed", range(2))
def test_rows_hold_the_chunks_of_any_box(seed, lane):
    import cupy

    from pipeline.backends.cuda.codecs import moves

    rng = np.random.default_rng(seed)
    for _ in range(60):
        ndim, dtype, step = rng.integers(1, 5), rng.choice(DTYPES), int(rng.choice([1, 4, 16]))
        steps = (*[1] * (ndim - 1), step)
        chunks, starts, lengths = ([int(rng.integers(a, 7)) * s for s in steps] for a in (1, 0, 1))
        box = tuple(range(start, start + n) for start, n in zip(starts, lengths, strict=True))
        order = tuple(rng.permutation(ndim).tolist()) if rng.random() < 0.3 else None
        files = chunk_files(tuple(chunks), dtype, shape=(999,) * ndim, fill=7)
        files = type(files)(**{**vars(files), "order": order})
        inner = tuple(slice(s, s + n) for s, n in zip(steps, lengths, strict=True))
        around = generate.image([n + 2 * s for s, n in zip(steps, lengths, strict=True)], dtype)
        around[: len(around) // 2] = 7
        image = np.full([s.stop + n for s, n in zip(box, chunks, strict=True)], 7, dtype)
        image[tuple(slice(s.start, s.stop) for s in box)] = around[inner]
        grid = [range(s.start // n * n, s.stop, n) for s, n in zip(box, chunks, strict=True)]
        corners = np.stack(np.meshgrid(*grid, indexing="ij"), -1).reshape(-1, ndim)
        cells = [tuple(map(slice, at, at + chunks)) for at in corners]
        expected = np.stack([image[cell].transpose(order or range(ndim)).ravel() for cell in cells])

        rows = cupy.full(expected.view(np.uint8).shape, 0xAB, np.uint8)
        pixels = cupy.asarray(around)
        has_data = moves.gather(lane, files, box, pixels[inner], rows)
        lane.settle()
        assert rows.get().tobytes() == expected.tobytes()
        assert (has_data == (expected != 7).any(1)).all()

        present, pixels = rng.random(len(cells)) < 0.8, cupy.asarray(around := np.ones_like(around))
        moves.scatter(lane, files, box, pixels[inner], rows, present)
        lane.settle()
        for number in np.flatnonzero(~present):
            image[cells[number]] = 7
        around[inner] = image[tuple(slice(s.start, s.stop) for s in box)]
        assert pixels.get().tobytes() == around.tobytes()


@pytest.mark.parametrize("seed", range(5))
def test_the_decoder_accepts_no_damage_that_numcodecs_refuses_or_reads_otherwise(seed, lane):
    """A sound chunk follows each damaged one, where it shows any write beyond the row."""
    rng, dice, accepted, tried = np.random.default_rng(seed), random.Random(seed), 0, 0
    while tried < MUTATIONS:
        pixels, sound = sound_chunks(rng)
        bad = [damaged(dice.choice(sound), dice) for _ in range(200)]
        chunks = [each for n, chunk in enumerate(bad) for each in (sound[n % 4], chunk)]
        done, rows = decode(lane, pixels, [*chunks, None])
        assert done[:-1:2].all() and not done[-1] and (rows[-1] == 0xAB).all()
        assert (rows[:-1:2].reshape(-1, pixels.nbytes) == pixels.view(np.uint8).ravel()).all()
        for first in range(3):  # The first chunk's header decides how a batch is read.
            if (alone := decode(lane, pixels, [bad[first]]))[0][0]:
                assert alone[1].tobytes() == by_numcodecs(bad[first], rows.shape[1])
        for number in np.flatnonzero(done[1::2]):
            assert rows[2 * number + 1].tobytes() == by_numcodecs(bad[number], rows.shape[1])
        accepted, tried = accepted + done[1::2].sum(), tried + len(bad)
    assert 0.05 * tried < accepted < 0.6 * tried


def test_a_checksum_follows_a_range_of_any_length_and_alignment(lane):
    import cupy

    from pipeline.backends.cuda.codecs import moves

    rng = np.random.default_rng(0)
    sizes = np.array([*range(1, 20), *range(2040, 2060), *rng.integers(1, 10**5, 20), 2**24 + 5])
    starts = np.cumsum(sizes + 5) - sizes - 5
    data = cupy.asarray(expected := rng.integers(0, 256, (sizes + 5).sum(), np.uint8))
    moves.append_checksums(lane, data.data.ptr + starts, sizes)
    lane.settle()
    for start, size in zip(starts, sizes, strict=True):
        expected[start:][: size + 4] = numcodecs.CRC32C().encode(expected[start:][:size])
    assert data.get().tobytes() == expected.tobytes()


def kinds_of_pixels(count, dtype):
    rng, pixels = np.random.default_rng(count), textured((7, count), dtype)
    noise = rng.integers(0, 256, pixels[0].nbytes, np.uint8).view(dtype)
    pixels[1, count // 3 :], pixels[2, : count // 2] = 0, noise[: count // 2]
    pixels[3] = np.resize(noise[: max(count // 5, 1)], count)  # long matches from far back
    pixels[4], pixels[5] = noise, 3
    return pixels


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cname", ["lz4", "zstd", None])
def test_numcodecs_reads_what_the_gpu_encodes(cname, dtype, lane, monkeypatch):
    if cname != "lz4" and not gpus.has_nvcomp():
        pytest.skip("needs nvCOMP")
    monkeypatch.setattr("pipeline.backends.cuda.codecs.size_check._MOST_EXCESS", np.inf)
    for count in (1000, 4100, 2**16, 300_004):
        pixels, wanted = kinds_of_pixels(count, dtype), np.arange(7) < 6
        for config in [blosc(cname, 3, n) for n in range(3)] if cname else [{"id": "zstd"}]:
            chunks = encode(lane, pixels, config, wanted)
            assert chunks == encode(lane, pixels, config, wanted)
            assert any(chunks[:4]) and not (chunks[4] or chunks[6])
            for chunk, each in zip(chunks, pixels, strict=True):
                if chunk:
                    assert bytes(numcodecs.get_codec(config).decode(chunk)) == each.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_batch_of_blosc_zstd_may_mix_chunks_from_the_gpu_and_the_cpu(dtype, lane, monkeypatch):
    if not gpus.has_nvcomp():
        pytest.skip("needs nvCOMP")
    monkeypatch.setattr("pipeline.backends.cuda.codecs.size_check._MOST_EXCESS", np.inf)
    pixels, config = kinds_of_pixels(100_000, dtype), blosc("zstd", 3)
    chunks = encode(lane, pixels, config, np.arange(7) % 2 == 0)
    assert chunks[2] and not chunks[1]
    by_cpu = map(numcodecs.get_codec(config).encode, pixels)
    chunks = [ours or theirs for ours, theirs in zip(chunks, by_cpu, strict=True)]
    done, rows = decode(lane, pixels, chunks, "zstd")
    assert done.all() and rows.tobytes() == pixels.tobytes()


@pytest.mark.parametrize("level", [1, 5, 9])
@pytest.mark.parametrize("cname", ["lz4", "zstd"])
def test_a_chunk_from_the_gpu_is_at_most_five_percent_larger(cname, level, lane):
    if cname == "zstd" and not gpus.has_nvcomp():
        pytest.skip("needs nvCOMP")
    noisy = [np.random.default_rng(n).poisson(n, 2**18) for n in (3, 40, 250, 260, 3000)]
    if cname == "lz4":  # Planes that repeat must not pass for the noise that they are made of.
        noisy.append(noisy[3][: 2**17].reshape(8, -1).repeat(2, axis=0).ravel())
    pixels = np.concatenate([noisy, kinds_of_pixels(2**18, "uint16")]).astype("uint16")
    codec = numcodecs.get_codec(config := blosc(cname, level))
    chunks = zip(encode(lane, pixels, config), pixels, strict=True)
    assert max(len(chunk) / len(codec.encode(each)) for chunk, each in chunks if chunk) <= 1.05


@pytest.mark.parametrize("cname", ["lz4", "zstd"])
def test_a_batch_gets_the_same_bytes_whatever_else_is_encoded(cname, monkeypatch):
    """The journal notes the files' sizes, and Dask may run a finished task again."""
    from pipeline.backends.cuda import transfer

    if cname == "zstd" and not gpus.has_nvcomp():
        pytest.skip("needs nvCOMP")
    monkeypatch.setattr("pipeline.backends.cuda.codecs.size_check._MOST_EXCESS", np.inf)

    def run(seed):
        with transfer.lane(0) as lane:
            return encode(
                lane, textured((1 + seed, 2**17), seed=seed), blosc(cname, 1 + seed % 2 * 4)
            )

    alone = list(map(run, range(8)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, [*range(8)] * 3)) == alone * 3
    assert all(map(all, alone))
