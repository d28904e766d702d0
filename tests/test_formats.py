"""What a release has stored stays usable. Never change a folder in formats/: add one.

make_formats.py makes those of the current format version.
"""

import dataclasses
import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from conftest import ROOT
from generate import load, snapshot, stopped, store
from reference import assert_same_bits

import pipeline as pl
from pipeline import formats, provenance, verification
from pipeline.backends import Counts
from pipeline.runtime import ledger

STORED = ROOT / "tests/formats"
WRITTEN = 10**9  # when the inputs of format 1 were, which git does not keep
REVISED = "The median is now another one."


def restore(name):
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    for path in Path("in.zarr").rglob("*"):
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


def test_a_job_of_format_1_can_be_stopped_again_and_keeps_its_counts(cli):
    restore("v1")
    image, how = pl.read_job("job.yaml"), {"resume": True, "tile": 1, "device": "cpu"}
    stopped(image, "unfinished.zarr", 0.75, **how)
    report = image.save("unfinished.zarr", **how)
    counted = zarr.open_array("finished.zarr").attrs["halo_pipeline"]["clipped"]
    assert report.resumed == 0.75 and report.clipped == counted > 0
    assert_same_bits(load("unfinished.zarr"), load("finished.zarr"))


def test_each_count_is_stored_by_name_and_a_missing_one_is_zero():
    names = [name for name in Counts._fields if name != "changes"]
    counts = Counts(**{name: number for number, name in enumerate(names, 1)})
    assert ledger.read_counts(json.loads(json.dumps(ledger.stated_counts(counts)))) == counts
    assert ledger.read_counts({"nans": 3, "job": "a"}) == Counts(nans=3)
    assert ledger.read_counts([17, 2]) == Counts(clipped=17, nans=2)


@pytest.fixture
def revised(monkeypatch):
    """As if the meaning of every step had changed since format 1."""
    usual = provenance.Recipe.of

    @functools.wraps(usual)
    def of(product, written, files, nodata, *_, **__):
        return usual(product, written, files, nodata, (REVISED,))

    monkeypatch.setattr(provenance.Recipe, "of", of)
    monkeypatch.setattr(verification, "revised_since_format_1", lambda *_: (REVISED,))


def test_pixels_of_a_revised_step_are_neither_skipped_nor_mixed(cli, revised):
    restore("v1")
    image, kept = pl.read_job("job.yaml"), ("finished.zarr", ".unfinished.zarr.partial/array")
    before = [snapshot(Path(each)) for each in kept]
    with pytest.raises(FileExistsError, match=f"left alone: an earlier release .*{REVISED} Choose"):
        image.save("finished.zarr", resume=True)
    for overwrite in (False, True):
        with pytest.raises(ValueError, match=f"Cannot resume .*{REVISED} To start again"):
            image.save("unfinished.zarr", resume=True, overwrite=overwrite, device="cpu")
    assert [snapshot(Path(each)) for each in kept] == before
    assert image.save("finished.zarr", resume=True, overwrite=True).resumed == 0
    assert image.save("finished.zarr", resume=True).resumed == 1
    assert "recomputed 1 sample" in cli("verify", "finished.zarr")[1]


def test_verify_checks_the_files_of_a_revised_step_but_not_its_pixels(cli, revised):
    restore("v1")
    zarr.open_array("finished.zarr")[0, 0] ^= 1
    status, out, _ = cli("verify", "finished.zarr")
    assert status == 0 and "No pixel was recomputed" in out and REVISED in out
    for harm in (lambda path: os.truncate(path, 9), os.unlink):
        harm("finished.zarr/c/1/1")
        assert cli("verify", "finished.zarr")[0] == 1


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
        usual = formats.product.output_layout

        def bare(*given, **named):
            layout = usual(*given, **named)
            return dataclasses.replace(layout, compressors=layout.compressors[:1])

        patch.setattr(formats.product, "output_layout", bare)
        stopped(image, "out.zarr", 0.5, **how)
    assert image.save("out.zarr", resume=True, **how).resumed == 0.5
    assert_same_bits(load("out.zarr"), values)
    assert image.save("out.zarr", resume=True, **how).workers == 0
