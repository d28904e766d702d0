"""The plan's memory against the peak of a real process."""

import itertools
import sys
import zlib

import numpy as np
import pytest
import tifffile
from measured_jobs import measured, volume

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


@pytest.mark.parametrize(
    ("chunks", "route"),
    [((32, 128, 128), "overlap"), ((32, 128, 128), "own-halo"), ((1, 768, 768), "auto")],
    ids=["overlap", "own-halo", "one chunk per plane"],
)
@pytest.mark.slow
def test_the_peak_is_within_the_plan_and_not_far_below(device, chunks, route, tmp_path):
    source = volume(tmp_path / "in.zarr", (236, 768, 768), chunks)
    plan, peak, gpu_plan, gpu_peak = measured(source, device=device, route=route, memory="200MB")
    assert plan / 4 < peak <= plan <= 200e6
    assert gpu_plan / 4 <= gpu_peak <= gpu_plan


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({}, {"codec": "zstd:15"}),
        ({"zarr_format": 2, "order": "F"}, {}),
        ({"shards": {"shape": (32, 512, 512), "index_location": "start"}}, {}),
    ],
    ids=["a hungry encoder", "Fortran order", "the index first"],
)
@pytest.mark.slow
def test_codecs_count_too(layout, options, tmp_path):
    source = volume(tmp_path / "in.zarr", (128, 512, 512), (32, 256, 256), **layout)
    plan, peak, *_ = measured(source, device="cpu", memory="200MB", **options)
    assert plan / 4 < peak <= plan <= 200e6


@pytest.mark.slow
def test_ten_times_the_image_takes_no_more(tmp_path):
    peaks = [
        measured(
            volume(tmp_path / f"{n}.zarr", (n, 256, 256), (32, 128, 128)),
            device="cpu",
            memory="60MB",
        )[1]
        for n in (400, 4000)
    ]
    assert peaks[1] <= 60e6
    assert peaks[1] < peaks[0] + 15e6  # the heap's slack; a tenth of the image is 52 MB


@pytest.mark.parametrize("suffix", [".out.tif", ".ome.zarr"])
@pytest.mark.slow
def test_a_tiled_tiff_of_four_times_the_memory(device, suffix, tmp_path):
    if suffix == ".out.tif":
        pytest.importorskip("imagecodecs")
    tile = np.random.default_rng(0).integers(0, 50, (256, 256), "uint16")
    stated = {"shape": (44 * 256, 44 * 256), "dtype": "uint16", "tile": tile.shape}
    stated |= {"compression": "zlib", "extratags": [(42113, 2, 0, "0", True)]}  # nodata
    tiles = itertools.repeat(zlib.compress(tile), 44 * 44)
    tifffile.imwrite(tmp_path / "in.tif", tiles, **stated)
    options = {"codec": "zstd:1", "chunks": 512, "memory": "60MB"}
    for _ in range(1 + (device == "gpu")):  # NVRTC takes memory too, until the kernels are cached
        plan, peak, *_ = measured(tmp_path / "in.tif", suffix, device=device, **options)
    assert plan <= 60e6 and peak <= 60e6
