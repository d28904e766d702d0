"""An OME-Zarr store's metadata files, which are read in any version and written as 0.4 or 0.5."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.geometry import Shape
from pipeline.errors import InvalidValueError, PipelineError, brief
from pipeline.storage import Folder, zarr_metadata
from pipeline.storage.output import RECORD_ATTRIBUTE
from pipeline.util.values import shown

Document = dict[str, Any]

LAYOUT = "bioformats2raw.layout"
SCENE = "the scene, which places images relative to one another"

_KEYS = "multiscales", "omero", "plate", "well", "labels", "image-label", LAYOUT, "series"
_VERSIONED = "plate", "well", "image-label", "omero"
_SCENE_KEYS = "scene", "coordinateSystems", "coordinateTransformations"  # the last two in drafts
# A draft counts as the version that it led to: 0.6.dev4, 0.6rc0, 0.5-dev-spatialdata.
_KNOWN_VERSION = re.compile(r"0\.[1-6](\.\d+)?([-.]?(dev|rc)[-.\w]*)?")


class DamagedError(InvalidValueError):
    """A metadata file is cut short, or is otherwise not valid JSON."""


@dataclass(frozen=True)
class Group:
    folder: Folder
    zarr_format: int
    ome: Document  # the attributes that the specification defines
    others: Document

    @classmethod
    def at(cls, folder: Folder) -> "Group | None":
        if zarr_metadata.is_absent(folder):
            return None
        if (v3 := _document(folder, "zarr.json")) is not None:
            stated = mapping(v3.get("attributes"))
        elif (v2 := _document(folder, ".zattrs")) is not None:
            stated = v2
        elif _document(folder, ".zgroup") is not None:
            stated = {}
        else:
            return None
        ome = {key: stated[key] for key in _KEYS if key in stated} | mapping(stated.get("ome"))
        others = {key: value for key, value in stated.items() if key not in (*_KEYS, "ome")}
        return cls(folder, 2 if v3 is None else 3, ome, others)

    @property
    def is_0_6(self) -> bool:
        return str(self.ome.get("version")).startswith("0.6")

    @property
    def is_scene(self) -> bool:
        return bool(self.ome.keys() & _SCENE_KEYS)

    def check_version(self) -> None:
        """Refuse a version that we do not know. Before 0.5, each part stated its own."""
        parts = [
            self.ome.get("plate"),
            self.ome.get("well"),
            *sequence(self.ome.get("multiscales")),
        ]
        for version in (mapping(part).get("version") for part in (self.ome, *parts)):
            if version and not _KNOWN_VERSION.fullmatch(str(version)):
                raise InvalidValueError(
                    f"{self.folder} is OME-Zarr of version {shown(version)}. "
                    "Only versions 0.1 to 0.6 are read."
                )
        if str(layout := self.ome.get(LAYOUT, 3)) not in ("1", "2", "3"):
            raise InvalidValueError(
                f"{self.folder} has the bioformats2raw layout {shown(layout)}. "
                "Only layouts 1 to 3 are read."
            )

    def documents(
        self, zarr_format: int, record: object = None, **changes: Any
    ) -> dict[str, bytes]:
        """Return the group's metadata files for 0.4 or 0.5, which store the version differently."""
        inner = {"version": "0.4"} if zarr_format == 2 else {}

        def versioned(part: Any, version: Document) -> Document:
            return {k: value for k, value in mapping(part).items() if k != "version"} | version

        stated = self.ome | changes | dict.fromkeys(("version", *_SCENE_KEYS))
        ome = {key: value for key, value in stated.items() if value is not None}
        if LAYOUT in ome:
            ome[LAYOUT] = 3
        for key in ome.keys() & _VERSIONED:
            ome[key] = versioned(ome[key], inner or {"version": "0.5"} if key == "plate" else inner)
        if "multiscales" in ome:
            ome["multiscales"] = [versioned(each, inner) for each in ome["multiscales"]]
        if zarr_format == 3 and ome:
            ome = {"ome": {"version": "0.5", **ome}}
        others = {key: value for key, value in self.others.items() if key != RECORD_ATTRIBUTE}
        own = {RECORD_ATTRIBUTE: record} if record else {}
        return zarr_metadata.new_group(zarr_format, others | ome | own)


def _document(folder: Folder, key: str) -> Document | None:
    """Read a JSON object, or return None if there is none. One that is cut short is an error."""
    try:
        text = folder.read_optional(key, zarr_metadata.MOST_BYTES)
        # Some web servers answer with a page of HTML where they have no file.
        if text is None or text.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] not in b"{":
            return None
        return mapping(json.loads(text))
    except (NotADirectoryError, IsADirectoryError):
        return None
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{folder / key} is damaged: {brief(error)}") from error


def groups_above(folder: Folder, most: int) -> Iterator[Group]:
    """Yield up to `most` groups around `folder`, from its parent up, as far as we may read them."""
    for above in itertools.islice(folder.lineage(), 1, most + 1):
        try:
            group = Group.at(above)
        except DamagedError:
            raise
        except (OSError, PipelineError):
            return
        if not group:
            return
        yield group


def shape_at(array: Folder) -> Shape:
    """The shape that a level's metadata states. It is () if the level is missing or empty."""
    stated = _document(array, "zarr.json") or _document(array, ".zarray")
    shape = sequence((stated or {}).get("shape"))
    return tuple(shape) if all(isinstance(n, int) and n > 0 for n in shape) else ()


def usual_scale(largest: Shape, shape: Shape) -> list[float]:
    """Infer the scale of a level that states none, as the nearest power of two on each axis."""
    return list(np.exp2(np.log2(np.divide(largest, shape)).round()).tolist())


def mapping(value: object) -> Document:
    return value if isinstance(value, dict) else {}


def sequence(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
