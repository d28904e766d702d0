"""The commands that give a table of an image's objects or its peaks."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Sequence

from pipeline import graph
from pipeline.cli.deployment import Cluster, deployed
from pipeline.cli.running import given_options, read_job
from pipeline.cli.terminal import DONE, show
from pipeline.formats.tables import write_csv
from pipeline.image.objects import peak_parts, table_of
from pipeline.image.parts import Part
from pipeline.jobs.job import Job
from pipeline.jobs.options import read_options
from pipeline.outputs.table_files import TableFile
from pipeline.storage import locate
from pipeline.util.text import plural, printable


@deployed
def measure(arguments: Namespace) -> int:
    job = read_job(arguments, read_options(given_options(arguments)))
    return _tabulate(arguments, job, job.object_parts(job.image()._node), "object")


@deployed
def peaks(arguments: Namespace) -> int:
    job = read_job(arguments, read_options(given_options(arguments)))
    lengths = arguments.min_distance.split(",")
    distance = lengths if len(lengths) > 1 else lengths[0]
    parts = peak_parts(job.image()._node, distance, arguments.threshold)
    return _tabulate(arguments, job, parts, "peak")


def _tabulate(arguments: Namespace, job: Job, parts: Sequence[Part], noun: str) -> int:
    file, overwrite = None, job.options.get("overwrite", False)
    images = [*job.inputs, *(f for each in parts[0].graphs for f in graph.folders(each))]
    if arguments.output is not None:
        file = TableFile(locate(arguments.output, options=job.options.get("output_options")))
        file.check(images, overwrite=overwrite)
        file.probe()
    # Only the table goes to the standard output, so that it can be piped.
    with Cluster(job.options, arguments) as cluster, contextlib.redirect_stdout(sys.stderr):
        cluster.start()
        table = table_of(parts, job.run_options, progress=True)
    if file is None:
        write_csv(table, sys.stdout.buffer)
        sys.stdout.flush()
    else:
        file.check(images, overwrite=overwrite)  # again, since the work may have taken hours
        file.write(table)
        show(printable(f"Wrote {plural(len(table), noun)} to {file.place}."))
    return DONE
