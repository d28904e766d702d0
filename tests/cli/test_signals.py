"""A signal stops the command and all its workers, and the job can be resumed."""

import os
import re
import shlex
import signal
import time
from pathlib import Path

import pytest
from commands import busy_command
from generate import load
from processes import are_gone, until


@pytest.mark.parametrize(
    ("send", "number", "words"),
    [
        (os.killpg, signal.SIGINT, ["run", "in.zarr", "my out.zarr", "linear:offset=1"]),
        (os.kill, signal.SIGTERM, ["batch", "job.yaml"]),
        (os.killpg, signal.SIGTERM, ["run", "in.zarr", "my out.zarr", "linear:offset=1"]),
    ],
    ids=["Ctrl-C", "kill", "a scheduler ends the whole job"],
)
@pytest.mark.slow
def test_a_signal_stops_everything_and_says_how_to_resume(cli, tmp_path, send, number, words):
    text = "{version: 1, input: in.zarr, output: my out.zarr, steps: ['linear:offset=1']}"
    (tmp_path / "job.yaml").write_text(text)
    with busy_command(tmp_path, *words) as (job, children):
        for pause in (0, 0.05, 0.15):  # Users repeat Ctrl-C, and `timeout` repeats its signal.
            time.sleep(pause)
            send(job.pid, number)
        error = job.stderr.read()
        hint = re.fullmatch(r"(?:progress.*\n)*Interrupted.\nTo go on: (.*)\n", error)
        assert job.wait() == 1 and hint and children, error
        until(lambda: are_gone(children), 5)
    assert not Path("my out.zarr").exists()
    status, printed, _ = cli(*shlex.split(hint[1])[1:], "--cluster", "none", "--tile", 3000)
    assert status == 0 and "resumed at" in printed
    assert (load("my out.zarr") == 1).all()


@pytest.mark.slow
def test_the_workers_of_a_killed_command_end_too(tmp_path):
    with busy_command(tmp_path, "run", "in.zarr", "out.zarr", "linear:offset=1") as (job, children):
        job.kill()
        until(lambda: are_gone(children), 10)
    assert not (tmp_path / "out.zarr").exists()
