"""GeoTIFFs that rasterio has written with seeded creation options. GDAL is the reference."""

import random
from pathlib import Path

import generate
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from images import by_gdal, geotiff
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from reference import assert_same_bits

import pipeline as pl

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

DTYPES = "uint8 uint8 uint8 int8 uint16 int16 uint32 int32 int64 float32 float64".split()
SYSTEMS = "EPSG:32610", "EPSG:4326", "EPSG:3857", "EPSG:32610+5703", "+proj=laea +lat_0=9 +R=6e6"
ONE, EAST, NORTH = np.eye(20)[:3].tolist()  # polynomials of one term each
RPCS = RPC(9, 500, 50, 0.1, ONE, NORTH, 20, 20, 10, 0.1, ONE, EAST, 25, 25, 0.5, 0.25)


def write_any(seed):
    choose = random.Random(seed).choice
    dtype, count = np.dtype(choose(DTYPES)), choose([1, 1, 2, 3, 3, 4, 5])
    bands = generate.image((count, choose([37, 64]), choose([50, 96])), dtype)
    codecs = ["none", "lzw", "deflate", "zstd", "packbits", "lzma"]
    codecs += ["lerc", "lerc_deflate"] * (dtype != "int64") + ["jpeg"] * 3 * (
        dtype == "uint8" and count < 5
    )
    options = {
        "compress": choose(codecs),
        "interleave": choose(["pixel", "band"]),
        "bigtiff": choose(["yes", "no"]),
        "endianness": choose(["little", "big"]),
        "sparse_ok": choose([True, False]),
        "nodata": choose([None, 0, 7, *[np.nan, -9999.5] * (dtype.kind == "f")]),
        "geotiff_version": choose(["1.0", "1.1"]),
        "crs": choose(SYSTEMS),
        "transform": rasterio.Affine(
            *choose([(0.1, 0, 5, 0, -0.2, 40), (0.1, 0.2, 5, 0.3, 0.1, 4)])
        ),
        **choose([{"blockysize": 16}, {"tiled": True, "blockxsize": 16, "blockysize": 32}]),
        **choose([{}, {}, {}, {"rpcs": RPCS}, {"profile": "GeoTIFF"}, {"profile": "BASELINE"}]),
    }
    if "+5703" in options["crs"]:
        options["geotiff_version"] = "1.1"  # GDAL reports no heights from 1.0 unless it is asked
    if options["compress"] in ("lzw", "deflate", "zstd"):
        options["predictor"] = choose([1, 2, 3 if dtype.kind == "f" else 2])
    if options["compress"] == "deflate" and dtype == "uint16" and options["predictor"] == 1:
        options["nbits"], bands = 12, bands % 4096
    if count >= 3 and dtype in ("uint8", "uint16"):
        options["photometric"] = choose(["rgb", "minisblack"])
    if choose([True, False, False, False]):
        points = [GroundControlPoint(n, 3 * n, 10 + n, 50 - n, 0) for n in (0, 5.5, 9)]
        options |= {"transform": None, "gcps": points}
    bands[:, :32, :16] = options["nodata"] or 0
    has_mask = options["nodata"] is None and choose([True, False])
    is_scaled, is_named, pixel = (
        choose([True, False]),
        choose([True, False]),
        choose(["Area", "Point"]),
    )

    def describe(file):
        file.update_tags(AREA_OR_POINT=pixel, SENSOR="a <b> & c")
        if is_scaled:
            file.scales, file.offsets, file.units = [0.1] * count, range(count), ["K"] * count
        if is_named:
            file.descriptions = [f"bänd {n}" for n in range(count)]

    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=choose([True, False])):
        geotiff("in.tif", bands, bands[0] > 9 if has_mask else None, describe=describe, **options)
    return options


def placed(name):
    with rasterio.open(name) as file:
        points = [(p.row, p.col, p.x, p.y, p.z) for p in file.gcps[0]]
        return points, file.gcps[1], file.rpcs and file.rpcs.to_dict(), file.tags().get("SENSOR")


@pytest.mark.parametrize("seed", range(120))
def test_our_read_and_round_trip_agree_with_gdal(seed):
    options = write_any(seed)
    bands, valid, stated = by_gdal("in.tif")
    image = pl.open("in.tif")
    assert image.save("out.tif", chunks=32).dropped == ()
    read = np.ma.getdata(image.compute())
    read = np.moveaxis(read, image.axes.index("c"), 0) if "c" in image.axes else read[None]
    after = by_gdal("out.tif")
    assert_same_bits(after[0], read)
    if "+5703" in options["crs"]:  # GDAL takes the unit of heights for that of any unnamed band
        after[2]["units"] = stated["units"]
    assert after[2].pop("transform").almost_equals(stated.pop("transform"), 1e-12)
    assert after[2] == stated and placed("out.tif") == placed("in.tif")
    if options["compress"] == "jpeg":  # decoders round differently
        assert np.abs(read.astype(int) - bands).max() <= 1
    else:
        assert_same_bits(read, bands)
        assert_same_bits(after[1], valid)


def test_a_palette_that_was_set_after_the_pixels():
    for crs in ("EPSG:32610", None):
        geotiff("in.tif", generate.image((1, 20, 30), "uint8"), crs=crs, transform=None)
        with rasterio.open("in.tif", "r+") as file:
            file.write_colormap(1, {n: (n, 9, 255 - n, 255) for n in range(256)})
        with pytest.raises(ValueError, match="--categorical"):
            pl.open("in.tif").gaussian(1)
        pl.open("in.tif").median(3).save("out.tif", overwrite=True)
        with rasterio.open("in.tif") as before, rasterio.open("out.tif") as after:
            assert after.colormap(1) == before.colormap(1)


@pytest.mark.parametrize(("option", "name"), [("rpb", "in.RPB"), ("rpctxt", "in_RPC.TXT")])
def test_rpcs_beside_an_image_are_kept_and_follow_a_slice(option, name):
    from rasterio.transform import RPCTransformer

    bands = generate.image((1, 40, 50), "uint8")
    first = geotiff("first.tif", bands, crs=None, transform=None, rpcs=RPCS)
    rasterio.shutil.copy(first, "in.tif", profile="BASELINE", **{"rpb": False, option: True})
    Path("in.tif.aux.xml").unlink(missing_ok=True)
    assert Path(name).exists()
    assert pl.open("in.tif")[5:, 7:].save("out.tif").dropped == ()
    with rasterio.open("out.tif") as file, RPCTransformer(file.rpcs) as after:
        with RPCTransformer(RPCS) as before:
            expected = np.subtract(before.rowcol(10, 50, op=float), (5, 7))
        np.testing.assert_allclose(after.rowcol(10, 50, op=float), expected)


@pytest.mark.parametrize(
    ("crs", "named"),
    [
        ("+proj=longlat +datum=WGS84 +lon_wrap=180", "parts of the CRS (lon_wrap)"),
        ("+proj=ob_tran +o_proj=longlat +o_lat_p=39 +lon_0=18 +datum=WGS84", "the CRS"),
    ],
)
def test_a_crs_that_the_keys_cannot_hold_is_named(crs, named):
    geotiff("in.tif", generate.image((1, 9, 9), "uint8"), crs=crs, profile="BASELINE")
    assert pl.open("in.tif").save("out.tif").dropped == (named,)


def test_an_output_does_not_depend_on_the_users_settings_for_gdal():
    geotiff("in.tif", generate.image((1, 9, 9), "uint8"), profile="BASELINE")
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR", GDAL_PAM_ENABLED="NO"):
        pl.open("in.tif").save("out.tif")
    assert by_gdal("out.tif")[2] == by_gdal("in.tif")[2]
