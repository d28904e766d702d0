"""Images whose position and holes are stated in files beside them. GDAL is the reference."""

import json
from pathlib import Path

import generate
import numpy as np
import pytest
import tifffile
from generate import stopped
from images import by_gdal, geotiff, nodata_beside
from reference import assert_same_bits

import pipeline as pl
from pipeline.errors import InvalidValueError

rasterio = pytest.importorskip("rasterio")
pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning"),
]

BANDS = generate.image((3, 40, 50), "uint8")
NORTH_UP = rasterio.Affine(10, 0, 5e5, 0, -20, 4e6)
TURNED = rasterio.Affine(6, -16, 100, 8, 12, 200)
UNNAMED = "+proj=aea +lat_1=20 +lat_2=61 +lat_0=40 +lon_0=-97 +datum=WGS84 +units=ft"
SHIFTED = "+proj=tmerc +lon_0=10.5 +ellps=bessel +towgs84=598,73,418,0.2,0.04,-2.4,6.7 +units=m"


def aux(name, text):
    Path(f"{name}.aux.xml").write_text(f"<PAMDataset>{text}</PAMDataset>")


def band(number, text):
    return f'<PAMRasterBand band="{number}">{text}</PAMRasterBand>'


def converted(name):
    """Convert the file to a TIFF, and return the metadata that GDAL finds in each of the two."""
    pl.open(name).save("out.tif", overwrite=True)
    return by_gdal(name)[2], by_gdal("out.tif")[2]


def test_all_is_as_if_it_were_in_the_file(device):
    def describe(file):
        file.scales, file.offsets, file.units = (0.5, 2, 1), (1, 0, -3), ("K", "m", "")
        file.descriptions = "near <infrared>", 'the "red" & more', "grün"
        file.update_tags(SENSOR="a & b")

    pixels = np.where(BANDS % 7, BANDS, -9999.25).astype("float32")
    geotiff("inside.tif", pixels, describe=describe, nodata=-9999.25)
    geotiff("beside.tif", pixels, describe=describe, profile="BASELINE")
    nodata_beside("beside.tif", -9999.25)
    for name in ("inside", "beside"):
        image = pl.open(f"{name}.tif").gaussian("20m", channels="grün")
        assert image.save(f"{name}-out.tif", device=device).dropped == ()
    with tifffile.TiffFile("beside.tif") as file:
        assert not file.pages[0].is_geotiff and "GDAL_NODATA" not in file.pages[0].tags
    ours, expected = by_gdal("beside-out.tif"), by_gdal("inside-out.tif")
    assert_same_bits(ours[0], expected[0])
    assert_same_bits(ours[1], pixels != -9999.25)
    assert ours[2] == expected[2] == by_gdal("inside.tif")[2]
    with rasterio.open("beside-out.tif") as file:
        assert file.tags()["SENSOR"] == "a & b"


@pytest.mark.parametrize("transform", [NORTH_UP, TURNED])
@pytest.mark.parametrize(
    "crs",
    [
        "EPSG:27700",
        "EPSG:2227",  # in feet
        "EPSG:32610+5703",
        "EPSG:4326",
        "+proj=longlat +R=3390000",
        UNNAMED,
        SHIFTED,
        "+proj=eqc +lat_ts=20 +lat_0=10 +datum=WGS84",
        "+proj=geos +h=35786023 +lon_0=-75 +sweep=x +ellps=GRS80",
        "+proj=tmerc +lon_0=20 +axis=neu +datum=WGS84",
        None,
    ],
)
def test_coordinate_systems(crs, transform):
    geotiff("in.tif", BANDS[:1], crs=crs, transform=transform, profile="BASELINE")
    before, after = converted("in.tif")
    assert after["transform"] == transform
    assert (crs and after["crs"].to_dict()) == (crs and before["crs"].to_dict())


@pytest.mark.parametrize("dialect", ["WKT1_GDAL", "WKT1_ESRI"])
@pytest.mark.parametrize(
    ("flat", "heights"), [(4326, 3855), (25832, 5941), (28992, 5709), (UNNAMED, 5703)]
)
def test_heights_are_kept_or_named_as_dropped(flat, heights, dialect):
    from pyproj.crs import CRS, CompoundCRS

    system = CompoundCRS("with heights", [CRS(flat), CRS(heights)])
    tifffile.imwrite("in.tif", BANDS[0])
    Path("in.tfw").write_text("10 0 0 -10 5 5")
    Path("in.prj").write_text(system.to_wkt(dialect))
    dropped = pl.open("in.tif").save("out.tif").dropped
    is_kept = CRS(by_gdal("out.tif")[2]["crs"].to_wkt()).is_compound
    assert dropped == (() if is_kept else ("the vertical part of the CRS",))


@pytest.mark.parametrize("transform", [NORTH_UP, TURNED])
@pytest.mark.parametrize(
    "names", ["a.tif a.tfw", "a.tiff a.tiffw", "A.TIF A.TFW", "A.TIF a.tfw", "a.png a.pgw"]
)
def test_world_files(names, transform):
    from PIL import Image

    name, world = names.split()
    Image.fromarray(BANDS[0]).save(name)
    a, b, _, d, e, _ = transform[:6]
    Path(world).write_text("".join(f"{n}\r\n" for n in (a, d, b, e, *transform @ (0.5, 0.5))))
    before, after = converted(name)
    assert before["transform"] == after["transform"] == transform and after["crs"] is None
    crs = rasterio.CRS.from_epsg(25832)
    Path(world).with_suffix(".prj").write_text(crs.to_wkt(version="WKT1_ESRI"))
    assert converted(name)[1]["crs"] == crs
    pl.open(name)[5:, 7:].save("crop.tif")
    assert by_gdal("crop.tif")[2]["transform"] == transform @ rasterio.Affine.translation(7, 5)


@pytest.mark.parametrize("name", ["in.png", "in.jpg"])
def test_pictures_as_gdal_writes_them(name):
    import rasterio.shutil

    rasterio.shutil.copy(geotiff("first.tif", BANDS), name)
    nodata_beside(name, 7)
    before, after = converted(name)
    for each in ("crs", "transform", "nodata"):
        assert before[each] == after[each]
    assert after["nodata"] == "7.0"
    assert "the CRS and transform" in pl.open(name).save("out.png").dropped


@pytest.mark.parametrize("pixel", ["Area", "Point"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "<SRS>EPSG:25832</SRS>",
        "<GeoTransform>1e3, 2, 0, 5e3, 0, -3</GeoTransform>",
        "<GeoTransform>1e3, 2, 1, 5e3, 1, -3</GeoTransform><SRS>EPSG:25832</SRS>",
        band(1, "<NoDataValue>9.0E+00</NoDataValue><Scale>3</Scale>"),
        band(1, "<Offset>7</Offset>"),
    ],
)
def test_which_of_them_counts(text, pixel):
    def describe(file):
        file.scales = [0.5]
        file.update_tags(AREA_OR_POINT=pixel)

    geotiff("in.tif", BANDS[:1], nodata=3, describe=describe)
    Path("in.tfw").write_text("1\n0\n0\n-1\n0\n0\n")
    aux("in.tif", text)
    before, after = converted("in.tif")
    assert before == after
    with rasterio.open("in.tif") as given, rasterio.open("out.tif") as file:
        assert file.tags()["AREA_OR_POINT"] == given.tags().get("AREA_OR_POINT", "Area")


def test_control_points():
    from rasterio.control import GroundControlPoint

    places = [(0, 0, 10, 50, 0), (40, 0.5, 10.1, 49, 0), (20, 50, 11, 49.5, 7)]
    points = [GroundControlPoint(*each) for each in places]
    geotiff("in.tif", BANDS, crs="EPSG:4326", transform=None, gcps=points, profile="BASELINE")
    converted("in.tif")
    with rasterio.open("out.tif") as file:
        assert [(p.row, p.col, p.x, p.y, p.z) for p in file.gcps[0]] == places
        assert file.gcps[1] == "EPSG:4326"


POINT = '<GCPList Projection="{}"><GCP Pixel="0" Line="0" X="10" Y="50"/></GCPList>'
TRANSFORM = "<GeoTransform>1e3, 2, 0, 5e3, 0, -3</GeoTransform>"


@pytest.mark.parametrize(
    ("has_points", "text"),
    [
        (False, POINT.format("EPSG:4326")),
        (False, POINT.format("EPSG:4326") + TRANSFORM),
        (True, TRANSFORM),
        (True, ""),
    ],
)
def test_a_transform_is_kept_before_control_points(has_points, text):
    points = [rasterio.control.GroundControlPoint(n, n, n, 2 * n) for n in (0, 5)]
    aux(geotiff("in.tif", BANDS, **{"transform": None, "gcps": points} if has_points else {}), text)
    Path("in.tfw").write_text("7\n0\n0\n-7\n0\n0\n")
    assert pl.open("in.tif").save("out.tif").dropped == ("the control points",)
    before, after = by_gdal("in.tif")[2], by_gdal("out.tif")[2]
    assert before["transform"] == after["transform"] and after["crs"] == "EPSG:32610"


def test_control_points_borrow_no_system():
    aux(geotiff("in.tif", BANDS, transform=None), POINT.format(""))
    converted("in.tif")
    with rasterio.open("out.tif") as file:
        assert len(file.gcps[0]) == 1 and not file.gcps[1]


def test_a_world_file_is_passed_over_but_its_prj_is_not():
    crs = rasterio.CRS.from_epsg(25832)
    Path("in.prj").write_text(crs.to_wkt(version="WKT1_ESRI"))
    Path("in.tfw").touch()
    Path("in.wld").write_text("7\n0\n0\n-7\n0\n0\n")
    for transform in (NORTH_UP, None):
        before, after = converted(geotiff("in.tif", BANDS, crs=None, transform=transform))
        assert before["transform"] == after["transform"] and after["crs"] == crs


@pytest.mark.parametrize("value", [0.1 + 0.2, float(np.finfo("float64").min), np.nan])
def test_nodata_keeps_every_digit(value):
    pixels = np.where(BANDS % 7, BANDS, value)
    nodata_beside(geotiff("in.tif", pixels, profile="BASELINE"), value)
    pl.open("in.tif").gaussian(1).save("out.tif")
    assert_same_bits(by_gdal("out.tif")[1], BANDS % 7 != 0)
    assert by_gdal("out.tif")[2] == by_gdal("in.tif")[2]


@pytest.mark.parametrize(
    ("dtype", "hole", "text"),
    [
        ("float32", -3.4028234663852886e38, "-3.40282e+38"),
        ("float32", -3.4028234663852886e38, "-3.40282306073709653e+38"),
        ("float32", 3.402823e38, "3.4028234663852886e+38"),
        ("float64", -3.4028234663852886e38, "-3.40282346638529E+38"),
        ("float64", -1.7976931348623157e308, "-1.79769313486232e+308"),
    ],
)
def test_a_limit_with_too_few_digits(cli, dtype, hole, text):
    pixels = np.where(BANDS[0] % 7, BANDS[0].astype(dtype), np.array(hole, dtype))
    tifffile.imwrite("in.tif", pixels, extratags=[(42113, "s", 0, text)])
    pl.open("in.tif").gaussian(1).save("out.tif")
    bands, valid, _ = by_gdal("out.tif")
    assert_same_bits(valid[0], pixels != hole)
    expected = pl.open(pixels, nodata=hole).gaussian(1).compute()
    assert_same_bits(bands[valid], expected[valid[0]])
    assert cli("verify", "out.tif")[0] == 0


@pytest.mark.parametrize("name", ["in.png", "pixel.tif", "band.tif"])
@pytest.mark.parametrize("colour", [(0, 0, 0), (0, 2, 1)])
def test_one_colour_marks_holes(name, colour, device):
    import rasterio.shutil

    pixels = BANDS % 3 * 100 % 199
    pixels[:, 5:9, 7:30] = np.reshape(colour, (3, 1, 1))
    text = " ".join(map(str, colour))
    geotiff("first.tif", pixels, describe=lambda file: file.update_tags(NODATA_VALUES=text))
    rasterio.shutil.copy("first.tif", name, **({"interleave": name[:-4]} if "tif" in name else {}))
    valid = by_gdal(name)[1]
    assert 4 * 23 * 3 <= (~valid).sum() < valid.size / 2
    pl.open(name).median(3).save("out.tif", device=device, tile=16)
    pl.open(geotiff("masked.tif", pixels, mask=valid[0])).median(3).save("expected.tif")
    assert_same_bits(by_gdal("out.tif")[0], by_gdal("expected.tif")[0])
    assert_same_bits(by_gdal("out.tif")[1], valid)


@pytest.mark.parametrize("name", ["in.png", "in.jpg"])
def test_the_mask_of_a_picture(name):
    import rasterio.shutil

    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        geotiff("first.tif", BANDS, mask=BANDS[0] % 7 != 0)
    rasterio.shutil.copy(geotiff("plain.tif", BANDS), name)
    Path("first.tif.msk").rename(f"{name}.msk")
    pl.open(name).gaussian(1).save("out.tif")
    assert_same_bits(by_gdal("out.tif")[1], by_gdal(name)[1])
    assert_same_bits(by_gdal("out.tif")[1][0], BANDS[0] % 7 != 0)


@pytest.mark.parametrize(
    ("start", "encoding"),
    [
        ("", "utf-8"),
        ("", "utf-8-sig"),
        ("", "utf-16"),
        ("\n<?xml version='1.0'?>", "utf-8"),
        ("<?xml version='1.0' encoding='windows-1252'?>", "cp1252"),
    ],
)
def test_xml_is_read_in_the_encoding_that_it_states(start, encoding):
    text = band(1, "<Description>Höhe</Description><NoDataValue>9</NoDataValue>")
    Path("in.tif.aux.xml").write_text(f"{start}<PAMDataset>{text}</PAMDataset>", encoding)
    tifffile.imwrite("in.tif", BANDS[0])
    assert pl.open("in.tif").save("out.tif").dropped == ()
    stated = by_gdal("out.tif")[2]
    assert (stated["nodata"], stated["descriptions"]) == ("9.0", ("Höhe",))


def test_a_name_that_leaves_no_room_for_a_sidecar():
    tifffile.imwrite(name := "a" * 251 + ".tif", BANDS[0])
    assert_same_bits(pl.open(name).compute(), BANDS[0])


def test_holes_that_one_value_cannot_mark(cli):
    text = band(1, "<NoDataValue>0</NoDataValue>") + band(2, "<NoDataValue>255</NoDataValue>")
    aux(geotiff("in.tif", BANDS), text)
    words = ["run", "in.tif", "out.tif", "gaussian:sigma=1", "--cluster=none"]
    status, _, error = cli(*words)
    assert status == 2 and "--nodata none" in error and not Path("out.tif").exists()
    assert json.loads(cli("info", "in.tif", "--json")[1])["axes"] == "yxc"
    assert "the bands' own nodata values" in cli(*words, "--nodata=0")[1]
    assert pl.open("out.tif").compute().shape == (40, 50, 3)


def test_classes_are_not_averaged():
    colours = "".join(f'<Entry c1="{n}" c2="{2 * n}" c3="9" c4="{n and 255}"/>' for n in range(4))
    geotiff("in.tif", BANDS[:1] % 4)
    names = "<CategoryNames><Category>water</Category></CategoryNames>"
    for text in (names, f"<ColorTable>{colours}</ColorTable>"):
        aux("in.tif", band(1, text))
        with pytest.raises(ValueError, match="--categorical"):
            pl.open("in.tif").gaussian(1)
    assert pl.open("in.tif").median(3).save("out.tif").dropped == ("the transparent colours",)
    with rasterio.open("out.tif") as file:
        assert file.colormap(1)[3] == (3, 6, 9, 255)


def test_alpha_passes_through():
    geotiff("in.tif", BANDS[:2])
    aux("in.tif", band(2, "<ColorInterp>Alpha</ColorInterp>"))
    pl.open("in.tif").gaussian(1).save("out.tif")
    bands, _, stated = by_gdal("out.tif")
    assert_same_bits(bands[1], BANDS[1])
    assert stated["colorinterp"][1].name == "alpha" and (bands[0] != BANDS[0]).any()


def test_statistics_do_not_change_the_format():
    tifffile.imwrite("in.ome.tif", BANDS, metadata={"axes": "CYX", "Channel": {"Name": [*"abc"]}})
    with rasterio.open("in.ome.tif") as file:
        file.stats()
    assert Path("in.ome.tif.aux.xml").exists()
    report = pl.open("in.ome.tif").gaussian(1, channels="b").save("out.tif")
    assert report.dropped == ("the bands' statistics",)
    with tifffile.TiffFile("out.tif") as file:
        assert file.is_ome


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("in.tif.aux.xml", "<html><p>Not found", "in.tif.aux.xml"),
        ("in.tif.aux.xml", "", "in.tif.aux.xml"),
        ("in.tif.aux.xml", "<PAMDataset><GeoTransform>1,2</GeoTransform></PAMDataset>", "(Geo"),
        ("in.RPB", "satId = QB02;", "in.RPB"),
        ("in.tif.ovr", "II*", "in.tif.ovr"),
        ("in.tif.vat.dbf", "table", "in.tif.vat.dbf"),
        ("in.tfw", "1\n0\n0\n", "in.tfw"),
        ("in.tfw", "0\n0\n0\n0\n5\n5", "in.tfw"),
        ("in.wld", "nan\n0\n0\n1\n5\n5", "in.wld"),
    ],
)
def test_what_is_not_understood_is_named(name, text, named):
    tifffile.imwrite("in.tif", BANDS[0])
    Path(name).write_text(text)
    assert named in pl.open("in.tif").save("out.tif").dropped[-1]
    assert_same_bits(tifffile.imread("out.tif"), BANDS[0])


@pytest.mark.parametrize("text", ["<SRS>+init=other</SRS>", "<GCPList><GCP/></GCPList>"])
def test_what_gdal_refuses_is_refused_by_name(text):
    tifffile.imwrite("in.tif", BANDS[0])
    aux("in.tif", text)
    with pytest.raises(InvalidValueError, match=r"Cannot read .*in\.tif\.aux\.xml"):
        pl.open("in.tif")


def test_no_job_goes_on_with_other_holes():
    geotiff("in.tif", BANDS)
    stopped(pl.open("in.tif").gaussian(1), Path("out.zarr"), 0.5, chunks=16, tile=16)
    aux("in.tif", "".join(band(n, "<NoDataValue>0</NoDataValue>") for n in (1, 2, 3)))
    with pytest.raises(pl.PipelineError, match="its holes"):
        pl.open("in.tif").gaussian(1).save("out.zarr", resume=True, chunks=16, tile=16)


ACCENTED_AUX = '<PAMDataset><PAMRasterBand band="1"><Description>Höhe</Description></PAMRasterBand>'


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("in.tfw", "1\n0\n0\n-1\n0\n0\n", "utf-16"),
        ("in.prj", 'LOCAL_CS["Réseau"]', "cp1252"),
        ("in.tif.aux.xml", f"{ACCENTED_AUX}</PAMDataset>", "cp1252"),
        (
            "in.tif.aux.xml",
            f"<?xml version='1.0' encoding='ANSI'?>{ACCENTED_AUX}</PAMDataset>",
            "utf-8",
        ),
        ("in.tif.aux.xml", ACCENTED_AUX, "utf-8"),
    ],
)
def test_a_side_file_that_cannot_be_decoded_is_refused(name, text, encoding):
    tifffile.imwrite("in.tif", np.ones((4, 4), "uint8"))
    Path("in.tfw").write_text("1\n0\n0\n-1\n0\n0\n", "utf-8-sig")
    Path(name).write_text(text, encoding)
    with pytest.raises(InvalidValueError, match=rf"{name}.* Save it .* UTF-8"):
        pl.open("in.tif")
