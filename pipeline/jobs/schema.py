"""The JSON Schema of a job file, made from the declarations of the steps and the options.

It is for editors, and describes the usual spelling. The reader itself is more lenient.
"""

import dataclasses
import inspect
from typing import Any

from pipeline.clusters.workers import DEVICES
from pipeline.core.primitives import MODES
from pipeline.formats.ome_zarr_output import VERSIONS
from pipeline.jobs.job_files import REQUIRED
from pipeline.jobs.options import MOST_WORKERS
from pipeline.plan import ROUTES
from pipeline.steps import Step, catalogue
from pipeline.steps.iteration import BORDERS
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
    by_letter = {"type": "object", "propertyNames": {"pattern": "^[a-z]$"}}
    return {"anyOf": [*_one_or_list(item)["anyOf"], by_letter | {"additionalProperties": item}]}


_NUMERAL = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_DEFINITIONS: dict[str, Schema] = {
    # YAML 1.1 takes 1e-3 for text.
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
    "weights": _ref("weights"),
}
_KEYS: dict[str, tuple[str, Schema]] = {
    "version": ("of the format", {"const": 1}),
    "input": ("a path, a glob or a list of them, from this file's folder", _one_or_list(_TEXT)),
    "output": ("a path, in which {name} is the input's name without its suffix", _TEXT),
    "axes": ("one letter for each axis, such as czyx", _ref("axes")),
    "spacing": ("the size of a pixel, such as 0.5um", _per_axis(_TEXT)),
    "nodata": ("the value of holes, or none", {"anyOf": [_ref("number"), {"const": "none"}]}),
    "categorical": ("whether values are labels, not to be averaged", {"type": "boolean"}),
    "variable": ("of an xarray store that has several", _TEXT),
    "input_options": ("for the input's object store, such as anon", {"type": "object"}),
    "output_options": ("for the output's object store", {"type": "object"}),
    "ome_version": ("of an OME-Zarr output", {"enum": [*VERSIONS, *map(float, VERSIONS)]}),
    "dtype": ("of the output", {"enum": [name for name in _DTYPES if name != "float8"]}),
    "chunks": ("of the output", _ref("shape")),
    "shards": ("of the output, or none", _ref("shape")),
    "codec": ("of the output", _TEXT | {"pattern": f"^({'|'.join(CODECS)})(:\\d+)?$"}),
    "device": ("what filters", {"enum": list(DEVICES)}),
    "cluster": ("local, none, or a scheduler's address or file", _TEXT),
    "workers": ("to start or to wait for", _COUNT),
    "workers_per_gpu": ("of the local cluster", _COUNT),
    "route": ("where tiles get their halos", {"enum": list(ROUTES)}),
    "memory": ("for one worker, such as 8GB", {"type": ["string", "integer"]}),
    "tile": ("in place of the planner's", _ref("shape")),
    "overwrite": ("replace images that are in the way", {"type": "boolean"}),
    "resume": ("keep what is done; by default true, unless overwrite is", {"type": "boolean"}),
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
        "properties": {**keys, "steps": steps},
        "additionalProperties": False,
        "$defs": {**_DEFINITIONS, "step": {"anyOf": [as_text, as_mapping]}},
    }


def _step(step: type[Step]) -> Schema:
    def kind(name: str) -> Schema:
        if reader := step.per_axis_readers().get(name):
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
