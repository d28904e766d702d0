"""Transient errors of a file system are retried, and lasting ones name the file."""

import errno
import os
import re
import subprocess

import generate
import pytest
from generate import load, store
from os_errors import failing
from processes import python
from reference import assert_same_bits

import pipeline as pl

IMAGE = generate.image((40, 60), "uint16")


@pytest.fixture
def source(tmp_path):
    return store(tmp_path / "in.zarr", IMAGE, chunks=(10, 10))


PLACES = [("open", "in.zarr/c/3/1"), ("replace", "array/c/3/1"), ("open", "done-000001")]


@pytest.mark.parametrize(("call", "ending"), PLACES)
@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET])
def test_a_passing_store_error_is_tried_again(source, out, call, ending, number, monkeypatch):
    tries = failing(monkeypatch, call, ending, number, times=3)
    pl.open(source).save(out, tile=1)
    assert len(tries) > 3
    assert_same_bits(load(out), IMAGE)


@pytest.mark.parametrize(("call", "ending"), PLACES[:2])
@pytest.mark.parametrize(("number", "most"), [(errno.EACCES, 1), (errno.EDQUOT, 1), (errno.EIO, 6)])
def test_a_lasting_one_names_the_file(source, out, call, ending, number, most, monkeypatch):
    with monkeypatch.context() as patch:
        tries = failing(patch, call, ending, number, times=999)
        with pytest.raises(OSError, match=f"{ending}: {os.strerror(number)}"):
            pl.open(source).save(out, tile=1, route="own-halo")
    assert len(tries) in (most, most + 1) and not out.exists()  # One may be a prefetch.
    assert pl.open(source).save(out, resume=True).resumed > 0
    assert_same_bits(load(out), IMAGE)


@pytest.mark.slow
def test_a_chunk_without_permission_is_named_and_not_taken_for_absent(source, out):
    # Root may read any file, except from within a new user namespace.
    before = ("unshare", "--user") if os.geteuid() == 0 else ()
    if before and subprocess.run([*before, "true"]).returncode:
        pytest.skip("needs a user other than root, or user namespaces")
    words = ("-m", "pipeline", "run", source, out, "--cluster", "none", "--tile", 1, "--resume")
    (source / "c/3").chmod(0)
    done = python(*words, before=before)
    (source / "c/3").chmod(0o755)
    assert done.returncode == 1 and re.search(r"in.zarr/c/3/\d: Permission denied", done.stderr)
    assert "resumed at" in python(*words).stdout
    assert_same_bits(load(out), IMAGE)
