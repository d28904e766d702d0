"""Progress counts the work within tiles and every pass, and says when it cannot know the rest."""

import threading
import types

import generate
import numpy as np
import pytest
from generate import store
from images import plate

import pipeline as pl
from pipeline.diagnostics.batch_monitor import BatchMonitor
from pipeline.diagnostics.meter import STAGES
from pipeline.diagnostics.monitor import _moving
from pipeline.diagnostics.pace import Pace
from pipeline.diagnostics.tile_progress import TileProgress
from pipeline.diagnostics.watch import Audience
from pipeline.execution import schedulers
from pipeline.execution.work import Work
from pipeline.formats.tiff.tiff_output import Tiff
from pipeline.jobs.job import Job
from pipeline.steps import parse_steps
from pipeline.storage import Disk


def told(source, output, *steps, **options):
    """Run a job, and return every state of its progress that it showed."""
    states = []
    job = Job(Disk(source), Disk(output), parse_steps(steps), options).opened()
    job.run(None, Audience(states.append))
    assert [each.share for each in states] == sorted(each.share for each in states)
    assert (states[0].share, states[-1].share, states[-1].seconds_left) == (0, 1, 0)
    return states


def gated_job(image, folder, save):
    """Save an image whose later blocks wait until the progress has shown its earlier ones."""
    gate, calls = folder / "gate", []

    def held_back(block):
        import time

        while block.min() > 0 and not gate.exists():
            time.sleep(0.01)
        return block

    def progress(done, total):
        calls.append(done / total)
        if done:
            gate.touch()

    opener = threading.Timer(60, gate.touch)
    opener.start()
    report = save(image.map(held_back, check=False), progress)
    opener.cancel()
    return report, calls


HALF_ZERO = np.repeat(np.array([0, 1], "uint8"), 2048 * 1100).reshape(-1, 2048)


@pytest.mark.within_tiles
@pytest.mark.parametrize("on_cluster", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_work_within_one_tile_counts(on_cluster, tmp_path, out):
    def save(image, progress):
        return image.save(out, tile=4096, device="cpu", progress=progress)

    image = pl.open(store(tmp_path / "in.zarr", HALF_ZERO, chunks=(275, 2048), fill_value=7))
    if on_cluster:
        with pl.cluster(device="cpu", workers=1):
            report, calls = gated_job(image, tmp_path, save)
    else:
        report, calls = gated_job(image, tmp_path, save)
    assert report.tiles == 1 and calls[0] == 0 and 0.1 < calls[1] < 0.9 and calls[-1] == 1


def test_the_work_within_the_images_of_a_plate_counts(tmp_path):
    def save(image, progress):
        return image.save(tmp_path / "out.ome.zarr", device="cpu", levels=1, progress=progress)

    source = plate(tmp_path / "in.zarr", dict.fromkeys(["A/1/0", "A/2/0"], HALF_ZERO[:8, :8]))
    for level in source.glob("A/?/0/s0"):  # The helper's chunks are too small for such an image.
        store(level, HALF_ZERO, chunks=(275, 2048), fill_value=7, zarr_format=2, overwrite=True)
    _, calls = gated_job(pl.open(source), tmp_path, save)
    assert calls[0] == 0 and 0.05 < calls[1] < 0.9 and calls[-1] == 1


def test_the_passes_of_a_pyramid_count(tmp_path):
    source = store(tmp_path / "in.zarr", generate.image((128, 128)), chunks=(16, 16))
    states = told(source, tmp_path / "out.ome.zarr", "uniform", levels=4, tile=(16, 16))
    later = [each for each in states if each.doing == "making the pyramid"]
    assert 0.6 < later[0].share < 0.9 and later[0].seconds_left > 0


def test_assembling_a_tiff_counts(tmp_path, monkeypatch):
    calls, usual = [], Tiff.assemble
    monkeypatch.setattr(Tiff, "assemble", lambda *given: (calls.append("file"), usual(*given)))
    image = pl.open(generate.image((64, 64)))
    image.save(tmp_path / "out.tif", progress=lambda done, total: calls.append(done / total))
    before, *after = calls[calls.index("file") - 1], *calls[calls.index("file") + 1 :]
    assert 0.8 < before < after[0] < after[-1] == 1


@pytest.mark.parametrize(("tol", "says"), [(True, "at most "), (False, "")])
def test_the_time_left_of_a_loop_that_may_end_early_is_a_bound(tol, says, tmp_path, out):
    source = store(tmp_path / "in.zarr", generate.image((32, 32)))
    step = {"iterate": {"steps": ["uniform"], "n": 10**6 if tol else 40, "depth": 1}}
    step["iterate"] |= {"tol": 1e-3 * float(np.ptp(generate.image((32, 32))))} if tol else {}
    texts = list(map(str, told(source, out, step)))
    assert texts[0] == "0%, time left unknown" and texts[-1].endswith("/s, 0.0 s left")
    estimates = [text for text in texts if "unknown" not in text][:-3]
    assert (
        estimates and (f"/s, {says}" in estimates[0]) and ("at most" in estimates[0]) == bool(tol)
    )


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize("lead_in", [0, 4])
def test_a_simulated_minute_is_estimated_after_its_first_fifth(threads, lead_in):
    """Threads finish their blocks in waves, after some seconds of compiling."""
    pace, waves = Pace(), 32
    for now in np.arange(0, 54, 0.5):
        done = threads * int(max(now - lead_in, 0) / (60 - lead_in) * waves)
        pace.note(now, done)
        if now >= 12:
            assert pace.seconds_for(threads * waves - done, now) == pytest.approx(60 - now, rel=0.3)


@pytest.mark.parametrize("sub_tiles", [6, 10, 40])
@pytest.mark.parametrize("writing", [0, 0.6])
def test_a_simulated_gpu_counts_down_between_its_sub_tiles(sub_tiles, writing):
    """Each kernel takes seconds. Writing its result is reported later, and counts for little."""
    pace, warm_up = Pace(), 1.5
    pace.has_warmed_up(warm_up)

    def ended(now):
        return int(max(now - warm_up, 0) / (60 - warm_up - writing) * sub_tiles)

    for now in np.arange(warm_up, 54, 0.5):
        done = 0.998 * ended(now) + 0.002 * ended(now - writing)
        pace.note(now, done)
        if now >= 12:
            assert pace.seconds_for(sub_tiles - done, now) == pytest.approx(60 - now, rel=0.15)


@pytest.fixture
def counted(monkeypatch):
    """The pixels of each call that the tiles count, by stage."""
    calls, stage = {"read": [], "kernel": [], "write": []}, TileProgress.stage

    def counting(tile, name, pixels):
        calls[name].append(pixels)
        return stage(tile, name, pixels)

    monkeypatch.setattr(TileProgress, "stage", counting)
    return calls


@pytest.mark.parametrize("route", ["overlap", "own-halo"])
@pytest.mark.parametrize("case", ["plain", "in portions", "wrapped crop"])
def test_each_pixel_counts_as_read_once(case, route, counted, monkeypatch, tmp_path, out):
    """A tile is taken in portions once its GPU has run out of memory."""
    if case == "in portions":
        monkeypatch.setattr(Work, "_halved", lambda *_: (16, 16))
    image = pl.open(store(tmp_path / "in.zarr", generate.image((128, 128)), chunks=(16, 16)))
    image = image[10:100, 10:100].uniform(5, mode="wrap") if "crop" in case else image.uniform(3)
    image.save(out, tile=32, chunks=16, route=route, device="cpu")
    assert sum(counted["read"]) == pytest.approx(np.prod(image.shape))


def test_the_smaller_levels_of_a_tile_are_part_of_its_writing(counted, tmp_path):
    image = pl.open(generate.image((64, 64))).uniform(3)
    image.save(tmp_path / "out.ome.zarr", tile=64, chunks=64, levels=2, device="cpu")
    assert sorted(counted["write"]) == pytest.approx([0.2 * 64 * 64, 0.8 * 64 * 64])


def test_a_slow_input_does_not_make_the_pyramid_seem_slow():
    stages = dict.fromkeys(STAGES, 0) | {"encode": 2, "write": 1}
    assert [_moving(stages | {"read": seconds}) for seconds in (1, 100)] == [4, 6]


def test_a_job_that_slows_down_a_hundredfold_is_still_followed():
    pace = Pace()
    for second in range(1, 101):
        pace.note(second, 100 * min(second, 10) + max(second - 10, 0))
    assert pace.rate == pytest.approx(1)


@pytest.mark.parametrize("burst", [0.5, 0.9])
def test_a_burst_of_empty_tiles_at_the_start_does_not_set_the_pace(burst):
    pace = Pace()
    for now in np.arange(1, 54, 0.25):
        pace.note(now, done := burst + (1 - burst) * (now - 1) / 59)
        if now >= 12:
            assert pace.seconds_for(1 - done, now) == pytest.approx(60 - now, rel=0.05)


def test_the_pace_recovers_from_work_that_was_overrated():
    """Kernels run ahead of the first writes, whose cost is known only later."""
    pace = Pace()
    pace.note(1, 0.3)
    for second in range(5, 13):
        pace.note(second, second / 60)
    assert pace.seconds_for(48 / 60, now=12) == pytest.approx(48)


def test_the_clock_does_not_restart_once_work_has_been_seen():
    pace = Pace()
    pace.note(10, 0.2)
    pace.note(20, 0)
    pace.has_warmed_up(21)
    pace.note(30, 0.5)
    assert pace.seconds_for(0.5, now=30) == pytest.approx(30)


def test_the_estimate_of_a_stalled_job_does_not_run_down_to_nothing():
    pace = Pace()
    for second in range(15, 40):
        pace.note(second, min(second - 14, 10))
    assert pace.seconds_for(10, now=39) == pytest.approx(10 / pace.rate - 1)


def test_one_large_image_among_small_ones_counts_by_its_size(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("pipeline.diagnostics.batch_monitor.time", clock)
    monitor = BatchMonitor("", "", list(map(str, range(41))), [], Audience())
    monitor.learn(40, 200 * 10**6)
    for number in range(40):
        clock.now += 0.01
        monitor.settle(number, "done", size=8000, seconds=0.01)
        monitor.see({40: 0})
    clock.now = 5
    assert monitor.progress.share < 0.2 and monitor.progress.seconds_left is None
    monitor.see({40: 0.25})
    assert monitor.progress.seconds_left == pytest.approx(15, rel=0.1)


def test_the_time_before_the_first_kernel_is_not_taken_for_work():
    pace = Pace()
    pace.has_warmed_up(4)
    pace.has_warmed_up(5)
    pace.note(10, 1)
    assert pace.seconds_for(7, now=12) == pytest.approx(7 * 6 - 2)


def test_the_samples_of_a_long_job_stay_few():
    pace = Pace()
    for second in range(1, 100_000):
        pace.note(second, 3 * second)
    assert pace.rate == pytest.approx(3) and len(pace._samples) < 600


def test_workers_are_not_asked_again_before_they_have_answered():
    class Silent:
        asked = 0

        def ask(self, question):
            self.asked += 1
            return schedulers.futures.Future()

    poll = schedulers.Poll(scheduler := Silent(), int)
    poll._due = 0
    assert [poll.answers() for _ in range(3)] == [None] * 3 and scheduler.asked == 1
