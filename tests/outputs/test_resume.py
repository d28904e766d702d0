"""A stopped job goes on where it was, and only if it is the same job."""

import json
import math
import os
import random
import re
import shutil
import sys
import time
import types

import generate
import numpy as np
import pytest
import zarr
from generate import load, snapshot, stopped, store
from marks import slow
from processes import until
from reference import assert_same_bits

import pipeline as pl
from pipeline.storage import files, workspaces

IMAGE = generate.image((80, 100), "uint16")
BLURRED = pl.apply(IMAGE, "gaussian:sigma=1", device="cpu")
CPU = {"device": "cpu"}


@pytest.fixture
def source(tmp_path):
    return store(tmp_path / "in.zarr", IMAGE, chunks=(8, 10))


def blur(source, sigma=1):
    return pl.open(source).gaussian(sigma)


@pytest.mark.parametrize("route", ["overlap", "own-halo"])
def test_a_job_that_was_nine_tenths_done_does_the_last_tenth(device, route, source, out, work):
    options = {"tile": 1, "route": route, "device": device}
    stopped(blur(source), out, 0.9, **options)
    for path in (out, work, work / "array"):
        with pytest.raises((FileNotFoundError, zarr.errors.NodeNotFoundError)):
            zarr.open(path, mode="r")
    with pytest.raises(FileNotFoundError, match="not finished"):
        pl.open(out)
    report = blur(source).save(out, resume=True, **options)
    assert (report.tiles, report.resumed) == (10, 0.9) and "resumed at 90%" in str(report)
    assert report.decodes <= 0.9
    assert_same_bits(load(out), pl.apply(IMAGE, "gaussian:sigma=1", device=device))
    assert not work.exists()


@pytest.mark.parametrize("seed", generate.seeds(16, quick=4))
def test_any_stops_with_any_tiles_give_the_unbroken_result(seed, tmp_path, out, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(workspaces._OnDisk, "least_gap", 0)
    values = IMAGE.copy()
    values[20:70, :60] = 0  # chunks with no file
    source = store(tmp_path / "in.zarr", values, chunks=(7, 9), zarr_format=rng.choice([2, 3]))
    image = pl.open(source).uniform(5, mode=rng.choice(["wrap", "reflect"])).linear(3)
    layout = {"chunks": (6, 8), "shards": rng.choice(["none", (12, 16)]), **CPU}
    whole = image.save(tmp_path / "whole.zarr", **layout)

    def how():
        tile = rng.randint(1, 30), rng.randint(1, 30)
        return {"tile": tile, "route": rng.choice(["overlap", "own-halo"]), "resume": True}

    for share in sorted(rng.uniform(0.05, 0.8) for _ in range(3)):
        stopped(image, out, share, **how(), **layout)
    report = image.save(out, **how(), **layout)
    assert report.resumed >= share and report.clipped == whole.clipped > 0
    assert_same_bits(load(out), load(tmp_path / "whole.zarr"))


def test_a_finished_job_is_skipped_and_no_job_is_begun(source, out, tmp_path):
    assert blur(source).save(out, resume=True).resumed == 0
    before = snapshot(tmp_path)
    assert str(blur(source).save(out, resume=True)).startswith("Skipped")
    with pytest.raises(FileExistsError, match=r"left alone: .* sigma y=1,x=1, not y=2,x=2"):
        blur(source, 2).save(out, resume=True)
    assert snapshot(tmp_path) == before


def rewritten(source):
    zarr.open_array(source)[3, 3] = 7
    return blur(source)


def with_a_chunk_less(source):
    (source / "c/9/9").unlink()
    return blur(source)


def another(source):
    return blur(store(source.with_name("other.zarr"), IMAGE[::-1], chunks=(8, 10)))


@pytest.mark.parametrize(
    ("image", "options", "says"),
    [
        (lambda s: blur(s, 1.5), {}, "gaussian with sigma y=1,x=1, not y=1.5,x=1.5"),
        (lambda s: blur(s).linear(2), {}, "steps are gaussian, not gaussian,linear"),
        (lambda s: pl.open(s, axes="cx").gaussian(1), {}, "axes are yx, not cx"),
        (lambda s: pl.open(s, spacing="2um").gaussian(1), {}, "spacing is none, not y=2um"),
        (blur, {"dtype": "float32"}, "dtype uint16, not float32"),
        (blur, {"chunks": 20}, "chunks 8,10, not 20,20"),
        (blur, {"shards": (16, 20)}, "shards none, not 16,20"),
        (blur, {"codec": "gzip"}, "codecs zstd"),
        (rewritten, {}, "input has changed: .*in.zarr/c/0/0 was written since"),
        (with_a_chunk_less, {}, "input has changed"),
        (another, {}, "its input was .*in.zarr"),
        (lambda s: blur(store(s.with_name("b.zarr"), IMAGE[1:])), {}, "another shape"),
        (lambda s: blur(IMAGE), {}, "only an input that is a path"),
    ],
)
@pytest.mark.filterwarnings("ignore:This job cannot be resumed")
def test_another_job_is_refused_and_the_difference_named(source, out, work, image, options, says):
    stopped(blur(source), out, 0.5, tile=(40, 50))
    kept = snapshot(work / "array")
    with pytest.raises(ValueError, match=says):
        image(source).save(out, resume=True, **options)
    assert snapshot(work / "array") == kept and not out.exists()


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"device": {"backend": "gpu"}}, "back end is gpu, not cpu"),
        ({"version": 4}, "format version 4.*Upgrade"),
        ({"steps": 5}, "damaged"),
    ],
)
def test_a_record_that_does_not_suit_is_refused(source, out, work, change, says):
    stopped(blur(source), out, 0.5, tile=(40, 50), **CPU)
    record = work / "record.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(ValueError, match=says):
        blur(source).save(out, resume=True, **CPU)
    blur(source).save(out, overwrite=True, **CPU)
    assert_same_bits(load(out), BLURRED)


def test_work_is_thrown_away_only_on_request(source, out):
    stopped(blur(source, 3), out, 0.5, tile=1)
    with pytest.raises(FileExistsError, match="--resume"):
        blur(source, 3).save(out)
    assert blur(source).save(out, overwrite=True, **CPU).resumed == 0
    assert_same_bits(load(out), BLURRED)


def test_a_function_is_known_by_its_code_and_its_values(source, out):
    def adding(amount):
        return pl.open(source).map(lambda block: block + amount)

    stopped(adding(1), out, 0.5, tile=1)
    for other in (adding(2), pl.open(source).map(lambda block: block - 1)):
        with pytest.raises(ValueError, match="its steps have map"):
            other.save(out, resume=True)
    assert adding(1).save(out, resume=True).resumed == 0.5


MODULE = """
import functools, sys
import numba, numpy as np
GAIN = {0}
itself = sys.modules[__name__]
def helper(block, depth=1):
    return helper(block, depth - 1) if depth else np.add(block, {0})
def by_global(block):
    return [block * GAIN for _ in "x"][0]
def by_default(block, *, gain={0}):
    return block * gain
def by_helper(block):
    return helper(block)
def by_module(block):
    return block * itself.GAIN
by_partial = functools.partial(helper, depth=2)
class Scaler:
    def __call__(self, block):
        return block * {0}
by_object = Scaler()
@numba.njit
def by_compiler(block):
    return block * {0}
"""


@pytest.mark.parametrize("name", re.findall(r"by_\w+", MODULE))
def test_so_is_one_in_a_module(source, out, name, tmp_path, monkeypatch):
    def save(text):
        (tmp_path / "mine.py").write_text(text)
        monkeypatch.setitem(sys.modules, "mine", module := types.ModuleType("mine"))
        module.__file__ = str(tmp_path / "mine.py")
        exec(compile(text, module.__file__, "exec"), vars(module))
        return pl.open(source).map(getattr(module, name)).save(out, resume=True, **CPU)

    save(MODULE.format(2))
    assert save("UNUSED = 1\n" + MODULE.format(2)).resumed == 1
    with pytest.raises(FileExistsError, match="its steps have map"):
        save(MODULE.format(3))


def test_input_and_work_can_move_together(tmp_path):
    source = store(tmp_path / "a/in.zarr", IMAGE, chunks=(8, 10))
    stopped(blur(source), tmp_path / "a/out.zarr", 0.5, tile=1)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert blur(moved / "in.zarr").save(moved / "out.zarr", resume=True).resumed == 0.5


@pytest.mark.parametrize("shards", ["none", (16, 20)])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 30)])
def test_a_lost_or_half_written_file_is_made_again(source, out, work, shards, harm):
    stopped(blur(source), out, 0.9, tile=1, shards=shards, **CPU)
    written = sorted(work.glob("array/c/*/*"))
    for path in (written[0], written[-1]):
        harm(path)
    blur(source).save(out, resume=True, shards=shards, **CPU)
    assert_same_bits(load(out), BLURRED)


def test_a_torn_journal_costs_only_its_last_line(source, out, work):
    stopped(blur(source), out, 0.3, tile=1, **CPU)
    stopped(blur(source), out, 0.6, tile=1, resume=True, **CPU)
    last = max(work.glob("done-*"))
    os.truncate(last, last.stat().st_size - 9)
    assert 0.3 <= blur(source).save(out, resume=True, **CPU).resumed < 0.6
    assert_same_bits(load(out), BLURRED)


def test_a_repaired_input_is_taken_with_whatever_else_has_changed(source, out):
    (source / "c/9/9").write_bytes(b"damaged")
    with pytest.raises(OSError, match=r"in.zarr/c/9/9"):
        blur(source).save(out, tile=1, route="own-halo", **CPU)
    repaired = IMAGE.copy()
    repaired[0, 0] += 999
    array = zarr.open_array(source)
    array[72:, 90:], array[0, 0] = repaired[72:, 90:], repaired[0, 0]
    blur(source).save(out, resume=True, **CPU)
    assert_same_bits(load(out), pl.apply(repaired, "gaussian:sigma=1", **CPU))


def test_an_input_that_changes_under_the_job_is_noticed(source, out):
    def progress(done, total):
        if done == total // 2:
            time.sleep(0.2)
            zarr.open_array(source)[0, 0] = 1

    with pytest.raises(OSError, match="input has changed"):
        blur(source).save(out, tile=1, progress=progress)
    assert not out.exists()


@pytest.mark.parametrize(
    "layout", [{}, slow({"shards": (16, 20)}), slow({"zarr_format": 2, "order": "F"})]
)
@pytest.mark.parametrize("route", ["overlap", "own-halo"])
@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_file_that_is_away_for_a_while_is_not_taken_for_fill(
    layout, route, whole_folder, out, tmp_path
):
    keys = {"name": "v2", "separator": "/"}
    source = store(tmp_path / "in.zarr", IMAGE, chunks=(8, 10), chunk_key_encoding=keys, **layout)
    here, away = source / ("3" if whole_folder else "3/2"), tmp_path / "away"

    def progress(done, total):
        if not done:
            until(lambda: list(tmp_path.glob(".*/done-*")))
            here.rename(away)
        elif done == total:
            away.rename(here)

    with pytest.raises(OSError, match=r"in.zarr/3/\d was missing"):
        blur(source).save(out, tile=1, route=route, progress=progress, **CPU)
    if away.exists():
        away.rename(here)
    blur(source).save(out, resume=True, **CPU)
    assert_same_bits(load(out), BLURRED)


def test_a_change_that_is_undone_leaves_no_mark(source, out, tmp_path):
    def progress(done, total):
        if not done:
            until(lambda: list(tmp_path.glob(".*/done-*")))
            shutil.copy2(source / "c/1/1", tmp_path / "kept")
            shutil.copy(source / "c/2/2", source / "c/1/1")
        time.sleep(0.003)

    with pytest.raises(OSError, match="input has changed"):
        blur(source).save(out, tile=1, progress=progress, **CPU)
    shutil.copy2(tmp_path / "kept", source / "c/1/1")
    assert blur(source).save(out, resume=True, **CPU).resumed > 0
    assert_same_bits(load(out), BLURRED)


def test_a_file_that_goes_during_the_job_is_noticed(source, out, work):
    def progress(done, total):
        if done == total:
            (work / "array/c/0/0").unlink()

    with pytest.raises(OSError, match="were changed while the job ran"):
        blur(source).save(out, tile=1, progress=progress, **CPU)
    blur(source).save(out, resume=True, **CPU)
    assert_same_bits(load(out), BLURRED)


@pytest.mark.parametrize("shards", ["none", (16, 20)])
def test_a_tile_is_on_the_disk_before_the_journal_has_it(source, out, work, shards, monkeypatch):
    synced, noted, fsync, append = set(), [], os.fsync, workspaces._OnDisk.append
    unit = (8, 10) if shards == "none" else shards

    def note(workspace, line):
        for rows, columns in json.loads(line[9:]).get("boxes", ()):
            for y, x in np.ndindex(*map(math.ceil, np.divide((rows[1], columns[1]), unit))):
                if y * unit[0] >= rows[0] and x * unit[1] >= columns[0]:
                    path = work / f"array/c/{y}/{x}"
                    noted.append({p.stat().st_ino for p in (path, *path.parents[:3])} <= synced)
        append(workspace, line)

    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), synced.add(os.fstat(file).st_ino)))
    monkeypatch.setattr(workspaces._OnDisk, "append", note)
    stopped(blur(source), out, 0.9, tile=1, shards=shards)
    assert len(noted) > 20 and all(noted)


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("call", ["rename", slow("unlink"), slow("fsync"), "rmdir"])
def test_a_job_may_end_at_any_point_of_replacing(source, tmp_path, call, can_swap, monkeypatch):
    """The folders are copied as they stand before each call, which is what a kill would leave."""
    out, states, real = store(tmp_path / "0/out.zarr", IMAGE[:9]), [], getattr(os, call)
    image, ending = pl.open(source).gaussian(1), []

    def copying(*arguments, **options):
        if ending:
            states.append(shutil.copytree(out.parent, tmp_path / str(len(states) + 1)))
        return real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, call, copying)
        if not can_swap:
            patch.setattr(files, "exchange", lambda *_: False)
        options = {"overwrite": True, "chunks": 50, **CPU}
        image.save(out, progress=lambda done, total: done == total and ending.append(1), **options)
    assert states
    for state in states:
        whole = state / "out.zarr"
        if not (can_swap or whole.exists()):
            whole = state / ".out.zarr.partial/old"
        assert any(np.array_equal(load(whole), each) for each in (IMAGE[:9], BLURRED))
        image.save(state / "out.zarr", resume=True, **options)
        assert_same_bits(load(state / "out.zarr"), BLURRED)
        assert [path.name for path in state.iterdir()] == ["out.zarr"]


def test_a_job_that_cannot_be_resumed_leaves_nothing(tmp_path, out):
    stopped(pl.open(IMAGE), out, 0.5, chunks=10, tile=10)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("first", "then"), [(None, 3), (3, None)])
def test_the_default_number_of_levels_may_be_given_or_left_out(first, then, tmp_path):
    pixels, out = generate.image((16, 600), "uint16"), tmp_path / "out.ome.zarr"
    image = pl.open(store(tmp_path / "in.zarr", pixels, chunks=(16, 50)))
    stopped(image, out, 0.5, levels=first, tile=1, **CPU)
    with pytest.raises(ValueError, match="levels 3, not 2"):
        image.save(out, levels=2, resume=True, **CPU)
    assert 0.5 <= image.save(out, levels=then, resume=True, **CPU).resumed < 1
    assert sorted(zarr.open_group(out)) == ["0", "1", "2"]
    assert_same_bits(load(out / "0"), pixels)
    assert image.save(out, levels=first, resume=True, **CPU).resumed == 1
