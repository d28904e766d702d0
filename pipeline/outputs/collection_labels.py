"""Add a label image to each image of a plate or a series. Each is an output of its own."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from pipeline.diagnostics.report import Report
from pipeline.diagnostics.watch import Audience
from pipeline.graph import Node, folders
from pipeline.outputs.collecting import Collecting, Member
from pipeline.storage import Output, waiting
from pipeline.storage.workspaces import Workspace


@dataclass(frozen=True, eq=False)
class _Labels(Member):
    overwrite: bool

    def _output_for(self, graph: Node) -> Output:
        return Output(self.output, folders(graph), overwrite=self.overwrite)


@dataclass(frozen=True, eq=False)
class CollectionLabels(Collecting):
    def check(self, *, dry_run: bool = False) -> Report | None:
        """Refuse the whole job before any work if an earlier one is in the way of any image."""
        members = list(map(self._member, self.collection.images))
        is_remote = self.output.folder.is_remote
        used = waiting.for_each(_is_used, members, remote=is_remote)
        reports = [
            member.opened().check(dry_run=dry_run) if is_used or dry_run else None
            for member, is_used in zip(members, used, strict=True)
        ]
        finished = [report for report in reports if report]
        if len(finished) < len(members):
            return None
        shown, counts = str(self.output.shown), self._counts(finished)
        return dataclasses.replace(
            finished[0], output=shown, images=len(members), found=(), **counts
        )

    def run(self, client: Any, audience: Audience) -> Report:
        if report := self.check():
            return report
        with self._watched(client, audience) as monitor, self._noting_if_resumable():
            return self._total(self._save_images(client, monitor), monitor)

    def _member(self, path: str) -> Member:
        labels = self.output.labels
        assert labels
        output = labels.image.resolved() / path / labels.group.name / labels.name
        return _Labels(**self._member_fields(path, output), overwrite=self.output.overwrite)


def _is_used(member: Member) -> bool:
    return member.output.exists() or Workspace.of(member.output).folder.exists()
