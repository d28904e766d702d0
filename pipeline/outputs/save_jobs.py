"""Build the job that saves an image's graph."""

from numpy.typing import DTypeLike

from pipeline.execution.planning import RunOptions
from pipeline.formats import WriteOptions, format_for
from pipeline.graph import Node, check_is_one, finished, origin, replayed
from pipeline.outputs import resuming
from pipeline.outputs.collecting import Collecting
from pipeline.outputs.provenance import Recipe
from pipeline.outputs.saving import Saving
from pipeline.storage import Output
from pipeline.util import values


def save_job(
    graph: Node,
    output: Output,
    resume: bool,
    dtype: DTypeLike | None,
    write_options: WriteOptions,
    run_options: RunOptions,
) -> Saving | Collecting:
    """Return the job for one image, or for all the images of a plate or a series."""

    def job(graph: Node, output: Output) -> Saving:
        graph = finished(graph, dtype)
        output_format = format_for(output.kind, graph.spec, write_options)
        if resume:
            output_format = resuming.in_earlier_format(output_format, output, write_options)
            output_format = resuming.as_begun(output_format, output)
        if run_options.tile is not None:
            values.lengths(run_options.tile, "tile", len(graph.spec.shape))
        return Saving(Recipe.of(graph, output_format), output, resume, run_options)

    collection = origin(graph).source.collection
    if not collection:
        return job(graph, output)

    def member(path: str, output: Output) -> Saving:
        return job(replayed(graph, collection.source(path)), output)

    if output.kind != "ome-zarr":
        check_is_one(graph, "end the output in .ome.zarr")
    return Collecting(collection, member, output, resume)
