"""The parts of a table: one for an image, or one for each image of a plate, a series or a batch."""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline import graph
from pipeline.clusters.workers import current_client
from pipeline.diagnostics.progress import Progress, Tell, of_pixels
from pipeline.execution.planning import RunOptions, resources_for
from pipeline.graph import Node
from pipeline.graph.evaluate import largest_size
from pipeline.util import threads

if TYPE_CHECKING:
    import pandas

# One small image keeps neither the cores nor a store busy, so a few are computed at once.
_AT_ONCE, _SMALL = 4, 2**24  # images, and the pixels of each
_BYTES_PER_PIXEL = 256  # This allows for a table in which every pixel is an object.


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
    """Yield the rows or the error of each part in order, and tell the progress of them all."""
    client = current_client()
    if len(parts) <= 1:
        yield from (threads.called(part.compute, client, options, tell) for part in parts)
        return
    sizes = [math.prod(part.graphs[0].spec.shape) for part in parts]
    count, done = of_pixels(tell, parts[0].graphs[0].spec.dtype.itemsize), 0
    total = sum(sizes)

    def in_turn() -> Iterator[Future["pandas.DataFrame"]]:
        for part, size in zip(parts, sizes, strict=True):

            def tell_within(now: Progress, size: int = size) -> None:
                count(done + int(now.share * size), total)

            yield threads.called(part.compute, client, options, tell_within)

    share = _share_of_memory(parts, client, options)
    results = _side_by_side(parts, client, options._replace(memory=share)) if share else in_turn()
    for result, size in zip(results, sizes, strict=True):
        yield result
        count(done := done + size, total)


def _share_of_memory(parts: Sequence[Part], client: Any, options: RunOptions) -> int | None:
    """The memory for each of several parts at once, or None if they had better take turns."""
    resources = resources_for(client, options, every_gpu=False)
    share = resources.memory // _AT_ONCE
    pixels = max(sum(map(largest_size, part.graphs)) for part in parts)
    are_small = pixels <= min(_SMALL, share // _BYTES_PER_PIXEL)
    return share if are_small and resources.device == "cpu" and not threads.depth() else None


def _side_by_side(
    parts: Sequence[Part], client: Any, options: RunOptions
) -> Iterator[Future["pandas.DataFrame"]]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        started = deque[Future["pandas.DataFrame"]]()
        for part in parts:
            started.append(pool.submit(part.compute, client, options, None))
            if len(started) == _AT_ONCE:
                yield started.popleft()
        yield from started
