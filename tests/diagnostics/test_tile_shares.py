"""How a tile's stages add up to its share, on a clock that the test sets."""

import types

import pytest

from pipeline.diagnostics import tile_progress
from pipeline.diagnostics.pace import Pace
from pipeline.diagnostics.stage_costs import Costs
from pipeline.diagnostics.tile_progress import TileProgress, tracked
from pipeline.util import transfers

BOX = (range(100),)


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1.0, perf_counter=lambda: clock.now)
    for module in "tile_progress", "stage_costs":
        monkeypatch.setattr(f"pipeline.diagnostics.{module}.time", clock)
    return clock


def spend(clock, tile, stage, seconds, pixels):
    with tile.stage(stage, pixels):
        clock.now += seconds


@pytest.mark.parametrize(
    ("threads_per_gpu", "read", "kernel", "write", "expected"),
    [
        (16, (30, 100), (1.9, 10), (0.1, 10), 0.1),  # the kernels are slower than 16 threads
        (16, (0, 100), (0.01, 60), (80, 20), 0.2),  # a slow codec sets the pace
        (16, (60, 60), (0.01, 40), (20, 20), 0.4),  # a slow store: threads have spent 80 s of 200
        (1, (2, 100), (3, 50), (0.5, 25), 0.55),  # a CPU has spent 5.5 s of 2 + 6 + 2
    ],
)
def test_a_tile_counts_the_slower_of_its_gpu_and_its_threads(
    clock, threads_per_gpu, read, kernel, write, expected
):
    """Each stage is given as its seconds so far, and the pixels of 100 that it has passed."""
    tile = TileProgress(BOX, Costs(threads_per_gpu))
    for stage, spent in {"kernel": kernel, "read": read, "write": write}.items():
        spend(clock, tile, stage, *spent)
    assert tile.share == pytest.approx(expected)


def test_a_tile_that_is_handed_its_input_does_not_wait_for_reads(clock):
    spend(clock, TileProgress(BOX, costs := Costs(1)), "read", 6, 100)
    spend(clock, tile := TileProgress(BOX, costs, is_read=True), "kernel", 1, 50)
    assert tile.share == pytest.approx(7 / 8)


def test_writes_that_wait_behind_kernels_cost_nothing(clock):
    spend(clock, tile := TileProgress(BOX, Costs(2)), "kernel", 6, 10)
    with tile.stage("write", 1), tile.stage("write", 1):
        spend(clock, tile, "kernel", 6, 10)
        assert tile.share == pytest.approx(0.2)


def test_nothing_counts_in_the_first_moments_unless_a_write_has_been_timed(clock):
    spend(clock, tile := TileProgress(BOX, Costs(1, writes=True)), "kernel", 1, 50)
    assert tile.share == 0
    spend(clock, tile, "write", 1, 10)
    assert tile.share == pytest.approx(2 / 12)


def test_stages_that_run_ahead_of_a_slow_first_write_do_not_count_until_it_is_timed(clock):
    spend(clock, tile := TileProgress(BOX, Costs(1)), "kernel", 1, 100)
    with tile.stage("write", 20):
        clock.now += 4
        assert tile.share == 0
        transfers.watch(lambda: 1, 10)
        assert tile.share == 0
        transfers.watch(lambda: 4, 10)
        assert tile.share == pytest.approx(5 / 41)


@pytest.mark.parametrize(
    ("threads_per_gpu", "kernel_seconds", "expected"),
    [
        (1, None, 0),  # nothing is known of the kernels
        (1, 20, 4 / 60),  # reading takes 40 s
        (2, 0.1, 0.1),  # On a GPU, reading sets the pace.
        (2, 52, 4 / 60),  # Here the kernels do, once they have waited 8 s for their first input.
    ],
)
def test_a_read_that_is_under_way_counts_against_the_trial(
    clock, threads_per_gpu, kernel_seconds, expected
):
    tile = TileProgress(BOX, costs := Costs(threads_per_gpu))
    costs.trial = kernel_seconds and kernel_seconds / 100
    with tile.stage("read", 20):
        transfers.watch(lambda: 1, 2)
        clock.now += 4
        assert tile.share == pytest.approx(expected)


def test_a_slow_read_and_then_a_slow_write_give_the_true_time_left(clock):
    """Reading takes 20 s, the kernels 1 s, and ten writes 4 s each."""
    tile, pace, shown = TileProgress(BOX, costs := Costs(1, writes=True)), Pace(), []
    costs.trial = 0.01
    for stage, count, seconds in ("read", 10, 2), ("kernel", 1, 1), ("write", 10, 4):
        for _ in range(count):
            with tile.stage(stage, 100 / count):
                for _ in range(seconds):
                    clock.now += 1
                    shown.append(tile.share)
                    pace.note(clock.now - 1, tile.share)
            pace.note(now := clock.now - 1, tile.share)
            if stage == "write" and now < 55:
                left = pace.seconds_for(1 - tile.share, now)
                assert left == pytest.approx(61 - now, rel=0.3)
    assert max(shown) <= 0.95 and min(shown[3:]) > 0


@pytest.mark.parametrize(("reading", "is_warm_up"), [(0.5, True), (20, False)])
def test_only_a_wait_that_is_not_for_reads_is_warming_up(clock, reading, is_warm_up):
    spend(clock, tile := TileProgress(BOX, Costs(1)), "read", reading, 50)
    clock.now += 5
    with tile.stage("kernel", 10):
        assert tile.has_warmed_up == is_warm_up


def test_a_gpu_is_not_busy_for_having_two_kernels_at_once(clock):
    spend(clock, tile := TileProgress(BOX, Costs(2)), "kernel", 0, 1)
    spend(clock, tile, "write", 3, 1)
    with tile.stage("kernel", 30):
        spend(clock, tile, "kernel", 3, 30)
    assert tile.share == pytest.approx(0.01)


def test_a_tile_is_reported_between_its_read_task_and_its_own(clock):
    (costs := Costs(1)).trial = 0.01
    with tracked("job", TileProgress(BOX, costs), only_reads=True) as tile:
        spend(clock, tile, "read", 3, 100)
    assert tile_progress.shares("job") == {BOX: pytest.approx(0.75)}
    assert tile_progress.shares("another job") == {}
    with tracked("job", TileProgress(BOX, costs, is_read=True)):
        assert tile_progress.shares("job") == {BOX: pytest.approx(0.75)}
    assert tile_progress.shares("job") == {}


def test_few_tiles_are_remembered_that_other_workers_have_computed(clock):
    (costs := Costs(1)).trial = 0.01
    for start in range(1000):
        with tracked("long", TileProgress((range(start, start + 1),), costs), only_reads=True) as t:
            spend(clock, t, "read", 1, 1)
    assert 0 < len(shares := tile_progress.shares("long")) < 100 and (range(999, 1000),) in shares
