"""The option `with`: further images, which a job's steps refer to by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline import api
from pipeline.graph import Node
from pipeline.jobs.options import OF_INPUT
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
    found = {}
    for key, own in options.get("with", {}).items():
        path, store = own["input"].replace("{name}", name), own.get("input_options")
        if store is None and main and _root(locate(path, base)) == _root(main):
            store = options.get("input_options")
        given = {"unpack": options.get("unpack"), **own}
        open_options = {each: given[each] for each in OF_INPUT if given.get(each) is not None}
        found[key] = FurtherInput(locate(path, base, store), open_options)
    return found


def _root(place: Folder) -> list[str]:
    """The scheme and the host or bucket of a URL."""
    return str(place).split("/")[:3] if place.is_remote else []
