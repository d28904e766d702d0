"""A job file gives one table for all its images, and can be run again without losing anything."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import yaml
from generate import snapshot
from images import ome_zarr, plate
from measured_cells import assert_measures, cells

import pipeline as pl
from pipeline.outputs import object_tables

JOB = """version: 1
input: raw/*
table: nuclei.csv
intensity: input
cluster: none
steps: [threshold: {value: 700}, label]
"""
SAVING = f"{JOB}output: labels/{{name}}.ome.zarr\n"
CELLS = {"a": cells(1), "b": cells(2)}


@pytest.fixture
def batch(cli):
    """Run a job file on two images, and return its status, its images' statuses and its text."""
    Path("raw").mkdir()
    for name, (_, values) in CELLS.items():
        tifffile.imwrite(f"raw/{name}.tif", values)

    def run(text, *more):
        Path("job.yaml").write_text(text)
        status, out, error = cli("batch", "job.yaml", *more)
        found = re.findall(r"  (done|skipped|failed|left alone|planned|not run)  ", out)
        return status, found, out + error

    return run


@pytest.fixture
def measured(monkeypatch):
    """The names of the label images that have been measured."""
    names, real = [], object_tables.measured

    def noting(labels, *rest):
        names.append(Path(pl.graph.origin(labels).source.name).name.partition(".")[0])
        return real(labels, *rest)

    monkeypatch.setattr(object_tables, "measured", noting)
    return names


def assert_whole(table, **more):
    assert next(iter(table)) == "image" and list(table.image.unique()) == list(CELLS)
    for name, pair in CELLS.items():
        assert_measures(table[table.image == name], *pair, **more)


@pytest.mark.parametrize("text", [JOB, SAVING, JOB.replace("table:", "output:")])
def test_a_second_run_gives_the_same_table_and_measures_nothing(batch, measured, text):
    status, found, said = batch(text)
    assert (status, found) == (0, ["done"] * 2)
    assert_whole(table := pd.read_csv("nuclei.csv"))
    assert f"Wrote {len(table)} objects to nuclei.csv." in said
    assert Path("labels").exists() == (text == SAVING)
    assert batch(text)[:2] == (0, ["skipped"] * 2) and sorted(measured) == ["a", "b"]
    assert pd.read_csv("nuclei.csv").equals(table)


def test_labels_that_were_saved_before_are_measured(batch):
    assert batch(re.sub("(table|intensity):.*", "", SAVING))[0] == 0
    assert batch(SAVING.replace(".csv", ".parquet"))[:2] == (0, ["skipped"] * 2)
    assert_whole(pd.read_parquet("nuclei.parquet"))


@pytest.mark.parametrize("suffix", ["zarr", "ome.zarr", "tif", "png"])
def test_sizes_keep_their_unit_whatever_the_labels_are_saved_as(batch, suffix):
    assert batch(f"{SAVING.replace('ome.zarr', suffix)}spacing: 2um\ndtype: uint16")[0] == 0
    assert_whole(pd.read_csv("nuclei.csv"), spacing=2)


def test_only_new_and_changed_images_are_measured_again(batch, measured):
    tifffile.imwrite("raw/b.tif", cells(7)[1])
    Path("raw/a.tif").rename("a.tif")
    batch(JOB)
    Path("a.tif").rename("raw/a.tif")
    assert batch(JOB)[:2] == (0, ["done", "skipped"])
    tifffile.imwrite("raw/b.tif", CELLS["b"][1])
    assert batch(JOB)[:2] == (0, ["skipped", "done"]) and measured == list("bab")
    assert_whole(pd.read_csv("nuclei.csv"))
    assert len(os.listdir(".nuclei.csv.parts")) == 3  # noqa: PTH208


@pytest.mark.parametrize("text", [JOB, SAVING])
def test_a_failed_image_leaves_no_table_and_the_others_are_kept(batch, measured, text):
    Path("raw/a.tif").write_bytes(b"damaged")
    status, found, said = batch(text)
    assert (status, found) == (1, ["failed", "done"]) and "has not written nuclei.csv" in said
    assert not Path("nuclei.csv").exists()
    tifffile.imwrite("raw/a.tif", CELLS["a"][1])
    assert batch(text)[:2] == (0, ["done", "skipped"]) and measured == ["b", "a"]
    assert_whole(pd.read_csv("nuclei.csv"))


def test_a_damaged_well_costs_only_its_own_rows(batch, measured):
    plate("p.zarr", {"A/1/0": CELLS["a"][1], "A/2/0": CELLS["b"][1]})
    good = (chunk := Path("p.zarr/A/1/0/s0/0.0")).read_bytes()
    chunk.write_bytes(b"damaged")
    text = JOB.replace("raw/*", "p.zarr")
    assert batch(text)[:2] == (1, ["failed"]) and not Path("nuclei.csv").exists()
    chunk.write_bytes(good)
    assert batch(text)[:2] == (0, ["done"]) and len(measured) == 3
    assert list(pd.read_csv("nuclei.csv").well.unique()) == ["A1", "A2"]


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ("edit", "changed since"),
        (("700", "800"), "other steps"),
        (("raw/*", "raw/b.tif"), "the rows of raw/a.tif"),
        (("cluster", "resume: no\ncluster"), "does not resume"),
    ],
)
def test_a_table_that_is_not_this_jobs_own_is_replaced_only_with_overwrite(batch, change, says):
    batch(JOB)
    text, table = JOB if change == "edit" else JOB.replace(*change), Path("nuclei.csv")
    if change == "edit":
        table.write_text(f"{table.read_text()}my notes\n")
    before = table.read_text(), table.stat().st_ino
    status, _, said = batch(text)
    assert status == 2 and says in said and (table.read_text(), table.stat().st_ino) == before
    assert batch(text, "--overwrite")[0] == 0 and table.stat().st_ino != before[1]


def test_a_glob_matches_neither_the_table_nor_the_intensity(batch):
    tifffile.imwrite("raw/ones.tif", np.ones((24, 32), "uint8"))
    text = JOB.replace("nuclei", "raw/nuclei").replace(": input", ": raw/ones.tif")
    assert [batch(text)[1], batch(text)[1]] == [["done"] * 2, ["skipped"] * 2]
    assert set(pd.read_csv("raw/nuclei.csv")["mean"]) == {1}


@pytest.mark.parametrize("given", ["'other/{name}.tif'", "gfp\nwith: {gfp: 'other/{name}.tif'}"])
def test_each_image_has_its_own_intensity(batch, given):
    Path("other").mkdir()
    for number, name in enumerate(CELLS):
        tifffile.imwrite(f"other/{name}.tif", np.full((24, 32), number, "uint8"))
    assert batch(JOB.replace(": input", f": {given}"))[0] == 0
    assert pd.read_csv("nuclei.csv").groupby("image")["mean"].mean().to_dict() == {"a": 0, "b": 1}


def test_unlike_images_give_all_their_columns_and_keep_their_names(batch):
    labels = CELLS["a"][0]
    plate("in/p.zarr", {"B/03/0": labels})
    ome_zarr("in/001.ome.zarr", np.stack([labels] * 2), "zyx")
    tifffile.imwrite(os.fsdecode(b"in/\xff.tif"), labels)
    text = "{version: 1, input: in/*, table: all.csv, cluster: none, steps: []}"
    assert batch(text)[0] == 0
    first = pd.read_csv("all.csv").drop_duplicates("image").astype(object).fillna("")
    assert first[["well", "image", "centroid_z", "unit"]].to_numpy().tolist() == [
        ["", "'001", 1.0, "um"],
        ["B03", "p/B/03/0", "", "um"],
        ["", r"\udcff", "", "px"],
    ]


def test_inputs_of_one_name_are_told_apart_by_their_paths(batch):
    Path("day2").mkdir()
    Path("raw/b.tif").rename("day2/a.tif")
    assert batch(JOB.replace("raw/*", "'*/a.tif'"))[0] == 0
    assert list(pd.read_csv("nuclei.csv").image.unique()) == ["day2/a.tif", "raw/a.tif"]


@pytest.mark.parametrize("more", [(), ("--dry-run",)])
@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("nuclei.csv", "nuclei.xlsx", "line 3: The table nuclei.xlsx must end in"),
        ("nuclei.csv", "'{name}.csv'", "no braces"),
        ("nuclei.csv", "labels/a.ome.zarr/a.csv", "is inside the image"),
        ("table: nuclei.csv", "", "line 4: intensity is for a table"),
        ("labels/{name}.ome.zarr", "b.csv", "both tables"),
        ("output: labels/{name}.ome.zarr", "levels: 2", "levels is for an output image"),
        (", label]", "]", "Use label or split"),
        (": input", ": absent.tif", "absent.tif"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(batch, old, new, says, more):
    status, _, said = batch(SAVING.replace(old, new), *more)
    assert status == 2 and says in said
    assert sorted(each.name for each in Path().iterdir()) == ["job.yaml", "raw"]


@pytest.mark.parametrize("text", [JOB, SAVING])
def test_a_dry_run_checks_every_image_and_writes_nothing(batch, text):
    tifffile.imwrite("a.tif", CELLS["a"][1])
    tifffile.imwrite("b.tif", np.eye(5))
    Path("job.yaml").write_text(text := text.replace(": input", ": '{name}.tif'"))
    before = snapshot(Path()).keys()
    assert batch(text, "--dry-run")[:2] == (1, ["planned", "failed"])
    assert snapshot(Path()).keys() == before


def test_a_table_in_a_bucket_is_known_again(batch, s3, bucket):
    text = JOB.replace("nuclei.csv", f"{bucket}/nuclei.parquet")
    assert [batch(text)[:2], batch(text)[:2]] == [(0, ["done"] * 2), (0, ["skipped"] * 2)]
    s3.get_file(f"{bucket}/nuclei.parquet", "copy.parquet")
    assert_whole(pd.read_parquet("copy.parquet"))


@pytest.mark.parametrize(
    "keys",
    [
        {"output": "nuclei.csv", "intensity": "input"},
        {"output": "{name}.zarr", "table": Path("nuclei.csv"), "intensity": "raw/{name}.tif"},
    ],
)
def test_a_written_job_has_its_paths_from_its_own_folder(batch, cli, keys):
    Path("jobs").mkdir()
    image = pl.open("raw/a.tif").threshold(700).label()
    image.write_job("jobs/job.yaml", input="raw/*", cluster="none", **keys)
    assert pl.read_job("jobs/job.yaml").steps == image.steps
    assert cli("batch", "jobs/job.yaml")[0] == 0
    assert_whole(pd.read_csv("nuclei.csv"))


def test_the_schema_wants_an_output_or_a_table(cli):
    jsonschema, schema = pytest.importorskip("jsonschema"), json.loads(cli("schema")[1])
    jsonschema.validate(job := yaml.safe_load(JOB), schema)
    del job["table"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(job, schema)


def test_labels_that_exist_are_measured_without_steps(batch):
    for name, (labels, _) in CELLS.items():
        tifffile.imwrite(f"{name}.tif", labels)
    assert batch("{version: 1, input: '*.tif', output: old.csv, cluster: none}")[0] == 0
    assert len(pd.read_csv("old.csv")) == sum(len(np.unique(e)) - 1 for e, _ in CELLS.values())
    assert "steps is missing" in batch("{version: 1, input: a.tif, output: b.zarr}")[2]
