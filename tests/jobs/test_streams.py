"""Small images are saved as a stream, in which one thread of a worker does all of an image."""

import dataclasses
import gc
import json
import os
import shutil
import signal
import threading
import time
import tracemalloc
import weakref
from collections import Counter
from pathlib import Path
from traceback import format_exception

import generate
import numpy as np
import pytest
import tifffile
import zarr
from generate import load, snapshot, store
from images import plate
from reference import assert_right, assert_same_bits

import pipeline as pl
from pipeline.clusters.workers import current_client
from pipeline.errors import ClaimedError, ReadError, RunError
from pipeline.jobs.batches import Batch
from pipeline.jobs.job import Job
from pipeline.jobs.job_files import read_job_file
from pipeline.outputs import saving
from pipeline.plan import search

STEPS = [{"gaussian": {"sigma": 1.5}}]
SHAPES = [(40, 50), (40, 50), (33, 70), (40, 50), (33, 70), (5, 3)]

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def inputs(count=6, dtype="uint16"):
    images = [generate.image(SHAPES[n % len(SHAPES)], dtype, seed=n) for n in range(count)]
    for number, image in enumerate(images):
        store(Path(f"raw/{number:03}.zarr"), image, chunks=(16, 16))
    return images


def batch(suffix=".zarr", tell=None, on_outcome=lambda outcome: None, **options):
    """Run a batch on the current cluster, and return it with the inputs that ran alone."""
    stated = {"version": 1, "input": "raw/*", "output": f"out/{{name}}{suffix}", "steps": STEPS}
    Path("job.yaml").write_text(json.dumps(stated | options))
    alone = batch.alone = []
    jobs = read_job_file(Path("job.yaml"), {})
    work = Batch("job.yaml", jobs, on_outcome, lambda job, plan: alone.append(job.input.name))
    batch.last = work
    if work.needs_workers():
        work.run(tell)
    return [outcome.status for outcome in work.outcomes], alone


def outputs():
    """The names in the output folder, hidden ones included."""
    return sorted(path.name for path in Path("out").iterdir())


@pytest.fixture
def no_garbage_collector():
    """Turn the collector off. It may not run for hundreds of images, so tiles must not need it."""
    assert current_client() is None, "the images must be saved in this process"
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def buffers(device_class, monkeypatch):
    """Weak references to the tiles that are allocated, which tracemalloc does not see."""
    found, allocate = [], device_class.allocate

    def noting(*given):
        found.append(weakref.ref(array := allocate(*given)))
        return array

    monkeypatch.setattr(device_class, "allocate", noting)
    return found


def alive(references):
    return sum(each() is not None for each in references)


def wells(count):
    return {f"A/{n + 1}/0": generate.image((30, 40), "uint8", seed=n) for n in range(count)}


@pytest.mark.parametrize("suffix", [".zarr", ".ome.zarr", ".tif", ".png"])
def test_each_output_is_that_of_a_job_of_its_own(device, suffix, cli):
    images = inputs()
    assert batch(suffix, device=device) == (["done"] * 6, [])
    assert outputs() == [f"{number:03}{suffix}" for number in range(6)]
    for number, image in enumerate(images):
        source, out = pl.open(f"raw/{number:03}.zarr").apply(STEPS), f"out/{number:03}{suffix}"
        assert_right(found := pl.open(out).compute(), image, STEPS, "yx")
        assert_same_bits(found, source.compute(device=device))
        assert source.save(out, resume=True, device=device).workers == 0
    assert cli("verify", f"out/002{suffix}")[0] == 0


@pytest.mark.parametrize("codec", ["gzip", "zstd", "none"])
@pytest.mark.parametrize(("dtype", "shape"), [("float32", (70, 90)), ("uint8", (70, 90, 3))])
def test_tiffs_that_are_assembled_in_memory(codec, dtype, shape):
    image = generate.image(shape, dtype)
    image[:48, :48] = 0  # The first tile is left blank.
    Path("raw").mkdir()
    for name in "ab":
        tifffile.imwrite(f"raw/{name}.tif", image, compression="zlib", rowsperstrip=16)
    assert batch(".tif", codec=codec, chunks=[32, 32]) == (["done"] * 2, [])
    assert_right(tifffile.imread("out/b.tif"), image, STEPS, "yxc"[: image.ndim])


def test_each_shape_is_planned_once_and_each_input_opened_once(monkeypatch):
    inputs(12)
    planned, opened, lock = Counter(), Counter(), threading.Lock()
    plan_pass, plan, open_job = search.plan_pass, search._planned, Job.opened

    def one_at_a_time(*given):
        with lock:
            return plan_pass(*given)

    monkeypatch.setattr("pipeline.plan.planner.plan_pass", one_at_a_time)
    monkeypatch.setattr(search, "_planned", lambda p, *a: planned.update([p.shape]) or plan(p, *a))
    monkeypatch.setattr(Job, "opened", lambda job: opened.update([job.input.name]) or open_job(job))
    assert batch()[0] == ["done"] * 12
    assert planned == dict.fromkeys(SHAPES, 1)
    assert opened == {
        f"{n:03}.zarr": 1 + (n == 0) for n in range(12)
    }  # The client checks the first.


def test_images_of_one_shape_in_other_layouts_get_their_own_plans():
    image = generate.image((96, 96), "uint16")
    layouts = [{"chunks": (8, 8)}, {"chunks": (12, 12)}, {"chunks": (8, 8), "shards": (48, 48)}]
    for number, layout in enumerate(layouts * 2):
        store(Path(f"raw/{number}.zarr"), image, **layout)
    assert batch(tile=16) == (["done"] * 6, [])
    assert [outcome.report.tiles for outcome in batch.last.outcomes] == [36, 16, 4] * 2
    for number in range(6):
        assert_right(load(f"out/{number}.zarr"), image, STEPS, "yx")


def test_large_images_run_alone_after_the_small_ones(monkeypatch):
    images, order = inputs(), []
    monkeypatch.setattr(saving, "SMALL", 40 * 50 * 2)
    found = batch(on_outcome=lambda outcome: order.append(outcome.job.input.name))
    assert found == (["done"] * 6, ["002.zarr", "004.zarr"]) and order[-2:] == found[1]
    assert_right(load("out/004.zarr"), images[4], STEPS, "yx")


def test_an_image_that_does_not_fit_a_threads_share_of_the_memory_runs_alone():
    inputs(2)
    store(Path("raw/big.zarr"), image := generate.image((500, 500), "uint16"), chunks=(500, 500))
    least = pl.open("raw/big.zarr").apply(STEPS).plan(device="cpu", chunks=500).memory
    for memory in range(least, 0, -least // 20):
        try:
            pl.open("raw/big.zarr").apply(STEPS).plan(device="cpu", chunks=500, memory=memory)
        except MemoryError:
            break
        least = memory
    assert batch(device="cpu", memory=least) == (["done"] * 3, ["big.zarr"])
    assert_right(load("out/big.zarr"), image, STEPS, "yx")


def test_the_tiles_of_an_earlier_job_are_reused():
    images = inputs(2)
    generate.stopped(pl.open("raw/001.zarr").apply(STEPS), "out/001.zarr", 0.4, tile=16)
    assert batch() == (["done"] * 2, [])
    assert 0.4 <= batch.last.outcomes[1].report.resumed < 1
    assert_right(load("out/001.zarr"), images[1], STEPS, "yx")
    assert outputs() == ["000.zarr", "001.zarr"]


def test_after_an_interrupt_the_outcomes_agree_with_the_disk(monkeypatch):
    inputs(30)
    usual, published = saving.finishing.publish, []

    def slowly(*given):
        usual(*given)
        published.append(time.sleep(0.1))

    def interrupt(progress):
        if len(published) >= 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(saving.finishing, "publish", slowly)
        batch(tell=interrupt, device="cpu")
    done = [each.job.output.name for each in batch.last.outcomes if each.status == "done"]
    assert 3 <= len(done) < 30 and outputs() == done
    before = snapshot(Path("out", done[0]))
    assert Counter(batch(device="cpu")[0]) == {"skipped": len(done), "done": 30 - len(done)}
    assert snapshot(Path("out", done[0])) == before


def test_a_plate_saves_its_good_wells_and_names_the_bad_ones():
    source = plate(Path("in.zarr"), wells(5))
    for well in ("A/2", "A/4"):
        (source / well / "0/s0/0.0").write_text("?")
    with pytest.raises(ReadError, match="A/2/0") as raised:
        pl.open(source).uniform(3).save("out.ome.zarr")
    assert "1 more image failed: A/4/0" in raised.value.__notes__
    made = Path(".out.ome.zarr.partial/array").glob("A/*/0")
    assert sorted(path.parent.name for path in made) == ["1", "3", "5"]


def test_a_plate_with_a_missing_well_is_refused_before_any_work(cli):
    shutil.rmtree(plate(Path("in.zarr"), wells(3)) / "A/2/0")
    for more in ((), ("--dry-run",)):
        status, _, error = cli("run", "in.zarr", "out.ome.zarr", "--cluster", "none", *more)
        assert status == 2 and "A/2/0, which is not there" in error
    assert [path.name for path in Path().iterdir()] == ["in.zarr"]


def test_a_well_that_the_steps_do_not_suit_fails_the_run_and_the_dry_run(cli):
    source = plate(Path("in.zarr"), wells(3))
    store(source / "A/2/0/s0", np.ones((30, 40), "complex64"), zarr_format=2, overwrite=True)
    words = "run", "in.zarr", "out.ome.zarr", "--cluster", "none"
    assert cli(*words, "--dry-run")[0] == 2
    status, _, error = cli(*words)
    assert status == 1 and "error: A/2/0: " in error and "--resume" in error


def test_a_plates_progress_is_in_the_pixels_of_all_its_images():
    images, calls = wells(2) | {"B/1/0": np.ones((90, 70), "uint8")}, []
    pl.open(plate(Path("in.zarr"), images)).save("o.ome.zarr", progress=lambda *a: calls.append(a))
    total = sum(each.size for each in images.values())
    assert calls == sorted(calls) and (calls[0], calls[-1]) == ((0, total), (total, total))


def test_a_larger_image_of_a_stream_keeps_its_finished_tiles(monkeypatch):
    images = inputs(2)
    monkeypatch.setattr(search, "_ONE_TILE", 1)
    monkeypatch.setattr(search, "_STREAMED_TILE", 1)
    whole = (chunk := Path("raw/001.zarr/c/2/3")).read_bytes()
    chunk.write_text("damaged")
    assert batch() == (["done", "failed"], [])
    chunk.write_bytes(whole)
    assert batch()[0] == ["skipped", "done"] and 0 < batch.last.outcomes[1].report.resumed < 1
    assert_right(load("out/001.zarr"), images[1], STEPS, "yx")


def test_outputs_may_be_taken_away_as_soon_as_they_appear():
    inputs(12)
    found = batch(on_outcome=lambda outcome: shutil.rmtree(outcome.job.output.path))
    assert found == (["done"] * 12, []) and outputs() == []


def test_empty_attributes_are_damage_and_not_an_absence():
    store(Path("in.zarr"), np.ones((3, 3)), zarr_format=2, attributes={"_FillValue": 1})
    Path("in.zarr/.zattrs").write_bytes(b"")
    with pytest.raises(ValueError, match=r"Cannot open in\.zarr as Zarr"):
        pl.open("in.zarr")


def test_an_error_of_the_progress_callback_stops_a_plate():
    def refuse(done, total):
        if done:
            raise ValueError("enough")

    with pytest.raises(Exception, match="enough"):
        pl.open(plate(Path("in.zarr"), wells(3))).save("out.ome.zarr", progress=refuse)
    assert not Path("out.ome.zarr").exists()


@pytest.mark.parametrize("suffix", [".zarr", ".ome.zarr", ".tif", ".png"])
@pytest.mark.usefixtures("no_garbage_collector")
def test_no_image_waits_for_the_garbage_collector(device, suffix, buffers):
    noise = np.random.default_rng(0).integers(2**16, size=(1024, 1024), dtype="uint16")
    for number in range(4):
        store(Path(f"raw/{number}.zarr"), noise, chunks=(512, 512))
    batch(suffix, device=device)  # for the imports
    gc.collect()
    tracemalloc.start()
    try:
        assert batch(suffix, device=device, overwrite=True) == (["done"] * 4, [])
        assert len(buffers) >= 8 and not alive(buffers)
        before = tracemalloc.get_traced_memory()[0]
        gc.collect()
        assert before - tracemalloc.get_traced_memory()[0] < noise.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("route", ["stream", "alone", "handed back"])
@pytest.mark.parametrize("stage", ["read", "compute", "write"])
@pytest.mark.usefixtures("no_garbage_collector")
def test_a_failed_image_keeps_none_of_its_pixels(
    device, device_class, buffers, stage, route, monkeypatch
):
    inputs(4)

    def fail(*given):
        buffers.append(weakref.ref(_local_variable := np.zeros(1)))
        buffers.extend(weakref.ref(each) for each in given if hasattr(each, "nbytes"))
        is_streamed = not batch.alone
        raise ClaimedError("busy") if route == "handed back" and is_streamed else ValueError("bad")

    monkeypatch.setattr(device_class, stage, fail)
    monkeypatch.setattr(saving, "SMALL", saving.SMALL * (route != "alone"))
    statuses, alone = batch(device=device)
    assert statuses == ["failed"] * 4 and len(alone) == 4 * (route != "stream")
    assert all("in fail" in "".join(format_exception(each.error)) for each in batch.last.outcomes)
    assert len(buffers) >= 8 and not alive(buffers)


@pytest.mark.parametrize("count", [1, 3])
def test_a_plates_error_keeps_its_cause_and_leaves_the_callers_error_alone(count):
    cause = LookupError("the user's own")

    def fail(block):
        if block.size > 100:
            raise cause
        return block

    plate(Path("plate.ome.zarr"), wells(count))
    try:
        raise KeyError("first attempt")
    except KeyError as earlier:
        own_traceback = earlier.__traceback__
        with pytest.raises(RunError) as raised:
            pl.open("plate.ome.zarr").map(fail, check=False).save("out.ome.zarr", device="cpu")
        assert earlier.__traceback__ is own_traceback
    assert raised.value.__cause__ is cause
    assert "raise cause" in "".join(format_exception(cause))


class TestOnACluster:
    def test_the_client_opens_only_the_first_image(self, client, monkeypatch):
        images, opened, usual = inputs(40), [], Job.opened
        monkeypatch.setattr(Job, "opened", lambda job: opened.append(job) or usual(job))
        assert batch() == (["done"] * 40, []) and len(opened) == 1
        reports = [outcome.report for outcome in batch.last.outcomes]
        assert {name for each in reports for name in each.worker_seconds} == set(client.nthreads())
        assert reports[7].output == "out/007.zarr"
        for number, image in enumerate(images):
            assert_right(load(f"out/{number:03}.zarr"), image, STEPS, "yx")

    def test_a_few_images_that_are_not_tiny_get_all_the_workers(self, client, monkeypatch):
        monkeypatch.setattr("pipeline.outputs.streaming._TINY", 40 * 50 * 2)
        inputs(3)
        assert batch() == (["done"] * 3, ["002.zarr"])
        store(Path("raw/more.zarr"), generate.image((33, 70), "uint16"))
        assert batch(overwrite=True) == (["done"] * 4, [])

    def test_a_workers_warnings_and_errors_reach_the_user(self, client):
        inputs(3)
        zarr.create_array("raw/empty.zarr", shape=(9, 9), dtype="uint8")
        Path("raw/001.zarr/c/0/0").write_text("damaged")
        with pytest.warns(pl.PipelineWarning, match="empty.zarr has no chunks"):
            assert batch()[0] == ["done", "failed", "done", "done"]
        error = batch.last.outcomes[1].error
        assert isinstance(error, ReadError) and "001.zarr/c/0/0" in str(error)
        assert "chunk_reader.py" in str(error.__cause__)  # the worker's traceback, for --debug
        assert outputs() == ["000.zarr", "002.zarr", "empty.zarr"]

    def test_a_plate_with_a_function_is_skipped_the_second_time(self, client):
        images, offsets = wells(4), np.arange(2)
        image = pl.open(plate(Path("in.zarr"), images)).map(lambda block: block + offsets[1])
        report = image.save("out.ome.zarr")
        assert (report.images, report.workers) == (4, 2)
        for path, values in images.items():
            assert_same_bits(load(f"out.ome.zarr/{path}/0"), values.astype("float32") + 1)
        assert image.save("out.ome.zarr", resume=True).workers == 0

    def test_an_error_that_cannot_be_pickled_fails_only_its_image(self, client):
        def fussy(block):
            if block.shape[0] == 7:
                raise ValueError("too short", threading.Lock())
            return block

        source = plate(Path("in.zarr"), wells(3) | {"B/1/0": np.ones((7, 9), "uint8")})
        with pytest.raises(pl.PipelineError, match="too short"):
            pl.open(source).map(fussy).save("out.ome.zarr")
        assert len(list(Path(".out.ome.zarr.partial/array").glob("*/*/0"))) == 3

    @pytest.mark.slow
    def test_a_killed_worker_costs_no_image(self, client):
        """Without resume, an image that the lost worker had published must not count as foreign."""
        images, pids = inputs(120), list(client.run(os.getpid).values())

        def kill_once(progress):
            if len(pids) == 2 and progress.share > 0.2:
                os.kill(pids.pop(), signal.SIGKILL)

        assert (
            batch(tell=kill_once, on_outcome=lambda each: str(each.report), resume=False)[0]
            == ["done"] * 120
            and len(pids) == 1
        )
        assert len(outputs()) == 120
        for number, image in enumerate(images):
            assert_right(load(f"out/{number:03}.zarr"), image, STEPS, "yx")
        client.wait_for_workers(2, timeout=60)

    def test_a_task_that_dask_cancels_costs_no_image(self, client, monkeypatch, tmp_path):
        from pipeline.outputs.stream_tasks import Stream
        from pipeline.util import threads

        @dataclasses.dataclass(frozen=True)
        class CancelledOnce(Stream):
            def run(self, images):
                if not (tmp_path / "cancelled").exists():
                    (tmp_path / "cancelled").touch()
                    threads.stop(self.attempt)
                return Stream.run(self, images)

        inputs(8)
        monkeypatch.setattr("pipeline.outputs.streaming.Stream", CancelledOnce)
        assert batch(resume=False)[0] == ["done"] * 8 and (tmp_path / "cancelled").exists()

    def test_a_task_that_runs_twice_reports_its_own_outputs_as_done(self, client, monkeypatch):
        from pipeline.outputs.stream_tasks import Stream

        @dataclasses.dataclass(frozen=True)
        class Twice(Stream):
            def run(self, images):
                Stream.run(self, images)
                return Stream.run(self, images)

        inputs(4)
        monkeypatch.setattr("pipeline.outputs.streaming.Stream", Twice)
        assert batch(resume=False)[0] == ["done"] * 4
        assert all(str(each.report).startswith("Wrote out/") for each in batch.last.outcomes)
        assert batch(resume=False)[0] == ["left alone"] * 4
