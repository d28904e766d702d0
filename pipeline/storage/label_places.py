"""IMAGE/labels/NAME, the one place inside an input that a job may write, and the list beside it."""

import contextlib
import itertools
import json
import os
import random
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.errors import ClaimedError, InvalidValueError, PipelineError, warn
from pipeline.storage import zarr_metadata
from pipeline.storage.disk import Disk
from pipeline.storage.faults import retry
from pipeline.storage.folders import Folder
from pipeline.storage.workspaces import Workspace
from pipeline.util.values import shown

LABELS = "labels"

_OF_IMAGES = {"multiscales", "plate", "well", "bioformats2raw.layout"}
# Zarr reserves the names that start with two underscores.
_GOOD_NAME = re.compile(r"(?!__|zarr\.json$)\w([\w.+ -]*[\w+-])?", re.IGNORECASE)
_GROUPS_ABOVE = 5  # the folder of the labels, the image, its well, the row and the plate
_PATIENCE = 120.0  # seconds to wait for other jobs to finish with the list


@dataclass(frozen=True)
class LabelPlace:
    image: Folder  # an image, or a plate or a series whose images each get the labels
    name: str

    @classmethod
    def of(cls, place: Folder, *, has_suffix: bool) -> "LabelPlace | None":
        """Return None for an ordinary output, such as results/labels/a.tif."""
        image = place.parent.parent
        if place.parent.name != LABELS or (has_suffix and not _holds_images(image)):
            return None
        if has_suffix or not _GOOD_NAME.fullmatch(place.name):
            raise InvalidValueError(
                f"Cannot write {place}: {shown(place.name)} cannot be the name of a label image. "
                "Use letters, digits, _ and -, with no suffix."
            )
        if (real := place.resolved()) != image.resolved() / LABELS / place.name:
            raise InvalidValueError(
                f"Cannot write {place}: a link leads from there to {real}. A label image must lie "
                "in its image."
            )
        return cls(image, place.name)

    @property
    def group(self) -> Folder:
        return self.image / LABELS

    def check_list(self) -> None:
        """Refuse a list that the name could not be added to without losing something."""
        self._changes()

    def add_to_list(self) -> None:
        """List the label image, which must be in its place. Jobs take turns to do so."""
        turn = Workspace.of(self.group.resolved() / "zarr.json", for_file=True)
        if not (self._changes() or turn.folder.exists()):
            return
        with _claimed(turn):
            turn.end()  # This removes the temporary file of a job that was killed here.
            for key, data in self._changes().items():
                turn.check_claim()
                retry(self.group.put, key, data, turn.folder)
                self.group.settle([key])

    def remove_if_empty(self) -> None:
        """Remove the folder that a job has made for its workspace, and has left nothing in."""
        if isinstance(self.group, Disk):
            with contextlib.suppress(OSError):
                os.rmdir(self.group.text)  # noqa: PTH106

    def warn_if_consolidated(self) -> None:
        for folder in itertools.islice(self.group.resolved().lineage(), _GROUPS_ABOVE):
            with contextlib.suppress(OSError, PipelineError):  # It may lie outside the store.
                v3 = zarr_metadata.document(folder, "zarr.json") or {}
                if v3.get("consolidated_metadata") or (folder / ".zmetadata").entry():
                    warn(
                        f"{folder} has consolidated metadata, which is left as it is. Readers that "
                        f"use it will not see the new labels/{self.name} until you renew it with "
                        "zarr.consolidate_metadata."
                    )

    def _changes(self) -> dict[str, bytes]:
        """Return the group's files that must be written for it to list the name, in order."""
        is_v3 = zarr_metadata.document(self.image, "zarr.json") is not None
        group_key = "zarr.json" if is_v3 else ".zgroup"
        if any(map(self._read, sorted({"zarr.json", ".zarray", ".zgroup"} - {group_key}))):
            raise self._refusal("it is not a group of the image's Zarr version")
        group = self._read(group_key)
        if is_v3:
            stated = group or {"zarr_format": 3, "node_type": "group"}
            attributes = stated.setdefault("attributes", {})
            if stated.get("node_type") != "group" or not isinstance(attributes, dict):
                raise self._refusal("it is not a Zarr group")
            ome = attributes.setdefault("ome", {})
            changes = {group_key: stated} if self._add_name(ome) else {}
            ome.setdefault("version", "0.5")
        else:
            attributes = self._read(".zattrs") or {}
            changes = {".zattrs": attributes} if self._add_name(attributes) else {}
            changes |= {} if group else {group_key: {"zarr_format": 2}}
        return {key: json.dumps(each, indent=2).encode() for key, each in changes.items()}

    def _add_name(self, ome: Any) -> bool:
        """Put the name in the list that `ome` holds, and return whether that has changed it."""
        if not (isinstance(ome, dict) and isinstance(listed := ome.get(LABELS, []), list)):
            raise self._refusal("its labels are not a list")
        if self.name in listed:
            return False
        # Without a list, readers take the label images that they find. Those must not be hidden.
        names = listed or [n for n in self.group.children() if _holds_images(self.group / n)]
        ome[LABELS] = names + [self.name] * (self.name not in names)
        return True

    def _read(self, key: str) -> dict[str, Any] | None:
        if self.group.entry():
            raise self._refusal("it is a file")
        if (text := retry(self.group.read, key, zarr_metadata.MOST_BYTES)) is None:
            return None
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(stated := json.loads(text), dict):
                return stated
        raise self._refusal(f"its {key} is damaged")

    def _refusal(self, reason: str) -> InvalidValueError:
        return InvalidValueError(f"Cannot add {self.name} to {self.group}: {reason}.")


def _holds_images(folder: Folder) -> bool:
    with contextlib.suppress(OSError, PipelineError):  # An ordinary output need not read it.
        stated = zarr_metadata.attributes(folder) or {}
        ome = stated.get("ome")
        return bool(_OF_IMAGES & {*stated, *(ome if isinstance(ome, dict) else ())})
    return False


@contextlib.contextmanager
def _claimed(workspace: Workspace) -> Iterator[None]:
    """Hold the claim on a workspace, after waiting for it if another job has it."""
    deadline = time.monotonic() + _PATIENCE
    with contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(workspace.claimed())
                break
            except ClaimedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(random.uniform(0.01, 0.1))
        yield
