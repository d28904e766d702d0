"""The statistics that steps have found, kept so that no later job or preview finds them again.

A value is known by a digest of the steps that lead to it, and of the state of their inputs.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from pipeline._version import __version__
from pipeline.execution.earlier import KnownValues
from pipeline.formats import Source
from pipeline.graph import Node, Program, origin
from pipeline.graph.finding import Finder
from pipeline.outputs import fingerprints, provenance, recorded_steps
from pipeline.outputs.journal import Journal
from pipeline.outputs.provenance import Record
from pipeline.util.slots import recent_slots

_MOST_KEPT = 256  # values, in this process and in the cache folder
_recent = recent_slots(_MOST_KEPT)


def finders(graph: Node) -> list[Node]:
    """The nodes that need a statistic, in the order in which records list them."""
    return [node for node in graph.nodes if isinstance(node.op, Finder) and node.op.statistic]


def stated(graph: Node, found: Mapping[int, Any]) -> list[Record]:
    """The values as a record and a report have them. JSON has no NaN, so that becomes None."""
    entries = []
    for node in (node for node in finders(graph) if node.key in found):
        op, value = cast(Finder, node.op), np.asarray(found[node.key], float)
        listed = np.where(np.isnan(value), np.array(None), value).tolist()
        entries.append({"step": op.label, "per": op.per.axes, "values": listed})
    return entries


def with_stated(graph: Node, entries: list[Record]) -> Node:
    """The graph with the values of a record."""
    keys = (node.key for node in finders(graph))
    values = {key: entry["values"] for key, entry in zip(keys, entries, strict=True)}

    def change(node: Node) -> Node:
        return node.with_op(node.op.with_value(values[node.key])) if node.key in values else node

    return graph.rewritten(change) if values else graph


class FoundValues(KnownValues):
    """Looks in a job's `journal`, in this process and, for a preview, in the user's cache folder.

    A preview is told `on_miss` before a pass begins.
    """

    def __init__(
        self,
        graph: Node,
        journal: Journal | None = None,
        on_miss: Callable[[Node], None] | None = None,
    ) -> None:
        super().__init__()
        self._nodes = {node.key: node for node in finders(graph)}
        self._journal, self._on_miss, self._digests = journal, on_miss, dict[int, str | None]()
        if journal and self._nodes:
            self.found = {[*self._nodes][number]: v for number, v in journal.values().items()}

    def recall(self, key: int, device: str) -> Any:
        if key in self.found:
            return self.found[key]
        is_whole = self._journal and self._journal.is_whole  # one of many small images
        digest = None if is_whole else digest_of(self._nodes[key], device, bool(self._on_miss))
        self._digests[key] = digest
        value = next(iter(_recent(digest)), None) if digest else None
        if value is None and digest and self._on_miss:
            with contextlib.suppress(OSError, ValueError):
                value = json.loads(_file(digest).read_bytes())
        if value is not None:
            self.keep(key, device, value)
        elif self._on_miss:
            self._on_miss(self._nodes[key])
        return value

    def keep(self, key: int, device: str, value: Any) -> None:
        super().keep(key, device, value := np.asarray(value, float).tolist())
        if self._journal:
            self._journal.note_value([*self._nodes].index(key), value)
        if digest := self._digests.get(key):
            _recent(digest)[:] = [value]
            if self._on_miss and digest.startswith("files"):
                _store(digest, value)


def digest_of(node: Node, device: str, is_for_preview: bool) -> str | None:
    """None if a change to an input or a function could go unnoticed. A preview takes that risk."""
    program = Program.of(node, as_written=False)
    steps = recorded_steps.stated_steps(program, {})
    reads = program.main, *program.others.values()
    states = [_state(read.source) for read in reads]
    if any("unknown" in each for each in recorded_steps.functions(steps)) or None in states:
        return f"node-{node.key}-{device}" if is_for_preview else None
    specs = [each.spec for each in node.sources if origin(each) in reads]
    kinds = [(s.axes, s.spacing, s.holes, s.masks, s.is_categorical, s.channels) for s in specs]
    text = repr([__version__, device, steps, states, kinds])
    are_files = all(read.reader for read in reads)
    return f"{'files' if are_files else 'arrays'}-{hashlib.sha256(text.encode()).hexdigest()}"


def _state(source: Source) -> Any:
    if not (reader := source.reader):
        return fingerprints.of_array(source)
    if not reader.folder or reader.why_changes_are_hidden():
        return None
    stamp = fingerprints.stamps(source, reader.listing())[0]
    return provenance.stated_input(source), stamp, fingerprints.of_metadata(source)


def _file(digest: str) -> Path:
    import platformdirs

    return platformdirs.user_cache_path("halo-pipeline") / "statistics" / f"{digest}.json"


def _store(digest: str, value: Any) -> None:
    """Without a cache folder that can be written, the next preview makes its own pass."""
    with contextlib.suppress(OSError):
        (file := _file(digest)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_text(json.dumps(value))
        for old in sorted(file.parent.iterdir(), key=lambda p: -p.stat().st_mtime)[_MOST_KEPT:]:
            old.unlink()
