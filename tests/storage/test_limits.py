"""A chunk that is past a limit is refused at once, in little memory."""

import json

import numcodecs
import numpy as np
import pytest
from generate import store
from peaks import cheaply

import pipeline as pl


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
