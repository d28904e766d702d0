"""The host's side of the GPU's Blosc, against numcodecs. liblz4 and NumPy stand in for the GPU."""

import random

import imagecodecs
import numcodecs
import numpy as np
import pytest
from chunk_cases import blosc, by_numcodecs, chunk_files, damaged, sound_chunks, textured

from pipeline.backends.cuda.codecs import size_check
from pipeline.storage import frames
from pipeline.storage.batches import Encoded, new_bytes
from pipeline.storage.frames import BloscFrame


def transposed(frame, data, back=False):
    """Shuffle a chunk's bytes, or go back."""
    blocks = []
    for block in np.split(
        np.frombuffer(data, np.uint8), range(frame.block, frame.size, frame.block)
    ):
        count = len(block) // frame.typesize
        if frame.shuffles and not (frame.shuffles_bits and count % 8):
            units = np.unpackbits(block, bitorder="little") if frame.shuffles_bits else block
            units = units.reshape((-1, count) if back else (count, -1)).T.ravel()
            block = np.packbits(units, bitorder="little") if frame.shuffles_bits else units
        blocks.append(block.tobytes())
    return b"".join(blocks)


def decoded(chunks, size):
    """The bytes of each chunk that the parser accepts and whose streams are sound, by number."""
    encoded, results = Encoded.of(chunks, new_bytes), {}
    if not (frame := BloscFrame.of_batch(encoded, size, "lz4")):
        return results
    for number, is_plain, starts, lengths in zip(*frame.find_streams(encoded), strict=True):
        first = encoded.starts[number]
        assert (starts >= first + 16).all() and (lengths > 0).all()
        assert (starts + lengths <= first + encoded.lengths[number]).all()
        streams = [
            encoded.data[at : at + n].tobytes() for at, n in zip(starts, lengths, strict=True)
        ]
        try:
            parts = [
                each if len(each) == n else imagecodecs.lz4_decode(each, out=int(n))
                for each, n in zip(streams, frame.sizes, strict=True)
            ]
        except imagecodecs.Lz4Error:
            continue
        if len(data := b"".join(parts)) == size:
            results[number] = data if is_plain else transposed(frame, data, back=True)
    return results


@pytest.mark.parametrize("seed", range(3))
def test_the_parser_accepts_sound_chunks_and_none_that_numcodecs_reads_otherwise(seed):
    rng, dice, accepted, tried = np.random.default_rng(seed), random.Random(seed), 0, 0
    for _ in range(25):
        pixels, sound = sound_chunks(rng)
        size = pixels[0].nbytes
        assert decoded([None, *sound], size) == {n + 1: p.tobytes() for n, p in enumerate(pixels)}
        for first in (sound[0], *(damaged(sound[0], dice) for _ in range(9))):
            chunks = [first, *(damaged(dice.choice(sound), dice) for _ in range(10))]
            for number, data in decoded(chunks, size).items():
                assert data == by_numcodecs(chunks[number], size)
                accepted += 1
            tried += len(chunks)
    assert 0.05 * tried < accepted < 0.6 * tried


def framed(frame, rows, encode):
    """Chunks in this frame, and the lengths of their streams."""
    plain = [transposed(frame, row) if isinstance(frame, BloscFrame) else row for row in rows]
    streams = [
        [
            min(raw := bytes(row[at : at + n]), encode(raw), key=len)
            for at, n in zip(frame.offsets, frame.sizes, strict=True)
        ]
        for row in plain
    ]
    lengths = np.array([list(map(len, each)) for each in streams])
    encoded = Encoded.empty(frame.totals(lengths), new_bytes)
    for number, places in enumerate(frame.places(lengths)):
        for at, stream in zip(places, streams[number], strict=True):
            encoded.chunk(number)[at : at + len(stream)] = np.frombuffer(stream, np.uint8)
    where, values = frame.words(frame.places(lengths), lengths)
    encoded.set_words(encoded.starts[:, None] + where, values)
    return encoded, lengths


@pytest.mark.parametrize("shuffle", [0, 1, 2])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
@pytest.mark.parametrize("cname", ["lz4", "zstd"])
def test_blosc_1_and_2_read_our_frames(cname, dtype, shuffle):
    encode = {"lz4": imagecodecs.lz4_encode, "zstd": imagecodecs.zstd_encode}[cname]
    for count in (100, 5000, 150_001):
        pixels, files = (
            textured((2, count), dtype),
            chunk_files((count,), dtype, blosc(cname, 1, shuffle)),
        )
        for is_split in (False, True):
            frame = frames.as_the_cpu_writes(files).with_split(is_split)
            encoded, _ = framed(frame, pixels.view(np.uint8), encode)
            for number, each in enumerate(pixels):
                assert bytes(numcodecs.Blosc().decode(encoded.chunk(number))) == each.tobytes()
                assert imagecodecs.blosc2_decode(encoded.chunk(number)) == each.tobytes()


@pytest.mark.parametrize("config", [blosc("zstd", 3), blosc("zstd", 9), {"id": "zstd", "level": 9}])
def test_the_size_check_keeps_only_chunks_within_five_percent(config):
    """A fast zstd stands in for the GPU. It does well on noise, and badly on structure."""
    rng, count = np.random.default_rng(0), 2**16 + 2**17
    noise = [rng.poisson(mean, count) for mean in (90, 100, 110)]
    pixels = np.stack([*noise, *textured((3, count))]).astype("uint16")
    files, rows = chunk_files((count,), "uint16", config), pixels.view(np.uint8)
    frame = frames.as_the_cpu_writes(files)
    level = 1 if config.get("clevel") else 9

    def stand_in(raw):
        return imagecodecs.zstd_encode(raw, level if len(set(raw[:999])) > 30 else -9)

    encoded, lengths = framed(frame, rows, stand_in)
    check = size_check.Check(frame, lengths, "zstd")
    places = zip(check.chunks, check.offsets, strict=True)
    passes = check.passes(files, np.stack([rows[n, at : at + frame.block] for n, at in places]))
    excess = encoded.lengths / [len(files.codecs.encode(each)) for each in pixels]
    assert passes.any() and not passes.all()
    assert (excess[passes] <= 1.05).all() and (excess[~passes] > 1.03).all()
