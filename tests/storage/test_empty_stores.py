"""A Zarr input with no chunks is usable, and says so."""

import numpy as np
import pytest
import zarr
from generate import load
from processes import python

import pipeline as pl
from pipeline.errors import PipelineWarning

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("error::pipeline.errors.PipelineWarning"),
]


def empty(where, **layout):
    return zarr.create_array(
        where, shape=(8, 12), chunks=(2, 2), dtype="u1", fill_value=7, **layout
    )


@pytest.mark.parametrize("layout", [{}, {"shards": (4, 4)}, {"zarr_format": 2, "order": "F"}])
@pytest.mark.parametrize("in_memory", [False, True], ids=["on a disk", "in memory"])
def test_every_way_to_get_a_result_warns_until_there_is_a_chunk(device, layout, in_memory):
    array = empty({} if in_memory else "in.zarr", **layout)
    image = pl.open(array).maximum(3)

    def saved():
        image.save("out.zarr", device=device, overwrite=True)
        return load("out.zarr")

    ways = (
        saved,
        lambda: image.compute(device=device),
        lambda: image[:2, :2].compute(device=device),
        lambda: image.to_dask(device="cpu").compute(),
    )
    for way in ways:
        with pytest.warns(PipelineWarning, match="has no chunks, .* the fill value, 7"):
            assert np.all(way() == 7)
    array[7, 9] = 9
    assert [way().max() for way in ways] == [9, 9, 7, 9]


def test_the_command_warns_in_one_line():
    empty("in.zarr")
    result = python(
        "-m", "pipeline", "run", "in.zarr", "out.zarr", "--cluster=none", "--device=cpu"
    )
    (line,) = (line for line in result.stderr.splitlines() if "no chunks" in line)
    assert result.returncode == 0 and line.startswith("warning: ")


def test_in_an_object_store(bucket):
    array = empty(f"{bucket}/in.zarr")
    images = pl.open(f"{bucket}/in.zarr"), pl.open(array)
    for image in images:
        with pytest.warns(PipelineWarning, match="has no chunks"):
            image.compute(device="cpu")
    array[7, 9] = 9
    assert [image.compute(device="cpu").max() for image in images] == [9, 9]
