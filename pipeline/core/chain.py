"""A chain of primitives, split into stages that can each be applied to a block in one call."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.core.dtypes import FLOAT64, DType, working_float
from pipeline.core.geometry import Box, Shape
from pipeline.core.holes import Holes
from pipeline.core.primitives import Primitive, Sweeps, nested


@dataclass(frozen=True, eq=False)
class Stage:
    """Consecutive primitives that agree on whether the halo wraps around the image's edges."""

    primitives: tuple[Primitive, ...]
    work: DType
    dtype: DType
    channel_axis: int | None
    holes: Holes | None = None
    # With either of these, the stage fails if values would change; see backends/losses.py.
    has_labels: bool = False
    keeps_wide: bool = False  # its input has 64-bit integers that must come through exactly

    def halo(self, axis: int) -> int:
        return sum(primitive.reach.get(axis, 0) for primitive in self.primitives)

    def periodic(self, axis: int) -> bool:
        """Whether the halo along `axis` comes from the far side of the image at its edges."""
        return any(primitive.wraps_along(axis) for primitive in self.primitives)

    @property
    def sweeps(self) -> Sweeps | None:
        """The stage's `Sweeps` primitive, if it iterates.

        Such a stage has no other primitive, takes and returns the working float type, and is never
        the last.
        """
        return next(
            (primitive for primitive in self.primitives if isinstance(primitive, Sweeps)), None
        )


@dataclass(frozen=True, eq=False)
class Chain:
    """All the stages of a filter. They share one halo, periodic on any axis where one wraps."""

    stages: tuple[Stage, ...]
    shape: Shape
    source: DType

    @property
    def dtype(self) -> DType:
        return self.stages[-1].dtype

    @cached_property
    def halo(self) -> Shape:
        return tuple(sum(s.halo(axis) for s in self.stages) for axis in range(len(self.shape)))

    @cached_property
    def periodic(self) -> tuple[bool, ...]:
        return tuple(any(s.periodic(axis) for s in self.stages) for axis in range(len(self.shape)))

    @cached_property
    def primitives(self) -> tuple[Primitive, ...]:
        """Every primitive, including those nested in branches."""
        return tuple(nested(primitive for stage in self.stages for primitive in stage.primitives))

    @property
    def unrounded_dtype(self) -> DType:
        """The dtype in which the result would pass to another stage."""
        *others, last = self.stages
        dtype = _passed_on(last.primitives, others[-1].dtype if others else self.source, last.work)
        return np.promote_types(dtype, last.work) if last.holes else dtype

    def unrounded(self) -> "Chain":
        """Return the chain without its final rounding, as if another stage followed."""
        *others, last = self.stages
        holes = last.holes and last.holes._replace(mark=math.nan)
        last = dataclasses.replace(last, dtype=self.unrounded_dtype, holes=holes)
        return dataclasses.replace(self, stages=(*others, last))

    def cut_at_sweeps(self) -> list["Chain"]:
        """Split into ordinary and iterating chains in turn, with an ordinary one at each end."""
        chains: list[Chain] = []
        for _, run in itertools.groupby(self.stages, lambda stage: stage.sweeps):
            chains.append(
                Chain(tuple(run), self.shape, chains[-1].dtype if chains else self.source)
            )
        return chains

    @functools.lru_cache(maxsize=8)  # noqa: B019
    def of_sweeps(self, count: int) -> "Chain":
        """Return this iterating chain with only `count` sweeps per round, but the same halo."""
        (stage,) = self.stages
        assert stage.sweeps
        primitives = (dataclasses.replace(stage.sweeps, n=count),)
        return dataclasses.replace(
            self, stages=(dataclasses.replace(stage, primitives=primitives),)
        )

    def around(self, box: Box) -> Box:
        """Return `box` with its halo, which can extend past the image along a periodic axis."""
        return tuple(map(with_halo, box, self.halo, self.shape, self.periodic))


def with_halo(span: range, halo: int, length: int, periodic: bool) -> range:
    """Return `span` with its halo.

    Unless `periodic`, the halo stops at the image's edges, in whichever repeat of the axis `span`
    lies.
    """
    if span == range(length):
        return span  # the kernels see both edges
    if periodic:
        return range(span.start - halo, span.stop + halo)
    first = span.start // length * length
    return range(max(span.start - halo, first), min(span.stop + halo, first + length))


def stages(
    primitives: Sequence[Primitive],
    *,
    source: DType,
    result: DType,
    channel_axis: int | None,
    holes: Holes | None = None,
) -> tuple[Stage, ...]:
    """Split the primitives into as few stages as possible. Values pass between them unrounded."""
    work = (
        FLOAT64
        if any(primitive.precise for primitive in nested(primitives))
        else working_float(source)
    )
    runs: list[list[Primitive]] = [[]]
    for primitive in primitives:
        if isinstance(primitive, Sweeps):
            runs += [[primitive], []]
            continue
        if any(_clash(primitive, other, channel_axis) for other in runs[-1]):
            runs.append([])
        runs[-1].append(primitive)
    cut: list[Stage] = []
    for run, following in itertools.zip_longest(runs, runs[1:], fillvalue=()):
        is_swept = any(isinstance(primitive, Sweeps) for primitive in following)
        source = work if is_swept else _passed_on(run, source, work)
        own, is_last = holes, run is runs[-1]
        if holes:  # between stages, a hole is a NaN
            source = np.promote_types(source, work)
            given, mark = math.nan if cut else holes.given, holes.mark if is_last else math.nan
            own = Holes(given, mark, holes.alpha)
        cut.append(Stage(tuple(run), work, result if is_last else source, channel_axis, own))
    return tuple(cut)


def _passed_on(primitives: Sequence[Primitive], dtype: DType, work: DType) -> DType:
    """Return a dtype that holds the primitives' results and also the channels that they skip."""
    for primitive in primitives:
        dtype = np.promote_types(dtype, primitive.dtype_after(dtype, work))
    return dtype


def _clash(a: Primitive, b: Primitive, channel_axis: int | None) -> bool:
    # A periodic halo hides the image's edge, which every other mode has to see.
    if any(a.wraps_along(axis) != b.wraps_along(axis) for axis in a.reach.keys() & b.reach.keys()):
        return True
    # Channels with different steps are run separately, so nothing in their stage may mix channels.
    limited = a.channels is not None or b.channels is not None
    return limited and (channel_axis in a.reach or channel_axis in b.reach)
