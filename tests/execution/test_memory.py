"""The plan's memory against the peak of a real process."""

import itertools
import json
import sys
import zlib

import numpy as np
import pytest
import tifffile
import zarr
from processes import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

SCRIPT = """
import json, re, sys, pathlib, tempfile, numpy as np, zarr, pipeline as pl

def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

source, output, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
WARM_UP = dict(tile=16, route="overlap", device=options["device"], overwrite=True)
folder = tempfile.mkdtemp(dir=pathlib.Path(source).parent)
small = zarr.create_array(folder, data=np.ones((32, 64, 64), "uint16"), chunks=(16, 32, 32))
pl.open(small).gaussian(2).save(output, **WARM_UP)
image = pl.open(source).gaussian(2)
plan = image.plan(output, **options)
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = kilobytes("VmRSS")
image.save(output, overwrite=True, **options)
on_gpu = sys.modules["cupy"].get_default_memory_pool().total_bytes() if plan.device == "gpu" else 0
print(json.dumps([plan.memory, 1024 * (kilobytes("VmHWM") - before), plan.device_memory, on_gpu]))
"""


def volume(path, shape, chunks, **layout):
    layout = layout or {"compressors": zarr.codecs.BloscCodec(cname="lz4")}
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="uint16", **layout)
    slab = np.random.default_rng(0).integers(0, 2**16, (32, *shape[1:]), "uint16")
    for start in range(0, shape[0], 32):
        array[start : start + 32] = slab[: shape[0] - start]
    return path


def measured(source, suffix=".out.zarr", **options):
    result = python("-c", SCRIPT, source, source.with_suffix(suffix), json.dumps(options))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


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
