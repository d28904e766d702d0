"""Replacing an output in an object store, and keeping two jobs apart there."""

import contextlib
import itertools
import os
import time

import dask
import dask.array as da
import generate
import numpy as np
import object_store
import pytest
import zarr
from generate import load, stopped, store
from images import ome_zarr, plate
from object_store import http_address, killed, late_claim, make_public
from paths import ROOT
from reference import assert_same_bits

import pipeline as pl
from pipeline.formats.output_format import new_files
from pipeline.storage import Layout, Writer, claims, locate, workspaces, writer

OLD = generate.image((20, 20), "uint8", seed=1) // 4 + 1
NEW = generate.image((20, 20), "uint8", seed=2) // 4 + 100
NEW[:10, :10] = 0  # This chunk gets no file, where the old output has one.

pytestmark = pytest.mark.slow


@pytest.fixture
def source(tmp_path):
    return store(tmp_path / "in.zarr", NEW)


def contents(s3, folder):
    return {key: about["ETag"] for key, about in s3.find(folder, detail=True).items()}


def has_work(s3, bucket):
    return any(".partial" in key for key in s3.find(bucket))


def if_it_opens(path):
    with contextlib.suppress(FileNotFoundError, zarr.errors.NodeNotFoundError):
        return load(path)
    return None


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE", 0)


def test_the_old_output_stays_until_the_new_one_is_complete(device, cli, s3, bucket, source):
    out = store(f"{bucket}/out.zarr", OLD)
    before, chunk = contents(s3, out), (source / "c/1/1").read_bytes()
    (source / "c/1/1").write_bytes(b"damaged")
    options = {"overwrite": True, "tile": 1, "route": "own-halo", "device": device}
    with pytest.raises(OSError, match=r"in.zarr/c/1/1"):
        pl.open(source).save(out, **options)
    assert contents(s3, out) == before
    (source / "c/1/1").write_bytes(chunk)
    assert pl.open(source).save(out, resume=True, **options).resumed > 0
    assert_same_bits(load(out), NEW)
    assert cli("verify", out)[0] == 0 and not has_work(s3, bucket)


def test_a_first_output_is_not_copied(bucket, source):
    with killed(lambda method, _: method == "copy") as dead:
        pl.open(source).save(f"{bucket}/out.zarr", overwrite=True)
    assert not dead
    assert_same_bits(load(f"{bucket}/out.zarr"), NEW)


def through_a_loader(out):
    def rows(start):
        block = dask.delayed(lambda: zarr.open_array(out, mode="r")[start : start + 10])()
        return da.from_delayed(block, (10, 20), OLD.dtype)

    return da.concatenate([rows(0), rows(10)])


def through_a_cache(out):
    return zarr.open_array(f"simplecache::{out}", mode="r")


@pytest.fixture
def public(s3, bucket):
    make_public(s3, bucket)


@pytest.mark.filterwarnings("ignore:fs .* was not created with")
@pytest.mark.parametrize("name", [through_a_loader, through_a_cache])
def test_an_input_that_reads_the_output_unseen_gives_the_right_result(device, bucket, name):
    out = store(f"{bucket}/out.zarr", OLD)
    try:
        pl.open(name(out)).linear(2).save(out, overwrite=True, device=device)
    except pl.PipelineError as refusal:
        assert "is the input" in str(refusal)
        assert_same_bits(load(out), OLD)
    else:
        assert_same_bits(load(out), OLD * 2)


def test_the_outputs_http_address_is_refused_as_the_input(s3, bucket, public):
    out = f"{bucket}/out.ome.zarr"
    pl.open(OLD).save(out)
    before = contents(s3, bucket)
    for given in (http_address(out), f"{http_address(out)}/0"):
        with pytest.raises(ValueError, match="under another name"):
            pl.open(given).linear(2).save(out, overwrite=True)
    assert contents(s3, bucket) == before
    s3.copy(out, copy := f"{bucket}/copy.ome.zarr", recursive=True)
    pl.open(http_address(copy)).linear(2).save(out, overwrite=True)
    assert_same_bits(load(f"{out}/0"), OLD * 2)


@pytest.mark.parametrize("moment", [("copy", "c/1/0"), ("remove", "record.json")])
def test_an_input_that_was_half_swapped_is_not_filtered_twice(s3, bucket, short_leases, moment):
    out = store(f"{bucket}/out.zarr", OLD)
    image, is_swapping = pl.open(through_a_loader(out)).linear(2), []

    def is_fatal(method, key):
        is_swapping.extend([True] * key.endswith("/swap") if method == "put" else [])
        return is_swapping and method == moment[0] and key.endswith(moment[1])

    with killed(is_fatal) as dead:
        image.save(out, overwrite=True)
    assert dead
    with pytest.raises(FileExistsError, match="filtered twice"):
        image.save(out, overwrite=True)
    assert_same_bits(load(out), OLD * 2)
    assert not has_work(s3, bucket)


@pytest.mark.parametrize(
    ("name", "key", "old_format"), [("a.zarr", "", 2), ("a.ome.zarr", "/0", 3)]
)
def test_a_kill_at_any_point_of_the_swap_is_resumed(
    s3, bucket, source, short_leases, name, key, old_format
):
    image, seen = pl.open(source), []
    for number in itertools.count():
        out, changes = f"{bucket}/{number}/{name}", []
        if key:
            pl.open(OLD).save(out, chunks=10)
        else:
            store(out, OLD, zarr_format=old_format, chunks=(10, 20))

        def is_fatal(method, key, changes=changes, number=number):
            if changes or (method == "put" and key.endswith("/swap")):
                changes.append(key)
            return len(changes) > number

        with killed(is_fatal) as dead:
            image.save(out, overwrite=True)
        if not dead:
            break
        found = if_it_opens(out + key)
        seen.append("none" if found is None else "old" if (found == OLD).all() else "new")
        if seen[-1] == "new":
            assert_same_bits(found, NEW)
        assert image.save(out, overwrite=True, resume=True).resumed == 1
        assert_same_bits(load(out + key), NEW)
        assert not has_work(s3, f"{bucket}/{number}")
    assert [state for state, _ in itertools.groupby(seen)] == ["old", "none", "new"]


def test_any_job_first_finishes_a_swap_and_keeps_what_was_added(s3, bucket, source, short_leases):
    out = store(f"{bucket}/out.zarr", OLD)
    with killed(lambda method, key: method == "copy" and key.endswith("c/1/1")):
        pl.open(source).save(out, overwrite=True)
    with pytest.raises(FileNotFoundError, match="not finished"):
        pl.open(out)
    s3.pipe(f"{out}/notes.txt", b"keep")
    with pytest.raises(FileExistsError, match=r"also holds notes\.txt"):
        pl.open(OLD).save(out, overwrite=True)
    assert_same_bits(load(out), NEW)
    assert s3.cat(f"{out}/notes.txt") == b"keep"


def test_a_staged_result_that_has_lost_files_is_not_swapped_in(s3, bucket, source, short_leases):
    out = store(f"{bucket}/out.zarr", OLD)
    with killed(lambda method, _: method == "copy"):
        pl.open(source).save(out, overwrite=True)
    s3.rm(s3.glob(f"{bucket}/.out.zarr.partial/array-*/c/1/1"))
    with pytest.raises(OSError, match="have since been removed"):
        pl.open(source).save(out, overwrite=True, resume=True)
    assert if_it_opens(out) is None


def test_an_old_plate_stays_until_the_new_one_is_resumed(s3, bucket, tmp_path):
    image = pl.open(plate(tmp_path / "in.zarr", {"A/1/0": OLD, "A/2/0": OLD}))
    image.save(out := f"{bucket}/out.ome.zarr")
    before = contents(s3, out)
    stopped(image.linear(2), out, 0.7, tile=16, overwrite=True)
    assert contents(s3, out) == before
    assert image.linear(2).save(out, overwrite=True, resume=True).resumed >= 0.5
    assert_same_bits(load(f"{out}/A/2/0/0"), OLD * 2)
    assert not has_work(s3, bucket)


def test_starting_again_keeps_what_was_added_to_an_unfinished_group(s3, bucket, tmp_path):
    image = pl.open(ome_zarr(tmp_path / "in.zarr", OLD, "yx"))
    stopped(image, out := f"{bucket}/out.ome.zarr", 0.5, tile=16)
    s3.pipe(f"{out}/mine/c/0", b"keep")
    with pytest.raises(FileExistsError, match="also holds mine"):
        image.save(out, overwrite=True)
    s3.rm(f"{out}/mine/c/0")
    image.linear(2).save(out, overwrite=True)
    assert_same_bits(load(f"{out}/0"), OLD * 2)


def test_a_plate_from_a_web_server_is_resumed_in_place(s3, bucket, public, tmp_path):
    given = plate(tmp_path / "in.zarr", {"A/1/0": OLD, "A/2/0": OLD})
    for path in given.glob("A/.z*"):
        path.unlink()
    s3.put(str(given), f"{bucket}/in.zarr", recursive=True)
    image, out = pl.open(http_address(f"{bucket}/in.zarr")), f"{bucket}/out.ome.zarr"
    stopped(image, out, 0.7, tile=16)
    image.save(out, resume=True)
    assert_same_bits(load(f"{out}/A/2/0/0"), OLD)


def test_an_old_output_that_may_not_be_changed_is_refused_before_any_work(bucket, source):
    out, told = store(f"{bucket}/out.zarr", OLD), []

    def protect(method, path):
        return (403, "AccessDenied") if method == "PUT" and "/out.zarr/" in path else None

    with object_store.proxy(protect) as endpoint, pytest.raises(OSError, match="AccessDenied"):
        options = {"storage_options": {"endpoint_url": endpoint}, "overwrite": True}
        pl.open(source).save(out, progress=lambda *done: told.append(done), **options)
    assert not told


def test_a_job_of_format_1_that_was_written_in_place_is_resumed(cli, s3, bucket):
    stored = ROOT / "tests/formats_s3/v1"
    for path in filter(os.path.isfile, stored.rglob("*")):
        s3.pipe(f"{bucket}/{path.relative_to(stored)}", path.read_bytes())
    with killed(lambda method, _: method == "copy") as dead:
        image = pl.open(f"{bucket}/in.zarr").maximum(1)
        report = image.save(f"{bucket}/out.zarr", resume=True, device="cpu")
    assert not dead and report.resumed == 0.5 and not has_work(s3, bucket)
    assert_same_bits(load(f"{bucket}/out.zarr"), load(stored / "in.zarr"))
    assert cli("verify", f"{bucket}/out.zarr")[0] == 0


def test_a_task_that_outlives_its_job_writes_nothing_more(s3, bucket, monkeypatch):
    monkeypatch.setattr(writer, "PERMIT_SECONDS", 0.2)
    workspace = workspaces.Workspace.of(locate(out := f"{bucket}/out.zarr"))
    with workspace.claimed():
        workspace.begin()
        workspace.folder.write(workspaces.RECORD, b'{"version": 1}')
    files = new_files(workspace.array, OLD.shape, OLD.dtype, Layout((10, 10)))
    with (
        pytest.raises(OSError, match="no such folder"),
        Writer(files, workspace.scratch).tile() as tile,
    ):
        pl.open(NEW).save(out, overwrite=True, chunks=10)
        rows = OLD[:10, :10].reshape(1, -1).view(np.uint8)
        tile.put((range(10), range(10)), tile.encode(rows, np.ones(1, bool)))
    assert_same_bits(load(out), NEW)


DEAD = b'{"host": "node7", "pid": 1, "token": "a", "beat": 1.0}'  # as format 1 wrote it


@pytest.mark.parametrize("has_expired", [False, True])
def test_of_two_claims_a_late_one_is_refused(s3, bucket, short_leases, has_expired):
    folder = f"{bucket}/work"
    if has_expired:
        s3.pipe(f"{folder}/lease", DEAD)
    with late_claim(folder) as outcome:
        first = claims.Lease(locate(folder))
        with pytest.raises(claims.Taken):
            outcome()
    first.check()
    first.release()
    assert not s3.find(bucket)


def test_a_takeover_that_arrives_two_jobs_later_is_refused(s3, bucket, short_leases):
    s3.pipe(f"{bucket}/work/lease", DEAD)
    with late_claim(folder := f"{bucket}/work") as outcome:
        claims.Lease(locate(folder)).release()
        third = claims.Lease(locate(folder))
        with pytest.raises(claims.Taken):
            outcome()
    third.check()
    third.release()
    assert not s3.find(bucket)


def test_a_holder_that_was_taken_for_dead_cannot_come_back(s3, bucket, short_leases):
    folder = locate(f"{bucket}/work")
    slow, successor = claims.Lease(folder), claims.Lease(folder)
    time.sleep(2 * claims.BEAT)
    with pytest.raises(OSError, match="taken it over"):
        slow.check()
    slow.release()
    successor.check()
    successor.release()
    assert not s3.find(bucket)
