"""The parts of a table: one for an image, or one for each image of a plate, a series or a batch."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline import graph
from pipeline.clusters.workers import current_client
from pipeline.diagnostics.progress import Progress, Tell, of_pixels
from pipeline.execution.planning import RunOptions
from pipeline.graph import Node
from pipeline.util import threads

if TYPE_CHECKING:
    import pandas


class Part(NamedTuple):
    """The rows of one image, before they are computed."""

    names: Mapping[str, str]  # its well and its image, where they apply
    graphs: Sequence[Node]  # what the rows are computed from
    compute: Callable[[Any, RunOptions, Tell | None], "pandas.DataFrame"]  # given the client


def members(image: Node) -> dict[str, Node]:
    """The steps on each image of a plate or a series, by path. A single image has the path ""."""
    if not (found := graph.origin(image).source.collection):
        return {"": image}
    return {
        path: graph.replayed(image, dataclasses.replace(found.source(path), collection=None))
        for path in found.images
    }


def names_of(image: Node, path: str) -> dict[str, str]:
    """The image B/03/0 of a plate is in the well B03."""
    if not (found := graph.origin(image).source.collection):
        return {}
    well = {"well": "".join(path.split("/")[:2])} if found.kind == "plate" else {}
    return well | {"image": path}


def computed(
    parts: Sequence[Part], options: RunOptions, tell: Tell
) -> Iterator[Future["pandas.DataFrame"]]:
    """Yield the rows or the error of each part in turn, and tell the progress of them all."""
    client = current_client()
    if len(parts) == 1:
        yield threads.called(parts[0].compute, client, options, tell)
        return
    sizes = [math.prod(part.graphs[0].spec.shape) for part in parts]
    count, done, total = of_pixels(tell, parts[0].graphs[0].spec.dtype.itemsize), 0, sum(sizes)
    for part, size in zip(parts, sizes, strict=True):

        def tell_within(now: Progress, done: int = done, size: int = size) -> None:
            count(done + int(now.share * size), total)

        yield threads.called(part.compute, client, options, tell_within)
        count(done := done + size, total)
