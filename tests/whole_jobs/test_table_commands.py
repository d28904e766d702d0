"""`measure` and `peaks` as methods and as commands, for images and for plates."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from generate import snapshot
from images import ome_group, ome_zarr, plate
from measured_cells import assert_measures, cells
from scipy import ndimage

import pipeline as pl
from pipeline.image import parts
from pipeline.outputs import object_tables

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore:.*has no chunks"),
]

LABELS, VALUES = cells(0)
WELLS = {"B/03/0": cells(1), "B/03/1": (0 * LABELS, VALUES), "C/11/0": cells(2, (30, 20))}


@pytest.fixture
def files():
    tifffile.imwrite("labels.tif", LABELS)
    tifffile.imwrite("raw.tif", VALUES)


@pytest.fixture
def plates():
    for number, name in enumerate(("labels.zarr", "raw.zarr")):
        plate(name, {path: pair[number] for path, pair in WELLS.items()})


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(object_tables, "measured", lambda *_: pytest.fail("Work has begun."))


def test_the_intensity_is_an_image_an_array_or_a_path(files):
    for given in (pl.open("raw.tif"), VALUES, "raw.tif", Path("raw.tif")):
        assert_measures(pl.open(LABELS).measure(given), LABELS, VALUES)
    assert list(pl.open(LABELS).measure())[:2] == ["label", "pixels"]


@pytest.mark.parametrize("at_once", [True, False])
def test_a_plate_is_paired_image_by_image_with_the_steps_of_both(plates, monkeypatch, at_once):
    if not at_once:
        monkeypatch.setattr(parts, "_SMALL", 0)
    told = []
    labels, raw = pl.open("labels.zarr").maximum(3), pl.open("raw.zarr") * 2
    table = labels.measure(raw, progress=lambda *now: told.append(now))
    assert list(table)[:3] == ["well", "image", "label"] and table.index.is_unique
    assert set(zip(table.well, table.image, strict=True)) == {("B03", "B/03/0"), ("C11", "C/11/0")}
    for path in ("B/03/0", "C/11/0"):
        own, values = ndimage.maximum_filter(WELLS[path][0], 3), 2.0 * WELLS[path][1]
        assert_measures(table[table.image == path], own, values, spacing=0.5)
    assert told == sorted(told) and told[-1][0] == told[-1][1] > LABELS.size


def test_a_series_has_no_wells():
    ome_group("series.zarr", "0.4", **{"bioformats2raw.layout": 3})
    for name in "01":
        ome_zarr(f"series.zarr/{name}", np.diag([0, 5, 0, 0, 0, int(name), 0]).astype("u1"), "yx")
    table = pl.open("series.zarr").peaks(threshold=0)
    assert next(iter(table)) == "image"
    assert table[["image", "value"]].to_numpy().tolist() == [["0", 5], ["1", 5], ["1", 1]]


def test_a_plates_table_that_cannot_fit_is_refused_with_figures():
    dots = np.arange(1, 64 * 64 + 1, dtype="uint16").reshape(64, 64)
    plate("dots.zarr", {f"A/{number}/0": dots for number in range(30)})
    with pytest.raises(MemoryError, match=r"rows after \d+ of 30 images.* 16 MB"):
        pl.open("dots.zarr").measure(memory="16MB")


def test_the_command_prints_only_the_table(cli, files):
    status, out, _ = cli("measure", "labels.tif", "--intensity", "raw.tif")
    assert status == 0
    assert_measures(pd.read_csv(io.StringIO(out)), LABELS, VALUES)


@pytest.mark.parametrize(("name", "read"), [("a.csv", pd.read_csv), ("a.parquet", pd.read_parquet)])
def test_the_command_writes_a_file_and_replaces_it_only_with_overwrite(cli, name, read):
    tifffile.imwrite("ids.tif", np.array([[0, 2**64 - 1], [2**53 + 1, 0]], "uint64"))
    assert cli("measure", "ids.tif", "-o", name)[:2] == (0, f"Wrote 2 objects to {name}.\n")
    assert read(name).label.tolist() == [2**53 + 1, 2**64 - 1]
    words = "measure", "ids.tif", "crop:index=0:1", "-o", name
    assert cli(*words)[0] == 2 and len(read(name)) == 2
    assert cli(*words, "--overwrite")[0] == 0 and len(read(name)) == 1


def test_a_folder_that_is_called_labels_is_no_image(cli):
    pl.open(LABELS).save("labels/a.zarr")
    assert cli("measure", "labels/a.zarr", "-o", "labels/a.csv")[0] == 0


def test_the_options_of_the_labels_do_not_reach_the_intensity(cli):
    tifffile.imwrite("labels.tif", np.array([[1, 1, 9, 9]], "uint8"))
    tifffile.imwrite("raw.tif", np.array([[9, 3, 5, 5]], "uint8"))

    def means(*more):
        out = cli("measure", "labels.tif", "--nodata", 9, "--categorical", "yes", *more)[1]
        return pd.read_csv(io.StringIO(out))["mean"].tolist()

    assert means("--intensity", "raw.tif") == [6]
    assert means("--with", "raw={input: raw.tif, nodata: 3}", "--intensity", "raw") == [9]
    assert means("--intensity", "input") == [1]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("labels.zarr --intensity raw.tif", "the intensity is a single image"),
        ("labels.tif --intensity raw.zarr", "the labels are a single image"),
        ("labels.zarr --intensity fewer.zarr", "has C/11/0 and fewer.zarr does not"),
        ("labels.zarr --intensity other.zarr", "The image C/11/0: "),
        ("labels.tif --intensity absent.tif", "absent.tif"),
        ("labels.tif gaussian:sigma=1", "threshold"),
        ("labels.tif -o a.txt", "must end in .csv or .parquet"),
        ("cells.zarr/labels/cells -o cells.zarr/a.csv", "inside the image"),
        ("labels.zarr -o labels.zarr/C/a.csv", "inside the image"),
        ("labels.zarr --intensity raw.zarr -o raw.zarr/a.csv --overwrite", "inside the image"),
    ],
)
def test_a_mistake_is_refused_before_any_work(cli, files, plates, no_work, words, says):
    plate("fewer.zarr", dict.fromkeys(list(WELLS)[:2], VALUES))
    plate("other.zarr", dict.fromkeys(WELLS, VALUES))
    ome_zarr("cells.zarr", VALUES, "yx", labels=LABELS)
    before = snapshot(Path())
    status, out, error = cli("measure", *words.split())
    assert (status, out) == (2, "") and says in error and snapshot(Path()) == before


def test_a_bucket_that_is_not_there_is_refused_before_any_work(cli, files, s3, no_work):
    status, _, error = cli("measure", "labels.tif", "-o", "s3://no-such-bucket/a.csv")
    assert status == 2 and "Cannot write" in error


@pytest.mark.parametrize(
    ("more", "found"),
    [
        ("--threshold -1e1", [-9, -5, -7]),
        ("--threshold -8 --min-distance 1,4", [-5]),
        ("--threshold -1e1 --min-distance 6um --spacing 2um", [-9, -5]),
    ],
)
def test_the_peaks_command(cli, more, found):
    spots = np.full((9, 20), -99, "int16")
    spots[2, 2], spots[6, 10], spots[6, 13] = -9, -5, -7
    tifffile.imwrite("spots.tif", spots)
    status, out, _ = cli("peaks", "spots.tif", *more.split(), "-o", "spots.csv")
    assert status == 0 and f"Wrote {len(found)} peak" in out
    assert pd.read_csv("spots.csv").value.tolist() == found


@pytest.mark.slow
def test_a_plate_is_measured_on_a_cluster(cli, plates):
    words = "measure", "labels.zarr", "--intensity", "raw.zarr"
    status, out, _ = cli(*words, "--cluster", "local", "--workers", 2, "--device", "cpu")
    assert status == 0 and out == cli(*words)[1] and "C/11/0" in out
