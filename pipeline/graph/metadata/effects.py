"""What steps do to the values of each channel, in the few terms that metadata depends on."""

import enum
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from pipeline.core import primitives
from pipeline.core.axes import CHANNEL
from pipeline.core.primitives import Affine, Combine, Correlation, Primitive, Rank, Window
from pipeline.core.spec import ImageSpec
from pipeline.steps import Iterate, Step, Unpack
from pipeline.steps.around_holes import is_median

_MOST_SWEEPS_FOLLOWED = 64


class Kind(enum.Enum):
    SELECTION = enum.auto()  # each result is one of the values, as for a median
    SUM = enum.auto()  # a weighted sum, such as a blur, whose weights add up to `a`
    TOTAL = enum.auto()  # the sum of an unknown number of values
    LINEAR = enum.auto()  # a * x + b
    CLIP = enum.auto()  # to the range from a to b
    DIFFERENCE = enum.auto()  # adding a constant to the image would not change it
    DERIVATIVE = enum.auto()  # a difference per pixel or per unit of length
    THRESHOLD = enum.auto()
    UNKNOWN = enum.auto()


class Effect(NamedTuple):
    """What one step does."""

    kind: Kind
    a: float = 1.0
    b: float = 0.0
    overshoots: bool = False  # whether a sum has negative weights
    constants: tuple[float, ...] = ()  # the values that it assumes beyond the image's edges
    mixes_channels: bool = False

    @property
    def keeps_meaning(self) -> bool:
        """Whether a value stands for the same amount before and after it."""
        return self.kind in (Kind.SELECTION, Kind.CLIP) or (self.kind is Kind.SUM and self.a == 1)

    def of_interval(self, low: float, high: float) -> tuple[float, float]:
        """Where it takes two flat regions with these values, in ascending order."""
        if self.kind is Kind.CLIP:
            return min(max(low, self.a), self.b), min(max(high, self.a), self.b)
        ends = [self.a * end + self.b if self.a else self.b for end in (low, high)]
        return min(ends), max(ends)


Change = tuple[Effect, ...]  # what happens to one channel, in order


_NAMED = {
    "selection": Effect(Kind.SELECTION),
    "mean": Effect(Kind.SUM),
    "overshoot": Effect(Kind.SUM, overshoots=True),
    "sum": Effect(Kind.TOTAL),
    "threshold": Effect(Kind.THRESHOLD),
    "unknown": Effect(Kind.UNKNOWN),
}


def of_name(
    name: str, spec: ImageSpec, channels: Collection[int] | None, count: int | None
) -> list[Change]:
    """The change to each channel by an op that is no step. A sum may be of `count` values."""
    own = Effect(Kind.SUM, count) if name == "sum" and count else _NAMED[name]
    every = range(max(spec.length(CHANNEL), 1))
    return [(own,) if channels is None or channel in channels else () for channel in every]


def of_steps(steps: Sequence[Step], spec: ImageSpec) -> list[Change]:
    """The change to each channel. The steps have their channels as indices."""
    changes: list[Change] = [()] * max(spec.length(CHANNEL), 1)
    for step in steps:
        if isinstance(step, Iterate):
            added = [_repeated(sweep, step) for sweep in of_steps(step.inner, spec)]
        elif isinstance(step, Unpack):
            lines = step.lines(len(changes))
            added = [_linear(*lines.get(channel, (1, 0))) for channel in range(len(changes))]
        else:
            own, chosen = _of_step(step, spec), step.channels
            is_chosen = [not isinstance(chosen, tuple) or c in chosen for c in range(len(changes))]
            added = [own if flag else () for flag in is_chosen]
        changes = [before + after for before, after in zip(changes, added, strict=True)]
    return changes


def keep_meaning(changes: Iterable[Change]) -> bool:
    return all(effect.keeps_meaning for change in changes for effect in change)


def of_band(changes: Sequence[Change], band: int | None, letter: str | None) -> Sequence[Change]:
    """The changes that bear on one of GDAL's bands, which lie along the axis `letter`."""
    is_channel = letter == CHANNEL and band is not None and band < len(changes)
    return [changes[band or 0]] if is_channel else changes


def _repeated(sweep: Change, step: Iterate) -> Change:
    if keep_meaning([sweep]) or not step.most_sweeps:
        return sweep if step.most_sweeps else ()
    if step.tol is None and step.border != "fixed" and step.most_sweeps <= _MOST_SWEEPS_FOLLOWED:
        return sweep * step.most_sweeps
    return (Effect(Kind.UNKNOWN),)


def _linear(a: float, b: float) -> Change:
    return () if (a, b) == (1, 0) else (Effect(Kind.LINEAR, a, b),)


def _of_step(step: Step, spec: ImageSpec) -> Change:
    match recipe := step.recipe_for(spec.axes, spec.shape):
        case []:
            return ()
        case [Affine(a=a, b=b)]:
            return _linear(a, b)
        case [primitives.Clip(a=a, b=b)]:
            return (Effect(Kind.CLIP, a, b),)
        case [primitives.Threshold()]:
            return (Effect(Kind.THRESHOLD),)
    every, channel_axis = list(primitives.nested(recipe)), spec.axes.find(CHANNEL)
    effect = Effect(
        Kind.UNKNOWN,
        constants=tuple(p.cval for p in every if isinstance(p, Window) and p.mode == "constant"),
        mixes_channels=any(channel_axis in p.reach for p in every),
    )
    # Beside a hole, the median of measurements can be the mean of the two middle values.
    averages = spec.holes is not None and not spec.is_categorical and is_median(recipe)
    if step.is_derivative(spec.axes):
        return (effect._replace(kind=Kind.DERIVATIVE),)
    if (
        all(isinstance(p, Rank | primitives.Majority | primitives.Extended) for p in every)
        and not averages
    ):
        return (effect._replace(kind=Kind.SELECTION),)
    if math.isnan(gain := _gain(recipe)):
        return (effect,)
    overshoots = any(map(_subtracts, every))
    if gain == 0 or (overshoots and abs(gain) < 1e-9):
        return (effect._replace(kind=Kind.DIFFERENCE),)
    gain = 1.0 if math.isclose(gain, 1, rel_tol=1e-6) else gain
    return (effect._replace(kind=Kind.SUM, a=gain, overshoots=overshoots),)


def _subtracts(primitive: Primitive) -> bool:
    if isinstance(primitive, Correlation):
        return bool(primitive.weights.min() < 0)
    if isinstance(primitive, primitives.NonFlat):  # its heights take values out of their range
        return True
    return isinstance(primitive, Combine) and min(primitive.factors, default=1) < 0


def _gain(recipe: Iterable[Primitive]) -> float:
    """The factor by which a constant that is added to every pixel comes through. NaN if unknown."""
    return math.prod(map(_own_gain, recipe))


def _own_gain(primitive: Primitive) -> float:
    match primitive:
        case Correlation():
            return float(primitive.weights.sum())
        case primitives.Extended():
            return _gain(primitive.inner)
        case primitives.Selection() | primitives.Bilateral():
            return 1.0
        case Affine(a=a, b=0):
            return a
        case Combine(how="sum", branches=branches, factors=factors):
            terms = zip(factors or (1,) * len(branches), branches, strict=True)
            return sum(factor * _gain(branch) for factor, branch in terms)
        case Combine():  # a standard deviation, or the length of a gradient
            return 0.0
    return math.nan
