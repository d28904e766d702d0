"""The step that repeats other steps."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pipeline.core.primitives import Primitive, Sweeps
from pipeline.errors import InvalidValueError, ParameterNameError
from pipeline.steps.step import Chain, Step, method
from pipeline.steps.syntax import StepLike, parse_steps, rejoined
from pipeline.util import values

BORDERS = "mode", "fixed"
_MOST_SWEEPS, _SWEEPS_FOR_A_TOL = 10**8, 10**6
_COUNT = values.integer(1, _MOST_SWEEPS)


def _steps(value: Any, name: str) -> tuple[Step, ...]:
    if isinstance(value, tuple) and value and all(isinstance(each, Step) for each in value):
        steps = value
    else:
        steps = parse_steps(rejoined(value))
    if not steps:
        raise InvalidValueError(f"{name} is empty. Name the steps of one sweep.")
    if any(isinstance(step, Iterate) for step in steps):
        raise InvalidValueError(f"{name} cannot hold another iterate.")
    return steps


@dataclass(frozen=True, eq=False, repr=False)
class Iterate(Step):
    """Repeat steps, with the image kept on the GPU between the sweeps.

    steps: those of one sweep.
    n: the number of sweeps; with tol, the most.
    tol: stop after the first sweep that changes no pixel by more than this.
    border: fixed holds the pixels within a sweep's reach of the edge; mode leaves it to each step.
    depth: the sweeps between two exchanges of halos, in place of the planner's choice.
    checkpoint: the sweeps between two checkpoints; by default, a minute's worth.
    """

    steps: Annotated[StepLike | Sequence[StepLike], _steps]
    n: Annotated[int | None, values.integer(0, _MOST_SWEEPS)] = None
    tol: Annotated[float | None, values.number(0)] = None
    border: Annotated[Literal["mode", "fixed"] | None, values.choice(BORDERS)] = None
    depth: Annotated[int | None, _COUNT] = None
    checkpoint: Annotated[int | None, _COUNT] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n is None and self.tol is None:
            raise ParameterNameError("iterate needs n, tol or both.")

    @property
    def inner(self) -> tuple[Step, ...]:
        steps: Any = self.steps
        return tuple(steps)

    def unrolled(self) -> tuple[Step, ...]:
        return self.inner

    def with_inner(self, steps: Sequence[Step]) -> "Iterate":
        changes: Mapping[str, Any] = {"steps": tuple(steps)}
        return dataclasses.replace(self, **changes)

    @property
    def most_sweeps(self) -> int:
        return _SWEEPS_FOR_A_TOL if self.n is None else self.n

    def sweeps(self, primitives: Sequence[Primitive], shape: tuple[int, ...]) -> Sweeps:
        n, is_fixed = self.most_sweeps, self.border == "fixed"
        return Sweeps(tuple(primitives), shape, n, self.tol, is_fixed, self.depth, self.checkpoint)

    def recipe(self, axes: str) -> list[Primitive]:
        return [
            self.sweeps([primitive for step in self.inner for primitive in step.recipe(axes)], ())
        ]


class IterationMethods(Chain):
    iterate = method(Iterate)
