"""Holes on every back end, against the rules as the reference writes them out."""

import dask.array as da
import generate
import numpy as np
import pytest
import zarr
from generate import holed, load, store
from marks import slow_except
from reference import DTYPES, MODES, assert_right, assert_same_bits
from window_cases import WINDOWS, windowed

import pipeline as pl


def check(device, shape, *steps, dtype="float32", nodata=-9999, axes=None, seed=0):
    (image, valid), axes = holed(shape, dtype, nodata, seed), axes or "zyx"[-len(shape) :]
    before = image.copy()
    result = pl.apply(image, steps, axes=axes, nodata=nodata, device=device)
    assert_right(result, image, steps, axes, valid, result.dtype.type(nodata))
    assert_same_bits(image, before)
    return image, result


@pytest.mark.parametrize("kind", WINDOWS)
def test_every_window_whole_and_in_tiles(device, kind):
    for number, mode in enumerate(MODES):
        shape = (26, 45) if number % 2 else (7, 12, 30)
        step = windowed(kind, len(shape), mode=mode, cval=7.5)
        image, result = check(device, shape, step)
        lazy = pl.open(image, nodata=-9999).apply([step])
        assert_same_bits(lazy.compute(device=device, tile=(*shape[:-1], 5)), result)


@pytest.mark.parametrize("dtype", slow_except(DTYPES, "uint8", "uint16", "float32"))
def test_every_dtype(device, dtype):
    nodata = np.nan if dtype[0] == "f" else 7
    for step in ({"gaussian": {"sigma": 1}}, {"median": {"size": 3}}, {"sobel": {"axis": 0}}):
        check(device, (14, 33), step, dtype=dtype, nodata=nodata)


@pytest.mark.parametrize("seed", generate.seeds(24, quick=8))
def test_any_chain(device, seed):
    rng = np.random.default_rng(seed)
    axes, shape = generate.axes_and_shape(rng)
    steps = [generate.step(rng, axes, shape) for _ in range(2)]
    check(device, shape, *steps, axes=axes, seed=seed)


@pytest.mark.parametrize(
    "weights",
    [
        np.abs(generate.mask((5, 4), zeros=0.3)),
        np.outer(np.arange(1, 8), np.arange(2, 9)),  # runs as two lines
        np.abs(generate.mask((19, 19))),  # as bands
        np.abs(generate.mask((47, 47))),  # by FFT
        generate.mask((47, 47)),
        np.array([[1.0, 0, 1]]),  # a lone pixel has no valid one in this
    ],
    ids=lambda weights: "x".join(map(str, weights.shape)),
)
@pytest.mark.parametrize("mode", ["reflect", "constant"])
def test_masks_by_every_method(device, weights, mode):
    step = {"correlate": {"weights": weights, "mode": mode, "cval": 3}}
    image, result = check(device, (60, 150), step)
    if weights.size < 2000:
        lazy = pl.open(image, nodata=-9999).correlate(weights, mode=mode, cval=3)
        assert_same_bits(lazy.compute(device=device, tile=(60, 20)), result)


@pytest.mark.slow
def test_large_windows_and_a_lone_pixel(device):
    check(device, (40, 70), {"median": {"size": 13}}, dtype="uint16", nodata=0)
    check(device, (40, 70), {"white_tophat": {"size": 15}}, dtype="uint16", nodata=0)
    image = np.zeros((301, 301), "float32")
    image[150, 150] = 1234
    lone = pl.apply(image, "gaussian:sigma=30", nodata=0, device=device)
    assert np.count_nonzero(lone) == 1 and lone[150, 150] == pytest.approx(1234, rel=1e-5)


def test_ranks_of_large_integers_stay_exact(device):
    top = 2**64 - 1
    image = np.array([top - 3, top, top - 2, top - 7, top], "uint64")
    result = pl.apply(image, "median:size=3", nodata=top, device=device)
    assert result.tolist() == [top - 3, top, top - 5, top - 5, top]  # the mean, to even


@pytest.mark.parametrize(
    ("dtype", "nodata", "offset", "expected"),
    [
        ("uint8", 0, -50, 1),
        ("uint8", 255, 300, 254),
        ("int16", 0, -10.25, -1),
        ("int16", 0, -9.75, 1),
        ("float32", 0, -10, 2.0**-149),
        ("float64", 5, -5, np.nextafter(5, 6)),
    ],
)
def test_a_valid_pixel_never_becomes_a_hole(device, dtype, nodata, offset, expected):
    image = np.array([10, nodata], dtype)
    result = pl.apply(image, {"linear": {"offset": offset}}, nodata=nodata, device=device)
    assert result.tolist() == [expected, nodata]
    assert pl.apply(result, "maximum:size=3", nodata=nodata, device=device)[0] == expected


def test_a_mark_that_the_result_cannot_have_is_replaced_and_declared(device, tmp_path):
    image = pl.open(np.array([0, 5, 50, np.nan], "float32"), nodata=0)
    report = image.threshold(10).save(tmp_path / "a.zarr", device=device)
    assert (load(tmp_path / "a.zarr").tolist(), report.nodata) == ([255, 0, 1, 255], 255)
    assert pl.open(tmp_path / "a.zarr").maximum(3).compute().tolist() == [255, 1, 1, 255]
    image = pl.open(np.array([-9999, 500, 7], "int16"), nodata=-9999)
    report = image.save(tmp_path / "b.zarr", dtype="uint8", device=device)
    assert (load(tmp_path / "b.zarr").tolist(), report.clipped) == ([255, 254, 7], 1)
    assert "In the result they are 255" in str(image.plan(dtype="uint8"))


def test_an_undefined_result_is_counted_and_becomes_nodata(device, out):
    image = pl.open(np.array([np.inf, -np.inf, 1, 1, 9, 1], "float32"), nodata=9).uniform(2)
    report = image.save(out, dtype="int8", device=device)
    assert (load(out).tolist(), report.nans, report.clipped) == ([127, 9, -128, 1, 9, 1], 1, 2)


def test_masked_arrays_keep_their_mask(device):
    (image, valid), steps = holed((20, 30), "uint8", 0), [{"gaussian": {"sigma": 1}}]
    masked = np.ma.MaskedArray(np.where(valid, image, 200).astype("uint8"), ~valid)
    result = pl.apply(masked, steps, device=device)
    assert_right(result.data, image, steps, "yx", valid)
    lazy = pl.apply(da.from_array(masked, chunks=8, asarray=False), steps, device=device)
    for other in (
        result,
        lazy.compute(),
        pl.open(masked).gaussian(1).compute(device=device, tile=7),
    ):
        np.testing.assert_array_equal(other.mask, ~valid)
        assert_same_bits(other.data, result.data)


def test_a_function_sees_holes_as_nan(device):
    def neighbour(block):
        result = block.copy()
        result[1:] += block[:-1] != block[:-1]
        return result

    image = pl.open(np.array([5, 0, 5, 5], "uint8"), nodata=0).map(neighbour, 1, check=device)
    assert image.compute(device=device).tolist() == [5, 0, 6, 5]


@pytest.mark.parametrize("version", [2, 3])
def test_a_fill_value_is_nodata_only_where_xarray_says_so(version, tmp_path):
    xr = pytest.importorskip("xarray")
    values = np.array([3, 9, 5, 5], "int16")
    plain = store(tmp_path / "plain.zarr", values, fill_value=9, zarr_format=version)
    assert pl.open(plain).maximum(3).compute().tolist() == [9, 9, 9, 5]
    encoding = {"v": {"_FillValue": 9}}
    xr.Dataset({"v": ("x", values)}).to_zarr(
        tmp_path / "x.zarr", zarr_format=version, encoding=encoding, consolidated=False
    )
    assert pl.open(tmp_path / "x.zarr").maximum(3).compute().tolist() == [3, 9, 5, 5]
    assert pl.open(tmp_path / "x.zarr", nodata="none").maximum(3).compute().tolist() == [9, 9, 9, 5]
    for decoded in (True, False):
        array = xr.open_zarr(tmp_path / "x.zarr", mask_and_scale=decoded, consolidated=False).v
        np.testing.assert_array_equal(pl.apply(array, "maximum:size=3"), array)


def test_regions_with_no_files_are_holes_at_no_cost(device, tmp_path, out):
    stated = {"shape": (64, 64), "chunks": (8, 8), "dtype": "uint8", "fill_value": 7}
    zarr.create_array(tmp_path / "in.zarr", **stated)[:4, :4] = 100
    pl.open(tmp_path / "in.zarr", nodata=7).gaussian(1).save(out, tile=16, device=device)
    assert_same_bits(load(out), load(tmp_path / "in.zarr"))
    assert [path.name for path in out.glob("c/*/*")] == ["0"]
