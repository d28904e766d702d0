"""Files that would give wrong values, or lose something, if they were taken at face value."""

import shutil
from pathlib import Path

import generate
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from generate import load, snapshot
from images import by_gdal, geotiff, levels, ome_zarr, plate, validated
from reference import assert_right, assert_same_bits

import pipeline as pl

BLUR = [{"gaussian": {"sigma": 1}}]
PLANE = generate.image((40, 50), "uint8")

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize("name", ["in.zarr", "in.zarr/s0"])
def test_the_fill_value_of_a_level_is_no_hole(name):
    values = np.zeros((9, 9), "uint16")
    values[4, 4] = 1000
    ome_zarr("in.zarr", values, "yx")
    zarr.open_array("in.zarr/s0").attrs["_ARRAY_DIMENSIONS"] = ["y", "x"]
    assert_right(pl.open(name).apply(BLUR).compute(), values, BLUR, "yx")


@pytest.mark.parametrize("version", [2, 3])
def test_a_missing_value_beside_a_fill_of_nan(version):
    xr = pytest.importorskip("xarray")
    values = np.where(PLANE > 200, np.nan, PLANE + 280.0)
    options = {"zarr_format": version, "encoding": {"t": {"missing_value": -9999.0}}}
    xr.Dataset({"t": (("y", "x"), values)}).to_zarr("in.zarr", consolidated=False, **options)
    pl.open("in.zarr").apply(BLUR).save("out.zarr")
    assert_right(xr.open_zarr("out.zarr").t.values, values, BLUR, "yx", values == values, np.nan)
    for decoded in (True, False):
        array = xr.open_zarr("in.zarr", mask_and_scale=decoded, consolidated=False).t.load()
        assert pl.apply(array, BLUR).values[values == values].min() >= 280


@pytest.mark.parametrize(
    ("step", "scale", "offset"),
    [
        ("median:size=3", 0.5, 290),
        ("unsharp:sigma=1", 0.5, 290),
        ("laplace", 0.5, 0),
        ("subtract_background:sigma=2", 0.5, 0),
        ("std:size=3", 0.5, 0),
        ("threshold:value=99", 1, 0),
    ],
)
def test_a_scale_and_an_offset_stay_only_while_they_are_true(step, scale, offset):
    xr = pytest.importorskip("xarray")

    def describe(file):
        file.scales, file.offsets = [0.5], [290]

    geotiff("in.tif", PLANE[None], describe=describe)
    report = pl.open("in.tif", unpack=False).apply(step).save("out.tif")
    stated = by_gdal("out.tif")[2]
    assert (stated["scales"], stated["offsets"]) == ((scale,), (offset,))
    assert ("untrue" in str(report)) == (not offset)
    packed = xr.DataArray(PLANE, dims=("y", "x"), attrs={"scale_factor": 0.5, "add_offset": 290.0})
    packed.to_dataset(name="t").to_zarr("in.zarr", consolidated=False)
    image = pl.open("in.zarr", unpack=False).apply(step)
    image.save("out.zarr")
    expected = pl.apply(PLANE, step) * float(scale) + offset
    for array in (pl.apply(packed, step, unpack=False), image.to_xarray()):
        np.testing.assert_allclose(xr.decode_cf(array.to_dataset(name="t")).t, expected, 1e-5)
    np.testing.assert_allclose(xr.open_zarr("out.zarr").t, expected, 1e-5)


@pytest.mark.parametrize("codec", ["lerc", "lerc_zstd"])
@pytest.mark.parametrize("interleave", ["band", "pixel"])
def test_lerc_keeps_nan_in_a_mask(codec, interleave):
    bands = generate.image((3, 40, 50), "float32")
    bands[:, 3:9] = bands[1, 20:, 33] = np.nan
    geotiff("in.tif", bands, compress=codec, interleave=interleave, nodata=np.nan)
    pl.open("in.tif").save("out.tif", tile=16, chunks=16)
    np.testing.assert_array_equal(by_gdal("out.tif")[0], bands)


def test_sparse_strips():
    bands = np.zeros((1, 400, 500), "uint8")
    bands[:, 100:110] = 7
    geotiff("in.tif", bands, sparse_ok=True)
    assert_same_bits(pl.open("in.tif").compute(), bands[0])


@pytest.mark.parametrize("sidecar", ["msk", "ovr", "aux.xml"])
def test_no_output_is_put_beside_the_parts_of_another(sidecar):
    Path(f"out.tif.{sidecar}").write_bytes(b"old")
    with pytest.raises(FileExistsError, match=f"out.tif.{sidecar}"):
        pl.open(PLANE).save("out.tif", overwrite=True)


def test_alpha_has_no_holes(device, cli):
    bands = np.stack([PLANE] * 3 + [np.where(PLANE > 50, 255, 0).astype("uint8")])
    geotiff("in.tif", bands, photometric="rgb", alpha="yes", nodata=0)
    pl.open("in.tif").threshold(100).save("out.tif", device=device)
    assert_same_bits(by_gdal("out.tif")[0][3], bands[3])
    assert cli("verify", "out.tif")[0] == 0
    assert "Alpha keeps" in str(pl.open("in.tif").plan(dtype="uint16"))


def test_an_image_replaces_neither_a_plate_nor_added_variables(tmp_path):
    xr = pytest.importorskip("xarray")
    plate("in.zarr", {"A/1/0": PLANE, "B/2/0": PLANE})
    for _ in range(2):
        pl.open("in.zarr").save("out.ome.zarr", overwrite=True)
    given = xr.Dataset({"t": (("y", "x"), PLANE)})
    given.to_zarr("x.zarr", consolidated=False)
    pl.open("x.zarr").save("out.zarr")
    given.rename(t="mine").to_zarr("out.zarr", mode="a", consolidated=False)
    before = snapshot(tmp_path)
    for source, output in (("in.zarr/A/1/0", "out.ome.zarr"), ("x.zarr", "out.zarr")):
        with pytest.raises(FileExistsError, match="Will not overwrite"):
            pl.open(source).save(output, overwrite=True)
    assert snapshot(tmp_path) == before


def test_imagej_is_given_no_size_that_was_not_stated():
    volume = np.stack([PLANE] * 5)
    tifffile.imwrite("in.tif", volume, imagej=True, metadata={"axes": "ZYX"})
    pl.open("in.tif", spacing={"z": "2um"}).save("out.tif")
    with pytest.raises(ValueError, match="along y"):
        pl.open("out.tif").gaussian("1um")
    tifffile.imwrite("in.tif", PLANE, imagej=True, resolution=(4, 4), metadata={"unit": "mil"})
    assert pl.open("in.tif").save("mil.tif").dropped == ("the size of a pixel in mil",)


def test_labels_follow_a_new_spacing_and_keep_what_is_in_them():
    ome_zarr("in.zarr", PLANE, "yx", levels=2, labels=PLANE // 64, shift=[3.0, 5.0])
    (name,) = (path.name for path in Path("in.zarr/labels").iterdir() if path.is_dir())
    zarr.create_array(f"in.zarr/labels/{name}/features", data=np.arange(4), zarr_format=2)
    pl.open("in.zarr", spacing=["3mm", "7mm"]).save("out.ome.zarr")
    validated("out.ome.zarr")
    assert load(f"out.ome.zarr/labels/{name}/features").tolist() == [0, 1, 2, 3]
    labels, image = levels(f"out.ome.zarr/labels/{name}")[0], levels("out.ome.zarr")[0]
    assert labels.scale == pytest.approx(image.scale) and image.scale == {"y": 3, "x": 7}
    assert labels.axes_units == image.axes_units


def test_a_level_in_a_subgroup_is_calibrated():
    ngff_zarr = pytest.importorskip("ngff_zarr")
    units = dict.fromkeys("yx", "micrometer")
    image = ngff_zarr.to_ngff_image(PLANE, ["y", "x"], {"y": 2, "x": 3}, axes_units=units)
    ngff_zarr.to_ngff_zarr("in.zarr", ngff_zarr.to_multiscales(image, []))
    assert "{y: 3, x: 2}" in repr(pl.open("in.zarr/scale0/image").gaussian("6um"))


def test_a_folder_of_one_ome_tiff_is_that_image():
    Path("set").mkdir()
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(3)
    )
    for z in range(3):
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{z}"><Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" '
            'Type="uint8" SizeX="50" SizeY="40" SizeZ="3" SizeC="1" SizeT="1">'
            f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"set/z{z}.ome.tif", PLANE + z, description=xml, metadata=None)
    assert_same_bits(pl.open("set").compute(), np.stack([PLANE + z for z in range(3)]))


@pytest.mark.parametrize(
    ("names", "is_clear"),
    [("z-1 z-2 z-10", True), ("z0.5 z1.0 z1.5", True), ("z-1 z0 z1", False), ("0.25 0.5 1", False)],
)
def test_planes_whose_order_is_in_doubt_are_refused(names, is_clear):
    Path("set").mkdir()
    for number, name in enumerate(names.split()):
        np.save(f"set/{name}.npy", np.full((5, 6), number))
    if is_clear:
        assert pl.open("set").compute()[:, 0, 0].tolist() == [0, 1, 2]
    else:
        with pytest.raises(ValueError, match="order is in doubt"):
            pl.open("set")


def test_planes_share_one_palette():
    Path("set").mkdir()
    for z in range(2):
        picture = PIL.Image.fromarray(PLANE % 2, "P")
        picture.putpalette([z, 0, 0, 9, 9, 9])
        picture.save(f"set/{z}.png")
    with pytest.raises(ValueError, match=r"1\.png has a mask, a palette"):
        pl.open("set")


def test_a_channel_of_data_does_not_become_alpha():
    PIL.Image.fromarray(PLANE).convert("CMYK").save("in.jpg")
    with pytest.raises(ValueError, match="as alpha"):
        pl.open("in.jpg").save("out.png")


def test_what_says_that_values_are_labels_is_kept_or_named():
    labels = pl.open(PLANE, categorical=True)
    assert labels.save("out.tif").dropped == ("that the values are labels",)
    for name in ("out.zarr", "out.ome.zarr"):
        assert not labels.save(name).dropped
        with pytest.raises(ValueError, match="labels"):
            pl.open(name).gaussian(1)


def test_texts_survive_two_trips():
    def describe(file):
        file.descriptions = ['a <&> "é"', "b"]

    pl.open(geotiff("in.tif", np.stack([PLANE] * 2), describe=describe)).save("a.zarr")
    pl.open("a.zarr", nodata=0).save("b.tif", overwrite=True)
    assert pl.open("b.tif").to_xarray().c.values.tolist() == ['a <&> "é"', "b"]
    tifffile.imwrite("in.tif", np.stack([PLANE] * 5), description="mine", metadata=None)
    for _ in range(2):
        pl.open("in.tif").save("out.tif")
        shutil.move("out.tif", "in.tif")
    assert tifffile.TiffFile("in.tif").pages.first.description == "mine"


def test_a_data_array_keeps_a_fill_value_of_nan():
    xr = pytest.importorskip("xarray")
    array = xr.DataArray(np.ones((4, 4)), dims=("y", "x"), attrs={"_FillValue": np.nan})
    assert np.isnan(pl.apply(array, "uniform").attrs["_FillValue"])
