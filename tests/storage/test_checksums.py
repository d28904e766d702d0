"""Every Zarr v3 output has a checksum that any reader verifies."""

import json
from pathlib import Path

import generate
import pytest
import zarr
from generate import load, stopped, store
from images import ome_zarr, plate
from reference import assert_same_bits
from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec

import pipeline as pl
from pipeline.backends.cuda.codecs import can_encode
from pipeline.formats import output_format
from pipeline.storage import layout

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

IMAGE = generate.image((20, 30), "uint16")


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({"compressors": BloscCodec()}, {}),
        ({"compressors": ZstdCodec(), "shards": (20, 30)}, {}),
        ({"compressors": None}, {}),
        ({"compressors": [BloscCodec(), Crc32cCodec()]}, {}),
        ({}, {"codec": "none"}),
        ({"zarr_format": 2, "compressors": None}, {"shards": (20, 30)}),
    ],
)
def test_zarr_python_notices_a_flipped_bit(device, given, options):
    pl.open(store("in.zarr", IMAGE, **given)).save("out.zarr", device=device, **options)
    assert_same_bits(load("out.zarr"), IMAGE)
    array = zarr.open_array("out.zarr")
    assert array.compressors.count(Crc32cCodec()) == 1
    data = bytearray(
        (file := Path("out.zarr", array.metadata.encode_chunk_key((0, 0)))).read_bytes()
    )
    data[100] ^= 1
    file.write_bytes(data)
    with pytest.raises(ValueError, match="checksum"):
        load("out.zarr")


def test_levels_and_labels_have_one_too():
    pl.open(ome_zarr("in.ome.zarr", IMAGE, "yx", "0.5", 2, IMAGE)).save("out.ome.zarr")
    stated = [json.loads(path.read_text()) for path in Path("out.ome.zarr").rglob("zarr.json")]
    last = [each["codecs"][-1]["name"] for each in stated if "codecs" in each]
    assert last == ["crc32c"] * 4


@pytest.mark.parametrize("version", [2, 3])
def test_inherited_zstd_still_suits_nvcomp(version):
    image = pl.open(store("in.zarr", IMAGE, zarr_format=version, compressors="auto"))
    assert can_encode(image.plan()._main.pass_.target.compressor, has_nvcomp=True)


@pytest.mark.parametrize("is_plate", [False, True], ids=["array", "plate"])
def test_a_job_that_began_with_no_checksum_ends_with_none(cli, is_plate, monkeypatch):
    if is_plate:
        plate(Path("in.zarr"), {"A/1/0": IMAGE, "A/2/0": IMAGE}, version="0.5")
    else:
        store("in.zarr", IMAGE)
    out, image = "out.ome.zarr", pl.open("in.zarr")
    options = {"tile": 5, "chunks": 5, "codec": "none", "device": "cpu"}
    with monkeypatch.context() as earlier:
        earlier.setattr(
            output_format,
            "output_layout",
            lambda *a, **k: layout.output_layout(*a, **k).without_checksum(),
        )
        stopped(image, out, 0.7, **options)
    assert image.save(out, resume=True, **options).resumed > 0
    for array in ["A/1/0/0", "A/2/0/0"] if is_plate else ["0"]:
        assert_same_bits(load(f"{out}/{array}"), IMAGE)
    assert not zarr.open_array(f"{out}/{'A/1/0/0' if is_plate else '0'}").compressors
    assert cli("verify", out)[0] == 0
    assert image.save(out, resume=True, **options).workers == 0
