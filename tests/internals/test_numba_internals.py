"""Each test fails when Numba changes a private interface that pipeline.internals uses."""

import numba
import numpy as np
import pytest

from pipeline.internals.numba_cache import enable_cache
from pipeline.internals.numba_refcounts import njit_without_refcounts


def double(value):
    return 2 * value


def loads_from_cache(value, version="1"):
    """Whether a new dispatcher, as another process would make, finds its code on disk."""
    dispatcher = numba.njit(double)
    enable_cache(dispatcher, version)
    assert dispatcher(value) == 2 * value
    return bool(dispatcher.stats.cache_hits)


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def test_each_signature_and_version_has_its_own_file_and_there_is_no_index(cache_folder):
    cases = [(1, "1"), (1.5, "1"), (1, "2")]
    assert [loads_from_cache(*case) for case in cases] == [False] * 3
    assert [loads_from_cache(*case) for case in cases] == [True] * 3
    assert [path.suffix for path in cache_folder.glob("*/*")] == [".nbc"] * 3


def test_a_damaged_file_is_compiled_again(cache_folder):
    loads_from_cache(1)
    (path,) = cache_folder.glob("*/*")
    path.write_bytes(path.read_bytes()[:-1])
    assert [loads_from_cache(1), loads_from_cache(1)] == [False, True]


def test_the_runtime_that_counts_references_is_off():
    def allocate():
        return np.ones(2)[0]

    assert njit_without_refcounts(forceinline=True)(double)(2) == 4
    assert numba.njit(allocate)() == 1
    with pytest.raises(numba.TypingError):  # Only that runtime can allocate.
        njit_without_refcounts()(allocate)()
