"""From an image with its steps to the job that saves it."""

from numpy.typing import DTypeLike

from pipeline import values
from pipeline.filtering import Filtering, How
from pipeline.filters import since_format_1
from pipeline.formats import Product, Source, Wishes
from pipeline.plan import Plan
from pipeline.provenance import Recipe, stated_step
from pipeline.reading import Reading
from pipeline.runtime import earlier, workers
from pipeline.runtime.collecting import Collecting
from pipeline.runtime.saving import Saving
from pipeline.storage import Output


def save_job(
    image: Filtering,
    output: Output,
    resume: bool,
    dtype: DTypeLike | None,
    wishes: Wishes,
    how: How,
) -> Saving | Collecting:
    """The job for one image, or for all the images of a plate or a series."""

    def job(image: Filtering, output: Output) -> Saving:
        product = image.product(output.kind, dtype, wishes)
        product = earlier.as_begun(product, output) if resume else product
        if how.tile is not None:
            values.lengths(how.tile, "tile", len(image.shape))

        def prepare() -> tuple[Source, Plan]:
            client = workers.current_client()
            source = image.input(dtype, client, how)
            return source, image.plan(client, dtype, how, product, source=source)

        recipe = _recipe(image, product, dtype)
        return Saving(recipe, product, image.chain(dtype), output, resume, prepare)

    collection = image.reading.source.collection
    if not collection:
        return job(image, output)

    def member(path: str, output: Output) -> Saving:
        return job(image.on(Reading.of(collection.source(path), image.reading.said)), output)

    if output.kind != "ome-zarr":
        image.check_is_one("end the output in .ome.zarr")
    return Collecting(collection, member, output, resume)


def _recipe(image: Filtering, product: Product, dtype: DTypeLike | None) -> Recipe:
    files: dict[str, bytes] = {}
    steps, revised = [], list[str]()
    for link in image.links():
        steps += [link.handover.stated()] if link.handover else []
        steps += [stated_step(step, link.axes, files) for step in link.steps]
        revised += since_format_1(link.steps, link.axes, link.stages(), image.origin.dtype)
    holes = image.holes if image.stages(dtype)[-1].holes else image.reading.nodata
    return Recipe.of(product, steps, files, holes, tuple(dict.fromkeys(revised)))
