"""Joined images keep what is true of all of them, and images on different grids are refused."""

import numpy as np
import pytest
import tifffile
from images import (
    SIZES,
    geotiff,
    hyperstack,
    levels,
    ome_attributes,
    ome_zarr,
    validated,
    xarray_dataset,
)
from metadata_ops import applied, binned, sliced, spec_of, stacked

import pipeline as pl
from pipeline.errors import InvalidValueError
from pipeline.graph import metadata

rasterio, xr = pytest.importorskip("rasterio"), pytest.importorskip("xarray")
pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore:The result drops"),
    pytest.mark.filterwarnings("ignore:.*(Zarr V3|Zarr format 3)"),
]

CELLS = np.random.default_rng(0).integers(0, 200, (2, 6, 20, 30), "uint8")
CHANNELS = [
    {"label": name, "color": colour, "window": {"min": 0, "max": 255, "start": 0, "end": end}}
    for name, colour, end in (("a", "FF0000", 100), ("b", "00FFFF", 200))
]


def cells(version="0.4", **more):
    omero = {"channels": CHANNELS}
    return pl.open(
        ome_zarr("in.zarr", CELLS, "czyx", version, shift=[0, 6, 5, 4], omero=omero, **more)
    )


def bands(path="in.tif", scales=(2, 3), **more):
    def describe(file):
        file.descriptions, file.scales, file.units = ("a", "b"), scales, ("K", "m")
        file.update_tags(2, WAVELENGTH="800")

    return pl.open(
        geotiff(path, CELLS[:, 0], describe=describe, interleave="band", **more), unpack=False
    )


@pytest.mark.parametrize(("version", "position"), [("0.4", 0), ("0.5", 3)])
def test_channels_follow_their_inputs(version, position):
    image = cells(version, labels=CELLS[:1])
    image = stacked([image[1], image[0].median(1)], "c", position)
    image = image[
        (slice(1, None),) * position + (slice(None),) + (slice(1, None),) * (3 - position)
    ]
    assert image.save("out.ome.zarr").dropped == ()
    assert validated("out.ome.zarr") and validated("out.ome.zarr/labels/cells", "ImageLabel")
    assert ome_attributes("out.ome.zarr")["omero"]["channels"] == CHANNELS[::-1]
    (level,) = levels("out.ome.zarr")
    np.testing.assert_array_equal(level.data, CELLS[::-1, 1:, 1:, 1:])
    assert level.translation["x"] == 4 + SIZES["x"] and level.scale["z"] == SIZES["z"]
    image.save("out.ome.tif")
    found = tifffile.xml2dict(tifffile.tiffcomment("out.ome.tif"))["OME"]["Image"]["Pixels"]
    assert [(c["Name"], c["Color"]) for c in found["Channel"]] == [
        ("b", 16777215),
        ("a", -16776961),
    ]
    image.save("out.xr.zarr")
    for array in (image.to_xarray(), xr.open_zarr("out.xr.zarr")["image"]):
        assert array["c"].values.tolist() == ["b", "a"] and array["x"][0] == 4 + SIZES["x"]
        assert array["channel_color"].values.tolist() == ["#00FFFF", "#FF0000"]


def test_a_mix_of_inputs_with_new_names():
    image = cells()
    stacked([image[1], image, pl.open(CELLS[0])], "c", names=[*"pqrs"]).save("out.ome.zarr")
    found = ome_attributes("out.ome.zarr")["omero"]["channels"]
    assert [each["label"] for each in found] == [*"pqrs"] and validated("out.ome.zarr")
    assert [each["color"] for each in found] == ["00FFFF", "FF0000", "00FFFF", "FFFFFF"]
    plain = stacked([pl.open(CELLS[0, 0])] * 2, "c", names=["p", "q"])
    assert plain.to_xarray()["c"].values.tolist() == ["p", "q"]


@pytest.mark.parametrize("is_xarray", [False, True])
def test_bands_follow_their_inputs(is_xarray):
    image = pl.open(bands().to_xarray(), unpack=False) if is_xarray else bands()
    stacked([image[1], image[0]], "c").save("out.tif")
    with rasterio.open("out.tif") as file:
        assert (file.descriptions, file.scales, file.units) == (("b", "a"), (3, 2), ("m", "K"))
        assert is_xarray or (file.tags(1), file.tags(2)) == ({"WAVELENGTH": "800"}, {})
        assert file.transform == rasterio.Affine(10, 0, 5e5, 0, -20, 4e6)


def test_bands_keep_their_calibration_along_time_only_if_all_share_it():
    one, other = bands(), bands("other.tif", (2, 5))
    assert stacked([one, one], "t").to_xarray().attrs["scales"] == (2, 3)
    assert not stacked([one[1], other[1]], "t").to_xarray().attrs.keys() & {"scale_factor", "units"}
    assert stacked([one[0], other[0]], "t").to_xarray().attrs["scale_factor"] == 2


def test_colours_are_rgb_again_only_in_their_order():
    tifffile.imwrite("in.tif", np.moveaxis(CELLS[0, :3], 0, -1), photometric="rgb")
    planes = [pl.open("in.tif")[..., channel] for channel in range(3)]
    stacked(planes, "c", 2).save("out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages.first.photometric.name == "RGB"
    spec = spec_of(stacked(planes[::-1], "c", 2))
    assert spec.channels == ("blue", "green", "red") and not spec.metadata.is_rgb


def test_imagej_tables_follow_their_channels():
    image = pl.open(hyperstack("in.tif", CELLS.swapaxes(0, 1)))
    stacked([image[:, 1], image[:, 0]], "c").save("out.tif")
    with tifffile.TiffFile("out.tif") as file:
        tops = [lut[:, -1].tolist() for lut in file.imagej_metadata["LUTs"]]
    assert tops == [[0, 255, 255], [255, 0, 0]]


@pytest.mark.parametrize(("planes", "step"), [((1, 3, 5), 2), ((1, 2, 5), None)])
def test_planes_get_their_spacing_back_if_it_is_even(planes, step):
    volume = cells()[0]
    image = stacked([volume[plane] for plane in planes], "z")
    image.save("out.ome.zarr")
    (level,), array = levels("out.ome.zarr"), image.to_xarray()
    assert validated("out.ome.zarr") and level.translation["y"] == 5
    if step:
        assert (level.scale["z"], level.translation["z"]) == (2 * SIZES["z"], 6 + SIZES["z"])
        np.testing.assert_allclose(array["z"], 6 + SIZES["z"] * np.array(planes))
    else:
        assert (level.scale["z"], level.translation["z"]) == (1, 0) and "z" not in array.coords


def test_what_is_true_of_one_part_goes():
    image = cells(labels=CELLS[:1])
    both = stacked([image[0], image[1]], "z")
    assert set(spec_of(both).metadata.untrue) == {"labels", "channel names", "channel colours"}
    both.save("out.ome.zarr")
    assert "omero" not in ome_attributes("out.ome.zarr") and set(both.to_xarray().coords) == {
        *"zyx"
    }
    assert levels("out.ome.zarr")[0].scale["z"] == SIZES["z"]
    assert "z" not in stacked([image[0, 1], image[1, 2]], "c").to_xarray().coords


@pytest.mark.parametrize("kind", ["DataArray", 2, 3])
def test_coordinates_are_joined(kind):
    given, images = [], []
    for day, unit in ((2, "K"), (4, "K"), (6, "degC")):
        dataset = xarray_dataset().assign_coords(time=np.datetime64(f"2020-01-0{day}", "ns"))
        dataset["heat"].attrs |= {"units": unit, "source": "a model"}
        given.append(dataset["heat"])
        if kind != "DataArray":
            encoding = {"time": {"units": "days since 2020-01-01"}}
            dataset.to_zarr(f"{day}.zarr", zarr_format=kind, consolidated=False, encoding=encoding)
        images.append(pl.open(given[-1] if kind == "DataArray" else f"{day}.zarr"))
    series, swapped = stacked(images, "t"), stacked([images[0][1], images[0][0]], "c")
    cases = {
        "t": (series[1:], xr.concat(given, "time", coords="different", compat="equals")[1:]),
        "c": (swapped, given[0][::-1]),
    }
    for letter, (image, expected) in cases.items():
        image.save(f"{letter}.xr.zarr")
        for found in (image.to_xarray(), xr.open_zarr(f"{letter}.xr.zarr")["heat"]):
            xr.testing.assert_equal(found.compute(), expected)
            assert found.attrs == {"source": "a model"} | ({"units": "K"} if letter == "c" else {})
    assert spec_of(series).metadata.interval == 2 * 86400


@pytest.mark.parametrize("kind", ["OME-Zarr", "one channel", "GeoTIFF", "DataArray", "one band"])
def test_a_models_channels_are_none_of_the_inputs(kind):
    image = cells()[:, 0] if kind in ("OME-Zarr", "one channel") else bands()
    image = pl.open(image.to_xarray(), unpack=False) if kind in ("DataArray", "one band") else image
    image = image[1] if kind.startswith("one") else image
    image = applied(
        lambda spec: metadata.with_new_channels(spec, 0, 3, ["p", "q", "r"]),
        lambda _: np.zeros((3, 20, 30)),
        image,
    )
    for name in ("out.ome.zarr", "out.tif", "out.xr.zarr"):
        image.save(name)
        assert spec_of(pl.open(name)).channels == ("p", "q", "r")
    found = ome_attributes("out.ome.zarr")["omero"]["channels"]
    assert {each["color"] for each in found} == {"FFFFFF"} and validated("out.ome.zarr")
    assert not image.to_xarray().attrs.keys() & {"scales", "scale_factor", "units", "WAVELENGTH"}


def check(one, other, **more):
    metadata.check_aligned(spec_of(one), spec_of(other), ("raw", "flat"), **more)


def test_images_that_fit():
    image, flat = cells(), pl.open(CELLS[0, 0], spacing="500nm")
    check(image, image[:, :1])
    check(image, pl.open(image.to_xarray()))
    check(image[:, :2], image[:, 2:], ignoring="z")
    check(image[..., 5:], flat[:, 5:])
    check(binned(image, x=2), binned(flat, x=2))
    check(binned(flat[:, 10:], x=2), binned(flat[:, :20], x=2))
    check(bands(), pl.open(bands("other.tif").to_xarray(), unpack=False))
    ranked = pl.open(CELLS[0]), flat, binned(flat, x=2), image, bands(), pl.open(image.to_xarray())
    assert [metadata.is_placed(spec_of(each)) for each in ranked] == [0, 1, 1, 2, 2, 2]


def test_images_that_differ():
    image, scene = cells(), bands()
    array = pl.open(image.to_xarray())
    cases = {
        "length along x: 30 in raw, and 29 in flat. Crop": (image, image[..., 1:]),
        "spacing along z: 2um in raw, and 3um in flat": (
            image,
            pl.open("in.zarr", spacing="z=3um"),
        ),
        "position along x: 4 µm in raw, and 4.5 µm in flat": (image[..., :-1], image[..., 1:]),
        "position along y: 5 µm in raw, and 5.5 micrometer": (image[:, :, :-1], array[:, :, 1:]),
        "direction of y": (array, sliced(array, "y", np.s_[::-1])),
        "channels along c: a, b in raw, and b, a in flat": (
            image,
            stacked([image[1], image[0]], "c"),
        ),
        "CRS: EPSG:32610 in raw, and EPSG:32611": (scene, bands("b.tif", crs="EPSG:32611")),
        r"position along x.*\(500010, 4000000\) in flat": (scene[..., :-1], scene[..., 1:]),
        r"along y: \(0, -20\) in raw, and \(0, 20\)": (scene, sliced(scene, "y", np.s_[::-1])),
    }
    for message, pair in cases.items():
        with pytest.raises(InvalidValueError, match=message):
            check(*pair)
