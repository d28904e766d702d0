"""The disk cache of compiled CPU loops."""

import pytest
from processes import python

SCRIPT = """
import numpy as np, pipeline as pl
from pipeline.backends.cpu import loops
image = np.array([3, 1, 2, 9], "uint8")
print([pl.apply(image, f"{name}:size=3", device="cpu").tolist() for name in ("minimum", "median")])
pl.apply(image, "linear", device="cpu")
print("loaded", sum(loops.affine.stats.cache_hits.values()))
"""
RIGHT = "[[1, 1, 1, 2], [3, 2, 2, 9]]"


@pytest.mark.slow
def test_a_second_run_loads_and_a_torn_file_is_compiled_again(tmp_path):
    def run():
        return python("-c", SCRIPT, NUMBA_CACHE_DIR=str(tmp_path)).stdout.splitlines()

    assert run() == [RIGHT, "loaded 0"]
    assert run() == [RIGHT, "loaded 1"]
    assert len(list(tmp_path.rglob("run-*.nbc"))) == 2  # each network under a name of its own
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:-100])
    assert run() == [RIGHT, "loaded 0"]


@pytest.mark.slow
def test_it_works_with_no_room_and_with_no_folder(tmp_path):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))"
    no_folder = "import numba.core.caching as c; c.CacheImpl._locator_classes = []"
    for obstacle in (no_room, no_folder):
        result = python("-B", "-c", obstacle + SCRIPT, NUMBA_CACHE_DIR=str(tmp_path))
        assert result.stdout.splitlines() == [RIGHT, "loaded 0"], result.stderr
        assert not [path for path in tmp_path.rglob("*") if path.is_file()]
