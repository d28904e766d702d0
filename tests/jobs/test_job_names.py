"""The inputs that a job file's globs find, and the names of their outputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from generate import load

from pipeline.jobs.job_files import read_job_file

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def job_file(inputs, output="out/{name}.zarr"):
    job = {"version": 1, "input": inputs, "output": output, "steps": ["median:size=3"]}
    Path("job.yaml").write_text(json.dumps(job | {"cluster": "none"}))
    return Path("job.yaml")


@pytest.mark.parametrize(
    ("files", "inputs", "names"),
    [
        ("a.nii.gz b.map.gz c.NII d.companion.ome e.ome.zarr.zip", "*.*[zIep]", "a b c d e"),
        ("a.czi.tif b.rec.tif c.h5.zarr d.tif.zarr", "?.*", "a.czi b.rec c.h5 d"),
        ("a.h5 b.h5", "*.h5/scan/raw", "a b"),
        ("a.h5", "*.h5/raw", "a"),
        ("a.h5 b.h5", "a.h5/raw b.h5/raw", "a b"),
        ("a.h5 b.h5", "*.h5/raw *.h5/mask", "a-raw b-raw a-mask b-mask"),
        ("a.tif", "a.tif/0 a.tif/1", "0 1"),
        ("a.n5/raw/s0 b.n5/raw/s0", "*.n5/raw", "a b"),
        ("a.zarr/nir/0 a.zarr/red/0", "a.zarr/*", "nir red"),
    ],
)
def test_names(files, inputs, names):
    for file in map(Path, files.split()):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("pixels")
    jobs = read_job_file(job_file(inputs.split()), {})
    assert [job.output.name.removesuffix(".zarr") for job in jobs] == names.split()


def test_a_batch_reads_one_dataset_of_each_file(cli):
    h5py = pytest.importorskip("h5py")
    for value in (1, 2):
        with h5py.File(f"scan{value}.h5", "w") as file:
            file["g/raw"], file["g/mask"] = np.full((8, 9), value), np.zeros((8, 9))
    assert cli("batch", str(job_file("*.h5/g/raw")))[0] == 0
    assert [np.unique(load(f"out/scan{n}.zarr")).tolist() for n in (1, 2)] == [[1], [2]]


def test_a_glob_that_goes_on_inside_files_leaves_out_the_outputs(cli):
    tifffile.imwrite("a.tif", np.ones((8, 9), "uint8"))
    assert cli("batch", str(job := job_file("*.tif/0", "{name}-clean.tif")))[0] == 0
    assert [each.output.name for each in read_job_file(job, {})] == ["a-clean.tif"]
