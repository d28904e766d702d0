"""The JSON Schema of a job file, generated from the declarations of the steps and the options.

It is for editors, and describes the usual spelling. The job file parser is more lenient.
"""

import dataclasses
import inspect
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pipeline.clusters.workers import DEVICES
from pipeline.core.primitives import MODES
from pipeline.formats.zarr.ome_zarr_output import VERSIONS
from pipeline.jobs.job_files import REQUIRED
from pipeline.jobs.options import MOST_WORKERS
from pipeline.plan import ROUTES
from pipeline.steps import Step, catalogue
from pipeline.steps.iteration import BORDERS
from pipeline.steps.pointwise import THRESHOLDS
from pipeline.steps.syntax import MOST_STEPS
from pipeline.storage.layout import CODECS

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_COUNT: Schema = {"type": "integer", "minimum": 1, "maximum": MOST_WORKERS}
_DTYPES = [f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64)]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _one_or_list(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item, "minItems": 1}]}


def _per_axis(item: Schema) -> Schema:
    by_name = {"type": "object", "additionalProperties": item}
    return {"anyOf": [*_one_or_list(item)["anyOf"], by_name]}


_NUMERAL = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_DEFINITIONS: dict[str, Schema] = {
    # YAML 1.1 reads 1e-3 as a string, so a string that spells a number is allowed too.
    "number": {"type": ["number", "string"], "pattern": f"^({_NUMERAL}|[+-]?\\.?(nan|inf))$"},
    "length": {"type": "string", "pattern": rf"^{_NUMERAL} ?[^\d\s.]+$"},
    "numbers": _per_axis(_ref("number")),
    "sizes": _per_axis({"anyOf": [_ref("number"), _ref("length")]}),
    "array": {"type": "array", "items": {"anyOf": [_ref("number"), _ref("array")]}},
    "weights": {"anyOf": [_ref("array"), _TEXT]},
    "shape": {"anyOf": [_one_or_list({"type": "integer", "minimum": 1}), _TEXT]},
    "axes": _one_or_list(_TEXT),
}
_PARAMETERS: dict[str, Schema] = {
    "along": _ref("axes"),
    "axis": {"type": ["string", "integer"]},
    "channels": _one_or_list({"type": ["integer", "string"], "minimum": 0}),
    "border": {"enum": list(BORDERS)},
    "steps": _one_or_list(_ref("step")),
    "footprint": _ref("weights"),
    "mode": {"enum": list(MODES)},
    "sigmas": _one_or_list(_ref("sizes")),
    "weights": _ref("weights"),
    "structure": _ref("weights"),
    "psf": {"type": ["array", "string", "object"]},
    "background": _one_or_list(_ref("number")),
    "expression": _TEXT,
    "dtype": _TEXT,
    **{name: _ref("axes") for name in ("images", "labels", "per")},
    **{name: {"type": ["string", "number"]} for name in ("name", "mask", "other", "index")},
    **{name: {"anyOf": [_ref("number"), _ref("array")]} for name in ("matrix", "offset", "values")},
    "shape": _ref("shape"),
    "min_size": {"type": ["integer", "string"]},
    "spacing": _per_axis(_TEXT),
    "value": {"anyOf": [_ref("number"), {"enum": list(THRESHOLDS)}]},
}
_KEYS: dict[str, tuple[str, Schema]] = {
    "version": ("The version of the job file format.", {"const": 1}),
    "input": ("A path, a glob or a list of them, relative to this file.", _one_or_list(_TEXT)),
    "output": ("A path, in which {name} is the input's name without its suffix.", _TEXT),
    "table": ("A .csv or .parquet file, with a row for each object of all the images.", _TEXT),
    "intensity": ("The image that the table measures: input, a name from with, or a path.", _TEXT),
    "with": (
        "Further images by name, each a path or a mapping with input and its options.",
        {"type": "object", "additionalProperties": {"type": ["string", "object"]}},
    ),
    "axes": ("One letter for each axis, such as czyx.", _ref("axes")),
    "spacing": ("The size of a pixel, such as 0.5um.", _per_axis(_TEXT)),
    "nodata": ("The value of holes, or none.", {"anyOf": [_ref("number"), {"const": "none"}]}),
    "categorical": ("Whether values are labels, not to be averaged.", {"type": "boolean"}),
    "unpack": ("Whether to apply the input's scale and offset.", {"type": "boolean"}),
    "variable": ("The variable to read from an xarray store or a NetCDF file.", _TEXT),
    "allow_external": (
        "Whether the input may refer to other folders or URLs.",
        {"type": "boolean"},
    ),
    "input_options": ("Options for the input's object store, such as anon.", {"type": "object"}),
    "output_options": ("Options for the output's object store.", {"type": "object"}),
    "ome_version": ("The OME-Zarr version to write.", {"enum": [*VERSIONS, *map(float, VERSIONS)]}),
    "dtype": ("The output's dtype.", {"enum": [name for name in _DTYPES if name != "float8"]}),
    "chunks": ("The output's chunk shape.", _ref("shape")),
    "shards": ("The output's shard shape, or none.", _ref("shape")),
    "codec": ("The output's codec.", _TEXT | {"pattern": f"^({'|'.join(CODECS)})(:\\d+)?$"}),
    "levels": ("The number of levels of an OME-Zarr or TIFF, the largest included.", _COUNT),
    "device": ("The device to filter on.", {"enum": list(DEVICES)}),
    "cluster": ("The Dask cluster: local, none, or a scheduler's address or file.", _TEXT),
    "workers": ("The number of workers to start or to wait for.", _COUNT),
    "workers_per_gpu": ("The number of workers for each GPU of a local cluster.", _COUNT),
    "route": ("Where tiles get their halos from.", {"enum": list(ROUTES)}),
    "memory": ("The memory limit of one worker, such as 8GB.", {"type": ["string", "integer"]}),
    "gpu_memory": ("The most that a job allocates on each GPU.", {"type": ["string", "integer"]}),
    "tile": ("The tile shape. By default the planner chooses it.", _ref("shape")),
    "overwrite": ("Whether to replace existing output images, and the table.", {"type": "boolean"}),
    "resume": (
        "Whether to keep finished work. The default is true, unless overwrite is set.",
        {"type": "boolean"},
    ),
}


def job_schema() -> Schema:
    keys = {name: {"description": text, **kind} for name, (text, kind) in _KEYS.items()}
    steps = {"type": "array", "items": _ref("step"), "maxItems": MOST_STEPS}
    as_text = _TEXT | {"pattern": f"^({'|'.join(catalogue())})(:.*)?$"}
    as_mapping = {
        "type": "object",
        "properties": {name: _step(step) for name, step in catalogue().items()},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 1,
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A halo-pipeline job file",
        "type": "object",
        "required": list(REQUIRED),
        "anyOf": [{"required": ["output"]}, {"required": ["table"]}],
        "properties": {**keys, "steps": steps},
        "additionalProperties": False,
        "$defs": {**_DEFINITIONS, "step": {"anyOf": [as_text, as_mapping]}},
    }


def _step(step: type[Step]) -> Schema:
    hints = get_type_hints(step)

    def kind(name: str) -> Schema:
        if get_origin(hints[name]) is Literal:
            return {"enum": list(get_args(hints[name]))}
        if hints[name] is bool:
            return {"type": "boolean"}
        if name == "mode" and name in step.per_axis_readers():
            return _per_axis(_PARAMETERS[name])
        if name not in _PARAMETERS and (reader := step.per_axis_readers().get(name)):
            return _ref("sizes" if reader.from_pixels else "numbers")
        return _PARAMETERS.get(name, _ref("number"))

    required = [field.name for field in step.parameters() if field.default is dataclasses.MISSING]
    return {
        "description": (inspect.getdoc(step) or "").partition("\n\n")[0].replace("\n", " "),
        "type": "object" if required else ["object", "null"],
        "properties": {field.name: kind(field.name) for field in step.parameters()},
        "required": required,
        "additionalProperties": False,
    }
