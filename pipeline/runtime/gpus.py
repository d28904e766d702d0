"""Which GPUs this process can use, and if none, why."""

import importlib.util
import os
import platform
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.errors import DeviceError, brief

# Set on the workers of a CPU cluster, to the reason why it is one.
CPU_ONLY = "HALO_PIPELINE_CPU_ONLY"


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    free: int
    identity: str = ""  # the same for workers that share a card


def _nvml() -> Any:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        missing = isinstance(error, pynvml.NVMLError_LibraryNotFound)
        raise DeviceError(
            "no NVIDIA driver was found" if missing else f"the NVIDIA driver says: {brief(error)}"
        ) from error
    return pynvml


def driver() -> tuple[str, int]:
    """The driver's version, and the major version of CUDA that it runs."""
    nvml = _nvml()
    return nvml.nvmlSystemGetDriverVersion(), nvml.nvmlSystemGetCudaDriverVersion() // 1000


def visible() -> dict[str, Gpu]:
    """The GPUs by their entry in CUDA_VISIBLE_DEVICES. Makes no CUDA context.

    Raises `DeviceError` with the reason if there is none.
    """
    nvml = _nvml()
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = map(str, range(nvml.nvmlDeviceGetCount())) if setting is None else setting.split(",")
    found = {}
    for entry in map(str.strip, entries):
        try:
            handle = _handle(nvml, entry)
        except nvml.NVMLError:
            break  # CUDA too stops at the first entry that is not valid
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            total, free = memory.total, memory.free
        except nvml.NVMLError:  # a GPU that shares the host's memory
            total = free = 0
        found[entry] = Gpu(nvml.nvmlDeviceGetName(handle), total, free)
    if not found:
        raise DeviceError(
            "the NVIDIA driver finds no GPU"
            if setting is None
            else f"CUDA_VISIBLE_DEVICES={setting!r} hides every GPU"
        )
    return found


def _handle(nvml: Any, entry: str) -> Any:
    if entry.isdigit():
        return nvml.nvmlDeviceGetHandleByIndex(int(entry))
    if entry.startswith("GPU-"):  # CUDA takes the start of a UUID, too
        for index in range(nvml.nvmlDeviceGetCount()):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            if nvml.nvmlDeviceGetUUID(handle).startswith(entry):
                return handle
    return nvml.nvmlDeviceGetHandleByUUID(entry)


def require(module: str, package: str) -> None:
    if importlib.util.find_spec(module) is None:
        extra = f"cu{min(max(driver()[1], 12), 13)}"
        raise DeviceError(
            f"there is a GPU, but no {package}: install halo-pipeline with its {extra} extra"
        )


def probe() -> Gpu:
    """Run a kernel on the current GPU and check its result. Raises `DeviceError` if that fails."""
    from pipeline.backends import filter_block
    from pipeline.dtypes import FLOAT32
    from pipeline.ops import Affine
    from pipeline.stages import Stage

    if reason := os.environ.get(CPU_ONLY):
        raise DeviceError(reason)
    visible()
    require("cupy", "CuPy")
    try:
        import cupy

        stage = Stage((Affine(2.0, 1.0),), FLOAT32, FLOAT32, None)
        result, _ = filter_block(stage, np.arange(4, dtype=FLOAT32), "gpu")
        device = cupy.cuda.Device()
        name = cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
        identity = f"{platform.node()} {device.pci_bus_id}"
        free, total = device.mem_info
        free += cupy.get_default_memory_pool().free_bytes()
    except Exception as error:
        raise DeviceError(f"a test kernel failed on the GPU: {brief(error)}") from error
    if result.tolist() != [1, 3, 5, 7]:
        raise DeviceError("a test kernel gave a wrong result on the GPU")
    return Gpu(name, total, free, identity)
