"""Jobs: what `pipeline run` is told, and what a job file holds for each image."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline import api, dtypes, values
from pipeline.axes import letters
from pipeline.errors import InvalidValueError
from pipeline.filters import Step
from pipeline.filters.calibration import read_spacing
from pipeline.image import Image, refuse_unbuilt
from pipeline.plan import ROUTES, Plan
from pipeline.runtime import earlier, saving
from pipeline.runtime.report import Report
from pipeline.runtime.saving import OnProgress
from pipeline.runtime.workers import is_scheduler_file, read_device
from pipeline.storage import Folder, Output, read_codec


def _shape(value: Any, name: str) -> Any:
    return value if name == "shards" and str(value).lower() == "none" else values.shape(value, name)


def _cluster(value: Any, name: str) -> str:
    """A word that is no address is a slip, and must not be looked up as a host's name."""
    text = values.text(value, name)
    if ":" in text or is_scheduler_file(text):
        return text
    if text.lower() == "mpi":
        raise InvalidValueError("The cluster mpi can only be given as --cluster mpi.")
    try:
        return str(values.choice(("local", "none"))(text, name))
    except InvalidValueError as error:
        raise InvalidValueError(
            f"{error} A scheduler is given as tcp://host:8786, or as its .json file."
        ) from None


# The options of `run`, which are also the keys of a job file. Each is checked as far as it can be
# without an image.
OPTIONS: Mapping[str, values.Reader] = {
    "axes": letters,
    "spacing": read_spacing,
    "nodata": lambda value, name: refuse_unbuilt(nodata=value),
    "dtype": lambda value, name: dtypes.supported(values.text(value, name).lower()),
    "chunks": _shape,
    "shards": _shape,
    "codec": lambda value, name: "{}:{}".format(*read_codec(value)),
    "device": lambda value, name: read_device(value),
    "cluster": _cluster,
    "workers": values.integer(1, api.MOST_WORKERS),
    "workers_per_gpu": values.integer(1, api.MOST_WORKERS),
    "route": values.choice(ROUTES),
    "memory": values.byte_count,
    "tile": _shape,
    "overwrite": values.flag,
    "resume": values.flag,
}
_LAYOUT_OPTIONS = ("dtype", "chunks", "shards", "codec")
_PLAN_OPTIONS = (*_LAYOUT_OPTIONS, "device", "tile", "route", "memory")


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: OPTIONS[name](v, name) for name, v in given.items() if v is not None}
    where = options.get("cluster", "local")
    if "workers" in options and where == "none":
        raise InvalidValueError("workers is for a cluster, not for none.")
    if "workers_per_gpu" in options and where != "local":
        raise InvalidValueError(f"workers_per_gpu is for a local cluster, not for {where}.")
    return options


@dataclass(frozen=True, eq=False)
class Job:
    """One image in, one image out."""

    input: Folder
    output: Folder
    steps: tuple[Step, ...]
    options: Mapping[str, Any] = field(default_factory=dict)

    def place(self) -> Output:
        return Output(self.output, [self.input], overwrite=self.options.get("overwrite", False))

    def image(self) -> Image:
        return api.open(self.input, **self._only("axes", "spacing"))._with(self.steps)

    def check(self, *, dry_run: bool = False) -> Report | None:
        """Refuses what it can without a cluster. Gives a report if there is nothing left to do."""
        image, place, resume = self.image(), self.place(), self.options.get("resume", False)
        layout = image._layout(*map(self.options.get, _LAYOUT_OPTIONS))
        if "tile" in self.options:
            values.lengths(self.options["tile"], "tile", len(image.shape))
        recipe = image._recipe(self.options.get("dtype"), layout)
        if record := earlier.examine(place, recipe, resume):
            return saving.skipped(place, record, tidy=not dry_run)
        if not dry_run:
            earlier.check_unfinished(place, recipe, resume)
        return None

    def plan(self) -> Plan:
        return self.image().plan(**self._only(*_PLAN_OPTIONS))

    def run(self, progress: OnProgress | None = None) -> Report:
        options = self._only(*_PLAN_OPTIONS, "overwrite", "resume")
        return self.image().save(self.output, progress=progress, **options)

    def _only(self, *names: str) -> dict[str, Any]:
        return {name: self.options[name] for name in names if name in self.options}
