"""Only one job at a time may write an output."""

import os
import time

import generate
import pytest
from generate import load, stopped, store
from reference import assert_same_bits

import pipeline as pl
from pipeline.storage import claims

IMAGE = generate.image((40, 60), "uint16")


@pytest.fixture
def source(tmp_path):
    return store(tmp_path / "in.zarr", IMAGE, chunks=(10, 10))


@pytest.mark.parametrize("locks", ["shared", "none", "within each machine"])
def test_a_second_job_on_an_output_is_refused(source, out, locks, monkeypatch):
    monkeypatch.setattr(claims, "BEAT", 0.1)
    if locks == "none":
        monkeypatch.setattr(claims, "lock", lambda path: path.touch())
    if locks == "within each machine":  # as with Lustre's localflock and NFS's nolock
        monkeypatch.setattr("fcntl.flock", lambda *_: None)
        monkeypatch.setattr("platform.node", lambda: f"node{time.monotonic_ns()}")
    refusals = []

    def progress(done, total):
        if done == total // 2:
            for options in ({}, {"resume": True}, {"overwrite": True}):
                with pytest.raises(FileExistsError, match=f"process {os.getpid()} on") as refusal:
                    pl.open(source).linear(2).save(out, **options)
                refusals.append(refusal)

    pl.open(source).save(out, tile=1, progress=progress)
    assert len(refusals) == 3
    assert_same_bits(load(out), IMAGE)
    assert sorted(path.name for path in out.parent.iterdir()) == ["in.zarr", "out.zarr"]


def test_the_lease_of_a_job_that_died_elsewhere_runs_out(source, out, monkeypatch):
    stopped(pl.open(source), out, 0.5, tile=1)
    (out.parent / ".out.zarr.partial/lease").write_text('{"host": "node7", "pid": 1}')
    monkeypatch.setattr(claims, "lock", lambda path: None)
    monkeypatch.setattr(claims, "PATIENCE", 0.6)
    assert pl.open(source).save(out, resume=True).resumed == 0.5
