"""JPEG 2000, VRT and JPEG in TIFF, whose pixels GDAL reads. rasterio is the reference."""

import os
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import generate
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from generate import stopped
from images import by_gdal, geotiff
from reference import assert_same_bits
from web_server import serving

import pipeline as pl
from pipeline.errors import InvalidValueError
from pipeline.storage import faults

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

BANDS = generate.image((3, 150, 170), "uint16")
LOSSLESS = {"reversible": True, "quality": 100, "blockxsize": 64, "blockysize": 64}


def jpeg_2000(name="in.jp2", bands=BANDS, **profile):
    rasterio.shutil.copy(geotiff("first.tif", bands, **profile), name, "JP2OpenJPEG", **LOSSLESS)
    return name


def source(name, left=0, more=""):
    size = 'yOff="0" xSize="170" ySize="150"'
    return (
        f'<ComplexSource><SourceFilename relativeToVRT="1">{escape(name)}</SourceFilename>'
        f'<SourceBand>1</SourceBand><SrcRect xOff="0" {size}/><DstRect xOff="{left}" {size}/>'
        f"{more}</ComplexSource>"
    )


def mosaic(text, name="in.vrt", band=""):
    Path(name).write_text(
        '<VRTDataset rasterXSize="360" rasterYSize="150"><SRS>EPSG:32610</SRS>'
        "<GeoTransform>5e5, 10, 0, 4e6, 0, -20</GeoTransform>"
        f'<VRTRasterBand dataType="UInt16" band="1" {band}><NoDataValue>0</NoDataValue>{text}'
        "</VRTRasterBand></VRTDataset>"
    )
    return name


def assert_like_gdal(name, **options):
    bands, valid, stated = by_gdal(name)
    image = pl.open(name, **options)
    assert_same_bits(np.ma.getdata(image.compute()), bands[0] if len(bands) == 1 else bands)
    image.save("out.tif", overwrite=True, tile=64, chunks=64)
    after = by_gdal("out.tif")
    assert_same_bits(after[0], bands)
    assert_same_bits(after[1], valid)
    for key in ("crs", "transform", "nodata", "scales", "descriptions"):
        assert after[2][key] == stated[key], key


@pytest.mark.parametrize("count", [1, 3])
def test_jpeg_2000(cli, count, device):
    def describe(file):
        file.scales = [0.5] * count

    assert_like_gdal(name := jpeg_2000(bands=BANDS[:count], nodata=7, describe=describe))
    pl.open(name).gaussian("20m").save("a.tif", device=device, tile=64)
    pl.open("first.tif").gaussian("20m").save("b.tif", device=device)
    assert_same_bits(by_gdal("a.tif")[0], by_gdal("b.tif")[0])
    assert "recomputed" in cli("verify", "a.tif")[1]


def test_jpeg_2000_in_colour_and_with_a_world_file():
    import imagecodecs

    rgba = np.moveaxis(generate.image((4, 40, 50), "uint8"), 0, -1)
    Path("in.jp2").write_bytes(imagecodecs.jpeg2k_encode(rgba, level=0, colorspace="SRGB"))
    Path("in.j2w").write_text("2\n0\n0\n-2\n11\n19\n")
    assert_like_gdal("in.jp2")
    assert by_gdal("out.tif")[2]["colorinterp"] == by_gdal("in.jp2")[2]["colorinterp"]


def test_gdal_reads_from_a_zip_and_from_a_server(monkeypatch, tmp_path):
    monkeypatch.setattr(faults, "PAUSES", (0.01,) * 5)
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.write(jpeg_2000())
    assert_same_bits(pl.open("in.zip/in.jp2").compute(), BANDS)
    with serving(tmp_path) as server:
        image = pl.open(f"{server.url}/in.jp2")
        assert_same_bits(image.compute(tile=64), BANDS)
        seen = server.seen["/in.jp2"]
        server.objection = lambda request: 403 * (server.seen["/in.jp2"] > seen + 2)
        with pytest.raises(OSError, match="the server answers 403"):
            image.compute()


@pytest.mark.parametrize("share", [0.001, 0.1, 0.5, 0.999])
def test_a_jpeg_2000_that_is_cut_short(share):
    os.truncate(name := jpeg_2000(), int(Path(name).stat().st_size * share))
    with pytest.raises(InvalidValueError, match=r"Cannot open in\.jp2"):
        pl.open(name)


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize("photometric", ["minisblack", "rgb"])
def test_jpeg_in_tiff(interleave, photometric):
    bands = np.broadcast_to(np.uint8([200, 100, 50])[:, None, None], (3, 70, 90))
    layout = {"interleave": interleave, "photometric": photometric, "tiled": True}
    geotiff("in.tif", bands, compress="jpeg", blockxsize=32, blockysize=32, **layout)
    pl.open("in.tif").save("out.tif", tile=32, chunks=32)
    assert_same_bits(by_gdal("out.tif")[0], bands)


def test_pages_of_jpeg_in_tiff():
    pages = np.broadcast_to(
        np.uint8([[200, 100, 50], [9, 90, 190]])[..., None, None], (2, 3, 16, 24)
    )
    for number, bands in enumerate(pages):
        options = {"photometric": "minisblack", "APPEND_SUBDATASET": bool(number)}
        geotiff("in.tif", bands, crs=None, transform=None, compress="jpeg", **options)
    assert_same_bits(pl.open("in.tif").compute(), np.moveaxis(pages, 1, -1))


@pytest.fixture
def two_sources():
    Path("tiles").mkdir()
    geotiff("tiles/a.tif", BANDS[:1])
    jpeg_2000("tiles/b.jp2", BANDS[1:2])
    return source("tiles/a.tif") + source(str(Path("tiles/b.jp2").absolute()), 190)


def test_a_mosaic(cli, two_sources):
    assert_like_gdal(mosaic(two_sources))
    assert not by_gdal("out.tif")[1][0, :, 170:190].any()
    assert_like_gdal(mosaic(source("in.vrt", 9, "<ScaleRatio>0.5</ScaleRatio>"), "outer.vrt"))
    assert "recomputed" in cli("verify", "out.tif")[1]


def test_a_reprojection_a_mask_and_raw_bytes():
    from rasterio.vrt import WarpedVRT

    with (
        rasterio.open(geotiff("a.tif", BANDS, nodata=0)) as file,
        WarpedVRT(file, crs=4326) as made,
    ):
        rasterio.shutil.copy(made, "warped.vrt", "VRT")
    assert_like_gdal("warped.vrt")
    rasterio.shutil.copy(geotiff("b.tif", BANDS, mask=BANDS[0] % 3 > 0), "masked.vrt", "VRT")
    assert_like_gdal("masked.vrt")
    np.tile(BANDS[0, :, :120], 3).tofile("pixels.bin")
    raw = '<SourceFilename relativeToVRT="1">pixels.bin</SourceFilename>'
    assert_like_gdal(mosaic(raw, band='subClass="VRTRawRasterBand"'))


def test_the_sources_count_as_input(two_sources):
    image = pl.open(mosaic(two_sources)).gaussian(1)
    with pytest.raises(ValueError, match="is the input"):
        image.save("tiles/a.tif", overwrite=True)
    stopped(image, Path("out.zarr"), 0.5, chunks=64, tile=64)
    geotiff("tiles/a.tif", BANDS[2:])
    with pytest.raises(ValueError, match="its input has changed"):
        pl.open("in.vrt").gaussian(1).save("out.zarr", resume=True, chunks=64)


def test_a_broken_mosaic(two_sources):
    text = Path(mosaic(two_sources)).read_text()
    os.truncate("tiles/a.tif", 20_000)
    with pytest.raises(OSError, match=r"Cannot read in\.vrt"):
        pl.open("in.vrt").compute()
    Path("tiles/a.tif").unlink()
    with pytest.raises(FileNotFoundError, match=r"refers to tiles/a\.tif, which does not exist"):
        pl.open("in.vrt")
    with pytest.raises(InvalidValueError, match="in a circle"):
        pl.open(mosaic(source("in.vrt")))
    Path("in.vrt").write_text(text[:200])
    with pytest.raises(InvalidValueError, match="cut short"):
        pl.open("in.vrt")


def leading_to(target):
    """Yield VRTs in the folder `in`, each of which leads to `target` in another way."""
    overviews = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{target}</MDI></Metadata>'
    item = f'<Item name="OVERVIEW_FILE" domain="OVERVIEWS">{target}</Item>'
    item = f"<GDALMetadata>{item}</GDALMetadata>"
    masked = "<UseMaskBand>true</UseMaskBand>"
    yield source(target)
    yield source(target).replace("SourceFilename", "sourcefilename")
    yield f'<SimpleSource SourceFilename="{target}"/>'
    yield source(f"vrt://{target}")
    yield source(Path(mosaic(source(target), "in/inner.tif")).name)
    yield source(Path("in/inner.tif").read_text())
    yield source("a.tif", 0, f'<OpenOptions><OOI key="ROOT_PATH">{target}</OOI></OpenOptions>')
    Path("in/service.tif").write_text(f"<GDAL_WMS><Service><ServerUrl>{target}</ServerUrl>")
    yield source("service.tif")
    Path("in/both.jpg").write_bytes(b"\xff\xd8\xff" + Path("in/inner.tif").read_bytes())
    yield source("both.jpg")
    tifffile.imwrite("in/tagged.tif", BANDS[0], extratags=[(42112, "s", 0, item)])
    yield source("tagged.tif", 0, masked)
    for ending in ("ovr", "msk", "aux.xml"):
        text = f"<PAMDataset>{overviews}</PAMDataset>"
        sidecar = Path(f"in/a.tif.{ending}")
        sidecar.write_text(text if ending == "aux.xml" else Path("in/inner.tif").read_text())
        yield source("a.tif", 0, masked)
        sidecar.unlink()


@pytest.mark.parametrize("where", ["../secret.tif", "{}/secret.tif", "/vsicurl/{url}/secret.tif"])
def test_a_vrt_leads_nowhere_else(tmp_path, where):
    Path("in").mkdir()
    geotiff("secret.tif", BANDS[:1]), geotiff("in/a.tif", BANDS[1:2])
    Path("in/link.tif").symlink_to(tmp_path / "secret.tif")
    with serving(tmp_path) as server:
        server.objection = lambda request: 404
        for text in leading_to(where.format(tmp_path, url=server.url)):
            with pytest.raises(InvalidValueError, match=r"outside the|-external|both.jpg"):
                pl.open(mosaic(text, "in/in.vrt")).compute()
        assert not server.seen
    with pytest.raises(InvalidValueError, match="--allow-external"):
        pl.open(mosaic(source("link.tif"), "in/in.vrt"))


def test_the_user_can_allow_it(cli):
    Path("in").mkdir()
    geotiff("a.tif", BANDS[:1])
    assert_like_gdal(mosaic(source("../a.tif"), "in/in.vrt"), allow_external=True)
    words = ["run", "in/in.vrt", "b.tif", "--cluster=none"]
    assert cli(*words)[0] == 2 and cli(*words, "--allow-external")[0] == 0
    assert "recomputed" in cli("verify", "b.tif")[1]
    pl.open("in/in.vrt", allow_external=True).median(3).write_job("job.yaml", output="c.tif")
    assert pl.read_job("job.yaml").shape == (150, 360)


def test_a_sidecar_leads_nowhere_else(tmp_path):
    with serving(tmp_path) as server:
        target = f"/vsicurl/{server.url}/secret.tif"
        item = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{target}</MDI></Metadata>'
        for name in (geotiff("in.tif", BANDS), jpeg_2000()):
            text = f"<PAMDataset><SRS>EPSG:32610</SRS>{item}</PAMDataset>"
            Path(f"{name}.aux.xml").write_text(text)
            mosaic(source(target), f"{name}.ovr")
            assert f"{name}.ovr" in pl.open(name).save("out.tif", overwrite=True).dropped
        assert not server.seen


def test_a_source_is_checked_even_if_it_is_said_to_be_raw():
    Path("in").mkdir()
    geotiff("other.tif", BANDS[:1])
    mosaic(source("../other.tif"), "in/inner.vrt")
    text = source("inner.vrt").replace("Source>", 'Source subClass="VRTRawRasterBand">', 1)
    with pytest.raises(InvalidValueError, match="outside the input's folder"):
        pl.open(mosaic(text, "in/in.vrt"))


def test_gdal_opens_no_sidecar_that_was_not_checked():
    Path("in").mkdir()
    geotiff("other.tif", np.zeros((1, 150, 170), "uint8")), geotiff("in/a.tif", BANDS[:1])
    mask = Path(mosaic(source("../other.tif"), "in/a.tif.Msk"))
    flags = '<Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata><SRS>'
    mask.write_text(mask.read_text().replace("<SRS>", flags).replace("UInt16", "Byte"))
    name = mosaic(source("a.tif", 0, "<UseMaskBand>true</UseMaskBand>"), "in/in.vrt")
    assert_same_bits(np.ma.getdata(pl.open(name).compute())[:, :170], BANDS[0])


def test_a_nested_vrt_that_has_changed_is_read_anew(two_sources):
    outer = mosaic(source(mosaic(two_sources)), "outer.vrt")
    assert_like_gdal(outer)
    mosaic(source("tiles/b.jp2"))
    assert_like_gdal(outer)


@pytest.mark.parametrize(
    "setting",
    [{"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}, {"GTIFF_POINT_GEO_IGNORE": "YES"}],
    ids=str,
)
def test_gdals_settings_elsewhere_in_the_process_change_nothing(monkeypatch, setting):
    """Those of the main thread hold for all threads, so ours may meet each other in this way."""
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        geotiff("a.tif", BANDS[:1], describe=lambda file: file.update_tags(AREA_OR_POINT="Point"))
        with rasterio.open("a.tif", "r+") as file:
            file.write_mask(BANDS[0] % 3 > 0)
    name = mosaic(source("a.tif", 0, "<UseMaskBand>true</UseMaskBand>"))
    expected = by_gdal(name)[0][0]
    with rasterio.Env(**setting):
        assert_same_bits(np.ma.getdata(pl.open(name).compute()), expected)
        pl.open("a.tif").save("out.tif")
    assert by_gdal("out.tif")[2]["transform"] == by_gdal("a.tif")[2]["transform"]


@pytest.mark.parametrize("seed", range(4))
def test_a_mosaic_of_many_sources_that_overlap(seed):
    rng = np.random.default_rng(seed)
    for number, band in enumerate(BANDS):
        geotiff(f"{number}.tif", band[None], mask=band % 5 > 0)
    sources = ""
    for number, left, top in rng.integers((0, -40, -40), (3, 360, 150), (40, 3)):
        size = 'xSize="{}" ySize="{}"'.format(*rng.integers(1, 90, 2))
        shift = rng.choice([0, 0.25])
        sources += (
            f'<SimpleSource><SourceFilename relativeToVRT="1">{number}.tif</SourceFilename>'
            f'<SourceBand>1</SourceBand><SrcRect xOff="3" yOff="5" {size}/>'
            f'<DstRect xOff="{left + shift}" yOff="{top - shift}" {size}/></SimpleSource>'
        )
    masks = sources.replace("<SourceBand>", "<SourceBand>mask,")
    masks = f'<MaskBand><VRTRasterBand dataType="Byte">{masks}</VRTRasterBand></MaskBand></VRTD'
    text = Path(mosaic(sources)).read_text().replace("<NoDataValue>0</NoDataValue>", "")
    Path("in.vrt").write_text(text.replace("</VRTD", masks))
    pl.open("in.vrt").save("out.tif", tile=32, chunks=32)
    (bands, valid, _), after = by_gdal("in.vrt"), by_gdal("out.tif")
    assert_same_bits(after[1], valid)
    assert_same_bits(after[0][valid > 0], bands[valid > 0])
    assert_same_bits(
        np.ma.getdata(pl.open("in.vrt")[40:75, 99:140].compute()), bands[0, 40:75, 99:140]
    )


def test_pixels_that_gdal_resamples_do_not_depend_on_the_tiles():
    from rasterio.vrt import WarpedVRT

    geotiff("a.tif", np.tile(BANDS[:1], (1, 5, 5)))
    with rasterio.open("a.tif") as file, WarpedVRT(file, crs=4326, resampling=1) as made:
        rasterio.shutil.copy(made, "warped.vrt", "VRT")
    text = source("a.tif").replace('xSize="170"', 'xSize="61"', 1)
    mosaic(text.replace("Source>", 'Source resampling="average">', 1))
    for name in ("warped.vrt", "in.vrt"):
        image = pl.open(name)
        whole = np.ma.getdata(image.compute(tile=2048))
        assert_same_bits(np.ma.getdata(image.compute(tile=100)), whole)
        assert_same_bits(np.ma.getdata(image[77:, 33:].compute()), whole[77:, 33:])
    assert_like_gdal("in.vrt")
    with rasterio.open("warped.vrt") as file:
        corner = file.read(1, window=((512, file.height), (512, file.width)))
    assert_same_bits(np.ma.getdata(pl.open("warped.vrt").compute())[512:, 512:], corner)
