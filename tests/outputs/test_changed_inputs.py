"""Work is skipped or resumed only if nothing that shapes the output has changed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr
from generate import load, snapshot, stopped, store
from images import ome_zarr, plate
from input_changes import (
    CHANGES,
    COPIED,
    IMAGE,
    coordinates,
    label_pixels,
    replace_in_secret,
    table_of_a_plate,
    twin_at_another_path,
    with_last_byte_changed,
)
from marks import slow
from PIL import Image
from reference import assert_same_bits
from web_server import serving

import pipeline as pl
from pipeline.errors import PipelineWarning

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

HOW = {"chunks": 16, "tile": 16, "device": "cpu"}


def cases(*tables):
    pairs = ((each, name) for table in tables for name in table for each in table[name])
    return [pytest.param(each, name, id=each.__name__) for each, name in pairs]


def filtered(arguments):
    return pl.open(**arguments).maximum(3, along="yx")


@pytest.mark.parametrize(("change", "output"), cases(CHANGES, COPIED))
def test_an_output_is_skipped_until_the_change(change, output):
    states = change()
    filtered(before := next(states)).save(output, **HOW)
    assert filtered(before).save(output, resume=True, **HOW).workers == 0
    after = next(states)
    with pytest.raises(FileExistsError, match="left alone"):
        filtered(after).save(output, resume=True, **HOW)
    shutil.rmtree(f"{output}/tables", ignore_errors=True)  # Overwriting refuses tables.
    assert filtered(after).save(output, resume=True, overwrite=True, **HOW).resumed == 0
    assert filtered(after).save(output, resume=True, **HOW).workers == 0


@pytest.mark.parametrize(("change", "output"), cases(CHANGES))
def test_an_unfinished_job_is_refused_after_the_change(change, output):
    states = change()
    stopped(filtered(next(states)), output, 0.5, **HOW)
    image, kept = filtered(next(states)), snapshot(work := Path(f".{output}.partial/array"))
    with pytest.raises(ValueError, match="Cannot resume"):
        image.save(output, resume=True, **HOW)
    assert snapshot(work) == kept


@pytest.mark.parametrize(
    ("change", "output", "read"),
    [
        (label_pixels, "out.ome.zarr", lambda: load("out.ome.zarr/labels/cells/0")[0, 0] == 99),
        (
            table_of_a_plate,
            "out.ome.zarr",
            lambda: Path("out.ome.zarr/tables/wells.csv").read_text() == "b",
        ),
        (coordinates, "out.zarr", lambda: load("out.zarr/x")[0] == 100),
    ],
)
def test_a_resumed_job_copies_members_as_they_are_then(change, output, read):
    states = change()
    stopped(filtered(next(states)), output, 0.5, **HOW)
    image = filtered(next(states))
    assert image.save(output, resume=True, **HOW).resumed >= 0.4 and read()
    assert image.save(output, resume=True, **HOW).workers == 0


@pytest.mark.slow
def test_another_process_finds_the_same_fingerprint():
    ome_zarr("in.zarr", IMAGE, "yx", labels=IMAGE // 64)
    zarr.open_array("in.zarr/s0").attrs.update(dict.fromkeys("abcdefgh", 1))
    script = """if True:
        import pipeline as pl
        NAMES = set("abcdefgh")
        image = pl.open("in.zarr").map(lambda block: block + len(NAMES))
        print(image.save("out.ome.zarr", resume=True, device="cpu").resumed)"""
    runs = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert list(map(float, runs)) == [0, 1]


def test_a_repair_redoes_the_tiles_of_a_chunk_that_was_replaced_in_secret():
    store("in.zarr", IMAGE, chunks=(16, 16), compressors=None)
    last = Path("in.zarr/c/1/2")
    whole = last.read_bytes()
    last.write_bytes(b"damaged")
    with pytest.raises(OSError, match="c/1/2"):
        pl.open("in.zarr").save("out.zarr", **HOW)
    last.write_bytes(whole)
    replace_in_secret("in.zarr/c/0/0", with_last_byte_changed("in.zarr/c/0/0"))
    pl.open("in.zarr").save("out.zarr", resume=True, **HOW)
    assert_same_bits(load("out.zarr"), load("in.zarr"))


def test_a_file_that_is_replaced_after_it_was_opened_is_not_read_from_a_cache():
    for name, values in (("in.png", IMAGE), ("other.png", IMAGE[::-1])):
        Image.fromarray(values).save(name, compress_level=0)
    (image := pl.open("in.png")).compute()
    replace_in_secret("in.png", Path("other.png").read_bytes())
    with pytest.raises(OSError, match="changed since it was opened"):
        image.save("out.zarr")
    assert_same_bits(pl.open("in.png").compute(), IMAGE[::-1])


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as server:
        server.has_ranges = False
        yield server


def test_a_file_on_a_server_is_known_by_its_validator_and_its_url(server):
    next(twin_at_another_path())
    pl.open(f"{server.url}/a.npy").save("out.zarr")
    assert pl.open(f"{server.url}/a.npy").save("out.zarr", resume=True).workers == 0
    for other in ("b.npy", "a.npy?id=2"):
        with pytest.raises(FileExistsError, match=r"another (URL|query)"):
            pl.open(f"{server.url}/{other}").save("out.zarr", resume=True)


@pytest.mark.parametrize("change", ["rewritten", slow("removed")])
def test_a_store_on_a_server_is_known_by_the_validator_of_each_chunk(server, change):
    store("in.zarr", IMAGE, chunks=(4, 4))
    image = pl.open(f"{server.url}/in.zarr")
    stopped(image, "half.zarr", 0.5, **HOW)
    stopped(image, "out.zarr", 0.5, **HOW)
    assert image.save("out.zarr", resume=True, **HOW).resumed >= 0.5
    assert_same_bits(load("out.zarr"), IMAGE)
    assert image.save("out.zarr", resume=True, **HOW).workers == 0

    chunk = Path("in.zarr/c/0/2")  # Only chunks on the diagonal are sampled.
    os.utime(chunk, (10**9, 10**9)) if change == "rewritten" else chunk.unlink()
    with pytest.raises(FileExistsError, match="input has changed"):
        image.save("out.zarr", resume=True, **HOW)
    with pytest.raises(ValueError, match="input has changed"):
        image.save("half.zarr", resume=True, **HOW)


def test_a_slice_of_a_store_on_a_server_depends_only_on_its_own_chunks(server):
    store("in.zarr", IMAGE, chunks=(4, 4))
    image = pl.open(f"{server.url}/in.zarr").uniform(3)[:6, :6]
    stopped(image, "out.zarr", 0.4, **HOW)
    os.utime("in.zarr/c/0/2", (10**9, 10**9))
    assert image.save("out.zarr", resume=True, **HOW).resumed >= 0.4
    assert image.save("out.zarr", resume=True, **HOW).workers == 0
    os.utime("in.zarr/c/0/1", (10**9, 10**9))
    with pytest.raises(FileExistsError, match="input has changed"):
        image.save("out.zarr", resume=True, **HOW)


def test_a_plate_that_could_not_be_resumed_starts_again(server):
    server.has_validators = False
    plate("in.zarr", {"A/1/0": IMAGE, "A/2/0": IMAGE})
    stopped(image := pl.open(f"{server.url}/in.zarr"), "out.ome.zarr", 0.7, **HOW)
    with pytest.warns(PipelineWarning, match="neither ETag"):
        assert image.save("out.ome.zarr", resume=True, **HOW).resumed == 0


@pytest.mark.parametrize(
    ("name", "why"),
    [("in.npy", "neither ETag nor"), ("in.zarr", "neither ETag nor"), (None, "only an input that")],
)
def test_an_input_whose_changes_are_hidden_is_never_skipped(cli, server, name, why):
    server.has_validators = False
    np.save("in.npy", IMAGE)
    store("in.zarr", IMAGE)
    image = pl.open(f"{server.url}/{name}" if name else da.from_zarr("in.zarr"))
    stopped(image, "out.zarr", 0.5, **HOW)
    with pytest.warns(PipelineWarning, match=why):
        assert image.save("out.zarr", resume=True, **HOW).resumed == 0
    with pytest.raises(FileExistsError, match=f"left alone: .*{why}"):
        image.save("out.zarr", resume=True, **HOW)
    assert ("recomputed 1 sample" in cli("verify", "out.zarr")[1]) == bool(name)
