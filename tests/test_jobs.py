"""Job files and weights files."""

import json
import shutil
from pathlib import Path

import generate
import numpy as np
import pytest
from conftest import ROOT
from generate import load, snapshot, store
from reference import assert_right

import pipeline as pl

IMAGE = generate.image((12, 15), "uint8")
JOB = """version: 1
input: raw/*.zarr
output: clean/{name}.zarr
cluster: none
steps:
  - correlate: {weights: kernel.csv}
  - linear:scale=1e-1
"""
STEPS = [{"correlate": {"weights": [[1, 2], [3, 4]]}}, {"linear": {"scale": 0.1}}]


@pytest.fixture
def job(tmp_path):
    folder = tmp_path / "my [run] é"
    store(folder / "raw/a.zarr", IMAGE)
    store(folder / "raw/b c.zarr", IMAGE.T)
    (folder / "kernel.csv").write_text("1,2\n3,4\n")
    (folder / "job.yaml").write_text(JOB)
    return folder / "job.yaml"


def test_the_classic_example(cli, device):
    shutil.copytree(ROOT / "configs", "configs", ignore=shutil.ignore_patterns("out"))
    assert cli("batch", "configs/classic.yaml", "--device", device, "--cluster", "none")[0] == 0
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_batch_finds_its_files_beside_the_job(cli, job, encoding):
    job.write_bytes(JOB.replace("\n", "\r\n").encode(encoding))
    status, out, _ = cli("batch", job)
    assert status == 0 and "2 images: 2 done." in out
    assert_right(load(job.parent / "clean/a.zarr"), IMAGE, STEPS, "yx")
    assert_right(load(job.parent / "clean/b c.zarr"), IMAGE.T, STEPS, "yx")


def test_a_bad_image_is_reported_and_the_rest_go_on(cli, job):
    (job.parent / "raw/a.zarr/c/0/0").write_bytes(b"damaged")
    store(job.parent / "raw/aa.zarr", IMAGE.astype("complex64"))
    status, out, error = cli("batch", job, "--report", "r.json")
    assert status == 1 and "3 images: 2 failed, 1 done." in out and len(error.splitlines()) == 3
    assert [path.name for path in (job.parent / "clean").iterdir()] == ["b c.zarr"]
    images = json.loads(Path("r.json").read_text())["images"]
    assert ["error" in image for image in images] == [True, True, False]


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("version: 1", "version: 2", "only 1"),
        ("version: 1\n", "", "version is missing"),
        ("output:", "ouput:", "Did you mean 'output'"),
        ("cluster: none", "cluster: none\nCluster: local", "line 5: 'Cluster' is given twice"),
        ("cluster: none", "dtype: [uint8]", "dtype must be text"),
        ("cluster: none", "overwrite: perhaps", "true or false"),
        ("cluster: none", "nodata: 0", "not supported yet"),
        ("correlate", "corelate", "Did you mean 'correlate'"),
        ("1e-1", "much", "must be a number"),
        ("kernel.csv}", "kernel.csv", "line 6"),
        ("kernel.csv", "absent.csv", "does not exist"),
        ("raw/*", "absent/*", "Nothing matches"),
        ("{name}", "same", "both be written"),
        ("{name}", "{stem}", "no other braces"),
        ("clean/{name}.zarr", "raw/{name}.zarr\noverwrite: true", "is the input"),
        ("clean/{name}", "raw/b c.zarr/{name}", "inside the input"),
        ("raw/*.zarr", "!!python/object/apply:os.mkdir [made]", "is not allowed"),
        (JOB, "- 1", "YAML mapping"),
    ],
)
def test_a_fault_in_the_job_is_refused_before_any_work(cli, job, tmp_path, old, new, says):
    job.write_text(JOB.replace(old, new))
    before = snapshot(tmp_path)
    status, _, error = cli("batch", job)
    assert status == 2 and says in error and error.count("\n") == 1
    assert snapshot(tmp_path) == before


def weights_in(path):
    """What `convolve` makes of a single point is its weights."""
    point = np.zeros((2, 3))
    point[1, 1] = 1
    return pl.open(point).convolve(path, mode="constant").compute().tolist()


@pytest.mark.parametrize(
    "content",
    [
        b"1,-2.5,0.001\n4,5,6",
        b"1, -2.5, 1e-3,\r\n\r\n4, 5, 6,\r\n,,,\r\n",
        b"\xef\xbb\xbf1;-2,5;0,001\n4;5;6\n",
        b"# my kernel\n 1  -2.5 1E-3\n 4   5   6 # last\n",
        b'Kernel 2 of my set\n"1","-2.5","0.001"\n"4","5","6"\n',
        "a\tb\tc\n1\t\N{MINUS SIGN}2.5\t.001\n4\t5\t6\n".encode("utf-16"),
    ],
)
def test_weights_files_as_people_save_them(content, tmp_path):
    (tmp_path / "K.CSV").write_bytes(content)
    assert weights_in(tmp_path / "K.CSV") == [[1, -2.5, 0.001], [4, 5, 6]]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("1,2,3\n4,5\n", "line 2 has 2 values"),
        ("1,,3\n4,5,6\n", "line 1 has an empty cell"),
        ("l,2,3\n4,5,6\n", "line 1: 'l' is not a number"),
        ("1/9 1/9 1/9\n4 5 6\n", "'1/9' is not a number"),
        ("0,5 0,5\n1,5 2,5\n", "could be decimal"),
        ("1,000;2\n3;4\n", "thousands"),
        ("#DIV/0!,2,3\n4,5,6\n", "'#DIV/0!' is not a number"),
        ("title only\n", "no row of numbers"),
    ],
)
def test_a_weights_file_that_could_be_misread_is_refused(content, says, tmp_path):
    (tmp_path / "k.txt").write_text(content)
    with pytest.raises(ValueError, match=says):
        weights_in(tmp_path / "k.txt")


def test_npy_weights_are_never_unpickled(tmp_path):
    np.save(tmp_path / "k.npy", np.arange(6).reshape(2, 3))
    assert weights_in(tmp_path / "k.npy") == [[0, 1, 2], [3, 4, 5]]
    np.save(tmp_path / "k.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(ValueError, match="Cannot read the kernel"):
        weights_in(tmp_path / "k.npy")
