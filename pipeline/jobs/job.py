"""Jobs: what `pipeline run` is told, and what a job file holds for each image."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline import api
from pipeline.clusters.workers import current_client
from pipeline.diagnostics.progress import OnProgress
from pipeline.diagnostics.report import Report
from pipeline.execution.planning import RunOptions
from pipeline.formats import WriteOptions
from pipeline.graph import origin
from pipeline.image import Image
from pipeline.jobs.options import OF_INPUT
from pipeline.outputs.collecting import Collecting
from pipeline.outputs.save_jobs import save_job
from pipeline.outputs.saving import Saving
from pipeline.plan import Plan
from pipeline.steps import Step
from pipeline.storage import Folder, Output


@dataclass(frozen=True, eq=False)
class Job:
    """One image in, one image out."""

    input: Folder
    output: Folder
    steps: tuple[Step, ...]
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)  # may hold credentials

    def place(self) -> Output:
        return Output(self.output, [self.input], overwrite=self.options.get("overwrite", False))

    def image(self, source: Any = None) -> Image:
        """`source` takes the place of its input."""
        open_options = self._only(*OF_INPUT)
        return api.open(self.input if source is None else source, **open_options)._with(self.steps)

    def check(self, *, dry_run: bool = False) -> Report | None:
        """Refuses what it can without a cluster. Gives a report if there is nothing left to do."""
        return self._saving().check(dry_run=dry_run)

    def plan(self) -> Plan:
        return self._saving().plan()

    def run(self, progress: OnProgress | None = None) -> Report:
        return self._saving().run(current_client(), progress)

    def _saving(self) -> Saving | Collecting:
        image, get = self.image()._node, self.options.get
        inputs = [self.input, *origin(image).source.folders()]
        return save_job(
            image,
            Output(self.output, list(dict.fromkeys(inputs)), overwrite=get("overwrite", False)),
            get("resume", False),
            get("dtype"),
            WriteOptions(**self._only(*WriteOptions._fields)),
            RunOptions(**self._only(*RunOptions._fields)),
        )

    def _only(self, *names: str) -> dict[str, Any]:
        return {name: self.options[name] for name in names if name in self.options}
