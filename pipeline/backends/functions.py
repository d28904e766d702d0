"""Calling a user's function on blocks, and checking what it returns."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from pipeline.core.dtypes import Array, is_cupy, namespace
from pipeline.errors import DeviceMemoryError, RunError, brief
from pipeline.util.file_digests import sha256_of
from pipeline.util.slots import recent_slots

_MOST_SETUPS = 4  # results that a process keeps for each device, since a model may be large
_results: dict[str, Any] = {}  # by device
_locks: dict[str, threading.RLock] = {}


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", "the function"))


def call(function: Callable[..., Any], block: Array, *others: Any, **keywords: Any) -> Array:
    """Return the function's result as the same kind of array as `block`.

    The result may be a tensor of another library, such as PyTorch. That is taken without a copy.
    """
    result = _guarded(function, block, functools.partial(function, block, *others, **keywords))
    kind = f"{type(result).__module__}.{type(result).__name__} {getattr(result, 'dtype', '')}"
    if not isinstance(result, type(block)) and hasattr(result, "__dlpack__"):
        try:
            tensor = result.detach() if hasattr(result, "detach") else result
            result = namespace(block).from_dlpack(tensor)
        except Exception as error:
            kind = f"{kind} ({brief(error)})"
    if not isinstance(result, type(block)) or result.dtype.kind not in "biuf":
        raise RunError(
            f"map: {name_of(function)} must return real numbers on the device where it got them, "
            f"not {kind.strip()}."
        )
    return result


def set_up(
    function: Callable[..., Any], token: str, files: tuple[tuple[str, str], ...], block: Array
) -> Any:
    """Return the result of `function`. It runs once for each token, device and state of `files`."""
    device = f"cuda:{block.device.id}" if is_cupy(block) else "cpu"
    with _locks.setdefault(device, threading.RLock()):
        if device not in _results:
            _results[device] = recent_slots(_MOST_SETUPS)
        if not (slot := _results[device](token, files)):
            for name in (name for name, digest in files if sha256_of(name) != digest):
                raise RunError(
                    f"map: setup names the file {name}, but a worker finds another file there, or "
                    "none. Give an absolute path that every worker can read."
                )
            keywords = {"device": device} if _takes_device(function) else {}
            slot.append(_guarded(function, block, functools.partial(function, **keywords)))
        return slot[0]


def _takes_device(function: Callable[..., Any]) -> bool:
    try:
        return "device" in inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return False


def _guarded(function: object, block: Array, run: Callable[[], Any]) -> Any:
    try:
        return run()
    except Exception as error:
        if is_cupy(block) and isinstance(error, MemoryError):
            raise  # the caller may retry with a smaller block
        if is_cupy(block) and type(error).__name__ == "OutOfMemoryError":  # PyTorch's
            raise DeviceMemoryError(f"map: {name_of(function)}: {brief(error)}") from None
        hint = ' It got a CuPy array; device="cpu" gives it NumPy.' if is_cupy(block) else ""
        raise RunError(
            f"map: {name_of(function)} raised {type(error).__name__}: {brief(error)}.{hint}"
        ) from error
