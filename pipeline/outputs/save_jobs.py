"""Build the job that saves an image's graph."""

from numpy.typing import DTypeLike

from pipeline.errors import InvalidValueError
from pipeline.execution.planning import RunOptions
from pipeline.formats import WriteOptions
from pipeline.formats.zarr.label_output import labelled
from pipeline.formats.zarr.plates import Collection
from pipeline.graph import Node, check_is_one, origin
from pipeline.outputs.collecting import Collecting
from pipeline.outputs.collection_labels import CollectionLabels
from pipeline.outputs.new_collections import NewCollection
from pipeline.outputs.saving import SaveOptions, Saving
from pipeline.storage import Output
from pipeline.storage.label_places import LabelPlace


def save_job(
    graph: Node,
    output: Output,
    resume: bool,
    dtype: DTypeLike | None,
    write_options: WriteOptions,
    run_options: RunOptions,
) -> Saving | Collecting:
    """Return the job for one image, or for all the images of a plate or a series."""
    options = SaveOptions(resume, dtype, write_options, run_options)
    if output.labels:
        return _labels_job(graph, output, output.labels, options)
    if not (collection := origin(graph).source.collection):
        return Saving.of(graph, output, options)
    if output.kind != "ome-zarr":
        check_is_one(graph, "end the output in .ome.zarr")
    return NewCollection(graph, collection, output, options)


def _labels_job(
    graph: Node, output: Output, place: LabelPlace, options: SaveOptions
) -> Saving | Collecting:
    collection = origin(graph).source.collection
    with output.wrap_errors():
        target = collection and labelled(place)
    job: Saving | Collecting
    if collection and isinstance(target, Collection):
        if missing := [path for path in collection.images if path not in target.images]:
            raise InvalidValueError(
                f"Cannot write {output.shown}: {place.image} has no image {missing[0]}, as "
                f"{collection.folder} has."
            )
        job = CollectionLabels(graph, collection, output, options)
        place = LabelPlace(place.image / collection.images[0], place.name)  # It stands for all.
    else:
        check_is_one(graph, f"give the output PLATE/labels/{place.name}")
        job = Saving.of(graph, output, options)
    place.warn_if_consolidated()
    return job
