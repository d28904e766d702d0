"""Whether a user's function leaves seams: a sample filtered whole, against the same in tiles."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from pipeline import graph
from pipeline.core.axes import CHANNEL, SPACE
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, Selection, Shape, ceil_div
from pipeline.core.holes import as_floats
from pipeline.errors import InvalidValueError
from pipeline.execution.computing import compute
from pipeline.execution.planning import RunOptions
from pipeline.formats import Source
from pipeline.graph import Filter, Node, OpenOptions
from pipeline.graph.filter import fitted
from pipeline.steps import Map

_MARGIN = 24  # pixels beyond the halo, on each side of the seam
_TOLERANCE = 1e-5


def check_halo(node: Node, step: Map, client: Any, device: object) -> None:
    """Refuse `step`, as the next step after `node`, if its halo is too narrow."""
    node, axes = graph.first_image(node), node.spec.axes
    step = cast(Map, fitted(step, node.spec))
    box = _sample_box(node.spec.shape, axes, step.spread("halo", axes, 0))
    work = graph.last_stage(graph.finished(node)).work
    part = graph.finished(graph.with_crop(node, Selection(box, tuple(range(len(box))))), work)
    sample = as_floats(compute(part, client, RunOptions(device))[0], part.spec.nodata).astype(work)
    for pixels in _trials(sample):
        given = graph.opened(Source(pixels), OpenOptions(axes))
        trial = Node.of(Filter.of(given.spec, [step]), given)
        _compare(graph.finished(trial, "float64"), client, device)


def _sample_box(shape: Shape, axes: str, halo: Mapping[int, int]) -> Box:
    """The middle of the image, with every channel."""
    box = []
    for axis, (length, letter) in enumerate(zip(shape, axes, strict=True)):
        wanted = 2 * (halo.get(axis, 0) + (_MARGIN if axis in halo or letter in SPACE else 1))
        size = length if letter == CHANNEL else min(wanted, length)
        box.append(range((length - size) // 2, (length + size) // 2))
    return tuple(box)


def _trials(sample: Array) -> tuple[Array, Array]:
    """`sample`, and noise in its range: no halo is too narrow where an image is flat."""
    finite = sample[np.isfinite(sample)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    noise = np.random.default_rng(0).uniform(low, high if high > low else low + 100, sample.shape)
    return sample, noise.astype(sample.dtype)


def _compare(trial: Node, client: Any, device: object) -> None:
    def in_tiles(tile: Shape) -> Array:
        return compute(trial, client, RunOptions(device, tile))[0]

    shape, axes = trial.spec.shape, trial.spec.axes
    whole = in_tiles(tile=shape)
    allowed = _TOLERANCE * np.abs(whole[np.isfinite(whole)]).max(initial=0)
    for axis, letter in enumerate(axes):
        tile = tuple(ceil_div(n, 2) if other == axis else n for other, n in enumerate(shape))
        wrong = ~np.isclose(in_tiles(tile=tile), whole, rtol=0, atol=allowed, equal_nan=True)
        if wrong.any():
            raise InvalidValueError(
                f"map: the halo is too narrow along {letter}. Cutting a sample in two there "
                f"changed {wrong.sum():,} of its {wrong.size:,} pixels."
            )
