"""Keeping a preview quick where an exact deconvolution would need a large part of the image."""

import dataclasses
from typing import cast

from pipeline.core.geometry import Box, size_of, whole
from pipeline.graph import Node
from pipeline.graph.deconvolution import Deconvolve
from pipeline.graph.evaluate import demands
from pipeline.plan import Resources

# Pixels times iterations that take a GPU or one core about three seconds, and the most pixels.
_ON_A_GPU, _ON_A_CORE, _MOST_PIXELS = 2**35, 2**26, 2**27


def quickened(root: Node, resources: Resources) -> tuple[Node, list[str]]:
    """Return the graph with the deepest halos that can be afforded, and a note if any was cut.

    What a statistic is taken from stays exact, since later jobs reuse the value.
    """
    most = _ON_A_GPU if resources.device == "gpu" else _ON_A_CORE * resources.threads
    exact = {each.key for node in root.nodes if node.op.reduction for each in node.upstream}
    keys = [n.key for n in root.nodes if isinstance(n.op, Deconvolve) and n.key not in exact]
    notes = []
    for key in reversed(keys):
        for node, boxes in demands(root, whole(root.spec.shape)).items():
            if node.key == key and not (op := _affordable(node, boxes, most / len(keys))).is_exact:
                root = _replaced(root, key, op)
                notes.append(
                    f"This is approximate. It has a halo of {op.radii} of the {2 * op.iterations} "
                    "PSF radii that deconvolve needs, so pixels near its edges may differ from the "
                    "job's."
                )
    return root, notes


def _affordable(node: Node, boxes: list[Box], most: float) -> Deconvolve:
    op = cast(Deconvolve, node.op)
    while op.radii > 1:
        pixels = sum(size_of(op.required(box)[0]) for box in boxes)
        if pixels <= _MOST_PIXELS and pixels * op.iterations <= most:
            break
        op = dataclasses.replace(op, radii=op.radii * 3 // 4)
    return op


def _replaced(root: Node, key: int, op: Deconvolve) -> Node:
    return root.rewritten(lambda node: node.with_op(op) if node.key == key else node)
