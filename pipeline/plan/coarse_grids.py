"""Rewriting a pass so that its wide blurs use coarse grids, and its tiles need no halo for them."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import cast

from pipeline.backends.coarse import UnfitError
from pipeline.core.geometry import Box, hull, size_of, whole
from pipeline.errors import TooLargeError
from pipeline.graph import Node
from pipeline.graph.coarse_blur import CoarseBlur, Coarsening
from pipeline.graph.deconvolution import Deconvolve
from pipeline.graph.evaluate import needs
from pipeline.graph.filter import iterates
from pipeline.graph.wide_blurs import WideBlur, cut_at_wide_blurs, has_wide_blur
from pipeline.plan.model import PassPlan
from pipeline.plan.passes import Pass
from pipeline.plan.search import plan_pass
from pipeline.util.text import shape_text, size_text

_SHARE_FOR_GRIDS = 4  # They may take a worker's memory divided by this. Others are kept in files.
_MOST_OVERHEAD = {"cpu": 2, "gpu": 10}  # of halos, above which even a fine grid is faster


def with_coarse_grids(pass_: Pass) -> Pass:
    """A Dask array keeps its halos, since it would not be lazy if a pass had to run first."""
    if pass_.is_lazy or not has_wide_blur(pass_.root, fine=True):
        return pass_
    usual, finer = (_with_grids(pass_, fine) for fine in (False, True))
    is_same = len(_coarsenings(usual.root)) == len(_coarsenings(finer.root))
    overhead = 0 if is_same else _overhead(usual)
    is_costly = overhead > _MOST_OVERHEAD[pass_.resources.device]
    return finer if is_costly and _overhead(finer) < overhead else usual


def _overhead(pass_: Pass) -> float:
    """The largest overhead of halos in a pass, or in those that reduce an image for it."""
    reducing = (node for node in pass_.root.nodes if node.op.reduction)
    earlier = (
        Pass(node.op.reduced(*node.inputs), pass_.resources, reduction=node.op.reduction)
        for node in reducing
    )
    try:
        return max(plan_pass(each).halo_overhead for each in (pass_, *earlier))
    except TooLargeError:
        return math.inf


def _with_grids(pass_: Pass, fine: bool) -> Pass:
    resources, box = pass_.resources, whole(pass_.shape)
    root = coarsened(pass_.root, box, resources.memory // _SHARE_FOR_GRIDS, fine=fine)
    if resources.is_local:  # The grids are in the process that also does the work.
        held = sum(each.size for each in _coarsenings(root) if not each.in_file)
        resources = dataclasses.replace(resources, reserved=held)
    return dataclasses.replace(pass_, root=root, resources=resources)


def coarsened(root: Node, box: Box, memory: int, *, fine: bool) -> Node:
    """A fused graph with the grids that `box` of it needs, of which `memory` bytes are held."""
    root = root.rewritten(functools.partial(cut_at_wide_blurs, fine=fine))
    # What a blur needs of those before it depends on its own box, so the last comes first.
    for key in reversed([node.key for node in root.nodes if isinstance(node.op, WideBlur)]):
        if boxes := _needed_of(key, root, box):
            (node,) = (each for each in root.nodes if each.key == key)
            coarsening = Coarsening(cast(WideBlur, node.op).blur, functools.reduce(hull, boxes))
            coarsening = dataclasses.replace(coarsening, in_file=coarsening.size > memory)
            memory -= 0 if coarsening.in_file else coarsening.size
            root = root.rewritten(functools.partial(_with_grid, key, coarsening))
    return root


def _with_grid(key: int, coarsening: Coarsening, node: Node) -> Node:
    if node.key != key:
        return node
    return CoarseBlur.node(coarsening, cast(WideBlur, node.op).direct, node)


def _needed_of(key: int, root: Node, box: Box) -> list[Box]:
    """A loop computes all of its image, even if a job needs only the larger part."""
    needed = needs(root, box)
    loops = (node for node, boxes in needed.items() if _may_loop(node, boxes))
    every = [needed, *(needs(node, whole(node.spec.shape)) for node in loops)]
    return [
        own for each in every for node, boxes in each.items() if node.key == key for own in boxes
    ]


def _may_loop(node: Node, boxes: list[Box]) -> bool:
    if not (iterates(node) or isinstance(node.op, Deconvolve)):
        return False
    size = sum(size_of(node.op.required(box)[0]) for box in boxes)
    return 2 * size >= math.prod(node.spec.shape)


def _coarsenings(root: Node) -> list[Coarsening]:
    return [node.op.coarsening for node in root.nodes if isinstance(node.op, CoarseBlur)]


def plan_with_halos(pass_: Pass, cause: UnfitError) -> PassPlan:
    """Plan a pass again, in which a blur has its halo back because its grid could not serve."""
    try:
        return plan_pass(dataclasses.replace(pass_, staged=frozenset()))
    except TooLargeError as error:
        raise TooLargeError(f"A wide blur needs its whole halo, since {cause}. {error}") from None


def notes(root: Node) -> Iterator[str]:
    for each in _coarsenings(root):
        spacings = (round(axis.spacing) for _, axis in sorted(each.blur.axes.items()))
        place = "a temporary file" if each.in_file else "memory"
        yield (
            f"A wide blur needs no halo: it is computed on cells of {shape_text((*spacings,))} "
            f"pixels, which take {size_text(each.size)} in {place}."
        )
