"""Which GPUs this process can use, and if none, why."""

import gc
import importlib.util
import os
import re
import threading
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.clusters import cards, extras
from pipeline.errors import DeviceError, DeviceMemoryError

# Set on the workers of a CPU cluster, to the reason why it is one.
CPU_ONLY = "HALO_PIPELINE_CPU_ONLY"
# The usual ways to hide every GPU on purpose. Any other value that names none is likely a mistake.
_HIDING = re.compile(r"|-\d.*|none|NoDevFiles", re.IGNORECASE)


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
    identity: str = ""  # the same for workers that share the same memory


def visible(setting: str | None = None) -> dict[str, cards.Card]:
    """The GPUs that `setting`, or else CUDA_VISIBLE_DEVICES, selects. Makes no CUDA context.

    Each key is an entry for CUDA_VISIBLE_DEVICES. A card in MIG mode is replaced by its slices.
    If there is no GPU, this raises `DeviceError` with the reason.
    """
    setting = os.environ.get("CUDA_VISIBLE_DEVICES") if setting is None else setting
    is_hidden = setting is not None and _HIDING.fullmatch(setting.strip())
    try:
        count = cards.count()
    except DeviceError as error:
        if is_hidden:
            raise cards.NoGpuError(error) from error
        raise
    if is_hidden:
        raise cards.NoGpuError(f"CUDA_VISIBLE_DEVICES={setting!r} hides every GPU")
    if not count:
        raise cards.NoGpuError("the NVIDIA driver finds no GPU")
    found: dict[str, cards.Card] = {}
    problem = DeviceError(
        f"CUDA_VISIBLE_DEVICES={setting!r} names no GPU of this machine: "
        "unset it, or take an index or a UUID from `nvidia-smi -L`"
    )
    for entry in map(str, range(count)) if setting is None else setting.split(","):
        try:
            named = cards.named(entry.strip())
        except DeviceError as error:  # One broken card does not rule out the others.
            problem = error
            continue
        if named is None:
            break  # CUDA too stops at the first entry that is not valid.
        found |= named
        problem = DeviceError(
            "the GPU is in MIG mode, but has no slice that you may use: "
            "ask its administrator for one, or to turn MIG off"
        )
    if not found:
        raise problem
    return found


def require(module: str, package: str, setting: str | None = None) -> None:
    if importlib.util.find_spec(module) is None:
        advice = extras.advice(visible(setting).values())
        raise DeviceError(f"{package} is not installed: {advice}")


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
    """Hand the buffers that are kept on a GPU back to CuPy's pool, for other work to use."""
    from pipeline.backends import fourier
    from pipeline.backends.cuda import transfer

    fourier.forget_transforms()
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
