"""The `pipeline` command: its options, its output and its exit status."""

import json
import os
import pty
import re
import subprocess
import sys
import warnings
from pathlib import Path

import generate
import numpy as np
import pytest
import zarr
from generate import load, snapshot, store
from PIL import Image
from ports import with_closed_port
from reference import assert_right, reference

from pipeline.errors import PipelineWarning

IMAGE = generate.image((20, 30), "uint8")
COMMAND = [sys.executable, "-m", "pipeline"]


@pytest.mark.slow
def test_a_real_confocal_volume_on_a_local_cluster(device, samples, tmp_path):
    source = samples / "idr-6001240/6001240_labels_v0.5.zarr/2"
    choice = ["--device", "cpu"] if device == "cpu" else []
    arguments = ["run", source, tmp_path / "out.zarr", "gaussian:sigma=2", "--axes", "czyx"]
    done = subprocess.run([*COMMAND, *arguments, *choice], text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert ("LocalCUDACluster" in done.stdout) == (device == "gpu")
    assert re.search(rf"^device +{device}: ", done.stdout, re.MULTILINE)
    assert re.search(r"^dashboard +http://127\.0\.0\.1:\d+/status", done.stdout, re.MULTILINE)
    assert re.fullmatch(r"(progress +\d+%, [\d.]+ .?B/s, .* left\n)+", done.stderr)
    assert done.stdout.splitlines()[-1].startswith("Wrote ")
    exact, _ = reference(load(source), [{"gaussian": {"sigma": 2}}], "czyx")
    assert np.abs(load(tmp_path / "out.zarr") - exact).max() < 0.51


def test_options_and_the_report(cli):
    store("in.zarr", IMAGE)
    words = "run in.zarr out.zarr uniform:size=3 --cluster none linear:scale=2 --dtype int8"
    layout = "--chunks 5,5 --shards 10,15 --codec zstd:1 --tile 10,15"
    status, out, _ = cli(*words.split(), *layout.split(), "--report", "r.json")
    steps = [{"uniform": {"size": 3}}, {"linear": {"scale": 2}}]
    assert status == 0
    assert_right(load("out.zarr"), IMAGE, steps, "yx")
    assert zarr.open_array("out.zarr").shards == (10, 15)
    clipped = (reference(IMAGE, steps, "yx")[0] > 127.5).sum()
    assert json.loads(Path("r.json").read_text())["clipped"] == clipped
    assert out.splitlines()[-1].endswith(f"{clipped} pixels clipped")


def test_a_dry_run_writes_nothing(cli, tmp_path):
    store("in.zarr", IMAGE)
    before = snapshot(tmp_path)
    status, out, _ = cli(
        "run", "in.zarr", "a/out.zarr", "uniform:size=5", "--dry-run", "--cluster", "none"
    )
    assert status == 0 and re.search(r"halo +2x2", out)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("run absent.zarr out.zarr uniform", "absent.zarr does not exist"),
        ("run in.zarr out.zarr gausian:sigma=2", "Did you mean 'gaussian'"),
        ("run in.zarr out.zarr gaussian:sigma=-2", "sigma must be"),
        ("run in.zarr out.zarr gaussian:sigma=1e9", "sigma must be"),
        ("run in.zarr out.zarr gaussian:sigma=[1,2,3]", "3 values"),
        ("run complex.zarr out.zarr uniform", "complex64 is not supported"),
        ("run in.zarr complex.zarr uniform", "--overwrite"),
        ("run in.zarr in.zarr --overwrite", "is the input"),
        ("run in.zarr . --overwrite", "holds the input"),
        ("run in.zarr out.jpg", "end the name in .zarr"),
        ("run in.zarr out.zarr --ome-version 0.4", "ome_version is only for"),
        ("run in.zarr ftp://CLOSED/out.zarr", "not supported"),
        ("run in.zarr complex.zarr/zarr.json/out.zarr", "not a folder"),
        ("run in.zarr out.zarr --dtype uint12", "uint12 is not supported"),
        ("run in.zarr out.zarr --axes czyx", "4 axes"),
        ("run in.zarr out.zarr --chunks 0,4", "chunks must be"),
        ("run in.zarr out.zarr --chunks 1e6,1e6", "over 2 GiB"),
        ("run in.zarr out.zarr --shards 1e6,1e6", "smaller shards"),
        ("run in.zarr out.zarr --chunks 4,4 --shards 6,6", "whole multiples"),
        ("run in.zarr out.zarr --tile 4,4,4", "3 lengths"),
        ("run in.zarr out.zarr --codec zstandard", "Did you mean 'zstd'"),
        ("run in.zarr out.zarr --codec zstd:99", "from 1 to 22"),
        ("run in.zarr out.zarr --workers 0", "workers must be"),
        ("run in.zarr out.zarr --workers 2 --cluster none", "not for none"),
        ("run in.zarr out.zarr --cluster nnone", "Did you mean 'none'"),
        ("run in.zarr out.zarr --cluster-option bogus=1 --device cpu", "'bogus'"),
        ("run in.zarr out.zarr --memory 1kB --cluster none", "may use 1 kB"),
        ("run in.zarr complex.zarr --resume", "no record of how it was made"),
        ("verify in.zarr", "no record of how it was made"),
        ("run in.zarr out.zarr --nodata -3.4e39", "which no pixel"),
        ("run in.zarr out.zarr --report in.zarr/zarr.json", "inside the image"),
        ("run in.zarr out.zarr --report complex.zarr/zarr.json", "is not a report"),
        ("run ~no-such-user/in.zarr out.zarr", "does not exist"),
        (f"run in.zarr {'o' * 300}.zarr", "too long"),
        ("run in.zarr out.zarr --chunks 9999,9999 --memory 50MB --cluster none", "may use 50 MB"),
        ("demo --workers 2 --cluster none", "not for none"),
        ("run in.zarr out.zarr --report no/r.json", "folder must exist"),
        ("run in.zarr out.zarr --sigma 2", "unknown arguments"),
        ("run in.zarr", "required"),
        ("info absent.zarr", "does not exist"),
        ("batch absent.yaml", "does not exist"),
    ],
)
def test_a_refusal_is_one_line_and_status_2_and_writes_nothing(cli, tmp_path, arguments, says):
    store("in.zarr", IMAGE)
    store("complex.zarr", IMAGE.astype("complex64"))
    before = snapshot(tmp_path)
    status, _, error = cli(*with_closed_port(arguments).split())
    assert status == 2
    assert error.startswith("error: ") and says in error and error.count("\n") == 1
    assert snapshot(tmp_path) == before


def test_a_failure_while_running_is_one_line_and_status_1(tmp_path):
    (store(tmp_path / "in.zarr", IMAGE, chunks=IMAGE.shape) / "c/0/0").write_bytes(b"damaged")
    command = [*COMMAND, "run", "in.zarr", "out.zarr", "--device", "cpu"]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)
    assert done.returncode == 1
    assert re.fullmatch(r"error: Cannot read .*in\.zarr.*\n", done.stderr)
    assert [path.name for path in tmp_path.iterdir()] == ["in.zarr"]


def test_debug_shows_the_traceback(cli):
    assert "Traceback" in cli("info", "absent.zarr", "--debug")[2]


def test_a_terminal_gets_a_progress_bar(tmp_path):
    store(tmp_path / "in.zarr", IMAGE)
    reader, writer = pty.openpty()
    command = [*COMMAND, "run", "in.zarr", "out.zarr", "--cluster", "none"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    subprocess.run(command, cwd=tmp_path, stderr=writer, env=environment, check=True)
    shown = os.read(reader, 2**16).decode(errors="replace")
    os.close(reader), os.close(writer)
    assert "━" in shown and "100%" in shown and "left" in shown


def test_info(cli):
    store("in.zarr", generate.image((2, 8, 8)), shards=(2, 8, 8), dimension_names="cyx")
    status, out, _ = cli("info", "in.zarr")
    rows = dict(line.split(None, 1) for line in out.splitlines())
    assert status == 0
    assert rows | {"axes": "cyx", "chunks": "1x4x4", "shards": "2x8x8", "dtype": "float32"} == rows


def test_filters_lists_parameters_with_their_defaults(cli):
    assert "gaussian(sigma, order=0, truncate=4," in cli("filters")[1]


def test_the_demo_leaves_a_picture_with_less_noise_on_the_right(cli):
    assert cli("demo", "--cluster", "none")[0] == 0
    picture = np.asarray(Image.open("demo/before-after.png"), float)[50:480, :, 0]
    before, after = picture[:, 20:510], picture[:, 542:1032]
    assert np.abs(np.diff(after)).mean() < np.abs(np.diff(before)).mean() / 4
    assert after.std() > 30


def test_a_warning_is_one_line_without_credentials(cli, monkeypatch):
    def warn():
        warnings.warn(
            "3 pixels of s3://me:hunter2@b/a\nwere clipped.", PipelineWarning, stacklevel=1
        )
        return {}

    monkeypatch.setattr("pipeline.cli.reports.job_schema", warn)
    status, _, errors = cli("schema")
    assert (status, errors) == (0, "warning: 3 pixels of s3://b/a\\nwere clipped.\n")
