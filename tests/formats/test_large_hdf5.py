"""An HDF5 or Imaris file of four times the memory limit, converted in a process of its own."""

import json
import os
import signal
import sys

import generate
import numpy as np
import pytest
import zarr
from processes import python

import pipeline as pl

h5py = pytest.importorskip("h5py")
pytest.importorskip("hdf5plugin")
imaris_files = pytest.importorskip("imaris_files")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc"),
]

SHAPE, MEMORY = (256, 750, 800), 75_000_000
SLAB = generate.image((32, *SHAPE[1:]), "uint8").astype("uint16") % 4
GZIP = {"compression": 1, "shuffle": True}
LAYOUTS = {
    "in.h5": GZIP | {"chunks": (32, 128, 128)},
    "contiguous.h5": {},
    "in.ims": GZIP | {"chunks": (16, 128, 256)},
}
MEASURED = """
import json, sys, pipeline as pl
from peaks import peak_of

source, output, options = *sys.argv[1:3], json.loads(sys.argv[3])
pl.open(source)[..., :2, :300, :300].save(output, device="cpu")  # to import and compile
peak, error = peak_of(lambda: pl.open(source).save(output, overwrite=True, **options))
print(error or peak)
"""
KILLED = """
import json, os, signal, sys, pipeline as pl

def progress(done, total):
    if done >= total / 2:
        os.kill(os.getpid(), signal.SIGKILL)

pl.open(sys.argv[1]).save(sys.argv[2], progress=progress, **json.loads(sys.argv[3]))
"""


@pytest.fixture(scope="module", params=LAYOUTS)
def source(request, tmp_path_factory):
    path, options = tmp_path_factory.mktemp("large") / request.param, LAYOUTS[request.param]
    with h5py.File(path, "w") as file:
        if path.suffix == ".ims":
            imaris_files.describe(file, SHAPE)
            dataset = imaris_files.volume(file, (0, 0, 0), SHAPE, "uint16", **options)
        else:
            dataset = file.create_dataset("raw", SHAPE, "uint16", **options)
        for z in range(0, SHAPE[0], len(SLAB)):
            dataset[z : z + len(SLAB), : SHAPE[1], : SHAPE[2]] = SLAB + z
    assert 2 * np.prod(SHAPE) >= 4 * MEMORY
    yield path
    path.unlink()


def options_for(source):
    """A contiguous input gets the default chunks, whose pyramid needs more than this limit."""
    chunks = None if "chunks" in LAYOUTS[source.name] else (32, 128, 256)
    return {"device": "cpu", "memory": MEMORY, "chunks": chunks}


def assert_converted(output):
    array = zarr.open_array(output / "0")
    for z in range(0, SHAPE[0], len(SLAB)):
        assert (array[..., z : z + len(SLAB), :, :] == SLAB + z).all()


def test_it_converts_within_the_limit(source, tmp_path):
    output, paths = tmp_path / "out.ome.zarr", os.pathsep.join(sys.path)
    result = python(
        "-c", MEASURED, source, output, json.dumps(options_for(source)), PYTHONPATH=paths
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) <= MEMORY
    assert_converted(output)


def test_it_resumes_after_a_kill(source, tmp_path):
    output = tmp_path / "out.ome.zarr"
    killed = python("-c", KILLED, source, output, json.dumps(options_for(source)))
    assert killed.returncode == -signal.SIGKILL
    report = pl.open(source).save(output, resume=True, **options_for(source))
    assert 0 < report.resumed < 1
    assert_converted(output)
