"""Checks that every input format has to pass."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import zarr
from generate import stopped

import pipeline as pl
from pipeline.formats import open_source


def assert_reads(path, expected, **options):
    """Read the whole image and seeded boxes of it, into views that are not contiguous."""
    reader = open_source(path, **options).reader
    assert (reader.shape, reader.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    random = np.random.default_rng(0)
    boxes = [[(0, length) for length in expected.shape]]
    boxes += [
        [sorted(random.choice(n + 1, 2, replace=False)) for n in expected.shape] for _ in "12345"
    ]
    for box in boxes:
        wanted = expected[tuple(slice(*span) for span in box)]
        out = np.ones((*wanted.shape, 2), reader.dtype)[..., 0]
        reader.read(tuple(range(*map(int, span)) for span in box), out)
        np.testing.assert_array_equal(out, wanted)


def info(cli, path):
    status, printed, errors = cli("info", path, "--json")
    assert status == 0, errors
    return json.loads(printed)


def transforms(output):
    """The scale and the translation of an OME-Zarr's first level."""
    (pyramid,) = zarr.open_group(output, mode="r").attrs["ome"]["multiscales"]
    found = pyramid["datasets"][0]["coordinateTransformations"]
    return found[0]["scale"], found[1]["translation"] if found[1:] else None


def assert_jobs_work(cli, path, pixels):
    """Stop, resume, verify and repeat a job on an input of several tiles of 8 pixels."""
    image = pl.open(path).median(3)
    expected = pl.open(pixels, axes=image.axes).median(3).compute(device="cpu")
    options = {"device": "cpu", "tile": 8, "chunks": 8}
    stopped(image, "out.zarr", 0.5, **options)
    assert pl.open(path).median(3).save("out.zarr", resume=True, **options).resumed
    np.testing.assert_array_equal(zarr.open_array("out.zarr"), expected)
    status, *said = cli("verify", "out.zarr")
    assert status == 0, said
    image.write_job("job.yaml", output="again.zarr", device="cpu")
    status, *said = cli("batch", "job.yaml")
    assert status == 0, said
    np.testing.assert_array_equal(zarr.open_array("again.zarr"), expected)


def assert_cut_short_is_refused(file, path=None):
    whole = Path(file).read_bytes()
    for length in (len(whole) - 1, len(whole) * 2 // 3):
        Path(file).write_bytes(whole[:length])
        with pytest.raises(pl.PipelineError, match=f"{Path(file).name}.*cut short"):
            pl.open(path or file).compute(device="cpu")


def assert_names_its_extra(monkeypatch, path, module, extra):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == module else find(name, *rest),
    )
    with pytest.raises(ImportError, match=rf"{module}.*pip install 'halo-pipeline\[{extra}\]'"):
        pl.open(path)
