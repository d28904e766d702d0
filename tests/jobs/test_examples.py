"""The job files in configs/, and their schema."""

import json
import shutil

import numpy as np
import pytest
import yaml
from generate import load
from paths import ROOT
from reference import assert_right
from scipy import ndimage

import pipeline as pl
from pipeline.jobs.options import OPTIONS

CONFIGS = ROOT / "configs"
SCHEMA = json.loads((CONFIGS / "job.schema.json").read_text(encoding="utf-8"))


@pytest.fixture
def batch(cli, device):
    shutil.copytree(CONFIGS, "configs", ignore=shutil.ignore_patterns("out"))

    def run(name):
        assert cli("batch", f"configs/{name}.yaml", "--device", device, "--cluster", "none")[0] == 0

    return run


def test_classic(batch):
    batch("classic")
    image = load("configs/test-card.zarr")
    assert (image.dtype, image.shape[2]) == ("uint8", 3)
    padded = np.pad(image.astype(int), ((2, 2), (2, 2), (0, 0)))
    height, width, _ = image.shape
    total = sum(
        (3 - max(abs(y - 2), abs(x - 2))) * padded[y : y + height, x : x + width]
        for y, x in np.ndindex(5, 5)
    )
    np.testing.assert_array_equal(
        load("configs/out/test-card-classic.zarr"), np.rint(255 - total / 35)
    )


def test_edges(batch):
    batch("edges")
    given = {"weights": np.outer([3, 10, 3], [-1, 0, 1]), "channels": [0, 1], "mode": "nearest"}
    result = load("configs/out/test-card-edges.zarr")
    assert_right(result, load("configs/test-card.zarr"), [{"correlate": given}], "yxc")


@pytest.mark.slow
def test_volumes(batch, cli):
    cli("demo", "--cluster", "none")
    batch("volumes")
    steps = [
        {"median": {"size": 3, "along": "yx"}},
        {"gaussian": {"sigma": [0.75, 1.5, 1.5]}},
        {"subtract_background": {"sigma": [8, 16, 16]}},
    ]
    result = load("configs/out/demo-noisy-clean.zarr")
    assert_right(result, load("demo/demo-noisy.zarr"), steps, "zyx")
    assert cli("verify", "configs/out/demo-smooth-clean.zarr", "--samples", 3)[0] == 0


def test_diffusion(batch):
    batch("diffusion")
    image = expected = load("configs/test-card.zarr").astype(float)
    weights = np.array([[0, 0.2, 0], [0.2, 0.2, 0.2], [0, 0.2, 0]])[..., None]
    while abs((after := ndimage.correlate(expected, weights)) - expected).max() > 0.5:
        expected = after
    assert (
        abs(load("configs/out/test-card-diffused.zarr") - after).max()
        <= 0.51
        < abs(image - after).max()
    )


def test_the_schema_is_fresh(cli):
    assert json.loads(cli("schema")[1]) == SCHEMA
    assert SCHEMA["properties"].keys() >= OPTIONS.keys()


@pytest.mark.parametrize(
    "step",
    [
        "frangi: {sigmas: [1, 2], mode: {x: wrap}}",
        "sato: {sigmas: [{y: 1um, x: 2}, 3]}",
        "gaussian: {sigma: 1, radius: 3, mode: [wrap, nearest]}",
        "threshold_local: {size: 5, method: mean, mode: {y: mirror}}",
        "opening: {radius: 1um, origin: [0, 1]}",
        "deconvolve: {psf: {sigma: 2}}",
        "deconvolve: {psf: {Dapi: {fwhm: [1um, 2um]}, GFP: [[1, 2, 1]]}}",
        "deconvolve: {psf: {values: [[1, 2, 1]], axes: yx, spacing: {x: 1um}, names: [a]}}",
    ],
)
def test_a_step_that_is_read_can_be_written_and_suits_the_schema(step, tmp_path):
    jsonschema = pytest.importorskip("jsonschema")
    first, second = tmp_path / "first.yaml", tmp_path / "second.yaml"
    first.write_text(f"version: 1\ninput: in.ome.tif\noutput: out.zarr\nsteps:\n  - {step}\n")
    plane = pl.open(np.ones((9, 9), "float32"), spacing="0.5um")
    pl.stack([plane] * 2, labels=["Dapi", "GFP"]).save(tmp_path / "in.ome.tif")
    pl.read_job(first).write_job(second, input=tmp_path / "in.ome.tif", output="out.zarr")
    assert pl.read_job(second).steps == pl.read_job(first).steps
    for path in (first, second):
        jsonschema.validate(yaml.safe_load(path.read_text()), SCHEMA)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_has_a_test_and_suits_the_schema(path):
    jsonschema = pytest.importorskip("jsonschema")
    assert f"test_{path.stem}" in globals()
    job = yaml.safe_load(path.read_text(encoding="utf-8"))
    jsonschema.validate(job, SCHEMA)
    for fault in ({"ouput": "a"}, {"steps": [{"gaussian": {}}]}, {"steps": ["blur"]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(job | fault, SCHEMA)
