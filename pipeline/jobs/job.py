"""A job: the work of one `pipeline run`, or of a job file for one of its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline import api
from pipeline.execution.planning import RunOptions
from pipeline.formats import WriteOptions
from pipeline.graph import Node, folders
from pipeline.image import Image
from pipeline.image.objects import object_parts
from pipeline.image.parts import Part
from pipeline.jobs.further_inputs import FurtherInput, open_options
from pipeline.outputs.collecting import Collecting
from pipeline.outputs.orders import Order
from pipeline.outputs.save_jobs import save_job
from pipeline.outputs.saving import Saving
from pipeline.steps import Step
from pipeline.storage import Folder, Output


@dataclass(frozen=True, eq=False)
class Job(Order):
    """One input, the steps to apply to it, and the output to write.

    If the job only adds rows to its batch's `table`, that is its output too.

    `options` has the keys of `options.OPTIONS`, with values that have already been checked.
    """

    input: Folder
    output: Folder
    steps: tuple[Step, ...]
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)  # may hold credentials
    others: Mapping[str, FurtherInput] = field(default_factory=dict)
    intensity: FurtherInput | None = None
    table: Folder | None = None
    name: str = ""  # what {name} stands for

    @property
    def inputs(self) -> list[Folder]:
        further = filter(None, [*self.others.values(), self.intensity])
        return [self.input, *(each.place for each in further)]

    @property
    def saves(self) -> bool:
        return self.output != self.table

    def place(self) -> Output:
        """Return the output, with the rules on what may be replaced there."""
        return Output(self.output, self.inputs, overwrite=self.options.get("overwrite", False))

    def image(self, source: Any = None) -> Image:
        """Open the input, or `source` instead of it, and add the job's steps."""
        image = api.open(self.input if source is None else source, **open_options(self.options))
        return image._with(self.steps, {name: each.opened() for name, each in self.others.items()})

    def labels(self) -> Node:
        """Return what the table measures: the saved output, or else the result of the steps."""
        return (api.open(self.output) if self.saves else self.image())._node

    def object_parts(self, labels: Node) -> list[Part]:
        return object_parts(labels, self.intensity.opened() if self.intensity else None)

    @property
    def run_options(self) -> RunOptions:
        return RunOptions(**self._options_named(*RunOptions._fields))

    def opened(self) -> Saving | Collecting:
        """Open the input, and return what checks, plans and runs the save."""
        image, get = self.image()._node, self.options.get
        own = self.input.absolute(Path.cwd())
        inputs = [*self.inputs, *(each for each in folders(image) if each != own)]
        return save_job(
            image,
            Output(self.output, list(dict.fromkeys(inputs)), overwrite=get("overwrite", False)),
            get("resume", False),
            get("dtype"),
            WriteOptions(**self._options_named(*WriteOptions._fields)),
            self.run_options,
        )

    def seen_from(self, directory: Path) -> "Job":
        source, output = self.input.absolute(directory), self.output.absolute(directory)
        others = {name: each.seen_from(directory) for name, each in self.others.items()}
        intensity = self.intensity and self.intensity.seen_from(directory)
        return replace(self, input=source, output=output, others=others, intensity=intensity)

    def _options_named(self, *names: str) -> dict[str, Any]:
        return {name: self.options[name] for name in names if name in self.options}
