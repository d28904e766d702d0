"""On a new grid every point keeps its place, as other libraries read it from saved outputs.

The images are ramps, which linear interpolation keeps. So a pixel's value says where it came from.
"""

import dataclasses

import numpy as np
import pytest
import tifffile
import zarr
from images import SIZES, geotiff, levels, ome_attributes, ome_zarr, validated
from metadata_ops import applied, binned, projected, regridded, sliced, spec_of

import pipeline as pl
from pipeline.core.content import Content
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.graph import metadata

rasterio, xr = pytest.importorskip("rasterio"), pytest.importorskip("xarray")
pytest.importorskip("rioxarray")
pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore:The result drops"),
    pytest.mark.filterwarnings("ignore:Use `@` matmul"),  # in rioxarray
]

INDICES = np.indices((12, 30, 40), float)  # each channel holds the index along one axis
PLANE = np.indices((30, 40), float)
TURN = np.array([[0.8, -0.6], [0.6, 0.8]])
GRIDS = {
    "bin": lambda image: binned(image, y=2, x=3),
    "upsample": lambda image: regridded(image, "yx", np.diag([0.4, 0.5]), [1.3, 0.25], [20, 31]),
    "stride": lambda image: sliced(image, "x", np.s_[3::4]),
    "flip": lambda image: sliced(image, "y", np.s_[-2::-2]),
    "turn": lambda image: regridded(image, "yx", TURN, [9, 2], [9, 11]),
}


def untrue(image):
    return set(spec_of(image).metadata.untrue)


@pytest.mark.parametrize(
    ("grid", "version", "spacing"),
    [("bin", "0.4", None), ("upsample", "0.5", "x=3um"), ("stride", "0.5", None)],
)
def test_ome_zarr_keeps_its_place(grid, version, spacing):
    shift, labels = [0, 7, -3, 100], np.ones((1, 12, 30, 40), "uint8")
    ome_zarr("in.zarr", INDICES, "czyx", version, 2, labels, shift)
    image = GRIDS[grid](binned(pl.open("in.zarr", spacing=spacing)[:, 1:, 2:, 3:], z=2))
    dropped = image.median(1)[:, 1:, 1:, 2:].save("out.ome.zarr").dropped
    assert dropped == ("what the steps make untrue (labels)",)
    assert validated("out.ome.zarr") and "labels" not in zarr.open_group("out.ome.zarr")
    (level,) = levels("out.ome.zarr")
    for axis, letter in enumerate("zyx"):
        stretch = 3 / SIZES["x"] if spacing and letter == "x" else 1
        was = (shift[axis + 1] + SIZES[letter] * np.asarray(level.data)[axis]) * stretch
        now = level.translation[letter] + level.scale[letter] * np.indices(was.shape)[axis]
        np.testing.assert_allclose(now, was)


def test_a_unitless_scale_and_the_pyramids_own_are_renewed_and_levels_are_made_anew():
    ome_zarr("in.zarr", np.ones((30, 40), "uint8"), "yx", levels=3)
    stated = ome_attributes("in.zarr")
    stated["multiscales"][0]["axes"] = [{"name": a, "type": "space"} for a in "yx"]
    steps = [{"type": "scale", "scale": [2, 4]}, {"type": "translation", "translation": [5, 6]}]
    stated["multiscales"][0]["coordinateTransformations"] = steps
    zarr.open_group("in.zarr").attrs.update(stated)
    image = regridded(pl.open("in.zarr"), "yx", np.eye(2) / 10, [2, 0], [280, 400])
    assert "the smaller levels" in image.save("out.ome.zarr").dropped[0]
    first, _ = levels("out.ome.zarr")
    assert first.scale == pytest.approx({"y": SIZES["y"] / 5, "x": SIZES["x"] * 0.4})
    assert first.translation == pytest.approx({"y": 5 + 4 * SIZES["y"], "x": 6})
    assert validated("out.ome.zarr")


@pytest.mark.parametrize("grid", ["flip", "turn"])
def test_ome_zarr_cannot_state_a_turn(grid):
    ome_zarr("in.zarr", PLANE, "cyx", shift=[0, 5, 9])
    image = GRIDS[grid](pl.open("in.zarr", spacing="y=2um,x=500nm"))[:, 2:, 3:]
    assert image.save("out.ome.zarr").dropped == ("what the steps make untrue (the position)",)
    (level,) = levels("out.ome.zarr")
    assert not any(level.translation.values()) and validated("out.ome.zarr")
    rows, columns = np.asarray(level.data)
    for axis, letter in enumerate("yx"):
        step = np.hypot(2 * np.diff(rows, axis=axis), 0.5 * np.diff(columns, axis=axis))
        np.testing.assert_allclose(step, level.scale[letter] / (1000 if letter == "x" else 1))


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("kind", ["GeoTIFF", "DataArray", "store"])
def test_a_map_keeps_its_place(grid, kind):
    given = rasterio.Affine(10, 0, 5e5, 0, -20, 4e6)
    source = geotiff("in.tif", PLANE, interleave="band")
    if kind != "GeoTIFF":
        pl.open(source).save("in.xr.zarr")
        source = "in.xr.zarr" if kind == "store" else pl.open(source).to_xarray().compute()
    image = GRIDS[grid](pl.open(source)[:, 1:, 2:]).median(1)[:, 1:, 2:]
    for name in ("out.tif", "out.xr.zarr", "out.zarr"):
        image.save(name)
    with rasterio.open("out.tif") as file:
        (rows, columns), found = file.read(), [file.transform]
        assert file.crs == "EPSG:32610"
    stored = xr.open_zarr("out.xr.zarr", decode_coords="all")["image"]
    found += [each.rio.transform(recalc=grid != "turn") for each in (stored, image.to_xarray())]
    if kind != "store":  # whose plain output is a store again
        found.append(rasterio.Affine(*zarr.open_array("out.zarr").attrs["spatial:transform"][:6]))
    j, i = np.indices(rows.shape) + 0.5
    for transform in found:
        np.testing.assert_allclose(transform @ (i, j), given @ (columns + 0.5, rows + 0.5), 1e-12)
    spacing = spec_of(image).spacing
    assert spacing["x"].value == pytest.approx(np.hypot(found[0].a, found[0].d))
    assert spec_of(pl.open("out.xr.zarr")).spacing["y"] / spacing["y"] == pytest.approx(1)


@pytest.mark.parametrize("grid", ["bin", "flip", "turn"])
@pytest.mark.parametrize("is_xarray", [False, True])
@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_control_points_and_rpcs(grid, is_xarray):
    from rasterio.control import GroundControlPoint
    from rasterio.rpc import RPC
    from rasterio.transform import GCPTransformer, RPCTransformer

    points = [GroundControlPoint(j, i, 10 + i / 99, 50 - j / 77) for j in (0, 30) for i in (0, 40)]
    one, terms = [1.0] + [0.0] * 19, np.eye(20).tolist()
    rpcs = RPC(0, 100, 50, 0.1, one, terms[2], 15, 15, 10, 0.1, one, terms[1], 20, 20)
    geotiff(
        "in.tif", PLANE, interleave="band", crs="EPSG:4326", transform=None, gcps=points, rpcs=rpcs
    )
    image = pl.open("in.tif")
    image = GRIDS[grid](pl.open(image.to_xarray()) if is_xarray else image)
    image.save("out.xr.zarr")
    pl.open("out.xr.zarr").save("out.tif")
    with rasterio.open("out.tif") as file:
        (rows, columns), pairs = file.read(), [(GCPTransformer, points, file.gcps[0])]
        pairs += [(RPCTransformer, rpcs, file.rpcs)] * (grid != "turn")
        assert (file.rpcs is None) == (grid == "turn") == ("the RPCs" in untrue(image))
    for kind, old, new in pairs:
        with kind(old) as before, kind(new) as after:
            assert after.xy(4, 5) == pytest.approx(before.xy(rows[4, 5], columns[4, 5]), abs=1e-6)


def weather():
    times = np.datetime64("2020-01-01", "ns") + np.arange(12) * np.timedelta64(1, "D")
    depths = np.arange(30.0) ** 2
    coordinates = {
        "time": times,
        "y": ("y", depths, {"units": "m", "bounds": "y_bounds", "actual_range": [0, 841]}),
        "y_bounds": (("y", "ends"), np.stack([depths - 0.5, depths + 0.5], 1)),
        "x": ("x", (100 + 0.1 * np.arange(40)).astype("float32"), {"units": "km"}),
        "tilt": (("y", "x"), PLANE[1]),
        "station": ("x", [f"s{n}" for n in range(40)]),
    }
    heat = ("time", "y", "x"), INDICES[2], {"units": "K", "resolution": 0.1}
    return xr.Dataset({"heat": heat}, coordinates)


def opened(kind, dataset):
    if kind == "DataArray":
        return pl.open(dataset["heat"])
    if kind == "NetCDF":
        dataset.to_netcdf("in.nc", engine="h5netcdf")
        return pl.open("in.nc")
    dataset.to_zarr("in.zarr", zarr_format=int(kind[-1]), consolidated=False)
    return pl.open("in.zarr")


@pytest.mark.parametrize("kind", ["DataArray", "NetCDF", "v2", "v3"])
@pytest.mark.filterwarnings("ignore:.*(Zarr V3|Zarr format 3)")
def test_coordinates_follow(kind):
    dataset = weather()
    source = opened(kind, dataset)[1:, 2:]
    image = binned(source, t=2, y=2, x=4)[1:]
    image.save("bin.xr.zarr")
    expected = dataset["heat"].drop_vars("station")[3:, 2:]
    expected = expected.coarsen(time=2, y=2, x=4, boundary="trim").mean().drop_vars("tilt")
    for found in (xr.open_zarr("bin.xr.zarr")["heat"], image.to_xarray()):
        xr.testing.assert_allclose(found.compute(), expected)
        assert found.attrs == {"units": "K"} and found["y"].attrs == {"units": "m"}
    assert {"the coordinate tilt", "the coordinate station", "resolution"} <= untrue(image)
    assert spec_of(image).metadata.interval == 2 * 86400
    assert spec_of(pl.open("bin.xr.zarr")).spacing["x"].value == pytest.approx(0.4, 1e-4)

    image = sliced(source[3], "x", np.s_[::-3])
    image.save("slice.xr.zarr")
    for found in (xr.open_zarr("slice.xr.zarr")["heat"], image.to_xarray()):
        xr.testing.assert_allclose(found.compute(), dataset["heat"][4, 2:, ::-3])

    image = projected(source, "t")
    image.save("max.xr.zarr")
    for found in (xr.open_zarr("max.xr.zarr")["heat"], image.to_xarray()):
        xr.testing.assert_allclose(found.compute(), dataset["heat"][1:, 2:].max("time"))


def test_imagej_and_ome_tiff_keep_their_place():
    stated = {"axes": "TYX", "unit": "um", "finterval": 0.1, "xorigin": -8, "Labels": ["a"] * 12}
    pixels = INDICES[2].astype("float32")
    tifffile.imwrite("in.tif", pixels, imagej=True, resolution=(4, 2), metadata=stated)
    image = binned(pl.open("in.tif"), t=3, x=4)
    assert image.save("out.tif").dropped == ("what the steps make untrue (ImageJ's slice labels)",)
    with tifffile.TiffFile("out.tif") as file:
        stated, first = file.imagej_metadata, file.asarray()[0, 0, 0]
        assert file.pages.first.resolution == (1, 2) and stated["finterval"] == 0.3
        assert -stated["xorigin"] == (8 + first) / 4 and "Labels" not in stated
    image.save("out.ome.tif")
    assert 'PositionX="2.375"' in tifffile.tiffcomment("out.ome.tif")
    assert sliced(image, "x", np.s_[::-1]).to_xarray()["x"][-1] == 2.375


def test_transforms_in_attributes():
    affine = [[0, -2, 0, 9], [3, 0, 0, 8], [0, 0, 4, 7], [0, 0, 0, 1]]
    stated = {
        "nifti_affine": affine,
        "GeoTransform": "5 2 0 9 0 -3",
        "bbox": [0],
        "voxel_size": [1],
    }
    zarr.create_array("in.zarr", data=INDICES[0], attributes=stated | {"author": "A"})
    image = regridded(pl.open("in.zarr"), "yx", TURN, [9, 2], [9, 11])
    image = binned(image, z=2)
    image.save("out.zarr")
    found, (y, x) = zarr.open_array("out.zarr").attrs, TURN @ [3, 4] + [9, 2]
    assert found["nifti_affine"] @ np.array([4, 3, 1, 1]) == pytest.approx(
        affine @ np.array([x, y, 2.5, 1])
    )
    transform = rasterio.Affine.from_gdal(*map(float, found["GeoTransform"].split()))
    assert transform @ (4.5, 3.5) == pytest.approx((5 + 2 * (x + 0.5), 9 - 3 * (y + 0.5)))
    assert untrue(image) == {"bbox", "voxel_size"} and found["author"] == "A"


@pytest.mark.parametrize("kind", ["OME-Zarr", "override", "DataArray"])
def test_deskewing_keeps_the_first_pixel_in_place(kind):
    ome_zarr("in.zarr", INDICES[0], "zyx", shift=[6, 5, 4])
    image = pl.open("in.zarr", spacing="z=4um" if kind == "override" else None)
    image = pl.open(image.to_xarray()) if kind == "DataArray" else image
    spacing, shape = {"z": Length(700, -9), "x": Length(0.3, -6)}, (12, 30, 70)
    image = applied(
        lambda spec: metadata.after_deskew(spec, shape, spacing, {"z": 0, "x": 12.5}),
        lambda _: np.zeros(shape),
        image,
    )
    image.save("out.ome.zarr")
    (level,), z = levels("out.ome.zarr"), 6 * (4 / SIZES["z"] if kind == "override" else 1)
    assert level.scale == {"z": 700, "y": SIZES["y"], "x": 0.3} and validated("out.ome.zarr")
    assert level.translation == pytest.approx({"z": z * 1000, "y": 5, "x": 4 - 12.5 * 0.3})
    assert image.to_xarray()["x"][12:14].mean() == pytest.approx(4)


@pytest.mark.parametrize("letter", "cz")
def test_a_projection_is_not_its_first_plane(letter):
    omero = {"channels": [{"label": name, "color": "FF0000"} for name in "abc"]}
    ome_zarr(
        "in.zarr",
        INDICES,
        "czyx",
        labels=np.ones((1, 12, 30, 40), "uint8"),
        shift=[0, 6, 5, 4],
        omero=omero,
    )
    image = projected(pl.open("in.zarr")[:, :, 2:], letter)
    image.save("out.ome.zarr")
    (level,), array = levels("out.ome.zarr"), image.to_xarray()
    assert validated("out.ome.zarr") and level.translation["y"] == 5 + 2 * SIZES["y"]
    assert ("labels" in zarr.open_group("out.ome.zarr")) == (letter == "c")
    assert ("omero" in ome_attributes("out.ome.zarr")) == (letter == "z")
    assert set(array.coords) == {"c": {*"zyx"}, "z": {*"cyx", "channel_color"}}[letter]
    assert untrue(image) == {"c": {"channel names", "channel colours"}, "z": {"labels"}}[letter]


@pytest.mark.parametrize(("scales", "expected"), [((2, 2), (2, "K")), ((2, 3), (1, None))])
def test_merged_bands_keep_what_they_share(scales, expected):
    def describe(file):
        file.scales, file.units, file.descriptions = scales, ("K", "K"), ("a", "b")

    projected(pl.open(geotiff("in.tif", PLANE, interleave="band", describe=describe)), "c").save(
        "out.tif"
    )
    with rasterio.open("out.tif") as file:
        assert (*file.scales, *file.units, *file.descriptions) == (*expected, None)


@pytest.mark.parametrize(
    ("effect", "count", "offset", "expected"),
    [
        (
            "selection",
            None,
            5,
            {"scale_factor", "add_offset", "units", "valid_range", "flag_values"},
        ),
        ("mean", None, 5, {"scale_factor", "add_offset", "units", "valid_range"}),
        ("overshoot", None, 5, {"scale_factor", "add_offset", "units"}),
        ("sum", 4, 5, {"scale_factor", "add_offset", "units", "valid_range"}),
        ("sum", None, 0, {"scale_factor", "add_offset", "units"}),
        ("sum", None, 5, set()),
        ("threshold", None, 5, set()),
        ("unknown", None, 5, set()),
    ],
)
def test_values(effect, count, offset, expected):
    stated = {"scale_factor": 2, "add_offset": offset, "units": "K", "valid_range": [0, 9]}
    stated |= {"flag_values": [1], "actual_range": [1, 2]}
    zarr.create_array("in.zarr", data=np.ones((4, 5), "int16"), attributes=stated)
    spec = metadata.after_values(spec_of(pl.open("in.zarr", unpack=False)), effect, count=count)
    found = spec.layout.attributes
    assert found.keys() == expected and set(spec.metadata.untrue) == stated.keys() - expected
    assert not count or (found["add_offset"], found["valid_range"]) == (20, [0, 36])


def test_a_plain_array_only_changes_its_shape_and_follows_its_content():
    spec = ImageSpec.plain((4, 6), np.dtype("uint8"), "yx")
    assert metadata.after_regrid(spec, "x", [[2]], [0.5], (4, 3)) == dataclasses.replace(
        spec, shape=(4, 3)
    )
    assert metadata.after_projection(spec, "y") == dataclasses.replace(spec, shape=(6,), axes="x")
    labels = dataclasses.replace(spec, content=Content.of(spec.dtype, 1, labels=True))
    labels = metadata.after_values(labels, "unknown")
    assert labels.is_categorical
    assert not metadata.after_values(
        dataclasses.replace(labels, content=spec.content), "mean"
    ).is_categorical


def test_chunks_stay_sensible():
    zarr.create_array("big.zarr", shape=(640, 4096, 4096), chunks=(64, 64, 64), dtype="uint8")
    zarr.create_array("small.zarr", shape=(50, 50), chunks=(50, 50), dtype="uint8")
    big, small = (spec_of(pl.open(name)) for name in ("big.zarr", "small.zarr"))
    assert metadata.after_projection(big, "z").layout.chunks == (512, 512)
    thin = metadata.after_regrid(big, "z", [[80]], [39.5], (8, 4096, 4096))
    assert thin.layout.chunks == (8, 256, 128)
    large = metadata.after_regrid(small, "yx", np.eye(2) / 100, [0, 0], (5000, 5000))
    assert large.layout.chunks == (800, 800)
