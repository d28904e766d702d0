"""When the planner gives the encoding to nvCOMP."""

import pytest
import zarr
from planning import on_gpus

import pipeline as pl


@pytest.mark.parametrize("name", ["out.zarr", "out.ome.zarr"])
@pytest.mark.parametrize(("gpu_memory", "is_used"), [(80 * 10**6, False), (6 * 10**9, True)])
def test_nvcomp_is_left_out_on_a_tight_budget(name, gpu_memory, is_used, tmp_path, monkeypatch):
    on_gpus(monkeypatch, 1, gpu_memory, nvcomp=True)
    source = tmp_path / "in.zarr"
    zarr.create_array(source, shape=(128, 512, 512), chunks=(16, 64, 64), dtype="float32")
    assert ("nvCOMP" in str(pl.open(source).uniform(5).plan(name))) == is_used
