"""Reading counts as progress while a slow store keeps a job from its first kernel."""

import ctypes
import os
import threading

import numpy as np
import pytest
import tifffile
from generate import store
from processes import until
from scipy import ndimage
from web_server import serving

import pipeline as pl
from pipeline.core.geometry import size_of
from pipeline.diagnostics.stage_costs import Costs
from pipeline.execution import trial
from pipeline.storage import many_files
from pipeline.util.native import call_each
from pipeline.util.transfers import Transfer

pytestmark = pytest.mark.within_tiles

VALUES = np.random.default_rng(0).integers(1, 4000, (1024, 1024), "uint16")
INPUTS = {
    "chunks.zarr": lambda path: store(path, VALUES, chunks=(512, 1024), compressors=None),
    "shard.zarr": lambda path: store(path, VALUES, chunks=(256, 256), shards=(1024, 1024)),
    "tiles.tif": lambda path: tifffile.imwrite(path, VALUES, rowsperstrip=512, compression="zlib"),
    "plain.npy": lambda path: np.save(path, VALUES),
}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("pipeline.diagnostics.stage_costs._SLOW_READ", 0)
    monkeypatch.setattr("pipeline.diagnostics.stage_costs._FIRST_WRITE", 0)


def save_through_a_stall(server, image, out, stall, **options):
    """Save an image whose server calls `stall(request, wait)`. Return the first share above 0.

    `wait` returns once the job has shown some progress. If it shows none, the share is None.
    """
    moved, shares, timed_out = threading.Event(), [], []

    def progress(done, total):
        if done:
            shares.append(done / total)
            moved.set()

    def wait():
        if not moved.wait(60):
            timed_out.append(moved.set())

    server.objection = lambda request: stall(request, wait)
    image.save(out, progress=progress, **options)
    return None if timed_out else shares[0]


@pytest.mark.parametrize("name", INPUTS)
def test_a_reply_counts_before_it_has_ended(name, device, tmp_path, out):
    def stall(request, wait):
        """Hold back the last bytes of every large reply."""
        write = request.wfile.write

        def in_two_parts(data):
            if len(data) > 2**19:
                write(data[: 2**19])
                wait()
                return write(data[2**19 :])
            return write(data)

        request.wfile.write = in_two_parts
        request.copyfile = lambda source, _: in_two_parts(source.read())

    INPUTS[name](tmp_path / name)
    with serving(tmp_path) as server:
        image = pl.open(f"{server.url}/{name}").maximum(3)
        share = save_through_a_stall(server, image, out, stall, device=device, tile=1024)
    assert share and share < 0.7
    np.testing.assert_array_equal(pl.open(out).compute(), ndimage.maximum_filter(VALUES, 3))


def test_the_blocks_that_wait_for_map_overlap_count(device, monkeypatch, tmp_path, out):
    def quick_trial(self, *_):
        """On a shared GPU the real one can be so slow that reading seems no part of the job."""
        self._costs.trial = 1e-9

    def stall(request, wait):
        """Every tile needs the middle chunk."""
        if request.path.endswith("/c/1/1") and "Range" not in request.headers:
            wait()

    monkeypatch.setattr(trial.Trial, "_time", quick_trial)
    store(tmp_path / "in.zarr", VALUES[:768, :768], chunks=(256, 256))
    with serving(tmp_path) as server:
        image = pl.open(f"{server.url}/in.zarr").maximum(3)
        share = save_through_a_stall(
            server, image, out, stall, device=device, tile=256, route="overlap"
        )
    assert share and share < 8 / 9


def made_trial(image, monkeypatch, out, device):
    """Save an image whose reads wait for the end of the trial, and return the trial's result."""
    ended, results, make = threading.Event(), [], trial.Trial._make

    def noting(self, *given):
        make(self, *given)
        results.append(self._costs.trial)
        ended.set()

    def starting(costs, call):
        start(costs, call)
        if call.stage == "read":
            assert ended.wait(60)

    start = Costs.start
    monkeypatch.setattr(trial.Trial, "_make", noting)
    monkeypatch.setattr(Costs, "start", starting)
    image.save(out, device=device, tile=1024)
    return results[0]


@pytest.mark.parametrize(
    "steps",
    [
        lambda image: image,
        lambda image: image.gaussian(2).median(3),
        lambda image: image[3:40, 5:].uniform(5, mode="wrap"),
        lambda image: image.correlate(np.ones((31, 31)) / 961),
    ],
)
@pytest.mark.parametrize("nodata", [None, 7])
def test_the_kernels_are_timed_on_a_sample(steps, nodata, device, monkeypatch, tmp_path, out):
    image = steps(pl.open(store(tmp_path / "in.zarr", VALUES[:64, :64]), nodata=nodata))
    assert made_trial(image, monkeypatch, out, device) > 0
    np.testing.assert_array_equal(pl.open(out).compute(), image.compute(device=device))


def test_an_unchecked_function_is_never_given_a_sample(monkeypatch, tmp_path, out):
    least = []

    def noting(block):
        least.append(block.min())
        return block

    image = pl.open(store(tmp_path / "in.zarr", np.full((64, 64), 500, "uint16")))
    image = image.map(noting, check=False)
    least.clear()
    assert made_trial(image, monkeypatch, out, "cpu") is None
    assert set(least) == {500}


def test_a_job_survives_a_trial_that_fails(monkeypatch, tmp_path, out):
    def failing(*_):
        raise MemoryError

    monkeypatch.setattr("pipeline.execution.cpu.Cpu.try_kernels", failing)
    image = pl.open(store(tmp_path / "in.zarr", VALUES[:64, :64])).maximum(3)
    assert made_trial(image, monkeypatch, out, "cpu") is None
    expected = ndimage.maximum_filter(VALUES[:64, :64], 3)
    np.testing.assert_array_equal(pl.open(out).compute(), expected)


@pytest.mark.parametrize(
    ("block", "halo"), [((64, 64, 64), (12, 12, 12)), ((1, 3, 512, 999), (0, 0, 300, 1))]
)
def test_the_sample_is_a_small_part_of_a_block_however_wide_the_halo(block, halo):
    assert 0 < size_of(trial._sample_box(block, halo)) < np.prod(block) / 10


def test_a_job_that_fails_does_not_wait_for_its_trial(monkeypatch, tmp_path, out):
    begun, released, waits = threading.Event(), threading.Event(), []

    def trying(*_):
        begun.set()
        waits.append(released.wait(30))

    def reading(*_):
        assert begun.wait(30)
        raise ValueError("unreadable")

    monkeypatch.setattr("pipeline.execution.cpu.Cpu.try_kernels", trying)
    monkeypatch.setattr("pipeline.execution.cpu.Cpu.read", reading)
    image = pl.open(store(tmp_path / "in.zarr", VALUES[:64, :64])).maximum(3)
    with pytest.raises(pl.errors.RunError, match="unreadable"):
        image.save(out, device="cpu", tile=64)
    assert not waits
    released.set()


def test_system_calls_count_one_by_one_within_their_batch():
    """The third of four reads waits for a pipe."""
    transfer, room, (source, sink) = Transfer(), np.zeros(1, "uint8"), os.pipe()
    libc = ctypes.CDLL(None)
    read = ctypes.cast(libc.read, ctypes.c_void_p).value

    def batch():
        with transfer.in_this_thread():
            errno = many_files._errno_location()()
            call_each(read, [source] * 4, room.ctypes.data, 1, errno=errno, batch_total=8)

    os.write(sink, b"ab")
    (thread := threading.Thread(target=batch)).start()
    try:
        until(lambda: transfer.share == 2 / 8)
    finally:
        os.close(sink)
        thread.join()
        os.close(source)
    assert transfer.share == 4 / 8


@pytest.mark.slow  # for a real fsync
@pytest.mark.parametrize("shards", [None, (64, 128)])
def test_reading_and_writing_a_disk_are_watched_to_their_end(shards, monkeypatch, tmp_path, out):
    ended, end = [], Costs.end

    def noting(costs, call):
        ended.append((call.stage, call.transfer.share))
        end(costs, call)

    monkeypatch.setattr(Costs, "end", noting)
    source = store(tmp_path / "in.zarr", VALUES[:128, :128], chunks=(16, 16), shards=shards)
    pl.open(source).uniform(3).save(out, device="cpu", shards="none")
    assert {each for each in ended if each[0] != "kernel"} == {("read", 1), ("write", 1)}
