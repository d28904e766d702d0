"""Steps as a record stores them, and back. docs/failures.md describes the format."""

import dataclasses
import hashlib
import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.core.units import Length
from pipeline.errors import InvalidValueError
from pipeline.graph import Program
from pipeline.outputs import function_digest
from pipeline.steps import (
    AxesStep,
    GaussianStep,
    Iterate,
    Map,
    Step,
    Unpack,
    parse_steps,
    selection,
)
from pipeline.steps.step import GraphStep, WindowStep
from pipeline.storage import Folder
from pipeline.storage.output import WEIGHTS_FILE

CROP = "crop"  # the name of the step that records a slice
Stated = dict[str, Any]  # a step or its parameters, as JSON

_MOST_INLINE_WEIGHTS = 4096  # larger kernels go to a file beside the chunks
_MOST_WEIGHTS_BYTES = 2**28


def stated_steps(program: Program, files: dict[str, bytes]) -> list[Stated]:
    """Return the steps as the record stores them. Large kernels are added to `files` instead."""
    return [_stated_step(step, image.spec.axes, files) for step, image in program.lines]


def _stated_step(step: Step, axes: str, files: dict[str, bytes]) -> Stated:
    if (
        isinstance(step, selection.Crop)
        and all(map(_is_plain, step.items))
        and len(step.items) == len(axes)
    ):
        items = ([at.start, at.stop] if isinstance(at, slice) else at for at in step.items)
        return {CROP: dict(zip(axes, items, strict=True))}
    return {step.kind: _parameters(step, axes, files)}


def _is_plain(item: object) -> bool:
    """Whether an item of an index is a number, or a slice with both ends and no step."""
    if isinstance(item, slice):
        return item.step is None and None not in (item.start, item.stop)
    return isinstance(item, int)


def _parameters(step: Step, axes: str, files: dict[str, bytes]) -> dict[str, Any]:
    """Return the parameters that are set. Per-axis ones are keyed by axis letter."""
    given = {f.name: getattr(step, f.name) for f in step.parameters() if f.name not in step.hidden}
    if isinstance(step, AxesStep) and not isinstance(step, GraphStep):
        given["along"] = step.filtered(axes)
        for name in step.per_axis_readers():
            if given[name] is not None:
                spread: dict[int, Any] = step.spread(name, axes, None)
                given[name] = {axes[a]: item for a, item in spread.items() if item is not None}
        if isinstance(step, WindowStep):  # one mode for all the axes is stated once
            modes = {axes[axis]: mode for axis, mode in step.edges(axes).modes.items()}
            given["mode"] = modes if len({*modes.values()}) > 1 else modes[given["along"][0]]
    if isinstance(step, GaussianStep):
        given["pixel_size"] = step.pixel_size
    if isinstance(step, Iterate):  # `depth` and `checkpoint` change no pixel, so they are left out
        inner = [_stated_step(each, axes, files) for each in step.inner]
        given |= {
            "steps": inner,
            "border": step.border or "mode",
            "depth": None,
            "checkpoint": None,
        }
    if isinstance(step, Map):
        given["function"] = str(getattr(step.function, "__qualname__", "a callable"))
        given["setup"] = step.setup and str(step.setup)
    stated = {name: _plain(value, files) for name, value in given.items() if value is not None}
    if isinstance(step, Map):
        stated |= _identity(step)
    return stated


def _identity(step: Map) -> Stated:
    digest, packages, why = function_digest.identify(step.function)
    if step.setup and not why:
        own = function_digest.identify(step.setup.function, may_load=True)
        why = own.why_unknown and f"has a setup that {own.why_unknown}"
        digest, packages = f"{digest}{own.digest}", packages | own.packages
    return {"unknown": why} if why else {"packages": packages, "digest": digest}


def _plain(value: Any, files: dict[str, bytes]) -> Any:
    if isinstance(value, np.ndarray) and value.size > _MOST_INLINE_WEIGHTS:
        return {"file": weights_file(value, files)}
    if isinstance(value, np.ndarray):
        return value.astype(np.uint8 if value.dtype == bool else value.dtype).tolist()
    if isinstance(value, np.dtype | Length) or (
        isinstance(value, float) and not math.isfinite(value)
    ):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _plain(item, files) for key, item in value.items()}
    return [_plain(item, files) for item in value] if isinstance(value, tuple | list) else value


def weights_file(weights: Any, files: dict[str, bytes]) -> str:
    """Add the weights to `files` in .npy format, and return the file's name."""
    np.save(stored := io.BytesIO(), weights)
    files[name := _weights_name(stored.getvalue())] = stored.getvalue()
    return name


def _weights_name(data: bytes) -> str:
    return f"weights-{hashlib.sha256(data).hexdigest()[:16]}.npy"


def restored_steps(stated: list[Stated], folder: Folder) -> tuple[Step, ...] | None:
    """Rebuild the steps of the record in `folder`. Return None if one was the user's function."""
    if any(Map.kind in step for step in stated):
        return None

    def parsed(steps: list[Any]) -> tuple[Step, ...]:
        return tuple(one(name, dict(given)) for step in steps for name, given in step.items())

    def one(name: str, given: Stated) -> Step:
        if name == Unpack.kind:
            return Unpack.from_keywords(given)
        if name == CROP and "index" not in given:
            return selection.Crop(
                [slice(*at) if isinstance(at, list) else at for at in given.values()]
            )
        size = given.pop("pixel_size", None)
        given = {k: parsed(v) if k == "steps" else restored(v) for k, v in given.items()}
        (step,) = parse_steps([{name: given}])
        return (
            dataclasses.replace(step, pixel_size=size) if isinstance(step, GaussianStep) else step
        )

    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return [restored(item) for item in value]
        if not isinstance(value, dict):
            return value
        if not WEIGHTS_FILE.fullmatch(str(value.get("file"))):
            return {key: restored(item) for key, item in value.items()}
        data = folder.read(value["file"], _MOST_WEIGHTS_BYTES)
        if data is None or _weights_name(data) != value["file"]:
            raise InvalidValueError(f"{folder / value['file']} is missing or damaged.")
        return np.load(io.BytesIO(data), allow_pickle=False)

    return parsed(stated)


def functions(steps: list[Stated]) -> Iterator[Stated]:
    """Yield the parameters of each step that is a Python function, including nested steps."""
    for name, given in (item for step in steps for item in step.items()):
        yield from [given] if name == Map.kind else functions(given.get("steps", []))


def step_text(step: Mapping[str, Any]) -> str:
    ((name, given),) = step.items()
    parameters = "; ".join(f"{key}: {value_text(value)}" for key, value in given.items())
    return f"{name} {parameters}".rstrip()


def value_text(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}={value_text(item)}" for key, item in value.items()]
    if isinstance(value, list):
        text = ",".join(map(value_text, value)) or "none"
        return text if len(text) < 80 else f"{text[:77]}..."
    return f"{value:.15g}" if isinstance(value, float) else str(value).replace("None", "none")
