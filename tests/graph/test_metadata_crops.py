"""A crop keeps its place, its labels and its coordinates, and names what it makes untrue."""

import shutil

import generate
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from generate import load, stopped, store
from images import geotiff, hyperstack, levels, ome_attributes, ome_group, ome_zarr, validated
from PIL import ImageCms

import pipeline as pl
from pipeline.formats.zarr import zarr_stores

rasterio, xr = pytest.importorskip("rasterio"), pytest.importorskip("xarray")
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

CELLS = generate.image((2, 6, 40, 50), "uint16")
TRANSFORM = rasterio.Affine(10, 0, 5e5, 0, -20, 4e6)


def assert_in_place(part, whole):
    """Each pixel of a level of labels is the input's pixel at the same place in the world."""
    index = []
    for letter, length in zip(part.dims, part.data.shape, strict=True):
        places = part.translation[letter] + part.scale[letter] * np.arange(length)
        at = (places - whole["translation"][letter]) / whole["scale"][letter]
        np.testing.assert_allclose(at, at.round(), atol=1e-6)
        index.append(at.round().astype(int))
    np.testing.assert_array_equal(part.data, whole["data"][np.ix_(*index)])


def plane_of(level, **index):
    data = np.asarray(level.data)[tuple(index.get(a, slice(None)) for a in level.dims)]
    return {"data": data, "scale": level.scale, "translation": level.translation}


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize(
    ("index", "dropped", "count"),
    [
        (np.s_[:, 1:5, 7:34, 11:], {}, 3),
        (np.s_[1, 3, 5:, :41], {"c": 0, "z": 3}, 4),
        (np.s_[1:, :, 9:30], {}, None),
    ],
)
@pytest.mark.parametrize("coarser", [1, 2])
def test_labels_are_cropped_with_their_image(version, index, dropped, count, coarser, cli):
    labels = generate.image((1, 6, 40, 50), "uint32")
    ome_zarr("in.zarr", CELLS, "czyx", version, 2, labels)
    if coarser == 2:  # their second level becomes their only one
        zarr.open_array("in.zarr/labels/cells/s1")[...] = labels[..., ::2, ::2]
        group, stated = (
            zarr.open_group("in.zarr/labels/cells"),
            ome_attributes("in.zarr/labels/cells"),
        )
        del stated["multiscales"][0]["datasets"][0]
        shutil.rmtree("in.zarr/labels/cells/s0")
        group.attrs.update({"ome": stated} if version == "0.5" else stated)
    image = pl.open("in.zarr").median(3)[index]
    assert image.save("out.ome.zarr", levels=count).dropped == ()
    assert validated("out.ome.zarr") and validated("out.ome.zarr/labels/cells", "ImageLabel")
    own, found = levels("out.ome.zarr"), levels("out.ome.zarr/labels/cells")
    assert len(own) == len(found) == (count or 1)
    for level, beside in zip(found, own, strict=True):
        assert_in_place(level, plane_of(levels("in.zarr/labels/cells")[0], **dropped))
        assert level.dims == beside.dims and level.scale["x"] == coarser * beside.scale["x"]
        assert coarser > 1 or level.data.shape[-2:] == beside.data.shape[-2:]
    for axis, letter in ((-2, "y"), (-1, "x")):  # they cover the image, with under a pixel to spare
        before = (own[0].translation[letter] - found[0].translation[letter]) / 0.5
        after = coarser * found[0].data.shape[axis] - before - own[0].data.shape[axis]
        assert 0 <= before < coarser and 0 <= after < coarser
    assert cli("verify", "out.ome.zarr")[0] == 0
    assert image.save("out.ome.zarr", levels=count, resume=True).resumed == 1


def test_labels_with_other_axes_or_a_place_of_their_own():
    ome_zarr("in.zarr", CELLS, "czyx")
    ome_group("in.zarr/labels", "0.4", labels=["flat", "near", "far"])
    marks = {"image-label": {}}
    ome_zarr("in.zarr/labels/flat", CELLS[0, 0], "yx", **marks)
    ome_zarr("in.zarr/labels/near", CELLS[0, :, :9, :9], "zyx", shift=[0, 4, 8], **marks)
    ome_zarr("in.zarr/labels/far", CELLS[0, :, :5, :5], "zyx", shift=[0, 17, 0], **marks)
    ome_group("in.zarr/tables", "0.4")
    image = pl.open("in.zarr", spacing="x=1um")[:, 1:, 5:][1, 2, 5:20, 20:]
    untrue, member = image.save("out.ome.zarr").dropped
    assert "tables" in untrue and member == "the member labels/far"
    np.testing.assert_array_equal(load("out.ome.zarr/labels/flat/0"), CELLS[0, 0, 10:25, 20:])
    np.testing.assert_array_equal(load("out.ome.zarr/labels/near/0"), CELLS[0, 3, 2:9, 4:9])
    for path in ("", "/labels/flat", "/labels/near"):
        assert levels(f"out.ome.zarr{path}")[0].translation == {"y": 5, "x": 20}


def test_the_labels_of_a_real_image(samples):
    source = samples / "idr-6001240/6001240_labels_v0.5.zarr"
    assert not pl.open(source)[1:, 110:130, 11:60, 7:].save("out.ome.zarr", levels=2).dropped
    assert validated("out.ome.zarr") and ome_attributes("out.ome.zarr")["omero"]["rdefs"] == {
        "defaultT": 0,
        "defaultZ": 8,
        "model": "color",
    }
    expected = load(source / "labels/0/0")[:, 110:130, 44:240, 28:268]  # they are 4 times as fine
    np.testing.assert_array_equal(load("out.ome.zarr/labels/0/0"), expected)
    labels, image = levels("out.ome.zarr/labels/0")[0], levels("out.ome.zarr")[0]
    assert labels.translation == pytest.approx(image.translation)


def gridded():
    x, mapping = 5e5 + 5 + 10.0 * np.arange(50), {"GeoTransform": "500000 10 0 4000000 0 -20"}
    coordinates = {
        "band": ["red", "nir"],
        "time": np.datetime64("2020-01-01", "ns") + np.arange(6) * np.timedelta64(1, "D"),
        "y": 4e6 - 10 - 20.0 * np.arange(40),
        "x": ("x", x, {"bounds": "x_bounds", "actual_range": [x[0], x[-1]]}),
        "x_bounds": (("x", "side"), np.c_[x - 5, x + 5]),
        "lat": (("y", "x"), generate.image((40, 50), "float64")),
        "is_land": (("y", "x"), CELLS[0, 0] > 30000),
        "crs": ((), 0, mapping),
    }
    stated = {"grid_mapping": "crs", "long_name": ["Red", "NIR"], "transform": list(TRANSFORM)}
    variable = ("band", "time", "y", "x"), CELLS, stated
    extent = {"geospatial_lat_min": 3, "time_coverage_end": "2020-01-06", "title": "a field"}
    return xr.Dataset({"v": variable}, coordinates, extent)


@pytest.mark.filterwarnings("ignore:.*(Consolidated|data type)")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("index", [np.s_[:, :, 7:30, 11:], np.s_[1, 4, 7:, 11:13]])
def test_an_xarray_store_is_cropped_as_xarray_would(version, index, cli):
    given = gridded()
    given.to_zarr("in.zarr", zarr_format=version, encoding={"lat": {"chunks": (16, 16)}})
    image = pl.open("in.zarr")[:, :, 2:][index[0], index[1], 5 : index[2].stop and 28, index[3]]
    (dropped,) = image.save("out.zarr").dropped
    assert "geospatial_lat_min" in dropped and "actual_range of x" in dropped
    assert ("time_coverage_end" in dropped) == (index[1] == 4)
    expected = given.isel(dict(zip(given.v.dims, index, strict=True)))
    moved = TRANSFORM @ TRANSFORM.translation(11, 7)
    for consolidated in (True, False):
        found = xr.open_zarr("out.zarr", consolidated=consolidated, decode_coords="all")
        xr.testing.assert_equal(found, expected)
        assert found.title == "a field" and "geospatial_lat_min" not in found.attrs
    for array in (found.v, image.to_xarray(), pl.open(given.v)[index].to_xarray()):
        xr.testing.assert_equal(array, expected.v)
        assert tuple(map(float, array.crs.GeoTransform.split())) == moved.to_gdal()
        assert rasterio.Affine(*array.transform[:6]) == moved
        assert array.long_name == ("NIR" if index[0] == 1 else ["Red", "NIR"])
        assert "actual_range" not in array.x.attrs
        assert (array.attrs | array.encoding)["grid_mapping"] == "crs"
    xr.testing.assert_identical(given, gridded())
    assert cli("verify", "out.zarr")[0] == 0
    assert image.save("out.zarr", resume=True).resumed == 1
    image[..., 1:].save("out.zarr", overwrite=True)


@pytest.mark.filterwarnings("ignore:.*(Consolidated|data type)")
def test_a_crop_of_an_xarray_store_is_resumed():
    gridded().to_zarr("in.zarr", encoding={"v": {"chunks": (1, 2, 20, 25)}})
    image = pl.open("in.zarr").median(3)[:, 1:, 3:]
    stopped(image, "out.zarr", 0.5, tile=1)
    assert image.save("out.zarr", resume=True).resumed >= 0.5
    xr.testing.assert_equal(xr.open_zarr("out.zarr").lat, gridded().lat[3:])


@pytest.mark.filterwarnings("ignore:.*(Consolidated|data type)")
@pytest.mark.parametrize("index", [np.s_[:, 1:, 3:], np.s_[:]])
def test_a_crop_that_began_as_a_plain_array_goes_on_as_one(index, monkeypatch):
    """Format 1 wrote no coordinates for a crop, even for one that selects everything."""
    gridded().to_zarr("in.zarr", encoding={"v": {"chunks": (1, 2, 20, 25)}})
    image = pl.open("in.zarr")[index]
    with monkeypatch.context() as patch:
        patch.setattr(zarr_stores, "XarrayStore", zarr_stores.PlacedArray)
        stopped(image, "out.zarr", 0.5, tile=1)
    report = image.save("out.zarr", resume=True)
    assert report.resumed >= 0.5 and "xarray's coordinates" in report.dropped
    np.testing.assert_array_equal(load("out.zarr"), CELLS[index])
    assert image.save("out.zarr", resume=True).resumed == 1


def test_attributes_that_were_merely_copied():
    stated = {"transform": list(TRANSFORM.to_gdal()), "proj:transform": list(TRANSFORM)[:6]}
    stated |= {"bbox": [0, 0, 1, 1], "offset": [0, 4, 4], "resolution": [1, 20, 10], "by": "me"}
    stated |= {"scales": [0.5, 0.25], "wavelengths": [660, 840]}
    zarr.open_array(store("in.zarr", CELLS[:, 0])).attrs.update(stated)
    image, moved = pl.open("in.zarr", axes="cyx"), TRANSFORM @ TRANSFORM.translation(11, 7)
    assert image[1, 7:, 11:].save("a.zarr").dropped == (
        "what the steps make untrue (bbox, offset)",
    )
    found = zarr.open_array("a.zarr").attrs
    assert rasterio.Affine.from_gdal(*found["transform"]) == moved
    assert rasterio.Affine(*found["proj:transform"]) == moved
    others = [found[key] for key in ("resolution", "scales", "wavelengths", "by")]
    assert others == [[20, 10], [0.25], [840], "me"]
    assert image[1:].save("b.zarr").dropped == ()
    array = xr.DataArray(CELLS[0, 0], dims=("y", "x"), attrs={"transform": TRANSFORM})
    assert pl.open(array)[7:, 11:].to_xarray().transform == moved


def test_gdals_items_and_bands_that_are_taken_as_another_axis():
    def describe(file):
        file.scales = [1, 2, 3]
        file.update_tags(**{"NC_GLOBAL#geospatial_lon_max": "9", "by": "me"})

    geotiff("in.tif", CELLS[0, :3], describe=describe)
    report = pl.open("in.tif", axes="yxz")[:, 5:, 2].save("out.tif")
    assert report.dropped == ("what the steps make untrue (NC_GLOBAL#geospatial_lon_max)",)
    with rasterio.open("out.tif") as file:
        assert file.scales == (3,) and file.tags()["by"] == "me"
        assert "geospatial" not in str(file.tags())
    row = pl.open("in.tif")[7, 11:].to_xarray()
    assert (row.x[0], row.y) == TRANSFORM @ (11.5, 7.5)


def test_imagejs_origin_labels_and_overlays():
    names = [f"z{z} c{c}" for z in range(6) for c in range(2)]
    luts = [np.full((3, 256), n, "uint8") for n in (1, 2)]
    stated = {"axes": "ZCYX", "Labels": names, "LUTs": luts, "Ranges": (0, 1, 2, 3), "xorigin": 4}
    tifffile.imwrite(
        "in.tif", CELLS.swapaxes(0, 1), imagej=True, metadata=stated | {"ROI": b"Iout"}
    )
    report = pl.open("in.tif")[2:4, 1, 7:, 11:].save("out.tif")
    assert report.dropped == ("what the steps make untrue (ImageJ's overlays)",)
    with tifffile.TiffFile("out.tif") as file:
        found = file.imagej_metadata
    assert [found[f"{letter}origin"] for letter in "zyx"] == [-2, -7, -7] and "ROI" not in found
    assert found["Labels"] == ["z2 c1", "z3 c1"] and (found["min"], found["max"]) == (2, 3)
    np.testing.assert_array_equal(np.squeeze(found["LUTs"]), luts[1])


def test_a_position_goes_from_format_to_format():
    image = pl.open(hyperstack("in.tif", CELLS.swapaxes(0, 1)))[2:, :, 6:, 12:]
    assert "the position" in image.save("plain.zarr").dropped
    image.save("a.ome.zarr")
    assert "the position" not in pl.open("a.ome.zarr")[:, 1:].save("b.ome.tif").dropped
    with tifffile.TiffFile("b.ome.tif") as file:
        planes = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]["Plane"]
    assert {(p["TheZ"], p["PositionZ"], p["PositionY"], p["PositionX"]) for p in planes} == {
        (z, 6 + 2 * z, 3, 3) for z in range(3)
    }
    again = pl.open("b.ome.tif")[..., 4:]
    assert again.save("c.ome.zarr").dropped == ()
    assert [levels("c.ome.zarr")[0].translation[letter] for letter in "zyx"] == [6, 3, 4]
    array = again[0, 1].to_xarray()
    assert (array.z, array.y[0], array.x[0]) == (8, 3, 4)


STAGE = {"PositionX": 100, "PositionXUnit": "µm", "PositionY": 0.2, "PositionYUnit": "mm"}
HEIGHT = {"PositionZ": 7, "PositionZUnit": "µm"}


def on_stage(path, *planes):
    pixels, sizes = CELLS[0, : len(planes)], {f"PhysicalSize{a}": 0.5 for a in "XYZ"}
    stated = {"axes": "ZYX", **sizes, "Plane": list(planes)}
    tifffile.imwrite(path, pixels, photometric="minisblack", metadata=stated)
    return path


def plane_in(path):
    with tifffile.TiffFile(path) as file:
        return tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"].get("Plane")


@pytest.mark.parametrize("more", [{}, {"ExposureTime": 1}, {"DeltaT": 0}, HEIGHT])
def test_a_stage_position_is_moved_whatever_else_a_plane_states(more):
    image = pl.open(on_stage("in.ome.tif", STAGE | more))[4:, 10:]
    dropped = image.save("out.ome.tif").dropped
    assert len(dropped) == 1 + bool(more)  # the thickness of the plane is always among them
    assert [plane_in("out.ome.tif")[f"Position{letter}"] for letter in "XY"] == [105, 202]
    image.save("out.ome.zarr")
    assert levels("out.ome.zarr")[0].translation == {"x": 105, "y": 202}


def with_a_stage_label():
    text = tifffile.tiffcomment(on_stage("in.ome.tif", {}))
    label = '<StageLabel Name="a" X="100" Y="200"/><Pixels'
    tifffile.tiffcomment("in.ome.tif", text.replace("<Pixels", label))
    return "in.ome.tif"


def with_position_tags():
    tags = [(286, 5, 1, (3, 2)), (287, 5, 1, (5, 2))]
    tifffile.imwrite("in.tif", CELLS[0, 0], resolution=(9, 9), resolutionunit=3, extratags=tags)
    return "in.tif"


def with_a_translation_in_a_file():
    ome_zarr("in.zarr", CELLS[0], "zyx", "0.4")
    stated = ome_attributes("in.zarr")
    steps = stated["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    steps[1:] = [{"type": "translation", "path": "shift"}]
    zarr.open_group("in.zarr").attrs.update(stated)
    return "in.zarr"


def as_a_folder_of_planes():
    for number in range(2):
        on_stage(f"in{number}.ome.tif", STAGE | HEIGHT)
    return "in*.ome.tif"


UNUSABLE = {
    "no unit": lambda: on_stage("in.ome.tif", {"PositionX": 100, "PositionY": 200}),
    "no length": lambda: on_stage("in.ome.tif", STAGE | {"PositionXUnit": "reference frame"}),
    "drift": lambda: on_stage("in.ome.tif", STAGE, STAGE | {"PositionX": 101}),
    "stage label": with_a_stage_label,
    "tags": with_position_tags,
    "translation": with_a_translation_in_a_file,
    "folder": as_a_folder_of_planes,
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_a_position_that_cannot_be_used_is_not_taken_for_the_origin(kind):
    image = pl.open(UNUSABLE[kind]())[..., 4:, 10:][..., 1:]
    for name in ("out.ome.tif", "out.ome.zarr"):
        assert "a position that cannot be converted" in image.save(name).dropped
    assert plane_in("out.ome.tif") is None
    assert "translation" not in str(ome_attributes("out.ome.zarr"))


@pytest.mark.parametrize("stated", [{"offset": [80, 80]}, {"transform": list(TRANSFORM)}])
def test_a_position_among_the_attributes_is_not_taken_for_the_origin(stated):
    zarr.open_array(store("in.zarr", CELLS[0, 0])).attrs.update(stated)
    pl.open("in.zarr", spacing="2um")[4:][:, 10:].save("out.ome.tif")
    assert plane_in("out.ome.tif") is None


def test_lists_lose_the_entry_of_an_axis_that_is_taken_away():
    stated = {"offset": [0, 2, 8, 8], "resolution": [1, 2, 4, 4], "voxel_size": [4, 4, 2]}
    zarr.open_array(store("in.zarr", CELLS)).attrs.update(stated | {"scale": [0.5, 0.25]})
    image = pl.open("in.zarr", axes="czyx")
    assert image[1].save("a.zarr").dropped == ()
    found = zarr.open_array("a.zarr").attrs
    assert [found[key] for key in (*stated, "scale")] == [[2, 8, 8], [2, 4, 4], [4, 4, 2], [0.25]]
    assert image[:, 3].save("b.zarr").dropped == (
        "what the steps make untrue (offset, voxel_size)",
    )
    assert zarr.open_array("b.zarr").attrs["resolution"] == [1, 4, 4]


def test_one_channel_of_a_picture_loses_the_colour_profile():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    PIL.Image.fromarray(generate.image((9, 9, 3), "uint8")).save("in.png", icc_profile=profile)
    assert pl.open("in.png")[2:].save("a.png").dropped == ()
    assert "the colour profile" in str(pl.open("in.png")[..., 1].save("b.png").dropped)
    with PIL.Image.open("a.png") as part, PIL.Image.open("b.png") as grey:
        assert part.info["icc_profile"] == profile and "icc_profile" not in grey.info


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("idr-6001240/6001240_labels_v0.5.zarr", "out.ome.zarr"),
        ("xarray-geo/dataset_3d.zarr", "out.zarr"),
        ("geotiff-cog/cog_cmap.tif", "out.tif"),
        ("imagej/xyc_16bit__membranes_nuclei_hot_pixel.tif", "out.tif"),
    ],
)
def test_a_slice_of_everything_loses_nothing(source, name, samples, tmp_path):
    def written(image):
        dropped = image.save(name, overwrite=True).dropped
        if name.endswith(".tif"):
            with tifffile.TiffFile(name) as file:
                tags = file.pages[0].tags.values()
                return dropped, {t.code: str(t.value) for t in tags if t.code not in (324, 65112)}
        members = zarr.open_group(name).members(max_depth=None)
        found = {key: (getattr(m, "shape", None), m.attrs.asdict()) for key, m in members}
        stated = ome_attributes(name) | {"halo_pipeline": None}
        shutil.rmtree(tmp_path / name)
        return dropped, found, stated

    assert written(pl.open(samples / source)[:]) == written(pl.open(samples / source))


@pytest.mark.parametrize(
    ("count", "change", "kept"),
    [
        (4, lambda image: image[:3][0], [0]),
        (4, lambda image: image[1:3][:, 2:], [1, 2]),
        (4, lambda image: image[1:3].linear(2), None),
        (4, lambda image: image[:, 2], [0, 1, 2, 3]),
        (3, lambda image: image[1], [1]),
        (3, lambda image: image[:, 2], [0, 1, 2]),
        (3, lambda image: image.linear(2), None),
    ],
)
def test_a_scale_for_each_channel_is_never_taken_for_geometry(count, change, kept):
    stated = {"scale": [0.1, 0.2, 0.3, 0.4][:count], "offset": [1, 2, 3, 4][:count]}
    zarr.create_array("in.zarr", data=np.ones((count, 8, 8), "float32"), attributes=stated)
    report = change(pl.open("in.zarr", axes="cyx")).save("out.zarr")
    for key, values in stated.items():
        assert zarr.open_array("out.zarr").attrs.get(key) == (kept and [values[c] for c in kept])
        assert (key in str(report.dropped)) == (kept is None)
