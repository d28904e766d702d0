"""A TIFF, PNG or JPEG that unpacks to far too much is refused in little memory."""

import zlib
from pathlib import Path

import generate
import numpy as np
import pytest
import tifffile
from bombs import LITTLE, assert_refused, bomb, large_segment, png
from peaks import peak_of
from reference import assert_same_bits

import pipeline as pl

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def assert_read(source, values):
    assert_same_bits(pl.open(source).compute(device="cpu"), values)


@pytest.mark.parametrize("is_tiled", [True, False], ids=["tiles", "strips"])
@pytest.mark.parametrize(
    "name",
    [*"zlib zstd lzma lzw jpeg jpeg2k png webp jpegxl jpegxr lerc".split(), "lerc and zstd"],
)
def test_a_tile_or_strip_of_a_tiff(name, is_tiled):
    pytest.importorskip("imagecodecs")
    samples = 3 if name == "webp" else 1
    values = generate.image((20, 30, samples), "uint8").squeeze()
    layout = {"tile": (16, 16)} if is_tiled else {"rowsperstrip": 16}
    layout["compression"] = {"jpeg2k": "jpeg2000", "lerc and zstd": "lerc"}.get(name, name)
    if name == "lerc and zstd":
        layout["compressionargs"] = {"compression": "zstd"}
    tifffile.imwrite("in.tif", values, **layout)
    assert_read("in.tif", tifffile.imread("in.tif"))

    # Tiles this large may have as many encoded bytes as the bomb has.
    layout |= {"tile": (1024, 1024)} if is_tiled else {"rowsperstrip": 1024}
    stated = {"shape": (1024, 1024, *values.shape[2:]), "dtype": "u1"}
    tifffile.imwrite("bomb.tif", iter([large_segment(name, samples)]), **stated, **layout)
    peak, error = peak_of(lambda: pl.open("bomb.tif").compute(device="cpu"))
    assert peak < LITTLE
    assert "bomb.tif" in str(error) or name in ("lzma", "lzw")  # these stop at the tile's size


def test_a_tiff_whose_tiles_dwarf_the_image():
    stated = {"shape": (16, 16), "dtype": "u1", "tile": (10**4, 10**4), "compression": "zlib"}
    tifffile.imwrite("in.tif", iter([bomb("zlib")]), **stated)
    assert_refused("in.tif", "far larger than the image")


def test_a_png():
    pixels = b"IDAT" + zlib.compress(bytes(17 * 16))
    assert_read(png(16, pixels), np.zeros((16, 16), "u1"))
    for start in (b"zTXtComment\0\0", b"iCCPprofile\0\0"):
        assert_refused(png(16, start + bomb("zlib"), pixels), "in.png")
    png(16, b"IDAT" + bomb("zlib"))
    assert peak_of(lambda: pl.open("in.png").compute(device="cpu"))[0] < LITTLE


@pytest.mark.parametrize("kind", ["png", "jpeg"])
def test_a_picture_that_is_too_large_for_the_memory(kind):
    Path(f"in.{kind}").write_bytes(large_segment(kind, 1))
    for image in (pl.open(f"in.{kind}"), pl.open(f"in.{kind}")[:8, :8]):
        peak, error = peak_of(lambda: image.save("out.zarr", device="cpu", memory="40MB"))  # noqa: B023
        assert isinstance(error, MemoryError) and peak < LITTLE
