"""Adding labels is the one write inside an input. It harms nothing, whatever happens to the job."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import generate
import numpy as np
import object_store
import pytest
import zarr
from generate import load, snapshot, stopped
from images import ome_attributes, ome_group, ome_zarr, plate, validated
from processes import python

import pipeline as pl
from pipeline.errors import PipelineWarning

PIXELS = generate.image((64, 80), "uint8")
FIELDS = {"A/1/0": PIXELS, "A/1/1": PIXELS[::-1], "B/3/0": PIXELS[:40], "B/4/0": PIXELS[9:]}
STEP, HERE = "threshold:value=100", ("--cluster", "none")
# This kills itself just before or just after it renames a file to a path with this ending.
KILLED = """
import os, signal, sys
import pipeline as pl

image, ending, when = sys.argv[1:]

def replace(source, target, real=os.replace):
    is_fatal = str(target).endswith(ending)
    if not is_fatal or when == "after":
        real(source, target)
    if is_fatal:
        os.kill(os.getpid(), signal.SIGKILL)

os.replace = replace
pl.open(image).threshold(100).save(f"{image}/labels/a", tile=16, device="cpu")
"""


@pytest.fixture
def image(tmp_path):
    return ome_zarr(tmp_path / "cells.ome.zarr", PIXELS, "yx", "0.5", levels=2)


@pytest.fixture
def screen(tmp_path):
    return plate(tmp_path / "plate.zarr", FIELDS)


def mask(image, limit=100):
    return pl.open(image).threshold(limit)


def listed(image):
    return ome_attributes(f"{image}/labels")["labels"]


def apart_from_labels(folder):
    return {path: data for path, data in snapshot(folder).items() if "labels" not in path.parts}


def test_labels_are_replaced_only_on_request_and_only_if_nothing_was_added(image):
    mask(image).save(out := image / "labels/a")
    with pytest.raises(FileExistsError, match="--overwrite"):
        mask(image, 50).save(out)
    mask(image, 50).save(out, overwrite=True)
    assert np.array_equal(load(out / "0"), PIXELS > 50) and listed(image) == ["a"]
    for folder in (image, out):
        zarr.create_group(folder / "tables")
    with pytest.raises(FileExistsError, match="also holds tables"):
        mask(image).save(out, overwrite=True)


def test_more_labels_do_not_make_the_input_look_changed(image):
    stopped(mask(image), image / "labels/a", 0.5, tile=16)
    assert not (image / "labels/a").exists() and not (image / "labels/zarr.json").exists()
    mask(image, 50).save(image / "labels/b")
    assert mask(image).save(image / "labels/a", resume=True).resumed >= 0.5
    assert np.array_equal(load(image / "labels/a/0"), PIXELS > 100)
    before = snapshot(image)
    assert str(mask(image, 50).save(image / "labels/b", resume=True)).startswith("Skipped")
    assert snapshot(image) == before and listed(image) == ["b", "a"]


def test_a_stopped_job_resumes_though_its_files_have_more_axes(tmp_path):
    image = ome_zarr(tmp_path / "a.zarr", np.stack([PIXELS] * 2), "cyx", levels=2)
    result, out = pl.open(image).channel(0).threshold(100), image / "labels/a"
    stopped(result, out, 0.5, tile=16)
    assert result.save(out, resume=True).resumed >= 0.5
    assert np.array_equal(load(out / "0")[0], PIXELS > 100)


@pytest.mark.parametrize(
    ("source", "output", "says"),
    [
        ("", "labels", "is inside the input"),
        ("", "other/a.zarr", "is inside the input"),
        ("", "labels/a/b.zarr", "is inside the input"),
        ("", "s0/labels/a", "is not an OME-Zarr image"),
        ("labels/a", "labels/a", "(is|holds) the input"),
        ("labels/a/0", "labels/a", "holds the input"),
        ("", "labels/link", "a link leads from there"),
        *(("", f"labels/{n}", "cannot be the name") for n in (".a", "..", "zarr.json", "a.tif")),
    ],
)
def test_any_other_place_in_the_input_is_refused(source, output, says, image, tmp_path):
    mask(image).save(image / "labels/a")
    (image / "labels/link").symlink_to(image / "s1")
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=says):
        mask(image / source, 0).save(image / output, overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_plain_folder_called_labels_takes_ordinary_outputs(image, tmp_path):
    mask(image).save(tmp_path / "labels/a.zarr")
    assert [path.name for path in (tmp_path / "labels").iterdir()] == ["a.zarr"]


def test_a_job_that_fails_or_is_only_planned_leaves_no_trace(image, cli):
    (image / "s0/c/0/0").write_bytes(b"damaged")
    before = snapshot(image)
    assert mask(image).plan(image / "labels/a").shape == PIXELS.shape
    assert cli("run", image, image / "labels/a", STEP, "--dry-run", *HERE)[0] == 0
    with pytest.raises(OSError, match="s0"):
        mask(image).save(image / "labels/a", tile=80)
    assert snapshot(image) == before


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_the_list_keeps_what_it_holds_and_a_damaged_one_is_refused(version, tmp_path):
    image = ome_zarr(tmp_path / "a.zarr", PIXELS, "yx", version)
    ome_group(image / "labels", version, labels=["gone"]).attrs["note"] = "mine"
    mask(image).save(image / "labels/a")
    assert listed(image) == ["gone", "a"]
    assert zarr.open_group(image / "labels").attrs["note"] == "mine"
    (image / "labels" / ("zarr.json" if version == "0.5" else ".zattrs")).write_text('{"lab')
    before = snapshot(image)
    with pytest.raises(ValueError, match="is damaged"):
        pl.open(PIXELS).save(image / "labels/b")
    assert snapshot(image) == before


def test_a_new_list_does_not_hide_labels_that_had_none(tmp_path):
    image = ome_zarr(tmp_path / "a.zarr", PIXELS, "yx", labels=PIXELS)
    (image / "labels/.zattrs").unlink()
    mask(image).save(image / "labels/new")
    assert listed(image) == ["cells", "new"]


@pytest.mark.parametrize("in_bucket", [False, True])
def test_jobs_that_add_labels_at_once_are_all_listed(in_bucket, tmp_path, request):
    image = ome_zarr(tmp_path / "a.zarr", PIXELS, "yx", "0.5", labels=PIXELS, chunk=80)
    if in_bucket:
        local, image = image, f"{request.getfixturevalue('bucket')}/a.zarr"
        request.getfixturevalue("s3").put(str(local), image, recursive=True)
    names = list("abc" if in_bucket else "abcdefgh")
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: mask(image).save(f"{image}/labels/{name}"), names))
    assert sorted(listed(image)) == sorted([*names, "cells"])


@pytest.mark.parametrize(
    ("ending", "when"),
    [("array/0/c/3/0", "after"), ("labels/zarr.json", "before"), ("labels/zarr.json", "after")],
)
def test_a_killed_job_harms_nothing_and_is_completed_by_resume(ending, when, image):
    before = snapshot(image)
    assert python("-c", KILLED, image, ending, when).returncode == -signal.SIGKILL
    assert apart_from_labels(image) == before and validated(image)
    report = mask(image).save(image / "labels/a", resume=True)
    assert str(report).startswith("Skipped") == ending.startswith("labels")
    assert np.array_equal(load(image / "labels/a/0"), PIXELS > 100) and listed(image) == ["a"]
    assert sorted(path.name for path in (image / "labels").iterdir()) == ["a", "zarr.json"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_consolidated_metadata_is_left_alone_with_a_warning(version, tmp_path):
    image = ome_zarr(tmp_path / "a.zarr", PIXELS, "yx", version)
    zarr.consolidate_metadata(image)
    before = snapshot(image)
    with pytest.warns(PipelineWarning, match="consolidate_metadata"):
        mask(image).save(image / "labels/a")
    assert apart_from_labels(image) == before and listed(image) == ["a"]


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_in_a_bucket_labels_are_added_resumed_and_replaced(version, s3, bucket, tmp_path, cli):
    image, out = f"{bucket}/a.zarr", f"{bucket}/a.zarr/labels/a"
    local = ome_zarr(tmp_path / "a.zarr", PIXELS, "yx", version, 2, chunk=40)
    s3.put(str(local), image, recursive=True)
    before, last = s3.cat(s3.find(image)), ("labels/zarr.json", "labels/.zgroup")
    with object_store.killed(lambda method, key: method == "put" and key.endswith(last)) as dead:
        mask(image).save(out)
    assert dead
    for key in s3.find(image):  # A real kill ends the process, which frees its lease at once.
        if key.endswith("/lease"):
            s3.rm(key)
    assert str(mask(image).save(out, resume=True)).startswith("Skipped")
    assert listed(image) == ["a"]
    mask(image, 50).save(out, overwrite=True)
    assert np.array_equal(load(f"{out}/0"), PIXELS > 50) and cli("verify", out)[0] == 0
    after = s3.cat(s3.find(image))
    assert {key: data for key, data in after.items() if "/labels/" not in key} == before
    assert not [key for key in after if ".partial" in key]


def test_a_job_file_adds_labels_to_each_of_its_images(tmp_path, cli):
    (tmp_path / "raw").mkdir()
    images = [ome_zarr(tmp_path / f"raw/{n}.ome.zarr", PIXELS + n, "yx") for n in range(4)]
    output = tmp_path / "raw/{name}.ome.zarr/labels/nuclei"
    mask(images[0]).write_job("job.yaml", input="raw/*.ome.zarr", output=output)
    before = snapshot(tmp_path)
    assert "4 planned" in cli("batch", "job.yaml", "--dry-run", *HERE)[1]
    assert snapshot(tmp_path) == before
    assert "4 done" in cli("batch", "job.yaml", *HERE)[1]
    assert "4 skipped" in cli("batch", "job.yaml", "--resume", *HERE)[1]
    assert apart_from_labels(tmp_path) == before
    for number, image in enumerate(images):
        assert np.array_equal(load(image / "labels/nuclei/0"), PIXELS + number > 100)
        assert listed(image) == ["nuclei"]


def test_each_image_of_a_plate_gets_labels_and_they_open_as_a_plate(screen, tmp_path, cli):
    before, out = snapshot(screen), screen / "labels/a"
    assert "first of the plate's 4" in str(mask(screen).plan(out))
    assert cli("run", screen, out, STEP, "--dry-run", *HERE)[0] == 0
    assert snapshot(screen) == before
    report = mask(screen).save(out)
    assert (report.images, report.dropped) == (4, ()) and not (screen / "labels").exists()
    assert apart_from_labels(screen) == before
    facts = json.loads(cli("info", out, "--json")[1])
    assert facts["images"] == list(FIELDS) and facts["categorical"]
    assert cli("verify", out)[0] == 0

    pl.open(out).maximum(3).save(screen / "labels/b")
    pl.open(out).save(tmp_path / "alone.ome.zarr")
    for path, pixels in FIELDS.items():
        assert listed(screen / path) == ["a", "b"] and validated(screen / path)
        assert np.array_equal(load(screen / path / "labels/a/0"), pixels > 100)
        assert np.array_equal(load(tmp_path / "alone.ome.zarr" / path / "0"), pixels > 100)


def test_a_plate_resumes_with_the_images_that_failed(screen):
    chunk, out = screen / "B/3/0/s0/0.0", screen / "labels/a"
    good = chunk.read_bytes()
    chunk.write_bytes(b"damaged")
    with pytest.raises(OSError, match="B/3/0"):
        mask(screen).save(out)
    assert [path for path in FIELDS if not (screen / path / "labels").exists()] == ["B/3/0"]
    with pytest.raises(FileNotFoundError, match="B/3/0 has no label image a"):
        pl.open(out).stats()
    chunk.write_bytes(good)
    assert 0.5 < mask(screen).save(out, resume=True).resumed < 1
    assert np.array_equal(load(screen / "B/3/0/labels/a/0"), FIELDS["B/3/0"] > 100)
    assert str(mask(screen).save(out, resume=True)).startswith(f"Skipped {out}")


def test_a_plate_is_refused_as_a_whole(screen, image, tmp_path):
    mask(screen / "B/4/0").save(screen / "B/4/0/labels/a")
    other = plate(tmp_path / "other.zarr", {"C/1/0": PIXELS})
    before = snapshot(tmp_path)
    for source, output, says in [
        (screen, screen, "B/4/0/labels/a exists"),
        (screen, other, "has no image A/1/0"),
        (screen, image, "is a plate of images"),
        (image, screen, "the result is one image"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=says):
            mask(source).save(output / "labels/a")
    with pytest.raises(FileNotFoundError, match="A/1/0 has no label image a"):
        pl.open(screen / "labels/a")
    assert snapshot(tmp_path) == before
    mask(screen, 50).save(screen / "labels/a", overwrite=True)
    with pytest.raises(ValueError, match="is the input"):
        pl.open(screen / "labels/a").save(screen / "labels/a", overwrite=True)


def test_a_plate_in_a_bucket(s3, bucket, tmp_path):
    local = plate(tmp_path / "p.zarr", {"A/1/0": PIXELS[:16], "A/2/0": PIXELS[16:32]}, "0.5")
    s3.put(str(local), screen := f"{bucket}/p.zarr", recursive=True)
    mask(screen).save(f"{screen}/labels/a")
    assert listed(f"{screen}/A/2/0") == ["a"]
    counts = pl.open(f"{screen}/labels/a").stats()["mean"]
    assert counts["A/2/0"] == pytest.approx((PIXELS[16:32] > 100).mean())


def test_the_workers_of_a_cluster_add_the_labels_of_a_plate(client, screen):
    before = snapshot(screen)
    assert mask(screen).save(screen / "labels/a").images == 4
    assert apart_from_labels(screen) == before
    shutil.rmtree(screen / "A/1/1/labels")
    assert mask(screen).save(screen / "labels/a", resume=True).tiles > 0
    for path, pixels in FIELDS.items():
        assert np.array_equal(load(screen / path / "labels/a/0"), pixels > 100)
        assert listed(screen / path) == ["a"]
