"""The Python interface: kinds of array, axes, laziness, errors and docstrings."""

import doctest
import functools
import inspect
import pickle
import re
import subprocess
import sys
import tempfile

import dask.array as da
import generate
import numpy as np
import pytest
import zarr
from reference import assert_right, assert_same_bits

import pipeline as pl
from pipeline.steps import catalogue

BLUR = [{"gaussian": {"sigma": 1}}]


def count_overlaps(lazy):
    return sum(name.startswith("overlap-") for name in lazy.dask.layers)


def test_a_dask_array_stays_lazy_and_keeps_its_blocks(device):
    calls = []
    image = generate.image((30, 40))
    source = da.from_array(image, ((10, 20), (7, 13, 20)))
    source = source.map_blocks(lambda block: calls.append(1) or block, meta=source._meta)
    result = pl.apply(source, BLUR, device=device)
    assert (calls, result.chunks, type(result._meta)) == ([], source.chunks, np.ndarray)
    assert_right(result.compute(), image, BLUR, "yx")
    assert_same_bits(result[12:20, 5:30].compute(), result.compute()[12:20, 5:30])


def test_blocks_thinner_than_the_halo_are_merged():
    image = generate.image((20,))
    result = pl.apply(da.from_array(image, ((1, 0, 2, 6, 1, 8, 2),)), BLUR)
    assert result.chunks == ((9, 11),)
    assert_right(result.compute(), image, BLUR, "x")


def test_a_chain_of_steps_needs_only_one_map_overlap():
    image = pl.open(generate.image((60, 60)))
    chain = image.gaussian(1).linear(2).uniform(5, mode="constant").gaussian(1, mode="mirror")
    assert chain.plan().halo == (10, 10)
    assert count_overlaps(chain.to_dask(tile=20)) == 1
    assert count_overlaps(image.gaussian(1, mode="wrap").uniform(3).to_dask(tile=20)) == 1


def test_dask_blocks_that_do_not_match_their_chunks_are_an_error():
    mismatched = da.ones(20, chunks=10).map_blocks(lambda block: block[:7], dtype=float)
    with pytest.raises(pl.PipelineError, match="do not match"):
        pl.apply(mismatched, BLUR).compute()


def test_an_xarray_comes_back_as_one():
    xr = pytest.importorskip("xarray")
    image = generate.image((2, 9, 11))
    array = xr.DataArray(image, {"time": [5, 6]}, ("time", "lat", "lon"), attrs={"units": "K"})
    array.encoding = {"dtype": "uint8"}
    for given in (array, array.chunk(lat=5)):
        result = pl.apply(given, BLUR)
        assert (result.dims, result.attrs, list(result.time)) == (array.dims, array.attrs, [5, 6])
        assert result.encoding == {}
        assert (result.chunks is None) == (given.chunks is None)
        assert_right(result.values, image, BLUR, "tyx")


def test_a_step_makes_a_new_image_and_runs_nothing():
    image = pl.open(da.zeros((10**6, 10**6), dtype="uint16", chunks=10**4))
    edges = image.gaussian(2, order=1)
    assert (image.dtype, edges.dtype, edges.shape, edges.axes) == ("u2", "f4", image.shape, "yx")
    assert pickle.loads(pickle.dumps(pl.open(np.ones(3)).uniform(3))).compute().shape == (3,)


def test_weights_are_copied():
    weights = np.array([0.0, 1, 0])
    image = pl.open(np.arange(4.0)).correlate(weights)
    weights[:] = 5
    assert image.compute().tolist() == [0, 1, 2, 3]


def test_weights_that_change_between_calls_are_seen(tmp_path):
    weights, path, image = np.zeros(3), tmp_path / "k.npy", np.arange(3.0)
    for index, right in enumerate(([0, 0, 1], [0, 1, 2], [1, 2, 2])):
        weights[:] = np.eye(3)[index]
        np.save(path, weights)
        for given in (weights, path):
            assert pl.apply(image, {"correlate": {"weights": given}}).tolist() == right


def test_methods_show_their_parameters_and_help():
    parameters = list(inspect.signature(pl.open(np.ones(3)).gaussian).parameters)
    assert parameters == [
        "sigma",
        "order",
        "truncate",
        "radius",
        "along",
        "mode",
        "cval",
        "channels",
    ]
    assert "standard deviation" in pl.Image.gaussian.__doc__


def public_api():
    """Yield the name and the object of each public function, class, method and property.

    The steps have tests of their own. The properties of `Plan` share the example of their class.
    """
    for name in pl.__all__:
        if callable(item := getattr(pl, name)):
            yield name, item
        for key, member in vars(item).items() if inspect.isclass(item) else ():
            is_public = key == "__getitem__" or not key.startswith("_")
            is_property = isinstance(member, property | functools.cached_property)
            needs_example = inspect.isfunction(member) or (is_property and item is not pl.Plan)
            if is_public and needs_example and key not in catalogue():
                yield f"{name}.{key}", member


@pytest.mark.parametrize(("name", "item"), [pytest.param(*p, id=p[0]) for p in public_api()])
def test_a_public_name_has_an_example_that_runs_and_leaves_no_file(
    name, item, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    doc = inspect.cleandoc(item.__doc__ or "")
    assert re.search(r"(?m)^Examples\n-+\n>>> ", doc), f"{name} has no example."
    test, failures = doctest.DocTestParser().get_doctest(doc, {}, name, None, 0), []
    doctest.DocTestRunner(verbose=False).run(test, out=failures.append)
    assert not failures, "".join(failures)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((5,), "x"), ((5, 3), "yx"), ((5, 6, 7), "zyx"), ((5, 6, 3), "yxc"), ((5, 6, 4), "yxc")],
)
def test_axes_of_a_bare_array(shape, axes):
    image = pl.open(np.zeros(shape))
    assert image.axes == axes
    assert ("colour" in str(image.plan())) == (axes == "yxc")


def test_an_unknown_dimension_is_not_filtered_and_the_plan_says_so():
    xr = pytest.importorskip("xarray")
    image = pl.open(xr.DataArray(np.zeros((5, 6, 7)), dims=("wavelength", "y", "x"))).uniform(3)
    assert image.plan().halo == (0, 1, 1)
    assert "'wavelength'" in str(image.plan())


@pytest.mark.parametrize(
    ("step", "halo"),
    [
        ("gaussian:sigma=[1,2,3]", (4, 0, 8, 12)),
        ("gaussian:sigma={y: 1, X: 2}", (0, 0, 4, 8)),
        ("gaussian:sigma={y:1,x:2}", (0, 0, 4, 8)),
        ("gaussian:sigma=[1,2],along=yx", (0, 0, 4, 8)),
        ("gaussian:sigma=[1,2,3],along=[z,x]", (4, 0, 0, 12)),
        (" Gaussian: Sigma = 1e0 , truncate=2, MODE=Wrap", (2, 0, 2, 2)),
        ("uniform:size=010,along=c", (0, 5, 0, 0)),
        ("uniform", (1, 0, 1, 1)),
        ("correlate:weights=[[1,2,3],[4,5,6]],along=yx,origin=[0,1]", (0, 0, 1, 2)),
        ({"correlate": {"weights": np.ones((3, 1, 5, 1))}}, (1, 0, 2, 0)),
        ({"linear": None}, (0, 0, 0, 0)),
    ],
)
def test_ways_to_write_a_step(step, halo):
    point = np.zeros((13, 13, 19, 27))
    point[6, 6, 9, 13] = 1
    touched = np.argwhere(pl.apply(point, [step], axes="zcyx")) - (6, 6, 9, 13)
    assert tuple(np.abs(touched).max(axis=0)) == halo


@pytest.mark.parametrize(
    ("step", "says"),
    [
        ("gausian:sigma=2", "Did you mean 'gaussian'"),
        ("gaussian:sigm=2", "Did you mean 'sigma'"),
        ("gaussian", "needs sigma"),
        ("gaussian:2", "need their names"),
        ({"gaussian": 2}, "need their names"),
        ({"gaussian": {}, "uniform": {}}, "one name at a time"),
        ("gaussian:sigma=1,sigma=2", "twice"),
        ("gaussian:sigma=-1", "sigma must be from 0"),
        ("gaussian:sigma=nan", "sigma must be from 0"),
        ("gaussian:sigma=1e12", "sigma must be from 0"),
        ("gaussian:sigma=90000", "the limit is"),
        ("gaussian:sigma=1,5", "written with a point"),
        ("gaussian:sigma=1,2,2", r"in brackets, as in sigma=\[1,2,2\]"),
        ("erosion:size=3", "minimum"),
        ("dilate", "maximum"),
        ({"gaussian": {"sigma": True}}, "must be a number"),
        ("gaussian:sigma=1um", "how large a pixel is"),
        ("gaussian:sigma=[1,2", "Cannot read"),
        ("gaussian:sigma=[1,2,3]", "3 values"),
        ("gaussian:sigma={z: 1}", "names 'z'"),
        ("gaussian:sigma=[1,2],along=xy", "write along=yx"),
        ("gaussian:sigma=1,along=z", "along names 'z'"),
        ("gaussian:sigma=1,mode=reflekt", "Did you mean 'reflect'"),
        ("gaussian:sigma=1,channels=3", "no channel 3"),
        ("gaussian:sigma=1,channels=0,along=c", "both"),
        ("uniform:size=2.5", "whole number"),
        ("uniform:size=0", "from 1"),
        ("median", "either size or footprint"),
        ("median:size=3,footprint=[[1]]", "either size or footprint"),
        ("median:size=9999", "the limit is"),
        ("maximum:footprint=[[0,0]]", "empty"),
        ("percentile:q=101,size=3", "from -100 to 100"),
        ("sobel:axis=c", "filtered axes are 'yx'"),
        ("gaussian_laplace:sigma=[0,1]", "use along"),
        ("bilateral:sigma=1,sigma_range=0", "sigma_range must be"),
        ("clip", "min, max or both"),
        ("clip:min=2,max=1", "is above max"),
        ("linear:scale=inf", "finite"),
        ("linear:mode=wrap", "no parameter 'mode'"),
        ("correlate:weights=[1,2,3]", "along=x"),
        ("correlate:weights=[[1,2],[3]]", "different lengths"),
        ("correlate:weights=[[1,nan]]", "finite"),
        ("correlate:weights=[]", "real numbers"),
        ({"correlate": {"weights": [[1j]]}}, "real numbers"),
        ("correlate:weights=[[1,2,3]],origin=[0,2]", "from -1 to 1 along x"),
    ],
)
def test_a_bad_step_is_refused_with_its_cause(step, says):
    with pytest.raises(ValueError, match=says) as caught:
        pl.apply(np.zeros((8, 8, 3)), [step])
    assert isinstance(caught.value, pl.PipelineError)


ZEROS = np.zeros((8, 8))


@pytest.mark.parametrize(
    ("call", "builtin", "says"),
    [
        (lambda: pl.open("no/such.zarr"), FileNotFoundError, "does not exist"),
        (lambda: pl.open(__file__), ValueError, "not an image"),
        (lambda: pl.open(ZEROS.astype(complex)), TypeError, "complex128"),
        (lambda: pl.open(ZEROS.astype(complex)), TypeError, "complex"),
        (lambda: pl.open(np.array(["a"])), TypeError, "not supported"),
        (lambda: pl.open(np.array(1.0)), ValueError, "at least one axis"),
        (lambda: pl.open([1, 2]), TypeError, "list"),
        (lambda: pl.open(np.zeros((2, 2, 2, 2))), ValueError, "--axes czyx"),
        (lambda: pl.open(ZEROS, axes="zyx"), ValueError, "3 axes"),
        (lambda: pl.open(ZEROS, axes="xx"), ValueError, "distinct"),
        (lambda: pl.open(ZEROS, nodata="n/a"), ValueError, "a number or none"),
        (lambda: pl.open(ZEROS, spacing=1), ValueError, "with its unit"),
        (lambda: pl.open(da.ones(4)[da.ones(4) > 0]), ValueError, "unknown"),
        (lambda: pl.open(ZEROS, axes="tc").uniform(), ValueError, "is space"),
        (lambda: pl.open(ZEROS).gaussian(), TypeError, "needs sigma"),
        (lambda: pl.open(ZEROS).gaussian(1, 2), TypeError, "too many"),
        (lambda: pl.open(ZEROS).compute(device="cuda"), ValueError, "auto, gpu, cpu"),
        (lambda: pl.open(ZEROS).compute(dtype="complex64"), TypeError, "complex64"),
        (lambda: pl.open(ZEROS).compute(tile=(1, 2, 3)), ValueError, "3 lengths"),
        (lambda: pl.open(ZEROS).compute(memory="lots"), ValueError, "8GB"),
        (lambda: pl.open(zarr.zeros((2**26,) * 2)).compute(), MemoryError, "Use save"),
        (lambda: pl.open(ZEROS).save(None), TypeError, "path is needed"),
        (lambda: pl.apply(zarr.zeros(3), []), TypeError, "pl.open"),
        (lambda: pl.apply(ZEROS, "correlate:weights=no.csv"), FileNotFoundError, "no.csv"),
        (lambda: pl.cluster(workers=0), ValueError, "workers"),
    ],
)
def test_errors_are_ours_and_the_matching_builtin(call, builtin, says):
    with pytest.raises(builtin, match=says) as caught:
        call()
    assert isinstance(caught.value, pl.PipelineError)


def test_importing_the_package_loads_nothing_heavy():
    heavy = ("cupy", "dask", "dask_cuda", "distributed", "numba", "zarr")
    code = f"import sys, pipeline.cli; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
