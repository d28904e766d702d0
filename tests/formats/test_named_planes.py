"""Folders of planes whose names hold the time, the channel and z."""

import itertools
import re
import threading
from pathlib import Path

import generate
import numpy as np
import pytest
import tifffile
from generate import load, stopped
from images import geotiff
from input_formats import assert_reads
from reference import assert_right, assert_same_bits

import pipeline as pl
from pipeline.formats import open_source
from pipeline.formats.planes.stacks import open_stack
from pipeline.formats.source import UNUSABLE_POSITION
from pipeline.storage import locate
from pipeline.util.transfers import Transfer

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

BLUR = [{"gaussian": {"sigma": 1}}]
IMAGE = generate.image((2, 2, 10, 6, 7), "uint16")  # tczyx
DYES = "Cy5", "DAPI"


def write(name, pixels, **options):
    (path := Path("scan", name)).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, **options)


def write_all(template, axes):
    """Write the part of `IMAGE` that has these axes, and return it. The names count from 1."""
    image = IMAGE[tuple(slice(None) if letter in axes else 0 for letter in "tcz")]
    for index in np.ndindex(image.shape[:-2]):
        at = {"t": 1, "c": 1, "z": 1} | {a: n + 1 for a, n in zip(axes, index, strict=True)}
        count = np.ravel_multi_index(index, image.shape[:-2])
        write(template.format(**at, dye=DYES[at["c"] - 1], count=99 - count), image[index])
    return image


def numbered(names):
    """Write planes whose values are their places in `names`."""
    for number, name in enumerate(names.split()):
        write(name if name.endswith(("tif", "tiff")) else f"{name}.tif", np.full((5, 6), number))


@pytest.mark.parametrize(
    ("template", "axes", "has_dyes"),
    [
        ("img_t{t:03}_c{c}_z{z:03}.tif", "tcz", False),
        ("Z{z}C{c}T{t}.tif", "tcz", False),
        ("exp_z{z:02}_ch{c:02}.tif", "cz", False),
        ("img_channel{c:03}_position000_time{t:09}_z{z:03}.tif", "tcz", False),
        ("img_{t:09}_{dye}_{z:03}.tif", "tcz", True),
        ("a_w{c}{dye}_s1_t{t}.TIF", "tc", True),
        ("a_w{c}{dye}.TIF", "c", True),
        ("p_A01_s2_w{c}{c}F0E0D0C-1234-5678-9ABC-DEF01234567{c}.tif", "c", False),
        ("r01c01f01p{z:02}-ch{c}sk{t}fk1fl1.tiff", "tcz", False),
        ("p_C03_T{t:04}F001L01A{c:02}Z{z:02}C{c:02}.tif", "tcz", False),
        ("C{c}-stack{z:04}.tif", "cz", False),
        ("cells {dye} z={z}.ome.tif", "cz", True),
        ("stackT{t}_ch{c}_{dye}.tif", "tc", True),
        ("a_t_{t}_c_{c}_z_{z}.tif", "tcz", False),
        ("{count}_z{z}_frame{t}.tif", "tz", False),
        ("2023-0{t}-01_band{c}.tif", "tc", False),
        ("movie_t{t}.tif", "t", False),
    ],
)
def test_the_names_give_the_axes(template, axes, has_dyes):
    expected = write_all(template, axes)
    image = pl.open("scan")
    assert image.axes == f"{axes}yx"
    assert_reads("scan", expected)
    assert open_source("scan").metadata.channels == (DYES if has_dyes else ())


def test_a_pattern_may_span_folders():
    expected = write_all("t{t}/{dye}/{z}.tif", "tcz")
    assert_same_bits(pl.open("scan/*/*/*.tif")[1:, :, 2:9].compute(), expected[1:, :, 2:9])


def test_files_that_are_z_stacks_give_their_calibration_and_channel():
    for t, c in np.ndindex(2, 2):
        stated = {"axes": "ZYX", "PhysicalSizeZ": 2, "Channel": {"Name": DYES[c]}}
        write(f"C{c + 1}-a_t{t}.ome.tif", IMAGE[t, c], metadata=stated)
    assert_same_bits(pl.open("scan").compute(), IMAGE)
    stated = open_source("scan").metadata
    assert (stated.names, stated.channels) == (tuple("tczyx"), DYES)
    assert list(map(str, stated.spacing)) == ["None", "None", "2um", "None", "None"]


def test_coloured_files_of_two_channels_are_not_blurred_together():
    for c in range(2):
        write(f"a_ch{c}.tif", np.full((5, 6, 3), 99 * c, "uint8"))
    assert np.unique(pl.open("scan").gaussian(1).compute()).tolist() == [0, 99]


@pytest.mark.parametrize(
    "names",
    [
        "one",
        "1 2 3",
        "z0 z5 z10",
        "z0 z3 z7 z10",
        "a b big_c red",
        "s001 s002 s003",
        "frame_9 frame_10 frame_11",
        "mouse_C_1 mouse_C_2",
        "rec_pos_1 rec_pos_2",
        "recon_XY_001 recon_XY_002",
        "sampleC0001 sampleC0002",
        "exp2_ch1_t0_0001 exp2_ch1_t0_0002",
        "z1_pos7.5 z2_pos8.25",
        "img1_120359 img2_120401 img3_120401",
        "a_1 a_2 b_3 b_4",
        "2020-11 2020-12 2021-01 2021-11",
        "20240101_235959 20240102_000001 20240102_235959",
        "ndvi_2001 ndvi_2002 ndvi_2004",
    ],
)
def test_one_run_of_files_is_z_in_natural_order(names):
    numbered(names)
    image = pl.open("scan")
    assert image.axes == "zyx"
    assert image.compute()[:, 0, 0].tolist() == list(range(len(names.split())))


@pytest.mark.parametrize(
    ("names", "cause", "first_image"),
    [
        ("a_w1UV_s1_t1 a_w1UV_s1_t2 a_w1UV_s10_t1 a_w1UV_s10_t2", "positions", [0, 1]),
        ("a_w1UV_s1 a_w1UV_s2", "positions", [0]),
        ("pos0_z0 pos0_z1 pos1_z0 pos1_z1", "positions", [0, 1]),
        ("r01c01f01p01-ch1sk1 r01c01f01p01-ch2sk1 r01c02f01p01-ch1sk1", "wells", [0, 1]),
        ("tile_1 tile_2", "tiles", [0]),
        ("m_r1_c1 m_r1_c2", "tiles", [0]),
        ("A01_c1 A01_c2 A02_c1 A02_c2", "does not say which axis", [0, 1]),
        ("left_z1 left_z2 right_z1 right_z2", "does not say which axis", [0, 1]),
        ("img1_z1 img1_z2 img2_z1 img2_z2", "does not say which axis", [0, 1]),
        ("a_1_1 a_1_2 a_2_1 a_2_2", "does not say which axis", [0, 1]),
        ("a_z1.tif a_z2.tif a_z2.tiff", "the same plane", [0, 1]),
        ("a1.tif a2.tif a2.tiff", "the same plane", [0, 1]),
        ("z1 z2 z3 overview", "overview.tif is not named like the planes", [0, 1, 2]),
        ("z1 z2 z3 z5", "skip from z3.tif to z5.tif", [0, 1, 2, 3]),
        ("0001 0002 0004", "skip from 0002.tif to 0004.tif", [0, 1, 2]),
        ("c1_z1 c1_z2 c2_z1", "the plane with c 2 and z 2 is missing", None),
        ("c1_z-2 c1_z-1 c1_z0 c2_z-2 c2_z-1 c2_z0", "order is in doubt", None),
    ],
)
def test_a_muddle_is_refused_with_a_pattern_that_works(names, cause, first_image):
    numbered(names)
    with pytest.raises(ValueError, match=cause) as refusal:
        pl.open("scan")
    if first_image:
        pattern = re.search("'(.*)'", str(refusal.value))[1]
        assert np.unique(pl.open(pattern).compute()).tolist() == first_image


@pytest.mark.parametrize(
    "names",
    ["z1 z2 z3 z5", "tile_1 tile_2", "a_1_1 a_1_2 a_2_1 a_2_2", "c1_z1 c1_z2 c2_z1 c2_z2", "t1 t2"],
)
def test_axes_stack_any_names_in_natural_order(cli, names):
    numbered(names)
    image = pl.open("scan", axes="zyx")
    assert image.compute()[:, 0, 0].tolist() == list(range(len(names.split())))
    image[1:].save("out.zarr")
    assert cli("verify", "out.zarr")[0] == cli("info", "scan", "--axes", "zyx")[0] == 0


@pytest.mark.parametrize(
    ("names", "axes", "cause"),
    [("z-2 z-1 z0", "zyx", "order is in doubt"), ("c1_z1 c1_z2 c2_z1", "czyx", "is missing")],
)
def test_axes_do_not_excuse_a_wrong_order_or_a_missing_plane(names, axes, cause):
    numbered(names)
    with pytest.raises(ValueError, match=cause):
        pl.open("scan", axes=axes)


@pytest.mark.parametrize("others", ["z1.mat z2.mat", "a.h5 b.map c.nc"])
def test_files_of_other_formats_beside_exported_planes_are_left_out(others):
    numbered("z1 z2")
    for other in others.split():
        Path("scan", other).write_text("no plane")
    assert pl.open("scan").compute()[:, 0, 0].tolist() == [0, 1]


@pytest.mark.parametrize("name", ["scan", "scan/*"])
def test_companions_are_not_planes(name):
    expected = write_all("a_w{c}{dye}_t{t}.tif", "tc")
    for other in "a_w1Cy5_thumb_t1.tif", "a_Thumbnail.tif", "a_w1Cy5_t1.tif.ovr":
        write(other, expected[0, 0, ::2, ::2])
    for other in "a.nd", "a.nd2", "all.vrt", "metadata.txt":
        Path("scan", other).write_text("no plane")
    assert_same_bits(pl.open(name).compute(), expected)


def two_maps(second, first=None, names=("a1", "a2")):
    Path("scan").mkdir()
    bands = np.ones((2 if names[0] == "a1" else 1, 6, 7), "uint8")
    for name, options in zip(names, (first or {}, second), strict=True):
        geotiff(f"scan/{name}.tif", bands, **options)


def setting(**stated):
    return {"describe": lambda dataset: [setattr(dataset, *each) for each in stated.items()]}


def test_maps_on_one_grid_are_stacked():
    two_maps({})
    assert pl.open("scan").shape == (2, 6, 7, 2)


@pytest.mark.parametrize("kind", ["CRS", "origin", "pixel", "scale", "offset", "order", "alpha"])
def test_maps_that_differ_are_refused(kind):
    rasterio = pytest.importorskip("rasterio")
    colours = rasterio.enums.ColorInterp
    second, cause = {
        "CRS": ({"crs": "EPSG:32611"}, r"CRS \(EPSG:32611, and EPSG:32610\)"),
        "origin": (setting(transform=rasterio.Affine(20, 0, 5e5, 0, -10, 4e6 + 1)), "transform"),
        "pixel": ({"pixel": (20.0, 20.0)}, "transform"),
        "scale": (setting(scales=(1, 2)), "scale, offset or unit"),
        "offset": (setting(offsets=(1, 0)), "scale, offset or unit"),
        "order": (setting(descriptions=("nir", "red")), r"channels \(nir, red, and red, nir\)"),
        "alpha": (setting(colorinterp=(colours.gray, colours.alpha)), "alpha channel"),
    }[kind]
    two_maps(second, setting(descriptions=("red", "nir")) if kind == "order" else None)
    with pytest.raises(ValueError, match=rf"a2\.tif and a1\.tif differ in their {cause}"):
        pl.open("scan")


def test_bands_in_separate_files_keep_their_names_and_scale():
    rasterio = pytest.importorskip("rasterio")
    first, second = (setting(scales=(0.5,), descriptions=(name,)) for name in ("red", "nir"))
    two_maps(second, first, names=("band1", "band2"))
    pl.open("scan").save("out.tif")
    with rasterio.open("out.tif") as out, rasterio.open("scan/band1.tif") as given:
        assert (out.descriptions, out.scales) == (("red", "nir"), (0.5, 0.5))
        assert (out.crs, out.transform) == (given.crs, given.transform)


def test_planes_of_another_pixel_size_are_refused_and_other_positions_are_dropped():
    def plane(z, size, x):
        stated = {"PhysicalSizeX": size, "Plane": {"PositionX": [x], "PositionXUnit": ["um"]}}
        write(f"z{z}.ome.tif", IMAGE[0, 0, z], metadata=stated)

    plane(0, 0.5, 10), plane(1, 0.5, 10)
    assert open_source("scan").metadata.position == (0, 0, 20)
    plane(1, 0.5, 11)
    assert UNUSABLE_POSITION in pl.open("scan").save("out.ome.zarr").dropped
    plane(1, 0.25, 10)
    with pytest.raises(ValueError, match=r"pixel size \(2.5e-07 m, and 5e-07 m\)"):
        pl.open("scan")


def test_hdf5_planes_keep_the_scale_that_they_share():
    h5py = pytest.importorskip("h5py")

    def plane(z, scale):
        with h5py.File(f"z{z}.h5", "w") as file:
            file.create_dataset("a", data=IMAGE[0, 0, z]).attrs["scale_factor"] = scale

    plane(0, 0.5), plane(1, 0.5)
    pl.open("z*.h5").save("out.zarr")
    assert open_source("out.zarr").layout.attributes["scale_factor"] == 0.5
    assert_same_bits(load("out.zarr"), IMAGE[0, 0, :2])
    plane(1, 2)
    with pytest.raises(ValueError, match="scale, offset or unit"):
        pl.open("z*.h5")


def test_netcdf_files_share_a_grid_and_are_not_blurred_together():
    xr = pytest.importorskip("xarray")
    pytest.importorskip("h5netcdf")
    days = np.arange(2, dtype="float32").reshape(2, 1, 1, 1) + np.zeros((1, 3, 4), "float32")

    def day(number, west):
        coordinates = {"time": [number], "lat": [1.0, 2, 3], "lon": west + np.arange(4.0)}
        array = xr.DataArray(days[number], coordinates, attrs={"units": "K"})
        array.to_dataset(name="air").to_netcdf(f"day{number}.nc", engine="h5netcdf")

    day(0, 10), day(1, 10)
    report = pl.open("day*.nc", variable="air").uniform(3).save("out.zarr")
    assert "xarray's coordinates" in report.dropped
    assert_same_bits(load("out.zarr"), days)
    day(1, 11)
    with pytest.raises(ValueError, match=r"differ in their (transform|coordinates)"):
        pl.open("day*.nc")


@pytest.mark.slow
def test_a_job_resumes_verifies_and_is_written_down(cli):
    expected = write_all("a_z{z}_{dye}.tif", "cz")
    image = pl.open("scan").gaussian(1)
    stopped(image, "out.ome.zarr", 0.5, chunks=(1, 4, 6, 7), tile=(1, 4, 6, 7))
    words = "gaussian:sigma=1 --chunks=1,4,6,7 --resume --cluster=none".split()
    assert "resumed at" in cli("run", "scan", "out.ome.zarr", *words)[1]
    assert_right(load("out.ome.zarr/0"), expected, BLUR, "czyx")
    assert cli("verify", "out.ome.zarr")[0] == 0
    image.write_job("job.yaml", output="again.zarr", cluster="none")
    assert cli("batch", "job.yaml")[0] == 0
    assert_same_bits(load("again.zarr"), load("out.ome.zarr/0"))


def test_progress_is_reported_plane_by_plane():
    numbered("z0 z1 z2 z3")
    transfer, shares = Transfer(), []

    def opener(file):
        shares.append(transfer.share)
        return open_source(file)

    files = [locate(f"scan/z{z}.tif") for z in range(4)]
    reader = open_stack(locate("scan"), files, opener).reader
    with transfer.in_this_thread():
        reader.read(tuple(map(range, reader.shape)), np.empty(reader.shape, reader.dtype))
    assert (*shares[-4:], transfer.share) == (0, 0.25, 0.5, 0.75, 1)


@pytest.mark.slow
def test_planes_in_a_bucket_are_read_at_once(bucket):
    fsspec = pytest.importorskip("fsspec")
    for c, z in itertools.product(range(2), repeat=2):
        write(f"c{c}z{z}.tif", IMAGE[0, c, z], compression="zlib", rowsperstrip=2)
        fsspec.filesystem("s3").put_file(f"scan/c{c}z{z}.tif", f"{bucket}/scan/c{c}z{z}.tif")
    reader = open_source(f"{bucket}/scan").reader
    together, checked = threading.Barrier(4, timeout=30), reader.checked
    reader.checked = lambda number: (together.wait(), checked(number))[1]
    reader.read(tuple(map(range, reader.shape)), out := np.empty(reader.shape, reader.dtype))
    assert_same_bits(out, IMAGE[0, :, :2])


@pytest.mark.slow
def test_on_a_cluster(client):
    write_all("t{t}_c{c}_z{z}.tif", "tcz")
    image = pl.open(Path.cwd() / "scan").gaussian(1)
    image.save(Path.cwd() / "out.zarr", chunks=(1, 1, 4, 6, 7), tile=(2, 1, 4, 6, 7))
    assert_right(load("out.zarr"), IMAGE, BLUR, "tczyx")
