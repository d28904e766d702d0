"""Find the wide blurs in a `Filter`, and cut it into nodes so that each blur has one to itself."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from pipeline.backends import Counts, Device
from pipeline.backends.coarse import Blur
from pipeline.core.chain import Chain, Stage
from pipeline.core.dtypes import Array, DType, is_wide
from pipeline.core.geometry import Box, Shape
from pipeline.core.holes import Holes
from pipeline.core.primitives import AroundHoles, Combine, Correlation, Primitive
from pipeline.core.spec import ImageSpec
from pipeline.graph.branches import JoinBranches
from pipeline.graph.filter import Filter
from pipeline.graph.node import Node, Op

# A grid must have this many times fewer cells than the image has pixels. A Gaussian's does from a
# sigma of about 64 pixels along three axes, or of about 128 along two.
_LEAST_SHRINKING = 50
# The same where the halo is hard to afford. A grid then takes at most a byte for each pixel, which
# it does from a sigma of about 32 or 45 pixels.
_LEAST_SHRINKING_IF_FINE = 8
_LEAST_PADDED = 2**22  # pixels of an image with its halo; a smaller one is quick enough as it is

Run = tuple[Primitive, ...]


@dataclass(frozen=True, eq=False)
class WideBlur(Op):
    """Marks a blur for a coarse grid, while the planner finds the box that a job needs of it."""

    blur: Blur
    direct: Filter

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        return ImageSpec.plain(inputs[0].shape, self.blur.work, inputs[0].axes)

    def required(self, box: Box) -> tuple[Box, ...]:
        return (self.blur.around(box),)

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        raise AssertionError("no pixel of this blur was needed when the job was planned")


def has_wide_blur(root: Node, *, fine: bool) -> bool:
    """With `fine`, blurs count whose grids are so fine that a halo is usually faster."""
    return any(isinstance(n.op, Filter) and _first_wide(n.op, fine) for n in root.nodes)


def cut_at_wide_blurs(node: Node, *, fine: bool) -> Node:
    """The last of the new nodes has the key and the spec of `node`."""
    if not isinstance(op := node.op, Filter) or (found := _first_wide(op, fine)) is None:
        return node
    (number, start, stop), (image,) = found, node.inputs
    before, stage, after = (
        op.chain.stages[:number],
        op.chain.stages[number],
        op.chain.stages[number + 1 :],
    )
    cutter, primitives = _Cutter(op, stage, fine), stage.primitives
    if before or start or stage.holes or not _is_plain(image.spec.dtype):
        holes = stage.holes and stage.holes._replace(mark=math.nan)
        first = dataclasses.replace(
            stage, primitives=primitives[:start], dtype=stage.work, holes=holes
        )
        image = cutter.filtered(image, *before, first)
    image = cutter.on_channels(image, primitives[start:stop])
    holes = stage.holes and stage.holes._replace(given=math.nan)
    rest = dataclasses.replace(stage, primitives=primitives[stop:], holes=holes)
    last = dataclasses.replace(op, chain=Chain((rest, *after), op.chain.shape, stage.work))
    return cut_at_wide_blurs(dataclasses.replace(node, op=last, inputs=(image,)), fine=fine)


def _is_plain(dtype: DType) -> bool:
    """Whether the kernels of a grid read it as it is."""
    return not is_wide(dtype) and dtype != "float16"


def _first_wide(op: Filter, fine: bool) -> tuple[int, int, int] | None:
    """The stage of the first run of primitives that holds a wide blur, and where it lies there."""
    chain = op.chain
    is_exact = any(stage.has_labels or stage.keeps_wide for stage in chain.stages)
    if is_exact or not (op.has_work and all(chain.shape)):
        return None
    for number, stage in enumerate(chain.stages):
        alpha, start = stage.holes and stage.holes.alpha, 0
        if alpha and any(alpha in (each.channels or (alpha,)) for each in stage.primitives):
            continue  # Whether alpha has holes depends on all the primitives of its stage.
        for run in _runs(stage.primitives):
            if _Cutter(op, stage, fine).is_wide(run):
                return number, start, start + len(run)
            start += len(run)
    return None


def _runs(primitives: Sequence[Primitive]) -> Iterator[Run]:
    """Group the 1-D passes of each separable window, which go from the last axis to the first."""
    run: Run = ()
    for each in primitives:
        if run and not (
            _is_line(each)
            and _is_line(last := run[-1])
            and each.channels == last.channels
            and min(each.reach) < min(last.reach)
        ):
            yield run
            run = ()
        run += (each,)
    if run:
        yield run


def _is_line(primitive: Primitive) -> bool:
    return isinstance(primitive, Correlation) and len(primitive.reach) == 1


@functools.lru_cache(maxsize=64)
def _blur(run: Run, shape: Shape, work: DType, has_holes: bool, gain: float) -> Blur | None:
    """The run as a blur on a coarse grid, if it is one that can gain by that."""
    if has_holes:
        run = run[0].inner if isinstance(run[0], AroundHoles) and not run[0].spreads else ()
    if len(run) < 2 or [*_runs(run)] != [run]:
        return None
    reach = Combine((run,)).reach
    if math.prod(shape[axis] + 2 * reach[axis] for axis in reach) < _LEAST_PADDED:
        return None
    blur = Blur.of(cast(Sequence[Correlation], run), shape, work, has_holes, gain)
    # Along one axis, a tile can afford the halo.
    return blur if blur and len(blur.coarse_axes) > 1 else None


@dataclass(frozen=True)
class _Cutter:
    """Makes nodes for the primitives of one stage. They pass on the working float."""

    op: Filter
    stage: Stage
    fine: bool

    def is_wide(self, run: Run, gain: float = 1) -> bool:
        if isinstance(combine := run[0], Combine):
            branches = zip(combine.branches, _factors(combine), strict=True)
            return any(
                self.is_wide(each, gain * max(abs(factor), 1))
                for branch, factor in branches
                for each in _runs(branch)
            )
        return self._blur(run, gain) is not None

    def filtered(self, image: Node, *stages: Stage) -> Node:
        op = self._filter(image, *stages)
        return Node(op, (image,), ImageSpec.plain(op.chain.shape, op.chain.dtype, op.axes))

    def on_channels(self, image: Node, run: Run) -> Node:
        """The node for a run that holds a wide blur, and may leave some channels as they are."""
        node, chosen, axis = self._node(image, run, 1), run[0].channels, self.stage.channel_axis
        if chosen is None or axis is None:
            return node
        return Node.of(JoinBranches("sum", (1.0,), self.stage.work, (axis, chosen)), image, node)

    def _node(self, image: Node, run: Run, gain: float) -> Node:
        if not self.is_wide(run, gain):
            return self.filtered(image, self._stage(run))
        if blur := self._blur(run, gain):
            return Node.of(WideBlur(blur, self._filter(image, self._stage(run))), image)
        combine, branches = cast(Combine, run[0]), []
        for branch, factor in zip(combine.branches, _factors(combine), strict=True):
            node = image
            for each in _runs(branch):
                node = self._node(node, each, gain * max(abs(factor), 1))
            branches.append(node)
        op = JoinBranches(combine.how, _factors(combine), self.stage.work)
        return Node.of(op, image, *branches)

    def _blur(self, run: Run, gain: float) -> Blur | None:
        blur = _blur(run, self.op.chain.shape, self.stage.work, bool(self.stage.holes), gain)
        least = _LEAST_SHRINKING_IF_FINE if self.fine else _LEAST_SHRINKING
        return blur if blur and blur.shrinking >= least else None

    def _stage(self, run: Run) -> Stage:
        holes, work = self.stage.holes and Holes(math.nan, math.nan), self.stage.work
        return Stage(run, work, work, self.stage.channel_axis, holes)

    def _filter(self, image: Node, *stages: Stage) -> Filter:
        chain = Chain(stages, self.op.chain.shape, image.spec.dtype)
        return Filter(chain, self.op.axes, self.op.content, is_last=False)


def _factors(combine: Combine) -> tuple[float, ...]:
    return combine.factors or (1.0,) * len(combine.branches)
