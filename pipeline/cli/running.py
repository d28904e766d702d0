"""The commands that filter one image."""

import dataclasses
from argparse import Namespace
from typing import Any

from pipeline import api
from pipeline.cli import demo_volume, report_file
from pipeline.cli.deployment import Cluster, deployed
from pipeline.cli.terminal import DONE, say, show
from pipeline.clusters.workers import current_client, read_device
from pipeline.diagnostics.progress import following
from pipeline.diagnostics.report import Report
from pipeline.diagnostics.watch import Audience
from pipeline.jobs.further_inputs import located, located_intensity
from pipeline.jobs.job import Job
from pipeline.jobs.options import OPTIONS, read_options
from pipeline.outputs.collecting import Collecting
from pipeline.outputs.saving import Saving
from pipeline.steps import parse_steps
from pipeline.storage import Disk, locate
from pipeline.storage.side_files import write_side_file

_DEMO_STEP = "gaussian:sigma=1.5"


@deployed
def run(arguments: Namespace) -> int:
    # Parse the options before the steps. If the shell has split an unquoted option, its tail ends
    # up among the steps, and an error about that step could show a secret.
    options = read_options(given_options(arguments))
    job = read_job(arguments, options, arguments.output)
    with Cluster(options, arguments) as cluster:
        saving = job.opened()
        cluster.expect(saving.small_images)
        report = saving.check(dry_run=arguments.dry_run)
        report_file.check(arguments, [job])
        if report is None:
            cluster.start()
            if arguments.dry_run:
                show(saving.plan())
                return DONE
            report = _run_with_progress(saving)
    show(report)
    if not arguments.dry_run:
        report_file.write(arguments.report, dataclasses.asdict(report))
    return DONE


@deployed
def demo(arguments: Namespace) -> int:
    noisy, smooth = (arguments.folder / f"demo-{name}.zarr" for name in ("noisy", "smooth"))
    options = read_options(given_options(arguments)) | {"overwrite": True}
    job = Job(Disk(noisy), Disk(smooth), parse_steps(_DEMO_STEP), options)
    job.place().check()
    say("input", f"{noisy}, generated")
    volume = api.open(demo_volume.nuclei())
    volume.save(noisy, chunks=(32, 128, 128), device="cpu", overwrite=True)
    with Cluster(options, arguments) as cluster:
        cluster.start()
        show(report := _run_with_progress(job.opened()))
        shown = job.image().preview(device=read_device(report.device))
    picture = arguments.folder / "before-after.png"
    write_side_file(picture, "preview", shown._repr_png_())
    show(f"Open {picture} to see the result.")
    return DONE


def read_job(arguments: Namespace, options: dict[str, Any], output: str = ".") -> Job:
    """Return the job that the arguments describe. A command that saves no image gives no output."""
    steps = parse_steps(arguments.steps)
    source = locate(arguments.input, options=options.get("input_options"))
    place = locate(output, options=options.get("output_options"))
    others, intensity = located(options, source), located_intensity(options, source)
    return Job(source, place, steps, options, others, intensity)


def given_options(arguments: Namespace) -> dict[str, Any]:
    """Return the value of each job option on the command line, or None where it is absent."""
    return {name: getattr(arguments, name, None) for name in OPTIONS}


def _run_with_progress(saving: Saving | Collecting) -> Report:
    show(saving.plan())
    with following() as tell:
        return saving.run(current_client(), Audience(tell))
