"""`unpack` gives the values that GDAL and xarray give, and without it no value is guessed at."""

import os
import shutil
import warnings
from pathlib import Path

import dask.array as da
import generate
import numpy as np
import pytest
import scipy.ndimage as ndi
import tifffile
import zarr
from cuda_compiler import Recorder, assert_no_spills, compile_for
from generate import load, stopped, store
from images import by_gdal, geotiff, levels, ome_zarr, plate
from paths import ROOT

import pipeline as pl
from pipeline.backends.evaluate import Evaluator
from pipeline.core.geometry import whole
from pipeline.steps import Unpack, lower, parse_steps

rasterio, xr = pytest.importorskip("rasterio"), pytest.importorskip("xarray")
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

BANDS = generate.image((3, 20, 30), "uint16") % 10001
BANDS[:, 4, 5], BANDS[1, 9, 9], BANDS[:, 12, 12] = 0, 0, 5000  # the last unpacks to 0
STORED = BANDS[0]
PACKING = {"scale_factor": 0.01, "add_offset": -50.0}
PHYSICAL = STORED * 0.01 - 50
SCALES, OFFSETS = (0.01, -2.0, 1.0), (-50.0, 7.0, 0.0)
REFUSAL = "--unpack yes .* --unpack no"


def packed(pixels=STORED, dims=("y", "x"), **stated):
    return xr.DataArray(pixels, dims=dims, attrs=PACKING | stated, name="v")


def packed_zarr(path="in.zarr", pixels=STORED, **stated):
    return store(path, pixels, attributes=PACKING | stated)


def scene(path="in.tif", scales=SCALES, offsets=OFFSETS, bands=BANDS, **profile):
    def describe(file):
        file.scales, file.offsets, file.units = scales, offsets, ["K"] * len(bands)
        file.update_tags(1, STATISTICS_MAXIMUM="10000")

    return geotiff(path, bands, describe=describe, **profile)


def physical(path):
    """A GeoTIFF's values with its scales and offsets applied, and NaN in its holes."""
    pixels, valid, stated = by_gdal(path)
    scales, offsets = (np.reshape(stated[key], (-1, 1, 1)) for key in ("scales", "offsets"))
    return np.where(valid, pixels * scales + offsets, np.nan)


@pytest.mark.parametrize("holes", [{}, {"nodata": 0}, {"mask": STORED > 900}], ids=list)
def test_a_geotiff_is_unpacked_band_by_band(holes, device, cli):
    image = pl.open(scene(**holes), unpack=True)
    report = image.save("out.tif", device=device, tile=16, chunks=16)
    pixels, _, stated = by_gdal("out.tif")
    assert pixels.dtype == image.dtype == "float32" and not report.moved
    assert (stated["scales"], stated["offsets"]) == ((1,) * 3, (0,) * 3)
    assert stated["units"] == ("K",) * 3
    assert "statistics" in str(report.dropped) and "scale" not in str(report.dropped)
    np.testing.assert_array_equal(physical("out.tif"), physical("in.tif").astype("float32"))
    assert "recomputed 1 sample" in cli("verify", "out.tif")[1]
    assert pl.open("out.tif").threshold(0).dtype == "uint8"


def test_a_real_scene(samples):
    path = samples / "geotiff-cog/cog_scale.tif"
    pl.open(path, unpack=True).save("out.tif")
    assert set(by_gdal(path)[2]["scales"]) != set(by_gdal("out.tif")[2]["scales"]) == {1}
    np.testing.assert_allclose(physical("out.tif"), physical(path), 1e-15)  # its offset is large


def test_steps_see_physical_values_and_holes(device):
    image, values = pl.open(scene(nodata=0, interleave="band"), unpack=True), physical("in.tif")
    mask = image.threshold(10.005).compute(device=device, tile=8)
    np.testing.assert_array_equal(mask, np.where(np.isnan(values), 255, values > 10.005))
    lowest = ndi.minimum_filter(np.nan_to_num(values, nan=np.inf), (1, 3, 3))
    found = image.minimum(size=3).compute(device=device, tile=8)
    np.testing.assert_allclose(found, np.where(np.isnan(values), np.nan, lowest), 1e-7)


def test_a_stored_value_is_not_above_the_number_that_it_stands_for(device):
    ramp = xr.DataArray(np.arange(10001, dtype="uint16"), attrs={"scale_factor": np.float32(1e-4)})
    found = pl.apply(ramp, [], unpack=True, device=device)
    np.testing.assert_array_equal(found, (np.arange(10001) / 10000).astype("float32"))
    for stored in (3, 2000, 7000, 7777):
        mask = pl.apply(ramp, {"threshold": {"value": stored / 1e4}}, unpack=True, device=device)
        assert int(mask.sum()) == 10000 - stored


@pytest.mark.parametrize("kind", ["numpy", "dask", "store v2", "store v3", "variable"])
def test_each_kind_of_source_gives_what_xarray_decodes(kind, device):
    array = packed(_FillValue=np.uint16(0), units="K", valid_range=[1, 10000])
    expected = xr.decode_cf(array.to_dataset()).v
    if kind in ("numpy", "dask"):
        array = array.chunk(8) if kind == "dask" else array
        with warnings.catch_warnings(action="error", category=pl.PipelineWarning):
            results = [pl.apply(array, [], unpack=True, device=device)]
            results += [pl.open(array, unpack=True).to_xarray(device=device)]
    else:
        array.to_dataset().to_zarr(
            "in.zarr", zarr_format=2 + (kind != "store v2"), consolidated=False
        )
        image = pl.open("in.zarr/v" if kind == "variable" else "in.zarr", unpack=True)
        assert "untrue" not in str(image.save("out.zarr", device=device).dropped)
        if kind == "variable":
            written = zarr.open_array("out.zarr")
            results = [xr.DataArray(written[...], attrs=written.attrs.asdict())]
        else:
            results = [image.to_xarray(device=device), xr.open_zarr("out.zarr").v]
    for result in results:
        np.testing.assert_allclose(result, expected, 1e-7)
        assert result.dtype == "float32" and np.isnan(result[4, 5]) and result[12, 12] == 0
        assert not PACKING.keys() & {*result.attrs, *result.encoding}
        assert result.units == "K" and result.valid_range == [np.float32(-49.99), 50]


def test_a_nifti_gives_what_nibabel_gives():
    nibabel = pytest.importorskip("nibabel")
    written = nibabel.Nifti1Image(BANDS.T, np.eye(4))
    written.header.set_slope_inter(0.5, -3)
    written.to_filename("in.nii")
    found = pl.open("in.nii", unpack=True).compute()
    np.testing.assert_array_equal(found, nibabel.load("in.nii").get_fdata().T)


def test_a_netcdf_variable_gives_what_netcdf4_gives(cli):
    netcdf4 = pytest.importorskip("netCDF4")
    array = packed(_FillValue=np.uint16(0), valid_max=np.uint16(9000))
    xr.Dataset({"u": packed(STORED[::-1]), "v": array}).to_netcdf("in.nc")
    image = pl.open("in.nc", variable="v", unpack=True)
    assert "stored values" not in str(image.plan())
    image.save("out.zarr")
    with netcdf4.Dataset("in.nc") as file:
        np.testing.assert_allclose(xr.open_zarr("out.zarr").v, file["v"][:].filled(np.nan), 1e-7)
    status, out, _ = cli("verify", "out.zarr")
    assert status == 0 and "recomputed 1 sample" in out


def test_a_missing_value_does_not_mark_the_physical_value_that_equals_it():
    result = pl.apply(packed(missing_value=0), [], unpack=True)
    decoded = xr.decode_cf(result.to_dataset()).v
    np.testing.assert_allclose(decoded, np.where(STORED, PHYSICAL, np.nan), 1e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_cupy_array_is_unpacked_on_its_gpu(is_lazy):
    cupy = pytest.importorskip("cupy")
    pixels = cupy.asarray(STORED)
    array = packed(da.from_array(pixels, 8, asarray=False) if is_lazy else pixels)
    result = pl.apply(array, "clip:min=0", unpack=True).data
    result = result.compute() if is_lazy else result
    np.testing.assert_allclose(result.get(), PHYSICAL.clip(0), 1e-7)


@pytest.mark.parametrize("offsets", [OFFSETS, (3.0,) * 3])
def test_the_attributes_that_rioxarray_gives(offsets):
    rioxarray = pytest.importorskip("rioxarray")
    with warnings.catch_warnings(action="ignore"):
        array = rioxarray.open_rasterio(scene(offsets=offsets, nodata=0)).load()
    result = pl.apply(array, [], unpack=True)
    np.testing.assert_allclose(result, physical("in.tif"), 1e-7)
    assert not result.attrs.keys() & {"scales", "offsets", *PACKING}


@pytest.mark.parametrize(
    ("stored", "scale", "offset", "dtype"),
    [
        ("int16", 0.01, 273.15, "float32"),
        ("uint16", 1e-6, 1000.0, "float64"),
        ("int32", 0.01, 0.0, "float64"),
        ("int64", 2.0, 1.0, "float64"),
        ("float32", 2.0, 0.0, "float32"),
        ("float32", 1.0, 1e9, "float64"),
    ],
)
def test_the_float_keeps_stored_values_apart(stored, scale, offset, dtype, device):
    ramp = np.arange(100, dtype=stored)
    image = pl.open(packed(ramp, "x", scale_factor=scale, add_offset=offset), unpack=True)
    values = image.compute(device=device)
    assert values.dtype == image.linear(0.1).dtype == image[1:].laplace().dtype == dtype
    np.testing.assert_allclose(values, ramp.astype(float) * scale + offset, np.finfo(dtype).eps)
    np.testing.assert_allclose(image[1:].sobel().compute(device=device)[1:-1], 2 * scale, 0.01)


def test_a_hyperspectral_image_is_unpacked_by_one_short_step(device):
    cube, scales = generate.image((300, 4, 4), "int16"), np.linspace(0.5, 2, 300)
    array = xr.DataArray(cube, dims=("band", "y", "x"), attrs={"scales": scales, "add_offset": 1})
    image = pl.open(array, unpack=True)
    assert len(repr(image)) < 200
    np.testing.assert_allclose(image.compute(device=device), cube * scales[:, None, None] + 1, 1e-7)


def test_the_gpus_kernel_takes_stored_values_and_compiles():
    steps = [Unpack(1e-4, 0, "float32"), *parse_steps("threshold:value=0.2")]
    (stage,), recorder = lower(steps, "yx", STORED.shape, STORED.dtype), Recorder(True)
    Evaluator(recorder, stage.work).result(
        stage.primitives, STORED, whole(STORED.shape), stage.dtype, None
    )
    (kernel,) = recorder.kernels
    assert (kernel.types.source, kernel.types.total) == ("uint16", "float64")
    assert_no_spills(compile_for(kernel, "sm_90"))


@pytest.mark.parametrize("scales", [(0.5, 0.5, 0.5, 0.5), (0.5, 2, 0.5, 4)])
def test_alpha_is_not_scaled(scales, cli):
    rgba = generate.image((4, 20, 30), "uint8")
    rgba[3] = np.where(STORED > 900, 255, 0)
    scene("in.tif", scales, [1] * 4, rgba, photometric="RGB", alpha="YES")
    image = pl.open("in.tif", unpack=True)
    image.save("out.tif")
    pixels, _, stated = by_gdal("out.tif")
    np.testing.assert_array_equal(pixels[:3], physical("in.tif")[:3])
    assert "recomputed 1 sample" in cli("verify", "out.tif")[1]
    np.testing.assert_array_equal(pixels[3], rgba[3])
    assert stated["scales"] == (1,) * 4


@pytest.mark.parametrize(("c0", "c1"), [(5, 0.5), (-32768, 1)])
def test_imagejs_straight_line(c0, c1):
    stated = {"cf": 0, "c0": c0, "c1": c1, "vunit": "OD", "min": 10, "max": 900}
    tifffile.imwrite("in.tif", STORED, imagej=True, metadata=stated)
    with pytest.raises(ValueError, match=REFUSAL):
        pl.open("in.tif").clip(max=5)
    assert pl.open("in.tif", unpack=True).save("out.tif").dropped == ()
    with tifffile.TiffFile("out.tif") as file:
        found = file.imagej_metadata
        np.testing.assert_array_equal(file.asarray(), c0 + c1 * STORED.astype(float))
    assert (found["min"], found["max"], found["vunit"]) == (c0 + 10 * c1, c0 + 900 * c1, "OD")
    assert not found.keys() & {"cf", "c0", "c1"}


def curve():
    stated = {"cf": 1, "c0": 5, "c1": 0.5, "c2": 2, "vunit": "OD"}
    tifffile.imwrite("in.tif", STORED, imagej=True, metadata=stated)
    return "in.tif"


@pytest.mark.parametrize(
    ("make", "axes", "cause"),
    [
        (curve, None, "not a straight line"),
        (lambda: packed(scale_factor="see the manual"), None, "scale_factor, 'see the manual'"),
        (lambda: packed(add_offset=[1, 2]), None, "one for each channel"),
        (lambda: packed(scale_factor=0), None, "a scale of 0"),
        (lambda: packed(scale_factor=np.nan), None, "a scale of nan"),
        (lambda: packed(scales=[0.5]), None, "its scale_factor and its scales differ"),
        (lambda: scene(interleave="band"), "tyx", "their axis, t, must be c"),
    ],
)
def test_a_calibration_that_cannot_be_applied_is_refused(make, axes, cause):
    source = make()
    with pytest.raises(ValueError, match=f"cannot be unpacked: .*{cause}"):
        pl.open(source, axes=axes, unpack=True)
    with pytest.raises(ValueError, match=f"threshold: .*{cause}.* --unpack no"):
        pl.open(source, axes=axes).median(size=3).threshold(5)
    assert pl.open(source, axes=axes, unpack=False).threshold(5).dtype == "uint8"


def test_bands_along_another_axis_may_share_a_scale():
    image = pl.open(scene("in.tif", [2] * 3, [1] * 3, interleave="band"), axes="tyx", unpack=True)
    np.testing.assert_array_equal(image.compute(), physical("in.tif"))


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        (["threshold:value=5"], "value=5"),
        (["gaussian:sigma=1", "clip:max=5"], "max=5"),
        (["linear:scale=2", "clip:min=5"], "min=5"),
        (["linear:scale=0.01", "threshold:value=5"], "value=5"),  # the offset is still to come
        (["sobel", "threshold:value=5"], "value=5"),
        (["bilateral:sigma=1,sigma_range=5"], "sigma_range=5"),
        (["uniform:mode=constant"], "cval=0"),
        (["iterate:steps=[uniform],tol=0.5"], "tol=0.5"),
        (["iterate:steps=[uniform,clip:min=5],n=2"], "min=5"),
    ],
)
def test_a_value_that_could_be_either_is_refused(steps, name):
    *earlier, last = steps
    image = pl.open(packed()).apply(earlier)
    for each in (image, image[2:]):
        with pytest.raises(ValueError, match=f"{name} could be .*{REFUSAL}"):
            each.apply(last)
    for unpack, values in ((False, STORED), (True, PHYSICAL.astype("float32"))):
        found = pl.apply(packed(), steps, unpack=unpack, device="cpu")
        np.testing.assert_array_equal(found, pl.apply(values, steps, device="cpu"))


@pytest.mark.parametrize(
    ("stated", "steps"),
    [
        ({}, ["median:size=3", "unsharp:sigma=1", "linear:scale=2,offset=3", "uniform:cval=4"]),
        ({}, ["linear:scale=0.01,offset=-50", "threshold:value=5"]),
        ({}, ["iterate:steps=[maximum:size=3],tol=0"]),
        ({}, ["uniform:mode=constant,cval=nan"]),
        ({"add_offset": 0}, ["uniform:mode=constant"]),
        ({"scale_factor": 1}, ["bilateral:sigma=1,sigma_range=5", "laplace", "clip:min=0"]),
        ({"scale_factor": 1, "add_offset": 0}, ["threshold:value=5"]),
        ({"scale_factor": 1, "add_offset": 0, "scales": [[1, 1], [2, 2]]}, ["clip:min=5"]),
    ],
)
def test_a_step_that_means_the_same_either_way_needs_no_choice(stated, steps):
    found = pl.apply(packed(**stated), steps, device="cpu")
    np.testing.assert_array_equal(found, pl.apply(STORED, steps, device="cpu"))


def test_only_the_channels_that_are_still_packed_count():
    image = pl.open(scene(interleave="band"))
    allowed = image.threshold(5, channels=2), image[2].threshold(5), image.map(abs).threshold(5)
    assert [each.dtype for each in allowed] == ["uint16", "uint8", "uint8"]
    applied = image.linear(0.01, -50, channels=0).clip(min=0, channels=[0, 2])
    with pytest.raises(ValueError, match="a scale of -2 and an offset of 7"):
        applied.clip(min=0)


def test_there_may_be_nothing_to_unpack():
    decoded = xr.decode_cf(packed().to_dataset()).v
    for source in (STORED, da.from_array(STORED, 8), decoded, scene("a.tif", [1] * 3, [0] * 3)):
        assert repr(pl.open(source, unpack=True).clip(min=1)) == repr(pl.open(source).clip(min=1))
    with pytest.raises(ValueError, match="unpack must be true or false"):
        pl.open(STORED, unpack="maybe")


def test_slices_previews_and_sweeps(device, cli):
    image = pl.open(scene(interleave="band", mask=STORED > 900), unpack=True)
    values = physical("in.tif")
    part = image[1, 3:15].clip(max=-4000)
    part.save("part.tif", device=device)
    np.testing.assert_allclose(physical("part.tif")[0], values[1, 3:15].clip(max=-4000), 1e-7)
    assert "recomputed 1 sample" in cli("verify", "part.tif")[1]
    before = image.threshold(0).preview(device=device).before
    np.testing.assert_allclose(before.filled(np.nan), values, 1e-7)
    assert "<img" in image._repr_html_()
    swept = pl.open(packed_zarr(), unpack=True).iterate("maximum:size=3", n=3, depth=1)
    swept.save("swept.zarr", device=device, tile=10)
    np.testing.assert_allclose(load("swept.zarr"), ndi.maximum_filter(PHYSICAL, 7), 1e-7)


def test_chunks_that_are_not_stored_are_unpacked_too():
    array = zarr.create_array(
        "in.zarr", shape=(20, 30), chunks=(5, 5), dtype="u2", attributes=PACKING
    )
    array[:5, :5] = 100
    pl.open("in.zarr", unpack=True).save("out.zarr", tile=5)
    np.testing.assert_array_equal(load("out.zarr"), array[...] * 0.01 - 50)


def test_the_display_window_follows():
    channel = {"color": "FFFFFF", "window": {"min": 0, "max": 65535, "start": 0, "end": 9000}}
    ome_zarr("in.zarr", STORED, "yx", omero={"channels": [channel]})
    zarr.open_group("in.zarr").attrs.update(PACKING)
    pl.open("in.zarr", unpack=True).save("out.ome.zarr")
    stated = zarr.open_group("out.ome.zarr").attrs.asdict()
    window = stated["omero"]["channels"][0]["window"]
    assert (window["start"], window["end"]) == (-50, 40) and "scale_factor" not in stated


def test_each_image_of_a_plate_has_its_own_scale(cli):
    plate("in.zarr", {"A/1/0": STORED, "A/2/0": STORED})
    for well in (1, 2):
        zarr.open_array(f"in.zarr/A/{well}/0/s0").attrs["scale_factor"] = well / 4
    pl.open("in.zarr", unpack=True).clip(max=2000).save("out.ome.zarr")
    for well in (1, 2):
        found = levels(f"out.ome.zarr/A/{well}/0")[0].data
        np.testing.assert_array_equal(found, (STORED * (well / 4)).clip(max=2000))
    assert cli("verify", "out.ome.zarr")[0] == 0


def test_a_job_file_gives_each_image_of_a_batch_its_own_scale(cli):
    Path("in").mkdir()
    for number in range(1, 5):
        packed_zarr(f"in/{number}.zarr", scale_factor=number)
    image = pl.open("in/2.zarr", unpack=True).clip(min=0)
    assert image.steps == [{"clip": {"min": 0}}]
    image.write_job("job.yaml", input="in/*.zarr", output="out/{name}.zarr", cluster="none")
    assert "unpack: true" in Path("job.yaml").read_text() and cli("batch", "job.yaml")[0] == 0
    for number in range(1, 5):
        expected = (STORED * float(number) - 50).clip(0)
        np.testing.assert_array_equal(load(f"out/{number}.zarr"), expected)


def test_the_command_line_names_the_choice_and_shows_it(cli):
    run = "run", packed_zarr(), "out.zarr", "threshold:value=0", "--cluster", "none"
    assert "scale and offset (0.01 and -50)" in cli("info", "in.zarr")[1]
    status, _, error = cli(*run)
    assert status == 2 and "--unpack yes" in error
    assert "unpack:scale=0.01,offset=-50" in cli(*run, "--unpack", "yes")[1]
    np.testing.assert_array_equal(load("out.zarr"), PHYSICAL > 0)
    assert "unpack scale: 0.01; offset: -50" in cli("info", "out.zarr")[1]


def test_resuming_notices_another_choice():
    def blurred(unpack):
        return pl.open("in.zarr", unpack=unpack).uniform(size=3)

    packed_zarr()
    how = {"resume": True, "dtype": "float32", "tile": 1, "device": "cpu"}
    stopped(blurred(True), "a.zarr", 0.5, **how)
    with pytest.raises(ValueError, match="its steps are unpack,uniform, not uniform"):
        blurred(False).save("a.zarr", **how)
    assert blurred(True).save("a.zarr", **how).resumed == 0.5
    np.testing.assert_allclose(load("a.zarr"), ndi.uniform_filter(PHYSICAL, 3), atol=1e-4)
    with pytest.raises(FileExistsError, match="unpack"):
        blurred(None).save("a.zarr", **how)
    stopped(blurred(None), "b.zarr", 0.5, **how)
    assert blurred(False).save("b.zarr", **how).resumed == 0.5


def test_verify_allows_another_back_end_only_the_rounding_of_physical_values(cli):
    pl.open(packed_zarr(scale_factor=1e-4, add_offset=0), unpack=True).save("out.zarr")
    written = zarr.open_array("out.zarr")
    written.attrs["halo_pipeline"] = written.attrs["halo_pipeline"] | {"device": {"backend": "gpu"}}
    for error, status in ((1e-6, 0), (1e-3, 1)):
        written[0, 0] += error
        assert cli("verify", "out.zarr")[0] == status


def test_verify_opens_the_variable_that_the_job_opened(cli):
    xr.Dataset({"u": packed(STORED[::-1]), "v": packed()}).to_zarr("in.zarr", consolidated=False)
    pl.open("in.zarr", variable="v", unpack=False).threshold(5000).save("out.zarr")
    assert "recomputed 1 sample" in cli("verify", "out.zarr")[1]
    Path("in.zarr").rename("moved.zarr")
    for given in ("moved.zarr", "moved.zarr/v"):
        status, out, _ = cli("verify", "out.zarr", "--input", given)
        assert status == 0 and "recomputed 1 sample" in out


def test_a_job_of_format_1_goes_on_once_stored_values_are_chosen(cli):
    shutil.copytree(ROOT / "tests/formats/v1-packed", ".", dirs_exist_ok=True)
    for path in Path("in.zarr").rglob("*"):
        os.utime(path, (10**9, 10**9))  # when it was written, which git does not keep
    assert "recomputed 1 sample" in cli("verify", "finished.zarr")[1]
    how = {"resume": True, "device": "cpu"}
    with pytest.raises(ValueError, match="its steps are clip, not unpack,clip"):
        pl.open("in.zarr", unpack=True).clip(min=5000).save("half.zarr", **how)
    image = pl.open("in.zarr", unpack=False).clip(min=5000)
    assert image.save("finished.zarr", **how).workers == 0
    assert image.save("half.zarr", **how).resumed == 0.5
    np.testing.assert_array_equal(load("half.zarr"), load("in.zarr").clip(5000))
