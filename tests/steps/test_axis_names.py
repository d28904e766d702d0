"""Wherever an axis is named, its dimension's name and the usual words do as well as its letter."""

import json
from pathlib import Path

import generate
import numpy as np
import pytest
import scipy.ndimage as ndi
from generate import load, store
from paths import ROOT

import pipeline as pl
from pipeline.core.metadata import Metadata
from pipeline.formats import Source
from pipeline.graph import opened

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

CUBE = generate.image((5, 4, 12, 14), "float32")
NAMES = "time", "Wave length", "lat", "lon"


@pytest.fixture
def cube(in_an_empty_folder):
    image = pl.open(store("in.zarr", CUBE, dimension_names=NAMES))
    assert image.axes == "tayx"
    return image


@pytest.mark.parametrize(
    ("along", "axes"),
    [
        ("time", (0,)),
        ("wave length", (1,)),
        ("LAT", (2,)),
        ("longitude", (3,)),
        ("lat, lon", (2, 3)),
        ("time,yx", (0, 2, 3)),
        (["Wave length", "x"], (1, 3)),
        ("tx", (0, 3)),
    ],
)
def test_along(cube, along, axes):
    found = cube.maximum(size=3, along=along).compute()
    np.testing.assert_array_equal(found, ndi.maximum_filter(CUBE, 3, axes=axes))


@pytest.mark.parametrize(
    ("named", "lettered"),
    [
        (
            "gaussian:sigma={lat: 2, lon: 1},order={lon: 1}",
            "gaussian:sigma={y: 2, x: 1},order={x: 1}",
        ),
        ("uniform:along=time,lon,size={time: 3}", "uniform:along=tx,size={t: 3}"),
        ("uniform:along=[time,lat],size=[3,5]", "uniform:along=ty,size=[3,5]"),
        ("sobel:axis=lat", "sobel:axis=y"),
        ("iterate:steps=[uniform:along=time],n=2", "iterate:steps=[uniform:along=t],n=2"),
    ],
)
def test_a_job_with_names_is_the_job_with_letters(cube, named, lettered):
    cube.apply(lettered).save("out.zarr")
    assert cube.apply(named).save("out.zarr", resume=True).resumed == 1


def test_a_function_and_its_halo(cube):
    def rise(block):
        return np.diff(block, axis=0, prepend=block[:1])

    image = cube.map(rise, halo={"time": 1}, along="time", check=True)
    np.testing.assert_array_equal(image.compute(tile=2), rise(CUBE))


def test_spacing(cube):
    for spacing in ({"lat": "2m", "Lon": "1m"}, "lat=2m,lon=1m"):
        image = pl.open("in.zarr", spacing=spacing).gaussian(sigma="2m")
        assert image.plan(device="cpu").halo == (0, 0, 4, 8)
    with pytest.raises(ValueError, match="spacing names 'depth'"):
        pl.open("in.zarr", spacing={"depth": "2m"})


def test_a_refusal_says_why_a_pixel_has_no_size():
    metadata = Metadata(why_no_spacing="The map's scale varies too much.")
    image = pl.Image(opened(Source(CUBE[0, 0], metadata=metadata)))
    with pytest.raises(ValueError, match=r"varies too much\. .*--spacing .* in pixels"):
        image.gaussian(sigma="100m")


def test_a_slice_keeps_the_names_of_its_axes(cube):
    part = cube[1].maximum(size=[3, 5], along=["wave length", "lon"])
    np.testing.assert_array_equal(part.compute(), ndi.maximum_filter(CUBE[1], (3, 1, 5)))
    np.testing.assert_array_equal(cube.apply(part.steps).compute()[1], part.compute())
    with pytest.raises(ValueError, match="along names 'time'"):
        cube[1].maximum(size=3, along="time")


def test_a_job_file_keeps_the_name_for_inputs_that_give_it_another_letter(cli):
    jsonschema, yaml = pytest.importorskip("jsonschema"), pytest.importorskip("yaml")
    store("a.zarr", CUBE, dimension_names=["angle", "phase", "y", "x"])
    store("b.zarr", CUBE, dimension_names=["phase", "angle", "y", "x"])
    image = pl.open("a.zarr", spacing={"row": "1m"}).maximum(size={"phase": 3}, along="phase")
    image.write_job("job.yaml", input="?.zarr", output="out/{name}.zarr", cluster="none")
    schema = json.loads((ROOT / "configs/job.schema.json").read_text())
    jsonschema.validate(yaml.safe_load(Path("job.yaml").read_text()), schema)
    assert cli("batch", "job.yaml")[0] == 0
    for name, axis in (("a", 1), ("b", 0)):
        expected = ndi.maximum_filter1d(CUBE, 3, axis)
        np.testing.assert_array_equal(load(f"out/{name}.zarr"), expected)


def test_positions(cube, cli):
    named = cube.preview(time=3, lat=slice(2, 6), **{"wave length": 1})
    assert named.region == cube.preview(t=3, y=slice(2, 6), a=1).region
    with pytest.raises(TypeError, match=r"names 'tine', .* t is time"):
        cube.preview(tine=3)
    assert (
        "t 3, a 0, y 2:6" in cli("preview", "in.zarr", "--at", "time=3,lat=2:6", "-o", "p.png")[1]
    )
    pytest.importorskip("ipywidgets")
    explorer = pl.open(CUBE, axes="tcyx").uniform().explore(time=3, band=2)
    explorer._position_sliders["t"].value = 1
    assert explorer.preview.region[:2] == (1, slice(2, 3))


@pytest.mark.parametrize(
    ("step", "says"),
    [
        ("uniform:along=tmie", "uniform: along names 'tmie', .* t is time, a is Wave length"),
        ("uniform:along=depth", "along names 'depth', but the axes are 'tayx'"),
        ("uniform:along=height", "along names 'height'"),  # which may be y, or the vertical
        ("uniform:along=lat,y", "names the axis y twice"),
        ("uniform:along=yy", "names the axis y twice"),
        ("uniform:along=[]", "letters or names of axes"),
        ({"uniform": {"along": 1}}, "letters or names of axes"),
        ("uniform:size={lat: 3, y: 5}", "size names the axis y twice"),
        ("uniform:size={yx: 3}", "size names 'yx'"),
        ("uniform:size={time: 3}", "Choose others with along"),
        ("sobel:axis=yx", "axis names 'yx'"),
    ],
)
def test_what_names_no_axis_is_refused(cube, step, says):
    with pytest.raises(ValueError, match=says):
        cube.apply(step)


def test_a_word_that_also_spells_letters_of_the_image_is_refused():
    image = pl.open(CUBE, axes="time")
    with pytest.raises(ValueError, match=r"could be the axis t or 4 letters. Write t or t,i,m,e"):
        image.uniform(along="time")
    assert image.uniform(along="t,i,m,e").plan(device="cpu").halo == (1, 1, 1, 1)
    assert image.uniform(along=["time"]).plan(device="cpu").halo == (1, 0, 0, 0)


def test_a_name_stays_with_its_dimension_and_a_letter_with_the_users_axes():
    store("in.zarr", CUBE, dimension_names=["time", "z", "y", "x"])
    image = pl.open("in.zarr", axes="zcyx")
    for along in ("time", "z"):
        assert image.uniform(along=along).plan(device="cpu").halo == (1, 0, 0, 0)
    with pytest.raises(ValueError, match="along names 'z'"):
        pl.open("in.zarr", axes="tcyx").uniform(along="z")


def test_dimensions_of_one_name_need_a_letter():
    image = pl.open(store("in.zarr", CUBE, dimension_names=["mode", "mode", "y", "x"]))
    with pytest.raises(ValueError, match=r"several dimensions .* a or b"):
        image.uniform(along="mode")
