"""Jobs: what `pipeline run` is told, and what a job file holds for each image."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline import api, dtypes, values, yaml_text
from pipeline.axes import letters
from pipeline.errors import InvalidValueError
from pipeline.filters import Step
from pipeline.filters.calibration import read_spacing
from pipeline.formats import Wishes
from pipeline.formats.ome_zarr_output import read_version
from pipeline.holes import read_nodata
from pipeline.image import How, Image
from pipeline.plan import ROUTES, Plan
from pipeline.runtime.collecting import Collecting
from pipeline.runtime.report import Report
from pipeline.runtime.saving import OnProgress, Saving
from pipeline.runtime.workers import current_client, is_scheduler_file, read_device
from pipeline.storage import Folder, Output, read_codec


def _shape(value: Any, name: str) -> Any:
    return value if name == "shards" and str(value).lower() == "none" else values.shape(value, name)


def _store_options(value: Any, name: str) -> dict[str, Any]:
    """A mapping, or NAME=VALUE texts. Text that spells a truth value or a count becomes one."""
    if isinstance(value, list):
        if not all("=" in str(pair) for pair in value):
            raise InvalidValueError(f"{name} are written NAME=VALUE.")
        pairs = (str(pair).split("=", 1) for pair in value)
        value = {key: yaml_text.load(text, key) if text[:1] == "{" else text for key, text in pairs}
    if not isinstance(value, Mapping):
        raise InvalidValueError(f"{name} must be a mapping, such as {{anon: true}}.")

    def typed(key: str, item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item) if key == "headers" else _store_options(item, name)
        text = str(item)
        if text.isdecimal() and len(text) < 6:
            return int(text)
        return {"true": True, "false": False}.get(text.lower(), text)

    return {str(key): typed(key, item) for key, item in value.items()}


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
    "nodata": read_nodata,
    "categorical": values.flag,
    "variable": values.text,
    "input_options": _store_options,
    "output_options": _store_options,
    "dtype": lambda value, name: dtypes.supported(values.text(value, name).lower()),
    "chunks": _shape,
    "shards": _shape,
    "codec": lambda value, name: "{}:{}".format(*read_codec(value)),
    "ome_version": read_version,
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
        said = self._only("axes", "spacing", "nodata", "categorical", "variable")
        return api.open(self.input, **said)._with(self.steps)

    def check(self, *, dry_run: bool = False) -> Report | None:
        """Refuses what it can without a cluster. Gives a report if there is nothing left to do."""
        return self._saving().check(dry_run=dry_run)

    def plan(self) -> Plan:
        return self._saving().plan()

    def run(self, progress: OnProgress | None = None) -> Report:
        return self._saving().run(current_client(), progress)

    def _saving(self) -> Saving | Collecting:
        image, get = self.image(), self.options.get
        inputs = [self.input, *image._reading.source.folders()]
        return image._saving(
            Output(self.output, list(dict.fromkeys(inputs)), overwrite=get("overwrite", False)),
            get("resume", False),
            get("dtype"),
            Wishes(**self._only(*Wishes._fields)),
            How(**self._only(*How._fields)),
        )

    def _only(self, *names: str) -> dict[str, Any]:
        return {name: self.options[name] for name in names if name in self.options}
