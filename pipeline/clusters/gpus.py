"""Which GPUs this process can use, and if none, why."""

import functools
import gc
import importlib.util
import os
import platform
import sys
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import DeviceError, DeviceMemoryError, brief

# Set on the workers of a CPU cluster, to the reason why it is one.
CPU_ONLY = "HALO_PIPELINE_CPU_ONLY"


class _Caps(NamedTuple):
    own_limit: int  # that the user had set on the pool, where 0 is none
    held: int  # by the pool before the first capped job
    sizes: dict[str, int]  # by job


_caps: dict[int, _Caps] = {}  # by GPU
_limiting = threading.Lock()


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


def current() -> int:
    """The number of this thread's GPU."""
    import cupy

    return int(cupy.cuda.runtime.getDevice())


def local_names() -> list[str]:
    """A name for each GPU of this process."""
    import cupy

    return [f"gpu {index}" for index in range(cupy.cuda.runtime.getDeviceCount())]


def number(name: str) -> int:
    return int(name.split()[1])


def use(gpu: int) -> None:
    """Make a GPU this thread's."""
    import cupy

    cupy.cuda.runtime.setDevice(gpu)


def memory(gpu: int | None) -> tuple[int, int] | None:
    """The bytes in use on a GPU, by any process, and those that it has."""
    if gpu is None:
        return None
    import cupy

    free, total = cupy.cuda.Device(gpu).mem_info
    return total - free, total


def is_out_of_memory(error: BaseException) -> bool:
    """Whether it is the GPU's memory that ran out, by CuPy's, RMM's or our own account."""
    named = type(error).__name__ == "OutOfMemoryError" or "out_of_memory" in str(error)
    return isinstance(error, DeviceMemoryError) or (isinstance(error, MemoryError) and named)


def is_broken(gpu: int | None = None) -> bool:
    """Whether a fault, such as a bad address or an ECC error, has left the context unusable."""
    import cupy

    try:
        cupy.cuda.Device(gpu).synchronize()
    except Exception:
        return True
    return False


def free_unused(gpu: int) -> None:
    """Give back to the driver whatever CuPy's pool holds and no array uses."""
    import cupy

    gc.collect()
    release_buffers(gpu)
    with cupy.cuda.Device(gpu):
        cupy.get_default_memory_pool().free_all_blocks()


def release_buffers(gpu: int | None = None) -> None:
    """Hand the threads' buffers on a GPU back to CuPy's pool, where other work can use them."""
    from pipeline.backends.cuda import transfer

    transfer.drop_buffers(current() if gpu is None else gpu)


def limit_pool(job: str, size: int | None, gpu: int | None = None) -> None:
    """Cap what a job may add to CuPy's memory pool on a GPU, or with None lift its cap.

    Jobs that run side by side share the pool, so the tightest of their caps holds for all together.
    """
    import cupy

    with _limiting, cupy.cuda.Device(gpu) as device:
        pool = cupy.get_default_memory_pool()
        if device.id not in _caps:
            free_unused(device.id)
            _caps[device.id] = _Caps(pool.get_limit(), pool.total_bytes(), {})
        own_limit, held, sizes = _caps[device.id]
        if size is None:
            sizes.pop(job, None)
        else:
            sizes[job] = size
        limits = [own_limit, *(held + each for each in sizes.values())]
        pool.set_limit(size=min(filter(None, limits), default=0))
        if not sizes:
            del _caps[device.id]


def has_nvcomp() -> bool:
    try:
        return importlib.util.find_spec("nvidia.libnvcomp") is not None
    except ImportError:
        return False


def probe() -> Gpu:
    """Run a kernel on the current GPU and check its result. Raises `DeviceError` if that fails."""
    from pipeline.backends import filter_block
    from pipeline.core.chain import Stage
    from pipeline.core.dtypes import FLOAT32
    from pipeline.core.primitives import Affine

    if reason := os.environ.get(CPU_ONLY):
        raise DeviceError(reason)
    _can_start(os.environ.get("CUDA_VISIBLE_DEVICES"))
    try:
        import cupy

        stage = Stage((Affine(2.0, 1.0),), FLOAT32, FLOAT32, None)
        result, _ = filter_block(stage, np.arange(4, dtype=FLOAT32), "gpu")
        device = cupy.cuda.Device()
        name, identity = _name(device.id), f"{platform.node()} {device.pci_bus_id}"
        free, total = device.mem_info
        pool = cupy.get_default_memory_pool()
        free += pool.free_bytes() + _free_in_rmm_pool()
        if pool.get_limit():
            free = min(free, pool.get_limit() - pool.used_bytes())
    except Exception as error:
        raise DeviceError(f"a test kernel failed on the GPU: {brief(error)}") from error
    if result.tolist() != [1, 3, 5, 7]:
        raise DeviceError("a test kernel gave a wrong result on the GPU")
    return Gpu(name, total, free, identity)


@functools.cache
def _can_start(setting: str | None) -> None:
    """Raises with the reason if not. Only a success is remembered."""
    visible()
    require("cupy", "CuPy")


@functools.cache
def _name(gpu: int) -> str:
    import cupy

    return str(cupy.cuda.runtime.getDeviceProperties(gpu)["name"].decode())


def _free_in_rmm_pool() -> int:
    """dask-cuda's `rmm_pool_size` takes memory that CuPy can only have through RMM."""
    rmm = sys.modules.get("rmm")
    if rmm is None:
        return 0
    resource = rmm.mr.get_current_device_resource()
    if isinstance(resource, rmm.mr.CudaMemoryResource):
        return 0  # the default, which nobody has set up
    import cupy
    from rmm.allocators.cupy import rmm_cupy_allocator

    cupy.cuda.set_allocator(rmm_cupy_allocator)
    while resource is not None and not hasattr(resource, "pool_size"):
        resource = getattr(resource, "upstream_mr", None)
    return int(resource.pool_size()) if resource else 0
