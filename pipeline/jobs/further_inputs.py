"""The options `with` and `intensity`: further images that steps name, or that a table measures."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline import api
from pipeline.graph import Node
from pipeline.jobs.options import OF_INPUT
from pipeline.steps.step import INPUT
from pipeline.storage import Folder, locate


@dataclass(frozen=True)
class FurtherInput:
    place: Folder
    options: Mapping[str, Any] = field(repr=False)  # for `pl.open`

    def opened(self) -> Node:
        return api.open(self.place, **self.options)._node

    def seen_from(self, directory: Path) -> "FurtherInput":
        return replace(self, place=self.place.absolute(directory))


def located(
    options: Mapping[str, Any], main: Folder | None, base: Path | None = None, name: str = "{name}"
) -> dict[str, FurtherInput]:
    """Find the images that a job's options name. `name` is that of its input `main`.

    They take `unpack` from the job. They take its store's options only if they are in that store,
    since those may hold credentials.
    """
    given = options.get("with", {})
    return {key: _located(own, options, main, base, name) for key, own in given.items()}


def located_intensity(
    options: Mapping[str, Any], main: Folder | None, base: Path | None = None, name: str = "{name}"
) -> FurtherInput | None:
    """Find the image that `intensity` names: the job's input, one of `with`, or one at a path."""
    if (text := options.get("intensity")) is None:
        return None
    if text.lower() == INPUT:
        return FurtherInput(main, open_options(options)) if main else None
    return _located(options.get("with", {}).get(text, {"input": text}), options, main, base, name)


def open_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {each: options[each] for each in OF_INPUT if options.get(each) is not None}


def _located(
    own: Mapping[str, Any],
    options: Mapping[str, Any],
    main: Folder | None,
    base: Path | None,
    name: str,
) -> FurtherInput:
    path, store = own["input"].replace("{name}", name), own.get("input_options")
    if store is None and main and _root(locate(path, base)) == _root(main):
        store = options.get("input_options")
    given = {"unpack": options.get("unpack"), **own}
    return FurtherInput(locate(path, base, store), open_options(given))


def _root(place: Folder) -> list[str]:
    """The scheme and the host or bucket of a URL."""
    return str(place).split("/")[:3] if place.is_remote else []
