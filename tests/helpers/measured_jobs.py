"""Run a job in a fresh process, and measure its peak memory."""

import json

import numpy as np
import zarr
from processes import python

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
    """Write a large array of noise, one slab at a time."""
    layout = layout or {"compressors": zarr.codecs.BloscCodec(cname="lz4")}
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="uint16", **layout)
    slab = np.random.default_rng(0).integers(0, 2**16, (32, *shape[1:]), "uint16")
    for start in range(0, shape[0], 32):
        array[start : start + 32] = slab[: shape[0] - start]
    return path


def measured(source, suffix=".out.zarr", **options):
    """Blur the source, and return the planned and peak bytes of the host, then of the GPU."""
    result = python("-c", SCRIPT, source, source.with_suffix(suffix), json.dumps(options))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
