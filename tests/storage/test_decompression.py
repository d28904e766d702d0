"""A chunk or a zipped file that unpacks to far too much is refused in little memory."""

import json
import shutil
import struct
import zipfile
from pathlib import Path

import generate
import numcodecs
import numpy as np
import pytest
import zarr
from bombs import BOMB_BYTES, LITTLE, assert_refused, bomb, shard
from generate import store
from marks import slow
from peaks import peak_of
from reference import assert_same_bits
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
    ZstdCodec,
)

import pipeline as pl

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning"),
]

IMAGE = generate.image((16, 32), "uint16")


def assert_read(source, values=IMAGE):
    assert_same_bits(pl.open(source).compute(device="cpu"), values)


@pytest.mark.parametrize(
    "name",
    [
        *"blosc zstd gzip zlib lz4 bz2 lzma".split(),
        "zstd, no stated size",
        "zstd, a small frame first",
    ],
)
@pytest.mark.parametrize("layout", ["plain", "Fortran order", "big-endian", "delta", "as a filter"])
def test_zarr_v2(layout, name):
    if "," in name:
        pytest.importorskip("imagecodecs")
    codec = numcodecs.get_codec({"id": name.partition(",")[0]})
    options = {
        "Fortran order": {"order": "F"},
        "delta": {"filters": [numcodecs.Delta("<u2", "<i8")]},
        "as a filter": {"filters": [codec], "compressors": None},
    }.get(layout, {})
    values = IMAGE.astype(">u2" if layout == "big-endian" else "<u2")
    store("in.zarr", values, zarr_format=2, **{"compressors": codec} | options)
    assert_read("in.zarr")
    Path("in.zarr/1.1").write_bytes(bomb(name))
    assert_refused("in.zarr", "in.zarr/1.1", memory="100MB")


TURNED = [TransposeCodec(order=(1, 0))]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("zstd", {"filters": TURNED}),
        ("gzip", {"filters": TURNED, "compressors": GzipCodec()}),
        ("blosc", {"serializer": BytesCodec(endian="big"), "compressors": BloscCodec()}),
        ("zstd", {"filters": [{"name": "numcodecs.delta", "configuration": {"dtype": "<u2"}}]}),
        (
            "zlib",
            {"filters": TURNED, "compressors": {"name": "numcodecs.zlib", "configuration": {}}},
        ),
        ("zstd, no stated size", {"compressors": [GzipCodec(), ZstdCodec()]}),
        ("zstd, a small frame first", {"compressors": [GzipCodec(), ZstdCodec()]}),
        ("zstd", {"serializer": ShardingCodec(chunk_shape=(4, 4)), "compressors": ZstdCodec()}),
    ],
)
def test_zarr_v3(name, layout):
    if "," in name:
        pytest.importorskip("imagecodecs")
    store("in.zarr", IMAGE, **layout)
    assert_read("in.zarr")
    Path("in.zarr/c/1/1").write_bytes(bomb(name))
    assert_refused("in.zarr", "in.zarr/c/1/1")


@pytest.mark.parametrize("version", [2, 3])
def test_filters_may_widen_a_large_chunk(version):
    values = generate.image((600, 700), "uint16")
    widen = {"encode_dtype": "<f8", "decode_dtype": "<u2"}
    filters = [numcodecs.AsType(**widen), numcodecs.Shuffle(8), numcodecs.Base64()]
    if version == 3:
        filters = [{"name": "numcodecs.astype", "configuration": widen}]
    store("in.zarr", values, chunks=values.shape, zarr_format=version, filters=filters)
    assert_read("in.zarr", values)


def test_an_array_that_zarr_python_has_opened():
    files = {}
    array = zarr.create_array(files, data=IMAGE, chunks=(8, 8))
    assert_read(array)
    files["c/1/1"] = type(files["c/1/1"]).from_bytes(bomb("zstd"))
    assert_refused(array)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("where", ["start", "end"])
def test_a_chunk_in_a_shard(where, depth):
    codecs, data = [BytesCodec(), ZstdCodec()], bomb("zstd")
    for _ in range(depth):
        index = {"index_codecs": [BytesCodec()], "index_location": where}
        codecs = [ShardingCodec(chunk_shape=(8, 16), codecs=codecs, **index)]
        data = shard(data, index_first=where == "start")
    store("in.zarr", IMAGE, serializer=codecs[0], compressors=None)
    assert_read("in.zarr")
    Path("in.zarr/c/1/1").write_bytes(data)
    assert_refused("in.zarr", "in.zarr/c/1/1: it holds")


def edit(path, change):
    stated = json.loads(Path(path).read_text())
    change(stated)
    Path(path).write_text(json.dumps(stated))


def test_the_index_of_a_shard():
    store("in.zarr", IMAGE, chunks=(4, 4), shards=(8, 16))
    zstd = {"name": "zstd", "configuration": {"level": 0, "checksum": False}}
    edit(
        "in.zarr/zarr.json", lambda s: s["codecs"][0]["configuration"]["index_codecs"].append(zstd)
    )
    Path("in.zarr/c/0/0").write_bytes(bomb("zstd"))
    assert_refused("in.zarr")

    inner = ShardingCodec(chunk_shape=(1, 1))
    outer = ShardingCodec(chunk_shape=(10**4, 10**4), codecs=[inner])
    layout = {"chunks": (10**4, 10**4), "serializer": outer, "compressors": None}
    zarr.create_array("nested.zarr", shape=(9, 9), dtype="u1", **layout)
    assert_refused("nested.zarr", "over 4,194,304 chunks")


@pytest.mark.parametrize("damage", ["empty", "cut short"])
def test_a_torn_shard_is_not_taken_for_the_fill_value(damage):
    store("in.zarr", IMAGE, chunks=(4, 4), shards={"shape": (8, 16), "index_location": "start"})
    file = Path("in.zarr/c/0/0")
    file.write_bytes(file.read_bytes()[: 0 if damage == "empty" else 8 * 16 + 4])
    for image in (pl.open("in.zarr"), pl.open("in.zarr")[:4, :4]):
        with pytest.raises(OSError, match=r"in.zarr/c/0/0"):
            image.compute(device="cpu")


@pytest.mark.parametrize(
    ("codec", "says"),
    [
        ({"id": "astype", "encode_dtype": "u1", "decode_dtype": "S400000"}, "it holds"),
        ({"id": "strange"}, "could unpack to any size"),
    ],
)
def test_a_filter_that_makes_much_of_little(codec, says, monkeypatch):
    strange = type("Strange", (numcodecs.Base64,), {"codec_id": "strange"})
    monkeypatch.setitem(numcodecs.registry.codec_registry, "strange", strange)
    store("in.zarr", IMAGE, zarr_format=2, compressors=None)
    edit("in.zarr/.zarray", lambda stated: stated.update(filters=[codec]))
    assert_refused("in.zarr", says)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", ["zfpy", "pcodec"])
def test_codecs_of_other_packages(name, version):
    pytest.importorskip(name)
    codec, values = numcodecs.get_codec({"id": name}), generate.image((512, 512), "float32")
    v3 = {"serializer": {"name": f"numcodecs.{name}", "configuration": {}}, "compressors": None}
    layout = v3 if version == 3 else {"compressors": codec}
    store("in.zarr", values, zarr_format=version, chunks=values.shape, **layout)
    assert_read("in.zarr", values)
    file = Path("in.zarr", "c/0/0" if version == 3 else "0.0")
    file.write_bytes(codec.encode(np.zeros((4000, 4000), "f4")))
    assert_refused("in.zarr", "it holds")


@pytest.mark.parametrize("name", ["Png", "Zlib"])
def test_the_codecs_of_imagecodecs(name, monkeypatch):
    kind = getattr(pytest.importorskip("imagecodecs.numcodecs"), name)
    monkeypatch.setitem(numcodecs.registry.codec_registry, kind.codec_id, kind)
    store("in.zarr", IMAGE, zarr_format=2, compressors=kind())
    assert_read("in.zarr")
    Path("in.zarr/1.1").write_bytes(kind().encode(np.zeros((5000, 5000), "u2")))
    assert_refused("in.zarr")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", ["x", "channel"])
def test_coordinates(name, version):
    xarray = pytest.importorskip("xarray")
    channels = np.array([f"dye {n}" for n in range(2)], object)
    coordinates = {"channel": channels, "x": ("x", np.arange(32.0), {"units": "um"})}
    data = xarray.DataArray(np.stack([IMAGE, IMAGE]), coordinates, ("channel", "y", "x"))
    codec = numcodecs.Zstd() if version == 2 else ZstdCodec()
    encoding = {name: {"compressors": [codec]}}
    data.to_dataset(name="a").to_zarr("in.zarr", zarr_format=version, encoding=encoding)
    assert "dye 1" in repr(
        pl.open("in.zarr").gaussian("2um", along="x", channels="dye 1").to_xarray()
    )
    file = Path("in.zarr", name, "0" if version == 2 else "c/0")
    many_strings = numcodecs.Zstd().encode(struct.pack("<I", BOMB_BYTES // 8) + bytes(12))
    for data in (bomb("zstd"), many_strings)[: 1 + (name == "channel")]:
        file.write_bytes(data)
        assert_refused("in.zarr", f"in.zarr/{name}: it holds")


@pytest.mark.parametrize(
    "layout",
    [{}, slow({"filters": TURNED}), slow({"chunks": (4, 4), "shards": (8, 16)})],
    ids=["plain", "transposed", "sharded"],
)
def test_a_member_of_a_zip_file(layout):
    store("in.zarr", IMAGE, **layout)
    assert_read(shutil.make_archive("good", "zip", "in.zarr"))
    with Path("in.zarr/c/0/0").open("wb") as file:
        file.truncate(BOMB_BYTES)
    archive = shutil.make_archive("bad", "zip", "in.zarr")
    peak, error = peak_of(lambda: pl.open(archive).save("out.zarr", device="cpu"))
    assert peak < LITTLE and "bad.zip/c/0/0" in str(error)


def test_coordinates_that_are_copied_from_a_zip_file():
    xarray = pytest.importorskip("xarray")
    data = xarray.DataArray(IMAGE, {"lat": (("y", "x"), IMAGE * 0.5)}, ("y", "x"))
    data.to_dataset(name="a").to_zarr("in.zarr", zarr_format=2)
    with Path("in.zarr/lat/0.0").open("wb") as file:
        file.truncate(BOMB_BYTES)
    image = pl.open(shutil.make_archive("in", "zip", "in.zarr"))
    peak, error = peak_of(lambda: image.save("out.zarr", device="cpu"))
    assert peak < LITTLE and "in.zip/lat/0.0: it is over" in str(error)


def test_a_large_deflated_member_is_read_in_parts():
    values = np.random.default_rng(0).integers(0, 9, (3000, 4000), "u1")
    values[1000:2000] = 0
    np.save("a.npy", values)
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write("a.npy")
    for rows in (slice(0, 1), slice(250, 2300), slice(2990, None)):
        assert_same_bits(pl.open("a.zip/a.npy")[rows].compute(device="cpu"), values[rows])
    data = bytearray(Path("a.zip").read_bytes())
    data[-1000] ^= 1
    Path("b.zip").write_bytes(data)
    with pytest.raises(pl.PipelineError, match=r"b.zip"):
        pl.open("b.zip/a.npy")[:1].compute(device="cpu")
