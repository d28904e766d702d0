"""The options of the commands, which are also the keys of a job file."""

import re
from collections.abc import Mapping
from typing import Any

from pipeline import redaction
from pipeline.clusters.workers import is_scheduler_file, read_device
from pipeline.core import dtypes
from pipeline.core.axes import letters
from pipeline.core.holes import read_nodata
from pipeline.errors import InvalidValueError, suggest
from pipeline.formats import WriteOptions
from pipeline.formats.pyramids import read_levels
from pipeline.formats.zarr.ome_zarr_output import read_version
from pipeline.outputs.table_files import is_table
from pipeline.plan import ROUTES
from pipeline.steps.calibration import read_spacing
from pipeline.steps.selection import read_new_name
from pipeline.storage import read_codec
from pipeline.util import values, yaml_text

MOST_WORKERS = 1024
# The options of `pl.open`.
OF_INPUT = "axes", "spacing", "nodata", "categorical", "unpack", "variable", "allow_external"


def _shape(value: Any, name: str) -> Any:
    return value if name == "shards" and str(value).lower() == "none" else values.shape(value, name)


def read_store_options(value: Any, name: str) -> dict[str, Any]:
    """Parse the options of an object store, given as a mapping or as a list of NAME=VALUE.

    "true", "false" and numbers of up to five digits are converted from text, except in `headers`.
    """
    if isinstance(value, list):
        for pair in value:
            redaction.register_text(str(pair))
        if not all("=" in str(pair) for pair in value):
            raise InvalidValueError(f"{name} are written NAME=VALUE.")
        pairs = (str(pair).split("=", 1) for pair in value)
        value = {key: yaml_text.load(text, key) if text[:1] == "{" else text for key, text in pairs}
    if not isinstance(value, Mapping):
        raise InvalidValueError(f"{name} must be a mapping, such as {{anon: true}}.")

    def typed(key: str, item: Any) -> Any:
        if key == "headers" and isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, Mapping):
            return {str(inner): typed(inner, each) for inner, each in item.items()}
        text = str(item)
        if text.isdecimal() and len(text) < 6:
            return int(text)
        return {"true": True, "false": False}.get(text.lower(), text)

    options = {str(key): typed(key, item) for key, item in value.items()}
    redaction.register_options(options)
    return options


def _further_inputs(value: Any, name: str) -> dict[str, dict[str, Any]]:
    """Parse the option `with`, given as a mapping or as a list of NAME=PATH.

    In place of a path, an image may have a mapping with `input` and the options to open it with.
    """
    if isinstance(value, list):
        if not all("=" in str(pair) for pair in value):
            raise InvalidValueError(f"{name} is written NAME=PATH, as in --with flat=flat.tif.")
        pairs = [str(pair).split("=", 1) for pair in value]
        value = {k: yaml_text.load(v, k) if re.match(r"{\s*\w+\s*:", v) else v for k, v in pairs}
        if len(value) < len(pairs):
            raise InvalidValueError(f"{name} gives one name to two images.")
    if not isinstance(value, Mapping):
        raise InvalidValueError(f"{name} must be a mapping, such as {{flat: flat.tif}}.")
    found, known = {}, ("input", "input_options", *OF_INPUT)
    for key, given in value.items():
        own = dict(given) if isinstance(given, Mapping) else {"input": given}
        for unknown in own.keys() - known:
            raise InvalidValueError(
                f"{name}: {key} has no key {unknown!r}. {suggest(unknown, known)}"
            )
        path = values.text(own.pop("input", None), f"{name}: the input of {key}")
        found[read_new_name(key, f"A name in {name}")] = {"input": path, **read_options(own)}
    return found


def _table(value: Any, name: str) -> str:
    if not is_table(text := values.text(value, name)):
        raise InvalidValueError(f"The table {text} must end in .csv or .parquet.")
    if {"{", "}"} & set(text):
        raise InvalidValueError(f"One table holds all the images, so it has no braces: {text}")
    return text


def _cluster(value: Any, name: str) -> str:
    """Parse the option `cluster`. An unknown word is taken for a typo, never for a host name."""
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


# The parser of each option. It checks the value as far as is possible without opening an image.
OPTIONS: Mapping[str, values.Reader] = {
    "with": _further_inputs,
    "table": _table,
    "intensity": values.text,
    "axes": letters,
    "spacing": read_spacing,
    "nodata": read_nodata,
    "categorical": values.flag,
    "unpack": values.flag,
    "variable": values.text,
    "allow_external": values.flag,
    "input_options": read_store_options,
    "output_options": read_store_options,
    "dtype": lambda value, name: dtypes.supported(values.text(value, name).lower()),
    "chunks": _shape,
    "shards": _shape,
    "codec": lambda value, name: "{}:{}".format(*read_codec(value)),
    "ome_version": read_version,
    "levels": read_levels,
    "device": lambda value, name: read_device(value),
    "cluster": _cluster,
    "workers": values.integer(1, MOST_WORKERS),
    "workers_per_gpu": values.integer(1, MOST_WORKERS),
    "route": values.choice(ROUTES),
    "memory": values.byte_count,
    "gpu_memory": values.byte_count,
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


def check_braces(output: str) -> None:
    if {"{", "}"} & set(output.replace("{name}", "")):
        raise InvalidValueError(f"output can hold {{name}} and no other braces: {output}")


def with_table(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a job file, in which an output that is a table is named as one.

    Keys that would have no effect without a table, or without an output, are refused.
    """
    keys = dict(keys)
    if is_table(keys.get("output")):
        with yaml_text.blaming(keys["output"]):
            if "table" in keys:
                raise InvalidValueError("output and table are both tables. Give only one of them.")
        keys["table"] = keys.pop("output")
    needs = {"intensity": "table"} | dict.fromkeys(("dtype", *WriteOptions._fields), "output")
    for key, needed in needs.items():
        with yaml_text.blaming(keys.get(key)):
            if key in keys and needed not in keys:
                what = "a table" if needed == "table" else "an output image"
                raise InvalidValueError(f"{key} is for {what}, and this job has none.")
    return keys
