"""Jobs in an object store: moto's S3 server, on loopback."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import generate
import object_store
import pytest
import tifffile
import zarr
from generate import load, stopped, store
from images import plate, validated
from marks import slow
from ports import CLOSED
from processes import until
from reference import assert_same_bits

import pipeline as pl
from pipeline.storage import buckets, faults

s3fs = pytest.importorskip("s3fs")

IMAGE = generate.image((20, 30), "uint16")


@pytest.fixture
def bucket(bucket):
    store(f"{bucket}/in.zarr", IMAGE, chunks=(10, 10))
    return bucket


def names(s3, bucket):
    return {key.split("/")[1] for key in s3.find(bucket)}


@pytest.mark.parametrize("shards", ["none", slow((10, 20))])
@pytest.mark.slow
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


def test_an_iteration_goes_on_from_its_checkpoint(s3, bucket):
    image = pl.open(f"{bucket}/in.zarr").iterate("uniform:size=3", n=9, checkpoint=5)
    stopped(image, out := f"{bucket}/out.zarr", 0.8)
    assert image.save(out, resume=True).resumed == 0.5
    assert_same_bits(load(out), pl.apply(IMAGE, image.steps))
    assert names(s3, bucket) == {"in.zarr", "out.zarr"}


@pytest.mark.slow
def test_a_killed_job_on_a_cluster_is_resumed(s3, bucket, tmp_path):
    source, out = store(tmp_path / "in.zarr", IMAGE, chunks=(2, 3)), f"{bucket}/out.zarr"
    command = [sys.executable, "-m", "pipeline", "run", source, out, "--tile=1", "--device=cpu"]
    with subprocess.Popen(command) as job:
        until(lambda: len(s3.glob(f"{bucket}/.out.zarr.partial/done-*")) > 2)
        job.kill()
    assert 0 < pl.open(source).save(out, resume=True, device="cpu").resumed < 1
    assert_same_bits(load(out), IMAGE)


@pytest.mark.slow
def test_a_passing_error_is_tried_again_and_a_lasting_one_named(bucket, monkeypatch):
    seen, answers = Counter(), [(503, "SlowDown"), (None, ""), (500, "InternalError")]

    def moody(method, path):
        """The first requests for each chunk get `answers`."""
        seen[method, path] += 1
        if "/c/" in path and seen[method, path] <= len(answers):
            return answers[seen[method, path] - 1]
        return None

    with object_store.proxy(moody) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        monkeypatch.setattr(faults, "PAUSES", (0.01,) * 5)
        url = bucket.replace("://", "://proxy:dummy@")  # New credentials make a new session.
        image = pl.open(f"{url}/in.zarr")
        image.save(f"{url}/a.zarr")
        assert min(n for (_, path), n in seen.items() if "/a.zarr/c/" in path) == 4
        seen, answers = Counter(), [(403, "AccessDenied")] * 9
        with pytest.raises(OSError, match=r"b.zarr/c/0/0: AccessDenied"):
            pl.open(IMAGE).save(f"{url}/b.zarr")
    assert_same_bits(load(f"{bucket}/a.zarr"), IMAGE)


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


@pytest.mark.parametrize("kind", [buckets.S3Bucket, buckets.Bucket])
@pytest.mark.slow
def test_a_plate_with_pyramids_does_not_open_until_it_is_resumed(
    cli, s3, bucket, kind, monkeypatch, tmp_path
):
    """The plain `Bucket` is the class that serves Google Cloud Storage and Azure."""
    monkeypatch.setattr(buckets, "S3Bucket", kind)
    s3.put(
        str(plate(tmp_path / "p.zarr", {"A/1/0": IMAGE, "A/2/0": IMAGE[::-1]})),
        f"{bucket}/p.zarr",
        True,
    )
    image, out = pl.open(f"{bucket}/p.zarr").uniform(3), f"{bucket}/out.ome.zarr"
    stopped(image, out, 0.7, tile=16)
    with pytest.raises((FileNotFoundError, zarr.errors.NodeNotFoundError)):
        zarr.open(out, mode="r")
    assert 0 < image.save(out, resume=True).resumed <= 1
    assert_same_bits(load(f"{out}/A/1/0/0"), pl.apply(IMAGE, "uniform:size=3"))
    assert validated(out, "HCS") and cli("verify", out)[0] == 0
    assert not [key for key in s3.find(bucket) if ".partial" in key]
    with pytest.raises(FileExistsError, match="also holds A"):
        pl.open(IMAGE).save(out, overwrite=True)
    image.linear(0, 7).save(out, overwrite=True)
    assert (load(f"{out}/A/2/0/0") == 7).all() and cli("verify", out)[0] == 0


def test_a_tiff_from_and_to_a_bucket(cli, s3, bucket):
    tifffile.imwrite("in.tif", IMAGE, tile=(16, 16), compression="lzw")
    s3.put("in.tif", f"{bucket}/planes/in.tif")
    image, out = pl.open(f"{bucket}/planes/in.tif").uniform(3), f"{bucket}/out.tif"
    stopped(image, out, 0.5, chunks=16, tile=16)
    assert not s3.exists(out)
    assert image.save(out, chunks=16, resume=True).resumed >= 0.5
    s3.get(out, "out.tif")
    assert_same_bits(tifffile.imread("out.tif"), pl.apply(IMAGE, "uniform:size=3"))
    assert names(s3, bucket) == {"in.zarr", "planes", "out.tif"} and cli("verify", out)[0] == 0
    with pytest.raises(FileExistsError):
        image.save(out)
    assert_same_bits(pl.open(f"{bucket}/planes").compute(), IMAGE[None])


@pytest.mark.slow
def test_each_side_has_its_own_options(cli, bucket, monkeypatch):
    endpoint = f"endpoint_url={os.environ['AWS_ENDPOINT_URL']}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{CLOSED}")
    words = [f"{bucket}/in.zarr", f"{bucket}/out.zarr", "--input-option", endpoint]
    words += [
        "--output-option",
        endpoint,
        "--output-option",
        "secret=hunter2",
        "--output-option=key=k",
    ]
    assert cli("run", *words, "--cluster=none")[0] == 0
    options = dict([endpoint.split("=")])
    assert_same_bits(pl.open(words[1], storage_options=options).compute(), IMAGE)
    monkeypatch.setattr(
        "pipeline.execution.runner.Runner.run_pass", mock.Mock(side_effect=KeyboardInterrupt)
    )
    error = cli("run", *words, "--cluster=none", "--overwrite")[2]
    assert endpoint in error and "hunter" not in error
