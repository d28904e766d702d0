"""NetCDF files that netCDF4 and xarray wrote, against what those read."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy
from generate import stopped
from input_formats import assert_names_its_extra

import pipeline as pl

xr, netCDF4 = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")
h5py = pytest.importorskip("h5py")
pytest.importorskip("h5netcdf")
pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore:.*(Consolidated|data type)"),
]

KINDS = "NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF4_CLASSIC", "NETCDF4"
VALUES = np.random.default_rng(0).normal(280, 9, (4, 2, 21, 31))
VALUES[:, :, 3:6, 4:9] = np.nan


def weather():
    x = 5e5 + 30.0 * np.arange(31)
    coordinates = {
        "time": np.datetime64("2020-01-01", "ns") + np.arange(4) * np.timedelta64(6, "h"),
        "band": ["rød", "nir"],
        "y": ("y", 4e6 - 15.0 * np.arange(21), {"units": "m"}),
        "x": ("x", x, {"units": "m", "bounds": "x_bounds"}),
        "x_bounds": (("x", "side"), np.c_[x - 15, x + 15]),
        "slope": (("y", "x"), VALUES[0, 0]),
        "above": ((), 2.0, {"units": "m"}),
    }
    variable = ("time", "band", "y", "x"), VALUES, {"units": "K"}
    return xr.Dataset({"hëat": variable}, coordinates, {"title": "a test"})


@pytest.mark.parametrize(("kind", "unlimited"), list(zip(KINDS, [[], ["time"]] * 2, strict=True)))
def test_a_file_is_read_and_converted_as_xarray_has_it(kind, unlimited, cli):
    packing = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -9999}
    packing |= {"zlib": True, "chunksizes": (1, 1, 8, 16)} if "4_" in kind + "_" else {}
    weather().to_netcdf("in.nc", format=kind, unlimited_dims=unlimited, encoding={"hëat": packing})
    image, given = pl.open("in.nc"), xr.load_dataset("in.nc")
    stored = xr.load_dataset("in.nc", mask_and_scale={"hëat": False})["hëat"]
    assert image.axes == "tcyx"
    assert image.gaussian("30m", truncate=1, channels="rød").plan().halo == (0, 0, 2, 1)
    xr.testing.assert_equal(image.to_xarray(), stored)
    assert image.to_xarray().attrs == stored.attrs
    assert image.save("out.zarr").dropped == ()
    found = xr.open_zarr("out.zarr")
    assert found.attrs.pop("halo_pipeline")
    xr.testing.assert_identical(found, given)
    image[1:, 1, 5:, 7:20].save("out.zarr", overwrite=True)
    part = given.isel(time=slice(1, None), band=1, y=slice(5, None), x=slice(7, 20))
    xr.testing.assert_equal(xr.open_zarr("out.zarr"), part)
    assert cli("verify", "out.zarr")[0] == 0


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *(("NETCDF3_CLASSIC", dtype) for dtype in ("i1", "i2", "f4")),
        *(("NETCDF3_64BIT_DATA", dtype) for dtype in ("u2", "i8")),
        *(("NETCDF4", dtype) for dtype in ("i2", "u4", "f8")),
    ],
)
@pytest.mark.parametrize("others", [0, 1])
def test_what_was_never_written_is_a_hole(kind, dtype, others):
    with netCDF4.Dataset("in.nc", "w", format=kind) as out:
        for name, length in (("time", None), ("y", 3), ("x", 5)):
            out.createDimension(name, length)
        fill = -7 if dtype == "i1" else None  # bytes have no default
        variable = out.createVariable("v", dtype, ("time", "y", "x"), fill_value=fill)
        variable[:3, 1:] = np.arange(30).reshape(3, 2, 5)
        if others:
            variable.setncatts({"missing_value": np.array([4, 6], dtype), "valid_max": 27})
            out.createVariable("time", "f8", ("time",))[:] = np.arange(5)
    with netCDF4.Dataset("in.nc") as file:
        expected = file["v"][...]
    found = pl.open("in.nc").to_xarray().compute()
    holes = (found.isnull() | (found == found.attrs.get("_FillValue"))).values
    np.testing.assert_array_equal(holes, expected.mask)
    np.testing.assert_array_equal(found.values[~holes], expected.compressed())


def test_a_data_array_from_a_file_has_the_default_fill_too():
    with netCDF4.Dataset("in.nc", "w") as out:
        out.createDimension("x", 4)
        out.createVariable("v", "f4", ("x",))[:3] = 2
    result = pl.apply(xr.load_dataarray("in.nc"), "uniform:size=3")
    np.testing.assert_array_equal(result, [2, 2, 2, np.nan])


def test_variables_and_groups_are_chosen_by_name(cli):
    with netCDF4.Dataset("in.nc", "w") as out:
        for name, length in (("y", 21), ("x", 31)):
            out.createDimension(name, length)
            out.createVariable(name, "f8", (name,))[:] = 2.0 * np.arange(length)
            out[name].units = "um"
        for number, path in enumerate(("top", "a/v", "a/w", "b/v")):
            out.createVariable(path, "f8", ("y", "x"))[:] = VALUES[number, 0]
        out.createVariable("places/lat", "f8", ("y", "x"))[:] = VALUES[0, 1]
        out.createVariable("log", out.createCompoundType(np.dtype("i4,f4"), "pair"), ("x",))
        out["a/v"].coordinates, out["b/v"].coordinates = "../places/lat", "lat"
    assert "It holds a/v, a/w, b/v, top" in cli("run", "in.nc", "out.zarr")[2]
    with pytest.raises(ValueError, match="It holds a/v, a/w"):
        pl.open("in.nc/a")
    with pytest.raises(ValueError, match="has no variable 'tip'"):
        pl.open("in.nc/tip")
    ways = [("in.nc/a/v", None, 1), ("in.nc", "/a/v", 1), ("in.nc/a", "v", 1), ("in.nc/b", None, 3)]
    for path, variable, number in ways:
        found = pl.open(path, variable=variable).to_xarray()
        np.testing.assert_array_equal(found, VALUES[number, 0])
        np.testing.assert_array_equal(found.lat, VALUES[0, 1])
        assert found.name == "v" and found.x[1] == 2
    image = pl.open("in.nc", variable="a/v").median("6um")
    image.write_job("job.yaml", output="out.zarr", cluster="none")
    assert cli("batch", "job.yaml")[0] == cli("verify", "out.zarr")[0] == 0
    np.testing.assert_array_equal(xr.open_zarr("out.zarr").v, image.compute())
    report = image.save("out.zarr", resume=True)
    assert report.resumed == 1
    with pytest.raises(pl.PipelineError):
        pl.open("in.nc/b/v").median("6um").save("out.zarr", resume=True)


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize("unlimited", [[], ["time"]])
def test_a_file_in_a_zip_is_read_and_one_that_is_cut_short_is_refused(kind, unlimited):
    Path("data").mkdir()
    weather().to_netcdf("data/in.nc", format=kind, unlimited_dims=unlimited)
    shutil.make_archive("in", "zip", "data")
    xr.testing.assert_equal(pl.open("in.zip/in.nc").to_xarray(), weather()["hëat"])
    whole = Path("data/in.nc").read_bytes()
    for length in (60, 400, len(whole) // 2, len(whole) - 8):
        Path("cut.nc").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"cut\.nc.*cut short"):
            pl.open("cut.nc")


@pytest.mark.slow
def test_a_job_from_a_bucket_to_a_bucket_is_resumed(s3, bucket):
    weather().to_netcdf("in.nc", format="NETCDF3_CLASSIC", unlimited_dims=["time"])
    s3.put("in.nc", f"{bucket}/in.nc")
    image, options = pl.open(f"{bucket}/in.nc").median(3), {"chunks": (1, 1, 21, 31), "tile": 1}
    stopped(image, f"{bucket}/out.zarr", 0.5, **options)
    assert image.save(f"{bucket}/out.zarr", resume=True, **options).resumed >= 0.5
    xr.testing.assert_equal(pl.open(f"{bucket}/out.zarr").to_xarray(), image.to_xarray())


def test_what_cannot_be_read_is_refused(monkeypatch):
    netCDF4.Dataset("empty.nc", "w").close()
    with pytest.raises(ValueError, match="holds no variable"):
        pl.open("empty.nc")
    weather().to_netcdf("in.nc")
    with h5py.File("in.nc", "a") as file:
        file["other"] = h5py.ExternalLink("empty.nc", "/")
    with pytest.raises(ValueError, match="from another file"):
        pl.open("in.nc")
    assert_names_its_extra(monkeypatch, "in.nc", "h5netcdf", "netcdf")


def test_a_name_cannot_lead_out_of_the_output():
    given = xr.Dataset({"v": (("y", "x"), VALUES[0, 0])}, {"abcd": 1.0})
    Path("in.nc").write_bytes(bytes(given.to_netcdf(engine="scipy")).replace(b"abcd", b"..\\d"))
    with pytest.raises(ValueError, match="cannot hold a variable called"):
        pl.open("in.nc").save("out.zarr")


@pytest.mark.parametrize("kind", ["NETCDF3_64BIT", "NETCDF4"])
def test_only_what_is_asked_for_is_read(kind):
    large = np.ones((2000, 2000), "float32")
    given = xr.Dataset({"v": (("y", "x"), large)}, {"lat": (("y", "x"), large)})
    given.to_netcdf("in.nc", format=kind)
    pl.open("in.nc")[:2, :2].to_xarray().values  # noqa: B018 (it imports what is needed)
    tracemalloc.start()
    try:
        assert pl.open("in.nc")[900:950, 100:200].compute().sum() == 5000
        assert tracemalloc.get_traced_memory()[1] < large.nbytes / 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["example_1.nc", "example_3_maskedvals.nc"])
def test_the_files_that_come_with_scipy(name):
    if not (path := Path(scipy.__file__).parent / "io/tests/data" / name).exists():
        pytest.skip("this SciPy was installed without its tests")
    with netCDF4.Dataset(path) as file:
        own = {n: v[...] for n, v in file.variables.items() if v.dimensions != (n,)}
    for variable, expected in own.items():
        if expected.dtype.kind != "S":
            array = pl.open(path, variable=variable).to_xarray().compute()
            found = array.where(array != array.attrs.get("_FillValue"))
            np.testing.assert_array_equal(found, expected.astype(float).filled(np.nan))
