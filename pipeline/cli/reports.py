"""The commands that only look."""

import contextlib
import inspect
import json
import math
import platform
import sys
import textwrap
from argparse import Namespace

from pipeline import provenance, values, verification
from pipeline._version import __version__
from pipeline.axes import resolve
from pipeline.cli.terminal import DONE, FAILED, progress, say
from pipeline.errors import DeviceError, InvalidValueError
from pipeline.filters import catalogue
from pipeline.runtime import gpus, workers
from pipeline.schema import job_schema
from pipeline.storage import locate, open_source
from pipeline.text import plural, shape_text, size_text

_PACKAGES = ("numpy", "numba", "dask", "distributed", "zarr", "dask-cuda")
_CUPY_PACKAGES = ("cupy-cuda13x", "cupy-cuda12x", "cupy")


def info(arguments: Namespace) -> int:
    """describe an image"""
    source = open_source(arguments.input)
    layout = source.layout
    assert layout is not None
    try:
        axes, notes = resolve(source.shape, arguments.axes, source.names)
    except InvalidValueError:
        if arguments.axes is not None:
            raise
        axes, notes = "not stated; give --axes", ()
    say("format", f"Zarr v{layout.zarr_format}")
    say("shape", shape_text(source.shape))
    say("axes", axes)
    if any(spacing := provenance.spacing_of(source) or ()):
        say("spacing", ", ".join(str(length or "none") for length in spacing))
    say("dtype", source.dtype)
    say("size", f"{size_text(math.prod(source.shape) * source.dtype.itemsize)} decoded")
    say("chunks", shape_text(layout.chunks))
    say("shards", shape_text(layout.shards) if layout.shards else "none")
    say("codec", layout.codec)
    say("fill", layout.fill_value)
    if provenance.ATTRIBUTE in layout.attributes:
        with contextlib.suppress(InvalidValueError):  # the pixels are no worse for that
            _say_record(provenance.read(layout.attributes[provenance.ATTRIBUTE], arguments.input))
    for note in notes + source.notes:
        say("note", note)
    return DONE


def verify(arguments: Namespace) -> int:
    """read every chunk of an output, and recompute samples of it on the CPU"""
    output, samples = (
        locate(arguments.output),
        values.integer(0, 10**6)(arguments.samples, "samples"),
    )
    given = None if arguments.input is None else locate(arguments.input)
    with progress(open_source(output).dtype.itemsize) as update:
        findings = verification.verify(output, given, samples, update)
    _say_record(findings.record)
    say("read", plural(findings.files, "file"))
    say("recomputed", plural(findings.samples, "sample"))
    for note in findings.notes:
        say("note", note)
    for fault in findings.faults:
        print(f"error: {fault}", file=sys.stderr)
    found = plural(len(findings.faults), "fault") if findings.faults else "no fault"
    print(f"Found {found} in {output}.")
    return FAILED if findings.faults else DONE


def _say_record(record: provenance.Record) -> None:
    release, device = record.get("software", {}).get("halo-pipeline"), record["device"].get("name")
    say("made", f"{record.get('finished')} by halo-pipeline {release} on {device}")
    say("input", record["input"].get("path") or "an array in memory")
    for step in record["steps"]:
        say("step", provenance.step_text(step))


def schema(arguments: Namespace) -> int:
    """print the JSON Schema of job files"""
    print(json.dumps(job_schema(), indent=1))
    return DONE


def filters(arguments: Namespace) -> int:
    """list the steps and their parameters"""
    for step in catalogue().values():
        print(step.usage())
        print(
            textwrap.indent((inspect.getdoc(step) or "").replace("\n\n", "\n"), "    "), end="\n\n"
        )
    print("channels: the indices along c to filter. along: the axes to filter; by default, space.")
    print("mode: reflect, mirror, nearest, wrap, or constant (cval) outside the image.")
    return DONE


def doctor(arguments: Namespace) -> int:
    """show devices, memory and versions, and why a GPU is not in use"""
    say("pipeline", f"{__version__} on Python {platform.python_version()}, {platform.platform()}")
    installed = provenance.software()
    cupy = next((name for name in _CUPY_PACKAGES if name in installed), "cupy")
    versions = (f"{name} {installed.get(name, 'not installed')}" for name in (*_PACKAGES, cupy))
    say("packages", ", ".join(versions))
    host = workers.answer(want_gpu=False)
    say("cpu", f"{plural(host.threads, 'core')}, {size_text(host.memory)} of memory")
    try:
        say("driver", "{}, for CUDA {}".format(*gpus.driver()))
        for entry, gpu in gpus.visible().items():
            say(
                f"gpu {entry}", f"{gpu.name}, {size_text(gpu.free)} free of {size_text(gpu.memory)}"
            )
        gpus.probe()
        gpus.require("dask_cuda", "dask-cuda")
    except DeviceError as error:
        say("device", f"cpu, because {error}")
    else:
        say("device", "gpu: a test kernel ran and gave the right result")
    return DONE
