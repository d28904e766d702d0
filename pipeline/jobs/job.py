"""A job: the work of one `pipeline run`, or of a job file for one of its inputs."""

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
    """One input, the steps to apply to it, and the output to write.

    `options` has the keys of `options.OPTIONS`, with values that have already been checked.
    """

    input: Folder
    output: Folder
    steps: tuple[Step, ...]
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)  # may hold credentials

    def place(self) -> Output:
        """Return the output, with the rules on what may be replaced there."""
        return Output(self.output, [self.input], overwrite=self.options.get("overwrite", False))

    def image(self, source: Any = None) -> Image:
        """Open the input, or `source` instead of it, and add the job's steps."""
        open_options = self._options_named(*OF_INPUT)
        return api.open(self.input if source is None else source, **open_options)._with(self.steps)

    def check(self, *, dry_run: bool = False) -> Report | None:
        """Raise the errors that can be found without a cluster.

        Return a report if the output is already finished, and None if the job has to run.
        """
        return self._saving().check(dry_run=dry_run)

    def plan(self) -> Plan:
        """Plan the job without running it."""
        return self._saving().plan()

    def run(self, progress: OnProgress | None = None) -> Report:
        """Run the job on the current cluster, or in this process if there is none."""
        return self._saving().run(current_client(), progress)

    def _saving(self) -> Saving | Collecting:
        image, get = self.image()._node, self.options.get
        inputs = [self.input, *origin(image).source.folders()]
        return save_job(
            image,
            Output(self.output, list(dict.fromkeys(inputs)), overwrite=get("overwrite", False)),
            get("resume", False),
            get("dtype"),
            WriteOptions(**self._options_named(*WriteOptions._fields)),
            RunOptions(**self._options_named(*RunOptions._fields)),
        )

    def _options_named(self, *names: str) -> dict[str, Any]:
        return {name: self.options[name] for name in names if name in self.options}
