"""Input past a limit is refused at once, in little memory."""

import json
import re
import time
import tracemalloc
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from generate import store

import pipeline as pl

HEAD = "version: 1\ninput: in.zarr\noutput: out.zarr\ncluster: none\n"
LAUGHS = "a0: &a0 [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{','.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)
CHAIN = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99))


def cheaply(action):
    started = time.process_time()
    tracemalloc.start()
    try:
        return action()
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20e6 and time.process_time() - started < 10


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("#" * 2**20, "1 MiB|1,048,576|1.05 MB"),
        ("steps: " + "[" * 10**5, "nested deeper than the limit of 32"),
        (LAUGHS, "over the limit of 1,048,576 values"),
        (CHAIN, "nested deeper"),
        ("steps: &a [*a]", "no known alias"),
        ("steps: [" + "laplace," * 257 + "]", "256"),
        ("steps: ['uniform:size=100003']", "100,?001"),
        ("steps: ['gaussian:sigma=1e5']", "100,?001"),
        ("steps: ['median:size=9001']", "16,777,216"),
        ("steps: [laplace]\nchunks: 1e5", "2 GiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_job_file(cli, text, says):
    zarr.create_array("in.zarr", shape=(10**5, 10**5), chunks=(99, 99), dtype="u1")
    Path("job.yaml").write_text(HEAD + text)
    status, _, error = cheaply(lambda: cli("batch", "job.yaml"))
    assert status == 2 and re.search(says, error) and len(error) < 400


def test_a_file_with_no_end(cli):
    assert cheaply(lambda: cli("batch", "/dev/zero"))[0] == 2


def test_a_chunk_shape_in_the_input(tmp_path):
    path = store(tmp_path / "in.zarr", np.ones((9, 9), "u1"), zarr_format=2) / ".zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chunks": [10**5, 10**5]}))
    with pytest.raises(pl.PipelineError, match="2 GiB"):
        cheaply(lambda: pl.open(path.parent).compute())


@pytest.mark.parametrize("name", ["blosc", "zstd", "gzip", "zlib", "lz4", "bz2", "lzma"])
def test_a_chunk_that_unpacks_to_far_more_than_its_shape(name, tmp_path):
    codec = numcodecs.get_codec({"id": name, **({"preset": 0} if name == "lzma" else {})})
    ones = np.ones((1000, 1000), "u1")
    path = store(tmp_path / "in.zarr", ones, chunks=ones.shape, zarr_format=2, compressors=codec)
    pl.open(path).compute(device="cpu")
    (path / "0.0").write_bytes(codec.encode(np.zeros(50 * 10**6, "u1")))
    with pytest.raises(OSError, match=r"in.zarr/0.0: it holds"):
        cheaply(lambda: pl.open(path).compute(device="cpu"))
