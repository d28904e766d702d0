"""What a release has stored stays usable. Never change a folder in formats/: add one.

make_formats.py makes those of the current format version.
"""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from generate import load, snapshot, stopped, store
from paths import ROOT
from reference import assert_same_bits

import pipeline as pl
from pipeline import formats
from pipeline.backends import Counts
from pipeline.outputs import journal

STORED = ROOT / "tests/formats"
WRITTEN = 10**9  # when the inputs of earlier formats were, which git does not keep


def restore(name):
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    for path in [
        *Path("in.zarr").rglob("*"),
        *Path("line.zarr").rglob("*"),
        *Path().glob("plain.*"),
        *Path().glob("in.zip"),
    ]:
        os.utime(path, (WRITTEN, WRITTEN))


def aim_at_the_unfinished_output():
    job = Path("job.yaml")
    job.write_text(job.read_text().replace("finished", "unfinished"))


@pytest.mark.parametrize("name", sorted(job.parent.name for job in STORED.glob("*/job.yaml")))
def test_a_job_file_an_output_and_an_unfinished_job(cli, name):
    restore(name)
    assert "1 skipped" in cli("batch", "job.yaml")[1]
    (finished,) = Path().glob("finished.*")
    status, out, _ = cli("verify", finished)
    assert status == 0 and ("iterate" in name or "recomputed 1 sample" in out)
    aim_at_the_unfinished_output()
    assert "resumed at 50%" in cli("batch", "job.yaml")[1]
    assert_same_bits(pl.open(f"un{finished}").compute(), pl.open(finished).compute())
    assert "1 skipped" in cli("batch", "job.yaml")[1]
    assert cli("verify", f"un{finished}")[0] == 0


def test_a_sidecar_that_is_newer_than_an_output_of_format_2_is_noticed(cli):
    restore("v2-geotiff")
    Path("in.zip").touch()
    assert "was written since" in cli("batch", "job.yaml")[2]


def test_a_job_of_format_1_can_be_stopped_again_and_keeps_its_counts(cli):
    restore("v1")
    image, how = pl.read_job("job.yaml"), {"resume": True, "tile": 1, "device": "cpu"}
    stopped(image, "unfinished.zarr", 0.75, **how)
    report = image.save("unfinished.zarr", **how)
    counted = zarr.open_array("finished.zarr").attrs["halo_pipeline"]["clipped"]
    assert report.resumed == 0.75 and report.clipped == counted > 0
    assert_same_bits(load("unfinished.zarr"), load("finished.zarr"))


def test_the_slices_of_format_1(cli):
    restore("v1-slices")
    first, last = plain()[1, 4:20].uniform(3), plain().uniform(3)[1, 4:20]
    skipped = first.save("first.zarr", resume=True)
    assert (skipped.workers, skipped.shape) == (0, (16, 24))
    assert first.save("half.zarr", resume=True, device="cpu").resumed == 0.75
    assert_same_bits(load("half.zarr"), load("first.zarr"))
    assert "recomputed 1 sample" in cli("verify", "first.zarr")[1]
    assert cli("verify", "last.zarr")[0] == 0  # its record names no input
    assert "recomputed 1 sample" in cli("verify", "last.zarr", "--input", "in.zarr")[1]
    assert_same_bits(pl.open("last.zarr").compute(), last.compute(device="cpu"))
    with pytest.raises(FileExistsError, match="a slice that followed steps"):
        last.save("last.zarr", resume=True)


def test_each_count_is_stored_by_name_and_a_missing_one_is_zero():
    names = [name for name in Counts._fields if name not in ("changes", "summaries")]
    counts = Counts(**{name: number for number, name in enumerate(names, 1)})
    assert journal.read_counts(json.loads(json.dumps(journal.stated_counts(counts)))) == counts
    assert journal.read_counts({"nans": 3, "job": "a"}) == Counts(nans=3)
    assert journal.read_counts([17, 2]) == Counts(clipped=17, nans=2)


def wide():
    return pl.open("wide.npy")


def plain(**open_options):
    return pl.open("in.zarr", **open_options)


# The jobs in v1-revised, and a phrase of what has changed about each.
REVISED = {
    "narrow": (lambda: plain().gaussian_laplace(0.5), "Narrow Gaussian"),
    "slope": (lambda: plain(nodata=0).sobel(), "derivative beside a hole"),
    "median": (lambda: plain(nodata=0).median(3), "median beside a hole"),
    "clip": (lambda: wide().clip(min=0), "64-bit"),
    "alpha": (lambda: pl.open("rgba.png", nodata=7).gaussian(1), "Transparent"),
}


@pytest.mark.parametrize("name", REVISED)
def test_pixels_of_a_revised_step_are_neither_skipped_nor_mixed(cli, name):
    restore("v1-revised")
    (make, change), finished, unfinished = REVISED[name], f"{name}.zarr", f"half-{name}.zarr"
    image, kept = make(), (finished, f".{unfinished}.partial/array")
    before = [snapshot(Path(each)) for each in kept]
    with pytest.raises(FileExistsError, match=f"left alone: an earlier release .*{change}"):
        image.save(finished, resume=True)
    for overwrite in (False, True):
        with pytest.raises(ValueError, match=f"Cannot resume .*{change}.* To start again"):
            image.save(unfinished, resume=True, overwrite=overwrite, device="cpu")
    assert [snapshot(Path(each)) for each in kept] == before

    status, out, _ = cli("verify", finished)
    assert status == 0 and "No pixel was recomputed" in out and change in out
    old = load(finished)
    assert image.save(finished, resume=True, overwrite=True).resumed == 0
    assert image.save(finished, resume=True).resumed == 1
    assert not np.array_equal(load(finished), old)
    assert "recomputed 1 sample" in cli("verify", finished)[1]


@pytest.mark.parametrize(
    ("name", "says"),
    [("labels", "now refused"), ("unit", "recomputed 1"), ("gain", "recomputed 1")],
)
def test_other_outputs_whose_steps_have_changed_are_not_called_damaged(cli, name, says):
    restore("v1-revised")
    status, out, _ = cli("verify", f"{name}.zarr")
    assert status == 0 and says in out
    os.truncate(f"{name}.zarr/c/0/0", 9)
    assert cli("verify", f"{name}.zarr")[0] == 1


def test_a_result_in_another_unit_or_dtype_is_not_skipped(cli):
    restore("v1-revised")
    with pytest.raises(FileExistsError, match="per unit"):
        plain(spacing="2um").gaussian_laplace("2um").save("unit.zarr", resume=True)
    with pytest.raises(FileExistsError, match="dtype uint8, not float32"):
        plain().linear(0.1).save("gain.zarr", resume=True)
    assert plain().linear(0.1).save("gain.zarr", resume=True, dtype="uint8").resumed == 1
    with pytest.raises(FileExistsError, match="pyramid"):
        pl.open("line.zarr").threshold(0).save("mask.ome.zarr", resume=True)
    assert pl.open("mask.ome.zarr")._node.spec.masks == (0,)


def test_an_output_of_format_1_is_not_skipped_after_a_side_file_has_changed(cli):
    restore("v1-revised")
    assert pl.open("plain.tif").save("placed.tif", resume=True).resumed == 1
    Path("plain.tfw").write_text("1\n0\n0\n-1\n555\n200\n")
    os.utime("plain.tfw", (2**32, 2**32))
    with pytest.raises(FileExistsError, match=r"plain\.tfw was written since"):
        pl.open("plain.tif").save("placed.tif", resume=True)


def test_holes_that_were_filtered_as_data_are_such_a_revision(cli):
    restore("v1")  # its records are from before holes, so they have no key nodata
    zarr.open_array("in.zarr").attrs.update({"_FillValue": int(load("in.zarr")[2, 2])})
    image, how = pl.read_job("job.yaml"), {"resume": True, "device": "cpu"}
    with pytest.raises(FileExistsError, match="filtered as data"):
        image.save("finished.zarr", **how)
    with pytest.raises(ValueError, match="filtered as data"):
        image.save("unfinished.zarr", **how)
    status, out, _ = cli("verify", "finished.zarr")
    assert status == 0 and "filtered as data" in out


@pytest.mark.parametrize("rule", ["mean", "nearest"])
def test_a_masks_pyramid_is_verified_by_the_rule_that_made_it(cli, rule):
    restore("v1-pyramids")
    output = f"{rule}.ome.zarr"
    assert cli("verify", output)[0] == 0
    zarr.open_array(f"{output}/1")[0, 0] = 1
    assert "not made from the level before" in cli("verify", output)[2]


def test_a_job_that_began_without_checksums_goes_on_without(cli, monkeypatch):
    """Format 1 added none to a codec that it took from the input."""
    values = np.arange(1600, dtype="uint16").reshape(40, 40)
    image = pl.open(store("in.zarr", values, chunks=(10, 10)))
    how = {"codec": "zstd", "tile": 1, "device": "cpu"}
    with monkeypatch.context() as patch:
        usual = formats.output_format.output_layout

        def bare(*given, **named):
            layout = usual(*given, **named)
            return dataclasses.replace(layout, compressors=layout.compressors[:1])

        patch.setattr(formats.output_format, "output_layout", bare)
        stopped(image, "out.zarr", 0.5, **how)
    assert image.save("out.zarr", resume=True, **how).resumed == 0.5
    assert_same_bits(load("out.zarr"), values)
    assert image.save("out.zarr", resume=True, **how).workers == 0
