"""Finds the step parameters that can have a slider, and chooses a range for each."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.core.units import Length
from pipeline.graph import Node, Program, replayed
from pipeline.steps import Iterate, Step
from pipeline.steps.deconvolution import Deconvolve
from pipeline.steps.objects import ObjectStep
from pipeline.steps.pointwise import Normalize
from pipeline.steps.step import WindowStep

_INTENSITIES = "value", "min", "max", "background"  # the parameters that are pixel values
_INTENSITY_DIFFERENCES = "offset", "sigma_range", "height"
_WITHOUT_SLIDER = (
    "channels",
    "cval",
    "truncate",
    "order",
    "origin",
    "axis",
    "halo",
    "depth",
    "checkpoint",
    "memory",
    "check",
    "connectivity",
)
_KEEP_THE_SHAPE = Normalize, Deconvolve, ObjectStep, WindowStep  # besides the filters
_MIN_TICKS = 100


@dataclass(frozen=True, eq=False)
class Knob:
    """One number among a step's parameters, and the range and increment of its slider."""

    step: Step  # as the user wrote it, with its units
    name: str
    key: int | str | None  # the axis, if the parameter has a value for each
    label: str
    value: float
    low: float
    high: float
    tick: float

    def rounded(self, value: float) -> float:
        """Drop the noise that a slider's float arithmetic adds, as in 0.30000000000000004."""
        return round(value, 3 - math.floor(math.log10(self.tick)))

    def readout_format(self, value: float) -> str:
        """Return a format that shows the slider's increment, and all the decimals of `value`."""
        decimals = max(-math.floor(math.log10(self.tick)), 0)
        while round(self.rounded(value), decimals) != self.rounded(value):
            decimals += 1
        return f".{decimals}f"

    def turned(self, step: Step, value: float) -> Step:
        """Return a copy of `step` in which this number is `value`."""
        given, value = getattr(step, self.name), self.rounded(value)
        old = given if self.key is None else given[self.key]
        new: Any = Length(value, old.exponent) if isinstance(old, Length) else value
        if isinstance(given, dict):
            new = given | {self.key: new}
        elif isinstance(given, tuple):
            new = tuple(new if at == self.key else each for at, each in enumerate(given))
        return dataclasses.replace(step, **{self.name: new})


def knobs(image: Node, darkest: float, brightest: float) -> Iterator[Knob]:
    """Yield the knobs of an image's steps. `darkest` and `brightest` are its range of values."""
    # A slider must not change the image's shape, which the position's sliders are made for.
    written = Program.of(image).steps
    steps = list(_with_inner(s for s in written if s.is_filter or isinstance(s, _KEEP_THE_SHAPE)))
    names = [step.kind for step in steps]
    for number, step in enumerate(steps, 1):
        title = f"{number}. {step.kind}" if names.count(step.kind) > 1 else step.kind
        for field in step.parameters():
            given = getattr(step, field.name)
            for key, item in _items(given) if _has_slider(step, field.name) else ():
                value = item.value if isinstance(item, Length) else item
                is_number = isinstance(value, int | float) and not isinstance(value, bool)
                if is_number and math.isfinite(value):
                    label = f"{title} {field.name}{'' if key is None else f'[{key}]'}"
                    label += f", {item.symbol}" if isinstance(item, Length) else ""
                    bounds = _bounds(field.name, value, darkest, brightest)
                    yield Knob(step, field.name, key, label, value, *bounds)


def _has_slider(step: Step, name: str) -> bool:
    if isinstance(step, Deconvolve):
        return name in ("iterations", "background")
    return name not in _WITHOUT_SLIDER


def _with_inner(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from step.inner if isinstance(step, Iterate) else ()


def _items(given: Any) -> list[tuple[Any, Any]]:
    if isinstance(given, dict):
        return list(given.items())
    return list(enumerate(given)) if isinstance(given, tuple) else [(None, given)]


def _bounds(
    name: str, value: float, darkest: float, brightest: float
) -> tuple[float, float, float]:
    """Return the minimum, the maximum and the increment of a parameter's slider."""
    if name in ("n", "iterations", "radius", "min_size") and isinstance(value, int):
        return int(name == "iterations"), max(4 * value, 15), 1
    if isinstance(value, int):
        return 2 - value % 2, max(4 * value, 15), 2  # An odd window size stays odd.
    low, high = min(0, 4 * value), max(4 * value, 0) if value else 4
    if name in ("q", "low", "high"):
        low, high = 0, 100
    elif name in _INTENSITIES:
        low, high = min(darkest, value, 0), max(brightest, value)
    elif name in _INTENSITY_DIFFERENCES:
        high = max(brightest - darkest, abs(value))
        low = -high * (name == "offset")
    high = high if high > low else low + 1
    tick = 10.0 ** math.floor(math.log10((high - low) / _MIN_TICKS))
    return math.floor(low / tick) * tick, math.ceil(high / tick) * tick, tick


def tuned(image: Node, settings: Mapping[Knob, float]) -> Node:
    """Return the image's graph with each knob set to its value in `settings`."""

    def turned(written: Step) -> Step:
        step = written
        if isinstance(step, Iterate):
            step = step.with_inner([*map(turned, step.inner)])
        for knob, value in settings.items():
            if knob.step is written and value != knob.value:
                step = knob.turned(step, value)
        return step

    return replayed(image, change=turned)
