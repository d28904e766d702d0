"""Our own reading and writing of chunk files, against zarr-python's."""

import generate
import numcodecs
import numpy as np
import pytest
import zarr
from generate import load, store
from reference import assert_same_bits
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, ZstdCodec

import pipeline as pl

IMAGE = generate.image((21, 34), "uint16")
PLAIN = {
    "raw": {"compressors": None},
    "blosc": {"compressors": BloscCodec(shuffle="bitshuffle")},
    "zstd": {"compressors": ZstdCodec(checksum=True)},
    "gzip": {"compressors": GzipCodec()},
    "two codecs": {"compressors": [ZstdCodec(), BloscCodec(), Crc32cCodec()]},
    "dots": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "v2 keys": {"chunk_key_encoding": {"name": "v2"}},
    "sharded": {"shards": (16, 12), "compressors": BloscCodec()},
    **{
        f"v2 {name}": {"zarr_format": 2, "compressors": numcodecs.get_codec({"id": name})}
        for name in ("blosc", "lz4", "zlib", "bz2", "lzma", "crc32", "adler32", "fletcher32")
    },
}
LEFT_TO_ZARR = {
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "index first": {
        "serializer": ShardingCodec(chunk_shape=(4, 2), index_location="start"),
        "compressors": None,
    },
}


@pytest.mark.parametrize("name", PLAIN | LEFT_TO_ZARR)
def test_any_region_reads_as_zarr_reads_it_and_a_copy_is_the_same(name, tmp_path):
    values = IMAGE.copy()
    values[:16, :17] = 5
    layout = (PLAIN | LEFT_TO_ZARR)[name]
    image = pl.open(store(tmp_path / "a.zarr", values, chunks=(8, 4), fill_value=5, **layout))
    reader, rng = image._node.op.reader, np.random.default_rng(0)
    assert (reader.files.codecs is not None) == (name in PLAIN)
    for _ in range(30):
        box = tuple(range(*np.sort(rng.choice(n + 1, 2, replace=False))) for n in values.shape)
        expected = values[np.ix_(*box)]
        out = np.zeros(expected.shape[::-1], "uint16").T
        reader.read(box, out)
        assert_same_bits(out, expected)
        assert reader.absent(box) == (box[0].stop <= 16 and box[1].stop <= 16)
    image.save(tmp_path / "b.zarr")
    assert_same_bits(load(tmp_path / "b.zarr"), values)
    files = [{p.relative_to(f) for p in f.rglob("*")} for f in tmp_path.glob("[ab].zarr")]
    assert "key" in str(layout) or files[0] == files[1]


@pytest.mark.parametrize("damage", ["cut short", "empty", "of a smaller chunk", "of a larger one"])
@pytest.mark.parametrize("name", ["raw", "blosc", "zstd", "gzip", "sharded", "v2 lz4"])
def test_a_damaged_file_is_named_and_never_read_as_pixels(name, damage, tmp_path):
    def first_file(path, chunks):
        layout = PLAIN[name] | ({"shards": (16, 12)} if name == "sharded" else {})
        store(path, IMAGE, chunks=chunks, **layout)
        return path / zarr.open_array(path).metadata.encode_chunk_key((0, 0))

    file = first_file(tmp_path / "a.zarr", (8, 4))
    if damage in ("cut short", "empty"):
        file.write_bytes(file.read_bytes()[: -3 if damage == "cut short" else 0])
    else:
        other = first_file(tmp_path / "b.zarr", (4, 4) if "smaller" in damage else (16, 4))
        file.write_bytes(other.read_bytes())
    with pytest.raises(OSError, match=f"Cannot read .*{file}"):
        pl.open(tmp_path / "a.zarr").compute()


@pytest.mark.parametrize("other", [100_000, 200_000, 300_000])
def test_a_large_zstd_frame_is_decoded_in_place_only_if_it_fills_the_chunk(other, tmp_path):
    values = generate.image((300_000,), "uint8")
    for name, length in (("a", 200_000), ("b", other)):
        store(tmp_path / f"{name}.zarr", values, chunks=(length,), compressors=ZstdCodec())
    (tmp_path / "b.zarr/c/0").replace(tmp_path / "a.zarr/c/0")
    if other == 200_000:
        assert_same_bits(pl.open(tmp_path / "a.zarr").compute(), values)
    else:
        with pytest.raises(OSError, match=f"holds {other:,} bytes, where a chunk has 200,000"):
            pl.open(tmp_path / "a.zarr").compute()


def test_only_the_very_bits_of_the_fill_are_left_unwritten(tmp_path):
    values = np.array([0.0, 0.0, -0.0, -0.0, np.nan, np.nan])
    pl.open(values).save(tmp_path / "a.zarr", chunks=2)
    assert sorted(path.name for path in (tmp_path / "a.zarr/c").iterdir()) == ["1", "2"]
    assert load(tmp_path / "a.zarr").tobytes() == values.tobytes()


def test_an_input_that_was_replaced_is_not_misread(tmp_path):
    image = pl.open(store(tmp_path / "a.zarr", IMAGE, chunks=(8, 4)))
    zarr.open_array(tmp_path / "a.zarr").attrs["note"] = "this changes no pixel"
    assert_same_bits(image.compute(), IMAGE)
    store(tmp_path / "a.zarr", IMAGE, chunks=(4, 8), overwrite=True)
    with pytest.raises(OSError, match="open it again"):
        image.compute()
