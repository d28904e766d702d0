"""From an image with its steps to the job that saves it."""

from numpy.typing import DTypeLike

from pipeline.clusters import workers
from pipeline.filtering import Filtering, RunOptions
from pipeline.formats import OutputFormat, Source, WriteOptions
from pipeline.outputs import resuming
from pipeline.outputs.collecting import Collecting
from pipeline.outputs.provenance import Recipe, stated_step
from pipeline.outputs.saving import Saving
from pipeline.plan import Plan
from pipeline.reading import Reading
from pipeline.steps import since_format_1
from pipeline.storage import Output
from pipeline.util import values


def save_job(
    image: Filtering,
    output: Output,
    resume: bool,
    dtype: DTypeLike | None,
    write_options: WriteOptions,
    how: RunOptions,
) -> Saving | Collecting:
    """The job for one image, or for all the images of a plate or a series."""

    def job(image: Filtering, output: Output) -> Saving:
        output_format = image.output_format(output.kind, dtype, write_options)
        output_format = resuming.as_begun(output_format, output) if resume else output_format
        if how.tile is not None:
            values.lengths(how.tile, "tile", len(image.shape))

        def prepare() -> tuple[Source, Plan]:
            client = workers.current_client()
            source = image.input(dtype, client, how)
            return source, image.plan(client, dtype, how, output_format, source=source)

        recipe = _recipe(image, output_format, dtype)
        return Saving(recipe, output_format, image.chain(dtype), output, resume, prepare)

    collection = image.reading.source.collection
    if not collection:
        return job(image, output)

    def member(path: str, output: Output) -> Saving:
        return job(
            image.on(Reading.of(collection.source(path), image.reading.open_options)), output
        )

    if output.kind != "ome-zarr":
        image.check_is_one("end the output in .ome.zarr")
    return Collecting(collection, member, output, resume)


def _recipe(image: Filtering, output_format: OutputFormat, dtype: DTypeLike | None) -> Recipe:
    files: dict[str, bytes] = {}
    steps, revised = [], list[str]()
    for link in image.links():
        steps += [link.handover.stated()] if link.handover else []
        steps += [stated_step(step, link.axes, files) for step in link.steps]
        revised += since_format_1(link.steps, link.axes, link.stages(), image.origin.dtype)
    holes = image.holes if image.stages(dtype)[-1].holes else image.reading.nodata
    return Recipe.of(output_format, steps, files, holes, tuple(dict.fromkeys(revised)))
