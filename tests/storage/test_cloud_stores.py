"""What differs between S3, Google Cloud Storage and Azure: their limits, errors and listings."""

import re
import threading
from collections import Counter
from unittest import mock

import generate
import object_store
import pytest
import tifffile
from generate import load, store
from reference import assert_same_bits

import pipeline as pl
from pipeline.storage import Layout, Writer, buckets, faults, locate, waiting, zarr_metadata

s3fs = pytest.importorskip("s3fs")

IMAGE = generate.image((20, 30), "uint16")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(faults, "PAUSES", (0.01,) * 5)


@pytest.fixture
def as_another_cloud(monkeypatch):
    """Serve s3:// with the class that serves Google Cloud Storage and Azure."""
    monkeypatch.setattr(buckets, "S3Bucket", buckets.Bucket)


class HttpError(Exception):
    """The form of gcsfs's errors."""

    def __init__(self, status):
        self.code = status


class HttpResponseError(Exception):
    """The form of the errors of Azure's library."""

    def __init__(self, status):
        self.status_code = status


@pytest.mark.usefixtures("as_another_cloud", "in_an_empty_folder")
@pytest.mark.slow
def test_a_file_is_replaced_where_find_gives_a_list_for_it(s3, bucket, monkeypatch):
    """adlfs does that, even when it is asked for details."""
    real = s3fs.S3FileSystem._find

    async def find(self, path, **options):
        return [path] if await self._isfile(path) else await real(self, path, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_find", find)
    s3.clear_instance_cache()
    pl.open(IMAGE).save(out := f"{bucket}/out.tif")
    with pytest.raises(FileExistsError):
        pl.open(IMAGE).save(out)
    pl.open(IMAGE + 1).save(out, overwrite=True)
    s3.get(out, "out.tif")
    s3.clear_instance_cache()
    assert_same_bits(tifffile.imread("out.tif"), IMAGE + 1)


@pytest.mark.usefixtures("as_another_cloud")
@pytest.mark.parametrize("kind", [HttpError, HttpResponseError])
@pytest.mark.slow
def test_a_busy_store_is_asked_again(s3, bucket, monkeypatch, kind):
    seen = Counter()

    class Busy:
        def __getattr__(self, method):
            def call(path, *arguments, **options):
                seen[method, path] += 1
                if status := {1: 429, 2: 503}.get(seen[method, path]):
                    raise kind(status)
                return getattr(s3, method)(path, *arguments, **options)

            return call

    store(f"{bucket}/in.zarr", IMAGE)
    monkeypatch.setattr(buckets.Bucket, "_store", Busy())
    pl.open(f"{bucket}/in.zarr").save(f"{bucket}/out.zarr")
    assert_same_bits(load(f"{bucket}/out.zarr"), IMAGE)
    assert not faults.is_transient(kind(400)) and faults.is_refusal(kind(403))


def test_a_lasting_error_is_tried_six_times_in_all(monkeypatch):
    store = mock.Mock(**{"cat_file.side_effect": HttpError(503)})
    monkeypatch.setattr(buckets.Bucket, "_store", store)
    with pytest.raises(HttpError):
        faults.retry(buckets.Bucket("bucket").read, "key", 1)
    assert store.cat_file.call_count == 6


def test_no_two_workers_write_the_same_trial_object(s3, bucket):
    scratch = locate(f"{bucket}/scratch")
    scratch.write("permit", b"1")
    writer = Writer(zarr_metadata.new_files(scratch, (1,), IMAGE.dtype, Layout((1,))), scratch)
    for _ in range(3):
        writer.try_out()
    assert len(s3.glob(f"{bucket}/scratch/trial*")) == 3


def test_all_the_threads_of_the_pool_have_a_connection(bucket):
    all_there = threading.Barrier(waiting.AT_ONCE, timeout=20)

    def wait(*_):
        all_there.wait()
        return 404, "NoSuchKey"

    with object_store.proxy(wait) as endpoint:
        folder = locate(bucket, options={"endpoint_url": endpoint})
        keys = map(str, range(waiting.AT_ONCE))
        assert not any(waiting.for_each(lambda key: folder.read(key, 1), keys, remote=True))
    assert not all_there.broken


@pytest.mark.parametrize("code", ["InternalError", "AccessDenied"])
def test_a_key_that_was_not_removed_is_tried_again_unless_that_is_denied(s3, bucket, code):
    s3.pipe(f"{bucket}/b", b"1")
    asked = []
    failure = f"<Error><Key>b</Key><Code>{code}</Code><Message>{code}</Message></Error>"
    answer = 200, f"<DeleteResult>{failure}</DeleteResult>".encode()

    def watch(_, body):
        asked.append(re.findall("<Key>(.)</Key>", body.decode()))

    with object_store.proxy(lambda *_: len(asked) < 3 and answer, watch) as endpoint:
        folder = locate(bucket, options={"endpoint_url": endpoint})
        if code == "AccessDenied":
            with pytest.raises(PermissionError, match="cannot remove b: AccessDenied"):
                folder.remove("ab")
            assert asked == [["a", "b"]]
        else:
            folder.remove("ab")
            assert asked == [["a", "b"], ["b"], ["b"]] and not s3.find(bucket)


def test_every_request_says_that_the_requester_pays(bucket):
    store(f"{bucket}/in.zarr", IMAGE)
    payers = set()

    def watch(headers, _):
        payers.add(headers["x-amz-request-payer"])

    with object_store.proxy(lambda *_: None, watch) as endpoint:
        options = {"endpoint_url": endpoint, "requester_pays": True}
        image = pl.open(f"{bucket}/in.zarr", storage_options=options)
        image.save(f"{bucket}/out.zarr", storage_options=options)
    assert payers == {"requester"}
    assert_same_bits(load(f"{bucket}/out.zarr"), IMAGE)
