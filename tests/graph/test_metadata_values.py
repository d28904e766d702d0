"""Scales, units, ranges, categories and display windows stay true through steps, or are named."""

import generate
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from images import by_gdal, geotiff, levels, ome_attributes, ome_group, ome_zarr, validated

import pipeline as pl

rasterio, xr = pytest.importorskip("rasterio"), pytest.importorskip("xarray")
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

BANDS = generate.image((2, 20, 30), "uint16") % 10001
CLASSES = generate.image((20, 30), "uint8") % 3
IDR = "idr-6001240/6001240_labels_v0.5.zarr"
SUM_OF_4 = {"convolve": {"weights": [[0, 0, 0], [0, 4, 0], [0, 0, 0]]}}


def scaled(scales, offsets, **tags):
    def describe(file):
        file.scales, file.offsets, file.units = scales, offsets, ["K", "K"]
        for band in (1, 2):
            file.update_tags(band, **tags)

    return pl.open(geotiff("in.tif", BANDS, describe=describe), unpack=False)


def physical(path):
    pixels, _, stated = by_gdal(path)
    return (
        pixels * np.c_[list(stated["scales"])][..., None]
        + np.c_[list(stated["offsets"])][..., None]
    )


def every_way(array, steps, dtype=None):
    """The result as xarray sees it, undecoded, by each route that a DataArray can take."""
    array.to_dataset(name="v").to_zarr("in.zarr", consolidated=False)
    image = pl.open("in.zarr", unpack=False).apply(steps)
    dropped = image.save("out.zarr", dtype=dtype).dropped
    assert all(kind in " ".join(image.plan(dtype=dtype).notes) for kind in dropped)
    pl.open("in.zarr/v", unpack=False).apply(steps).save("plain.zarr", dtype=dtype)
    plain = zarr.open_array("plain.zarr")
    arrays = [
        xr.open_zarr("out.zarr", mask_and_scale=False).v,
        xr.DataArray(plain[...], dims=array.dims, attrs=plain.attrs.asdict()),
        image.to_xarray(dtype=dtype),
        pl.open(array, unpack=False).apply(steps).to_xarray(dtype=dtype),
        pl.apply(array, steps, dtype=dtype, unpack=False),
    ]
    return arrays, " ".join(dropped)


def test_a_scale_that_linear_has_applied_is_not_applied_again():
    report = scaled([1e-4, 1e-4], [0, 0]).linear(1e-4).save("out.tif")
    assert report.dropped == ("what the steps make untrue (the bands' scale)",)
    assert by_gdal("out.tif")[2]["units"] == ("K", "K")
    with tifffile.TiffFile("out.tif") as file:
        assert "scale" not in file.pages[0].tags[42112].value.lower()
    np.testing.assert_allclose(physical("out.tif"), BANDS * 1e-4, 1e-6)


# Each case has the physical values as a function of the stored ones, and whether the unit stays.
CALIBRATED = [
    (["linear:scale=0.01"], lambda x: 0.01 * x + 200, True),
    (["linear:scale=0.01,offset=200"], lambda x: 0.01 * x + 200, True),
    (["linear:scale=0.01", "linear:offset=200"], lambda x: 0.01 * x + 200, True),
    (["linear:scale=-2,offset=30000"], lambda x: 0.01 * x + 200, True),
    (["linear:scale=0.01,offset=-73"], lambda x: 0.01 * x - 73, False),
    (["linear:scale=0.01,offset=200", "linear:scale=2"], lambda x: 0.02 * x + 400, False),
    (["linear:scale=0,offset=3"], lambda x: 0 * x + 3, False),
    ([SUM_OF_4], lambda x: 4 * (0.01 * x + 200), True),
    ([SUM_OF_4, "linear:scale=0.25"], lambda x: 0.01 * x + 200, True),
    ([{"iterate": {"steps": ["linear:scale=2"], "n": 2}}], lambda x: 0.01 * x + 200, True),
    (["threshold:value=5000"], lambda x: x > 5000, False),
    (["laplace"], lambda x: 0.01 * pl.apply(x, "laplace", axes="cyx"), False),
    (
        ["white_tophat:size=3"],
        lambda x: 0.01 * pl.apply(x, "white_tophat:size=3", axes="cyx"),
        True,
    ),
]


@pytest.mark.parametrize(("steps", "expected", "has_unit"), CALIBRATED)
def test_readers_get_the_physical_values(steps, expected, has_unit):
    expected = expected(BANDS.astype(float))
    scaled([0.01] * 2, [200] * 2).apply(steps).save("out.tif")
    np.testing.assert_allclose(physical("out.tif"), expected, 1e-5, 1e-4)
    assert by_gdal("out.tif")[2]["units"] == (("K" if has_unit else None,) * 2)
    stated = {"scale_factor": 0.01, "add_offset": 200.0, "units": "K"}
    arrays, dropped = every_way(xr.DataArray(BANDS, dims=("band", "y", "x"), attrs=stated), steps)
    for array in arrays:
        np.testing.assert_allclose(xr.decode_cf(array.to_dataset(name="v")).v, expected, 1e-5, 1e-4)
        assert all((key in array.attrs) != (key in dropped) for key in stated)
        assert ("units" in array.attrs) == has_unit


def test_other_channels_keep_their_calibration_and_statistics():
    image = scaled([0.5, 0.25], [1, 2], STATISTICS_MAXIMUM="10000", valid_max="10000", by="me")
    assert image[:].save("same.tif").dropped == ()
    (dropped,) = image.map(np.sqrt, channels=0).save("out.tif").dropped
    assert all(dropped.count(name) == 1 for name in ("scale", "offset", "statistics", "valid_max"))
    with rasterio.open("out.tif") as out, rasterio.open("same.tif") as same:
        assert (out.scales, out.offsets, out.units) == ((1, 0.25), (0, 2), (None, "K"))
        assert out.tags(1) == {"by": "me"} and out.tags(2) == same.tags(2) and len(out.tags(2)) == 3
    assert "statistics" in str(image[5:].save("part.tif").dropped)
    assert "statistics" in str(image.save("narrow.tif", dtype="uint8").dropped)
    assert "statistics" in str(pl.open("in.tif", nodata=3).save("holes.tif").dropped)


def test_one_scale_for_channels_that_now_differ_is_dropped():
    array = xr.DataArray(BANDS, dims=("band", "y", "x"), attrs={"scale_factor": 0.5})
    arrays, dropped = every_way(array, "linear:scale=0.5,channels=0")
    assert "scale_factor" in dropped and not any("scale_factor" in each.attrs for each in arrays)
    array.attrs = {"scales": (0.5, 0.5), "offsets": (0.0, 0.0)}
    assert list(pl.apply(array, "linear:scale=0.5,channels=0").scales) == [1, 0.5]


@pytest.mark.filterwarnings("ignore::pipeline.errors.PipelineWarning")
@pytest.mark.parametrize(
    ("steps", "dtype", "valid"),
    [
        ([], "float32", [0, 10000]),
        ([], "uint8", [0, 255]),
        (["median:size=3", "gaussian:sigma=1"], None, [0, 10000]),
        (["uniform:size=3,mode=constant,cval=20000"], None, [0, 20000]),
        (["linear:scale=-0.25,offset=1"], None, [-2499, 1]),
        (["linear:scale=10"], None, [0, 65535]),
        (["clip:min=5,max=50"], None, [5, 50]),
        (["unsharp:sigma=1"], None, None),
        (["sobel"], None, None),
    ],
)
def test_a_valid_range_still_bounds_the_values(steps, dtype, valid):
    stated = {"valid_range": [0, 10000], "valid_min": 0, "valid_max": 10000, "actual_range": [1, 9]}
    arrays, dropped = every_way(xr.DataArray(BANDS[0], dims=("y", "x"), attrs=stated), steps, dtype)
    for array in arrays:
        ends = [array.attrs[key] for key in ("valid_min", "valid_max") if key in array.attrs]
        assert array.attrs.get("valid_range") == valid == (ends or None)
        assert not valid or valid[0] <= array.min() <= array.max() <= valid[1]
        assert ("actual_range" in array.attrs) == (dtype == "float32")
        assert all((key in array.attrs) != (key in dropped) for key in stated)
    assert stated["valid_range"] == [0, 10000]


def test_an_array_names_what_it_drops_in_a_warning(recwarn):
    array = xr.DataArray(BANDS[0], dims=("y", "x"), attrs={"units": "K", "source": "a probe"})
    assert pl.apply(array, "gaussian:sigma=1").attrs == array.attrs and not recwarn
    for run in (lambda step: pl.apply(array, step), lambda s: pl.open(array).apply(s).to_xarray()):
        with pytest.warns(pl.PipelineWarning, match=r"drops .*units") as caught:
            assert run("threshold:value=9").attrs == {"source": "a probe"}
        assert caught[0].filename == __file__


def test_a_valid_range_that_may_be_in_physical_units_is_not_renewed():
    stated = {"scale_factor": 10.0, "valid_range": [0.5, 1e5]}
    array = xr.DataArray(BANDS[0], dims=("y", "x"), attrs=stated)
    assert pl.apply(array, "gaussian:sigma=1").valid_range == [0.5, 1e5]
    assert "valid_range" not in pl.apply(array, "linear:scale=2").attrs


def decoded(pixels, **stated):
    """A packed variable as xarray opens it."""
    return xr.decode_cf(xr.Dataset({"v": (("y", "x"), pixels, stated)})).v.load()


@pytest.mark.parametrize("step", ["maximum:size=1", "linear:scale=2,offset=-273"])
@pytest.mark.parametrize("scale", [0.1, np.float32(0.1), -0.1])
def test_the_valid_range_of_a_decoded_array_is_unpacked(step, scale):
    packing = {"scale_factor": scale, "add_offset": type(scale)(270)}
    array = decoded(CLASSES * 127, valid_range=[0, 254], valid_max=254, **packing)
    for result in (pl.apply(array, step), pl.open(array).apply(step).to_xarray()):
        ends = [float(result.min()), float(result.max())]
        assert result.valid_range == pytest.approx(ends, rel=1e-6 * step.startswith("linear"))
        assert result.attrs["valid_max" if scale > 0 else "valid_min"] in result.valid_range
        assert len(result.attrs) == 2 and "scale_factor" not in result.encoding
    assert array.valid_range == [0, 254]


def test_the_valid_range_of_a_decoded_array_may_be_unsigned_or_in_doubt():
    array = decoded((CLASSES * 127).view("int8"), _Unsigned="true", valid_range=[0, -2])
    assert pl.apply(array, "maximum:size=3").valid_range == [0, array.max()]
    array = decoded(CLASSES * 127, _Unsigned="false", valid_range=[128, 127])
    assert pl.apply(array, "maximum:size=3").valid_range == [-128, 127]
    image = pl.open(decoded(CLASSES, scale_factor=0.1, valid_range=[0.0, 0.2]))
    with pytest.warns(pl.PipelineWarning, match="valid range"):
        assert "valid_range" not in image.to_xarray().attrs
    assert "valid range" in str(image.save("out.zarr").dropped)


@pytest.mark.parametrize(
    ("step", "is_kept"),
    [("gaussian:sigma=1", True), ("linear:scale=2", False), ("threshold:value=5", False)],
)
@pytest.mark.parametrize("value", [1e-4, [1e-4], [4, 4]])
def test_a_scale_and_an_offset_are_dropped_unless_they_are_geometry(step, is_kept, value):
    stated = {"scale": value, "offset": value}
    arrays, dropped = every_way(xr.DataArray(BANDS[0], dims=("y", "x"), attrs=stated), step)
    is_kept = is_kept or value == [4, 4]
    assert ("scale, offset" in dropped or "offset, scale" in dropped) != is_kept
    for array in arrays:
        assert [array.attrs.get(key) for key in stated] == [value if is_kept else None] * 2


def test_metadata_is_rounded_only_once_like_the_values():
    array = xr.DataArray(BANDS[0], dims=("y", "x"), attrs={"valid_max": 10000})
    assert pl.open(array).linear(1000)[2:].linear(0.001).to_xarray().valid_max == 10000


@pytest.mark.parametrize(
    ("step", "values"),
    [
        ("median:size=3", [0, 1, 2]),
        ("linear:scale=2,offset=1", [1, 3, 5]),
        ("threshold:value=1", None),
    ],
)
@pytest.mark.filterwarnings("ignore::pipeline.errors.PipelineWarning")
def test_flags_stay_with_their_categories(step, values):
    stated = {"flag_values": [0, 1, 2], "flag_meanings": "sea land ice"}
    arrays, dropped = every_way(xr.DataArray(CLASSES, dims=("y", "x"), attrs=stated), step)
    assert ("flag_meanings" in dropped) == (values is None)
    for array in arrays:
        assert array.attrs.get("flag_values") == values
        assert ("flag_meanings" in array.attrs) == bool(values)


@pytest.mark.parametrize("step", ["linear:offset=254", "gaussian:sigma=1"])
def test_flags_that_are_taken_as_measurements_are_dropped(step):
    array = xr.DataArray(CLASSES, dims=("y", "x"), attrs={"flag_values": [0, 1, 2]})
    with pytest.warns(pl.PipelineWarning, match="flag_values"):
        assert not pl.open(array, categorical=False).apply(step).to_xarray().attrs


@pytest.mark.parametrize("name", ["out.png", "out.tif"])
def test_a_palette_stays_with_its_categories(name, cli):
    picture = PIL.Image.fromarray(CLASSES, "P")
    picture.putpalette([9, 0, 0, 0, 99, 0, 0, 0, 199])
    picture.save("in.png")
    image = pl.open("in.png")
    assert image.linear(3, 1).save(name).dropped == ()
    with rasterio.Env(), pytest.warns(match="geotransform"), rasterio.open(name) as file:
        assert [file.colormap(1)[n][:3] for n in (1, 4, 7)] == [(9, 0, 0), (0, 99, 0), (0, 0, 199)]
    for other in (
        image.map(np.negative, dtype="int16").map(abs, dtype="uint8"),
        image.threshold(1),
    ):
        assert "the palette" in str(other.save(name, overwrite=True).dropped)
        assert by_gdal(name)[2]["colorinterp"][0].name == "gray"
    assert cli("verify", name)[0] == 0


def test_the_colours_of_labels_follow_their_numbers(cli):
    ome_zarr("in.zarr", BANDS[0], "yx", labels=CLASSES)
    labels = pl.open("in.zarr/labels/cells")
    assert labels.linear(1, 10).save("a.ome.zarr").dropped == ()
    assert validated("a.ome.zarr", "ImageLabel").attributes.image_label.colors[0].label_value == 11
    assert "the labels' colours" in str(labels.threshold(0).save("b.ome.zarr").dropped)
    assert "image-label" not in ome_attributes("b.ome.zarr") and validated("b.ome.zarr")
    assert cli("verify", "b.ome.zarr")[0] == 0
    pl.open("b.ome.zarr").gaussian(1)  # a mask may be blurred
    assert labels.threshold(0).save("b.ome.zarr", resume=True).resumed == 1


def windows(path):
    validated(path)
    stated = (channel["window"] for channel in ome_attributes(path)["omero"]["channels"])
    return [tuple(window[key] for key in ("min", "start", "end", "max")) for window in stated]


def test_the_windows_of_a_real_image_show_the_result(samples):
    image = pl.open(samples / IDR)[:, 100:120]

    def after(image, **options):
        image.save("out.ome.zarr", overwrite=True, **options)
        return windows("out.ome.zarr"), np.asarray(levels("out.ome.zarr")[0].data)

    assert after(image.gaussian(1))[0] == [(0, 0, 1500, 65535)] * 2
    assert after(image.threshold(300))[0] == [(0, 0, 1, 255)] * 2
    assert after(image.threshold(300, channels=1))[0] == [(0, 0, 1500, 65535), (0, 0, 1, 1)]
    assert after(image, dtype="uint8")[0] == [(0, 0, 255, 255)] * 2
    for scale, each in ((1, image), (2**-16, image.linear(2**-16))):
        found, pixels = after(each, dtype="float32")
        end = 1500 * scale
        assert found == [(0, 0, end, max(end, channel.max())) for channel in pixels]
    found, pixels = after(image.laplace())
    assert found == [(c.min(), c.min(), c.max(), c.max()) for c in pixels]


def test_a_window_is_measured_from_a_sample_of_a_large_image():
    ramp = np.add.outer(np.arange(2100), np.arange(2100)).astype("uint16")
    channel = {"color": "FFFFFF", "window": {"min": 0, "max": 9, "start": 1, "end": 8}}
    ome_zarr("in.zarr", ramp, "yx", chunk=1024, omero={"channels": [channel]})
    pl.open("in.zarr").map(np.negative).save("out.ome.zarr")
    ((_, start, end, _),) = windows("out.ome.zarr")
    assert -4200 < start < -3500 and -500 < end <= 0


@pytest.mark.parametrize("layout", [{}, {"codec": "none"}, {"codec": "zstd", "chunks": 16}])
def test_imagejs_ranges_and_calibration(layout):
    stated = {"axes": "CYX", "min": 10, "max": 900, "Ranges": (10, 900, 20, 800)}
    stated |= {"cf": 0, "c0": 5, "c1": 0.5, "vunit": "OD"}
    tifffile.imwrite("in.tif", BANDS, imagej=True, metadata=stated)

    def after(image):
        dropped = image.save("out.tif", overwrite=True, **layout).dropped
        with tifffile.TiffFile("out.tif") as file:
            return file.imagej_metadata, file.asarray(), dropped

    found, _, dropped = after(pl.open("in.tif").linear(2, 10))
    assert (found["min"], found["max"], found["Ranges"]) == (30, 1810, (30, 1810, 50, 1610))
    assert (found["c0"], found["c1"], found["vunit"], dropped) == (2.5, 0.25, "OD", ())
    found, _, dropped = after(pl.open("in.tif", unpack=False).threshold(9, channels=1))
    assert (
        found["Ranges"] == (10, 900, 0, 1) and "cf" not in found and "calibration" in str(dropped)
    )
    for step in ("laplace", "white_tophat:size=3"):
        found, pixels, _ = after(pl.open("in.tif").apply(step))
        assert found["Ranges"] == tuple(end for c in pixels for end in (c.min(), c.max()))
        assert (found["min"], found["max"]) == found["Ranges"][:2]


def test_ranges_that_no_output_holds_are_named():
    tifffile.imwrite("in.tif", BANDS[0], extratags=[(341, "H", 1, 10000, True)])
    assert pl.open("in.tif").save("a.tif").dropped == ("the tags SMaxSampleValue",)
    tifffile.imwrite("in.ome.tif", BANDS[0], metadata={"SignificantBits": 14})
    assert pl.open("in.ome.tif").save("b.tif").dropped == ("the number of significant bits",)


@pytest.mark.parametrize(("step", "stay"), [("median:size=3", True), ("linear:scale=4", False)])
def test_the_significant_bits_of_a_series(step, stay, tmp_path):
    ome_group("in.zarr", "0.4", **{"bioformats2raw.layout": 3})
    ome_zarr("in.zarr/0", BANDS[0], "yx")
    ome_group("in.zarr/OME", "0.4", series=["0"])
    xml = '<OME><Image><Pixels SignificantBits="14" Type="uint16"/></Image></OME>'
    (tmp_path / "in.zarr/OME/METADATA.ome.xml").write_text(xml)
    dropped = pl.open("in.zarr").apply(step).save("out.ome.zarr").dropped
    written = (tmp_path / "out.ome.zarr/OME/METADATA.ome.xml").read_text()
    assert ("SignificantBits" in written) == stay == (not dropped)
