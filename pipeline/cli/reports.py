"""The commands that only print information: `verify` and `schema`."""

from argparse import Namespace

from pipeline.cli.describing import say_record
from pipeline.cli.running import given_options
from pipeline.cli.terminal import DONE, FAILED, say, show, show_error, show_json
from pipeline.diagnostics.progress import following, of_pixels
from pipeline.formats import open_source
from pipeline.jobs.further_inputs import located
from pipeline.jobs.options import read_options
from pipeline.jobs.schema import job_schema
from pipeline.outputs import verification
from pipeline.steps.step import INPUT
from pipeline.storage import locate
from pipeline.util import values
from pipeline.util.text import plural


def verify(arguments: Namespace) -> int:
    options = read_options(given_options(arguments))
    output = locate(arguments.output, options=options.get("output_options"))
    samples = values.integer(0, 10**6)(arguments.samples, "samples")
    given = arguments.input and locate(arguments.input, options=options.get("input_options"))
    moved = {name: each.place for name, each in located(options, given).items()}
    moved |= {INPUT: given} if given else {}
    pixel_bytes = open_source(output).dtype.itemsize
    with following() as tell:
        update = of_pixels(tell, pixel_bytes)
        findings = verification.verify(output, moved, samples, update)
    say_record(findings.record)
    say("read", plural(findings.files, "file"))
    say("recomputed", plural(findings.samples, "sample"))
    for note in findings.notes:
        say("note", note)
    for fault in findings.faults:
        show_error(f"error: {fault}")
    found = plural(len(findings.faults), "fault") if findings.faults else "no fault"
    show(f"Found {found} in {output}.")
    return FAILED if findings.faults else DONE


def schema(arguments: Namespace) -> int:
    show_json(job_schema(), indent=1)
    return DONE
