"""Jobs in an object store: moto's S3 server, on loopback."""

import socket
import subprocess
import sys
import uuid
from pathlib import Path

import generate
import pytest
import zarr
from generate import load, stopped, store
from processes import until
from reference import assert_same_bits

import pipeline as pl
from pipeline.errors import redacted
from pipeline.storage import claims

s3fs = pytest.importorskip("s3fs")
pytest.importorskip("moto")

IMAGE = generate.image((20, 30), "uint16")


@pytest.fixture(scope="module")
def s3():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def is_up():
        with socket.socket() as trial:
            return trial.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet) as server, pytest.MonkeyPatch.context() as patch:
        try:
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
            patch.setattr(claims, "SETTLING", 0)
            patch.setattr(claims, "BEAT", 0.3)
            until(is_up)
            yield s3fs.S3FileSystem(use_listings_cache=False)
        finally:
            server.kill()


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid.uuid4().hex)
    store(f"s3://{name}/in.zarr", IMAGE, chunks=(10, 10))
    return f"s3://{name}"


def names(s3, bucket):
    return {key.split("/")[1] for key in s3.find(bucket)}


@pytest.mark.parametrize("shards", ["none", (10, 20)])
def test_an_unfinished_output_does_not_open_and_is_resumed(cli, s3, bucket, shards):
    image, out = pl.open(f"{bucket}/in.zarr").uniform(3), f"{bucket}/out.zarr"
    stopped(image, out, 0.5, tile=1, shards=shards)
    assert s3.find(out)
    with pytest.raises((FileNotFoundError, zarr.errors.NodeNotFoundError)):
        zarr.open(out, mode="r")
    assert image.save(out, resume=True, shards=shards).resumed >= 0.5
    assert_same_bits(load(out), pl.apply(IMAGE, "uniform:size=3"))
    assert names(s3, bucket) == {"in.zarr", "out.zarr"}
    assert cli("verify", out)[0] == 0
    assert image.save(out, resume=True, shards=shards).workers == 0


def test_a_killed_job_on_a_cluster_is_resumed(s3, bucket, tmp_path):
    source, out = store(tmp_path / "in.zarr", IMAGE, chunks=(2, 3)), f"{bucket}/out.zarr"
    command = [sys.executable, "-m", "pipeline", "run", source, out, "--tile=1", "--device=cpu"]
    with subprocess.Popen(command) as job:
        until(lambda: len(s3.glob(f"{bucket}/.out.zarr.partial/done-*")) > 2)
        job.kill()
    assert 0 < pl.open(source).save(out, resume=True, device="cpu").resumed < 1
    assert_same_bits(load(out), IMAGE)


def test_overwriting_leaves_nothing_of_the_old_array(s3, bucket):
    out = store(f"{bucket}/out.zarr", IMAGE, chunks=(5, 5), zarr_format=2)
    with pytest.raises(FileExistsError):
        pl.open(IMAGE * 0).save(out)
    pl.open(IMAGE * 0).save(out, overwrite=True)
    assert [key.rpartition("/")[2] for key in s3.find(out)] == ["zarr.json"]


def test_the_input_and_other_objects_are_never_harmed(s3, bucket):
    s3.pipe(f"{bucket}/notes.zarr/thesis.tex", b"years of work")
    before = s3.find(bucket, detail=True)
    for source in (f"{bucket}/in.zarr", zarr.open_array(f"{bucket}/in.zarr")):
        for out in ("", "/in.zarr", "/in.zarr/", "/in.zarr/x.zarr", "/notes.zarr", "/a/../in.zarr"):
            with pytest.raises(pl.PipelineError, match=r"the input|Will not|not an address"):
                pl.open(source).linear(2).save(bucket + out, overwrite=True)
    assert s3.find(bucket, detail=True) == before


def test_a_second_job_is_refused(bucket):
    def progress(done, total):
        if done == total:
            with pytest.raises(FileExistsError, match="Another job"):
                pl.open(IMAGE + 1).save(f"{bucket}/out.zarr", overwrite=True)

    pl.open(IMAGE).save(f"{bucket}/out.zarr", progress=progress)
    assert_same_bits(load(f"{bucket}/out.zarr"), IMAGE)


def test_credentials_are_in_no_record_report_or_message(cli, s3, bucket):
    secret = bucket.replace("s3://", "s3://dummy:hunter%2F2@")
    words = ["run", f"{secret}/in.zarr", f"{secret}/out.zarr", "--cluster=none", "--debug"]
    results = [cli(*words, "--report", "r.json"), cli(*words), cli("verify", words[2])]
    s3.pipe(f"{bucket}/in.zarr/c/1/2", b"damaged")
    results += [cli(*words, "--overwrite", "--tile=1"), cli("info", f"{secret}/absent.zarr")]
    assert [status for status, *_ in results] == [0, 2, 0, 1, 2]
    stored = s3.cat([key for key in s3.find(bucket) if key.endswith(".json")])
    assert "hunter" not in f"{results} {stored} {Path('r.json').read_text()}"


@pytest.mark.parametrize(
    "url", ["s3://a:b@host/p", "s3://a:b/c@host/p", "s3://token@host/p", "s3://host/p?sig=a&b=c"]
)
def test_every_form_of_credentials_is_left_out(url):
    assert redacted(f"at {url} it failed") == "at s3://host/p it failed"


def test_so_are_those_of_a_url_that_was_taken_for_a_path(cli):
    url = "s3://key:hunter2@host/file"
    store("in.zarr", IMAGE)
    run = ["run", "in.zarr", "out.zarr"]
    for words in (["batch", url], [*run, f"convolve:weights={url}.csv"], [*run, "--report", url]):
        status, _, error = cli(*words)
        assert status == 2 and "host/file" in error and "hunter" not in error
