"""Jobs on objects: their passes on clusters and in files, interrupted, and planned at scale."""

import shutil
import subprocess
import sys
import tempfile

import dask.array as da
import numpy as np
import pandas
import pytest
import zarr
from generate import load, seeds, stopped, store
from marks import slow
from measured_jobs import volume
from object_reference import blobs
from paths import ROOT
from planning import on_gpus
from processes import python, until
from random_graphs import random_graph
from scipy import ndimage

import pipeline as pl
from pipeline.execution import stored
from pipeline.plan import stores
from pipeline.storage import Disk

MASK = blobs(np.random.default_rng(0), (24, 48, 60), 2.5, 0.3)
VALUES = (MASK * 100 + np.random.default_rng(1).integers(0, 50, MASK.shape)).astype("uint16")
LABELS = ndimage.label(MASK)[0]
STEPS = ["threshold:value=otsu", "fill_holes", "split:min_distance=3", "remove_small:min_size=9"]
TILE = 12, 16, 20


@pytest.fixture
def source(tmp_path):
    return store(tmp_path / "in.zarr", VALUES, chunks=TILE)


@pytest.fixture(scope="module")
def expected():
    return pl.open(VALUES).apply(STEPS).compute(device="cpu")


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """No image fits in memory, so they all go to this folder."""
    monkeypatch.setattr(stores, "_SHARE_FOR_AN_ARRAY", 2**62)
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path / "temporary"))
    folder.mkdir()
    return folder


def names(folder):
    return sorted(each.name for each in folder.iterdir())


@pytest.mark.parametrize("route", ["overlap", "own-halo"])
def test_a_saved_job_leaves_only_its_labels(source, out, route, expected, device):
    pl.open(source).apply(STEPS).save(out, tile=TILE, route=route, device=device)
    np.testing.assert_array_equal(load(out), expected)
    assert names(out.parent) == ["in.zarr", "out.zarr"]
    assert pl.open(out).measure()["label"].tolist() == np.unique(expected)[1:].tolist()
    with pytest.raises(ValueError, match="labels"):
        pl.open(out).gaussian(1)


def test_a_job_that_saves_nothing_uses_a_temporary_folder(source, temporary, expected, device):
    seen, image = set(), pl.open(source).apply(STEPS)
    watch = {"progress": lambda *_: seen.add(len(list(temporary.glob("*/stored-*"))))}
    table = image.measure(tile=TILE, device=device, **watch)
    assert table["pixels"].tolist() == [n for n in np.bincount(expected.ravel())[1:] if n]
    assert max(seen) == 2 and names(temporary) == []  # Each image goes once the next is complete.
    np.testing.assert_array_equal(image.to_dask(tile=TILE, device=device).compute(), expected)


@pytest.mark.parametrize("share", [0.2, slow(0.35), 0.5, slow(0.6), 0.7, slow(0.85), 0.93])
def test_an_interrupted_job_keeps_its_finished_passes(source, out, share, expected, device):
    image = pl.open(source).apply(STEPS)
    stopped(image, out, share, tile=TILE, device=device)
    report = image.save(out, resume=True, tile=(24, 32, 20), device=device)
    np.testing.assert_array_equal(load(out), expected)
    assert share - 0.3 < report.resumed <= share
    assert names(out.parent) == ["in.zarr", "out.zarr"]


@pytest.mark.parametrize("lost", ["c/0/0/0", "results/c/0"])
def test_a_lost_file_of_a_pass_is_made_again_with_the_tiles_from_it(source, out, work, lost):
    image = pl.open(source).threshold(75).label()
    stopped(image, out, 0.8, tile=TILE)
    (file,) = work.glob(f"stored-*/{lost}")
    file.unlink()
    assert image.save(out, resume=True, tile=TILE).resumed == 0
    np.testing.assert_array_equal(load(out), LABELS)


def test_a_file_that_goes_while_the_job_runs_fails_it(source, out, work):
    def remove(done, total):
        for file in work.glob("stored-*/c/1/2/2") if done > 0.55 * total else ():
            file.unlink()

    with pytest.raises(OSError, match="changed while the job ran"):
        pl.open(source).threshold(75).label().save(out, tile=TILE, progress=remove)
    assert not out.exists()


def test_a_changed_input_is_not_resumed(source, out):
    stopped(pl.open(source).threshold(75).label(), out, 0.7, tile=TILE)
    zarr.open_array(source)[:2] = 200
    with pytest.raises(ValueError, match="Cannot resume"):
        pl.open(source).threshold(75).label().save(out, resume=True)


def test_a_function_runs_once_for_each_pixel_so_it_need_not_repeat_itself(out):
    def noise(block):
        return np.random.default_rng().random(block.shape, "float32")

    image = pl.open(np.zeros((60, 60), "float32")).map(noise, halo=0, check=False)
    image.threshold(0.45).label().save(out, chunks=10, tile=10, device="cpu")
    np.testing.assert_array_equal(load(out), ndimage.label(load(out))[0])


def test_dask_arrays_and_a_deconvolution_as_the_input(source, out):
    lazy = pl.open(da.from_array(MASK, (7, 20, 25))).label()
    np.testing.assert_array_equal(lazy.compute(tile=16), LABELS)
    np.testing.assert_array_equal(pl.apply(da.from_array(MASK, 13), "label").compute(), LABELS)
    sharp = pl.open(source).deconvolve({"sigma": 1}, iterations=4, checkpoint=2)
    sharp.threshold(75).label().save(out, tile=TILE)
    np.testing.assert_array_equal(load(out), ndimage.label(sharp.compute() > 75)[0])


@pytest.mark.parametrize("seed", seeds(40, 8))
def test_any_graph_can_come_first(seed, tmp_path, out):
    image, values = random_graph(rng := np.random.default_rng(seed), tmp_path)
    space = [axis for axis, letter in enumerate(image.axes) if letter in "zyx"] or [0]
    ordered = np.sort(np.nan_to_num(values), axis=None)[values.size // 3 :][: values.size // 3 + 2]
    gap = np.argmax(np.diff(ordered))  # Rounding then cannot decide a pixel.
    threshold, near = ordered[gap : gap + 2].mean() + 1e-9, np.zeros((3,) * values.ndim, bool)
    at = tuple(slice(None) if axis in space else 1 for axis in range(values.ndim))
    near[at] = ndimage.generate_binary_structure(len(space), 1)
    labels = image.threshold(threshold).label(along=[image.axes[axis] for axis in space])
    chunks = [int(rng.integers(n // 3 + 1, n + 1)) for n in values.shape]
    labels.save(out, chunks=chunks, tile=chunks)
    np.testing.assert_array_equal(load(out), ndimage.label(values > threshold, near)[0])


def test_a_saved_job_in_an_object_store(source, bucket, expected):
    image = pl.open(source).apply(STEPS)
    stopped(image, f"{bucket}/out.zarr", 0.6, tile=(24, 32, 40))
    assert image.save(f"{bucket}/out.zarr", resume=True, tile=(24, 32, 40)).resumed > 0.3
    np.testing.assert_array_equal(pl.open(f"{bucket}/out.zarr").compute(), expected)


def test_verify_reads_the_labels_and_says_that_it_recomputes_none(cli, source, out):
    pl.open(source).threshold(75).label().save(out)
    status, said, warned = cli("verify", out)
    assert status == 0 and "depends on the whole image" in said + warned


def test_the_two_commands_of_the_readme_on_a_real_volume(cli, samples, tmp_path):
    shutil.copytree(
        samples / "idr-6001240/6001240_labels_v0.5.zarr",
        "cells.ome.zarr",
        copy_function=shutil.copyfile,
    )
    steps = "channel:name=Dapi gaussian:sigma=1um threshold:value=otsu fill_holes"
    steps += " split:min_distance=5um"
    labels = "cells.ome.zarr/labels/nuclei"
    assert cli("run", "cells.ome.zarr", labels, *steps.split(), "--cluster=none")[0] == 0
    assert cli("measure", labels, "--intensity", "cells.ome.zarr", "-o", "nuclei.csv")[0] == 0
    table, found, dapi = (
        pandas.read_csv("nuclei.csv"),
        load(f"{labels}/0")[0],
        load("cells.ome.zarr/2")[1],
    )
    assert 45 <= len(table) <= 70  # The image's authors have outlined 61.
    np.testing.assert_allclose(table["mean_Dapi"], ndimage.mean(dapi, found, table["label"]))


PEAK = """
import sys, numpy as np, pipeline as pl
from peaks import peak_of

source, out, memory = sys.argv[1], sys.argv[2], 300 * 10**6
steps = ["threshold:value=60000", "fill_holes", "split:min_distance=3"]
small = pl.open(source)[:20, :40, :40]
small.apply(steps).measure(small, tile=16)  # This compiles the kernels.
image = pl.open(source)
for action in (
    lambda: image.apply(steps).save(out, memory=memory),
    lambda: pl.open(out)[:48].measure(image[:48], memory=memory),
):
    peak, error = peak_of(action)
    assert error is None, error
    print(peak)
"""


@pytest.mark.slow
def test_millions_of_objects_stay_within_the_memory(tmp_path, out):
    source = volume(tmp_path / "noise.zarr", (256, 512, 512), (32, 128, 128))
    result = python(
        "-c", PEAK, source, out, PYTHONPATH=str(ROOT / "tests/helpers"), CUDA_VISIBLE_DEVICES=""
    )
    assert result.returncode == 0, result.stderr
    assert pl.open(out).stats()["max"].item() > 4_000_000
    assert all(5e7 < int(peak) < 3e8 for peak in result.stdout.split()), result.stdout


def planned(shape, steps, **options):
    image = pl.open(
        zarr.create_array({}, shape=shape, dtype="uint16", chunks=(64, 256, 256)[-len(shape) :]),
        spacing="0.5um",
    )
    return image.apply(steps).plan(**options)


@pytest.mark.parametrize("shape", [(4096, 10_000, 12_000), (500_000, 1_000_000)])
@pytest.mark.parametrize("workers", [0, 4])
def test_a_terabyte_is_planned_within_the_memory(shape, workers, monkeypatch):
    if workers:
        on_gpus(monkeypatch, workers, gpu_memory=16 * 10**9)
    steps = ["gaussian:sigma=1um", "threshold:value=otsu", "fill_holes", "split:min_distance=5um"]
    plan = planned(shape, steps, memory="8GB")
    assert plan.memory <= 8e9 and plan.device_memory <= 16e9
    assert "for splitting objects, which keeps" in str(plan)


@pytest.mark.slow
@pytest.mark.parametrize("passes", range(6))
def test_a_kill_in_any_pass_resumes_and_leaves_the_image_unharmed(cli, tmp_path, passes, expected):
    pl.open(VALUES).save(image := tmp_path / "cells.ome.zarr", chunks=(6, 8, 10))
    before = {file: file.read_bytes() for file in image.rglob("*") if file.is_file()}
    words = [
        "run",
        image,
        image / "labels/nuclei",
        *STEPS,
        "--cluster=none",
        "--tile=6,8,10",
        "--resume",
    ]
    work = image / "labels/.nuclei.partial"
    with subprocess.Popen([sys.executable, "-m", "pipeline", *map(str, words)]) as process:
        until(lambda: any(work.glob("stored-*")))
        until(
            lambda: (
                sum(path.read_text().count('"stored"') for path in work.glob("done-*"))
                >= passes + (passes == 5)
            ),
            200,
        )
        process.kill()
    assert not (image / "labels/nuclei").exists()
    np.testing.assert_array_equal(pl.open(image).compute(), VALUES)
    assert cli(*words)[0] == 0
    np.testing.assert_array_equal(load(image / "labels/nuclei/0"), expected)
    assert all(file.read_bytes() == data for file, data in before.items())


@pytest.mark.slow
def test_two_workers_give_the_same_labels_and_tables(client, source, out, temporary, expected):
    image = pl.open(source).apply(STEPS)
    assert len(image.save(out, tile=TILE).worker_seconds) == 2
    np.testing.assert_array_equal(load(out), expected)
    noise = np.random.default_rng(0).random(MASK.shape) < 0.098
    found = pl.open(noise).label(3).compute(tile=TILE)
    np.testing.assert_array_equal(found, ndimage.label(noise, np.ones((3, 3, 3)))[0])
    table = image.measure(pl.open(source), tile=TILE)
    pandas.testing.assert_frame_equal(table, pl.open(expected).measure(VALUES), check_exact=True)
    np.testing.assert_allclose(table["mean"], ndimage.mean(VALUES, expected, table["label"]))


@pytest.mark.slow
def test_workers_that_cannot_see_the_temporary_folder_are_refused(client, temporary, monkeypatch):
    monkeypatch.setattr(stored.TemporaryStorage, "scratch", Disk(temporary / "elsewhere"))
    with pytest.raises(OSError, match="Set TMPDIR to a folder that they share"):
        pl.open(MASK).label().measure(tile=TILE)
    assert names(temporary) == []
