"""Fill the coarse grids that one small box of a graph needs, on the CPU and without a plan."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pipeline.core.geometry import Box, Shape, cells, grown, round_up, within
from pipeline.graph import Node, Reduction, origin
from pipeline.graph.coarse_blur import CoarseBlur
from pipeline.graph.evaluate import compute_box
from pipeline.plan.coarse_grids import coarsened

_GRID_MEMORY = 2**28  # bytes
_PIECE, _LEAST_SIDE = 2**22, 32  # pixels that one thread reduces at a time
_MOST_THREADS = 16


def with_grids(root: Node, box: Box) -> tuple[Node, dict[int, float]]:
    """Return a fused graph from which `compute_box` gets `box` without the halos of wide blurs.

    Also return the largest magnitude that each blur has read, by the key of its node.
    """
    largest: dict[int, float] = {}

    def filled(node: Node) -> Node:
        if not isinstance(op := node.op, CoarseBlur):
            return node
        image, sizes = node.inputs[0], [0.0]
        region = op.coarsening.blur.around(op.coarsening.box)

        def partial(reduction: Reduction, piece: Box) -> Any:
            pixels = compute_box(image, piece)
            ends = (each.reduce(pixels, None) for each in (np.fmin, np.fmax))
            sizes.extend(abs(float(end)) for end in ends if np.isfinite(end))
            return reduction.partial(pixels, within(piece, region))

        def scan(reduction: Reduction, use: Callable[[Any], None]) -> None:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
                pieces = cells(region, _piece_shape(image))
                for summary in pool.map(functools.partial(partial, reduction), pieces):
                    use(summary)

        node = op.completed(node, op.coarsening.run(scan))
        largest[node.key] = max(sizes)
        return node

    return coarsened(root, box, _GRID_MEMORY, fine=True).rewritten(filled), largest


def _piece_shape(image: Node) -> Shape:
    """Whole chunks of the input, if the image still has its shape."""
    reader, shape = origin(image).reader, image.spec.shape
    chunks = reader.chunks if reader and reader.shape == shape else (1,) * len(shape)
    sides = (_LEAST_SIDE if letter in "zyx" else 1 for letter in image.spec.axes)
    return grown(tuple(map(round_up, sides, chunks)), shape, _PIECE)
