"""The step that repeats other steps."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pipeline.core.primitives import Primitive, Sweeps
from pipeline.errors import InvalidValueError, ParameterNameError
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import Step
from pipeline.steps.syntax import StepLike, parse_steps, rejoined
from pipeline.util import values

BORDERS = "mode", "fixed"
_MAX_SWEEPS, _DEFAULT_MAX_SWEEPS = 10**8, 10**6
_COUNT = values.integer(1, _MAX_SWEEPS)


def _steps(value: Any, name: str) -> tuple[Step, ...]:
    if isinstance(value, tuple) and value and all(isinstance(each, Step) for each in value):
        steps = value
    else:
        steps = parse_steps(rejoined(value))
    if not steps:
        raise InvalidValueError(f"{name} is empty. Name the steps of one sweep.")
    if any(isinstance(step, Iterate) for step in steps):
        raise InvalidValueError(f"{name} cannot hold another iterate.")
    for step in (step for step in steps if not step.is_filter):
        raise InvalidValueError(
            f"{name} cannot hold {step}. A sweep can only filter one image and keep its shape."
        )
    return steps


@dataclass(frozen=True, eq=False, repr=False)
class Iterate(Step):
    """Repeat steps many times, keeping the image on the GPU between the sweeps.

    A sweep is one application of `steps`. Give `n`, `tol` or both.

    Parameters
    ----------
    steps : str, mapping or sequence of them
        The steps of one sweep. They must keep the shape, and need no other image or statistic.
    n : int, optional
        The number of sweeps. With `tol` it is the limit, by default a million.
    tol : float, optional
        Stop after the first sweep that changes no pixel by more than this.
    border : {"mode", "fixed"}, optional
        With "fixed", the pixels within a sweep's reach of the edge keep their values. With "mode",
        the default, each step extends the image by its own `mode`.
    depth : int, optional
        The number of sweeps between two halo exchanges. By default the planner chooses it.
    checkpoint : int, optional
        The number of sweeps between two checkpoints. The default is about a minute's worth.

    Examples
    --------
    Heat diffuses along a rod whose ends are held at 0 and 8:

    >>> import numpy as np, pipeline as pl
    >>> rod = pl.open(np.array([0, 0, 0, 0, 8], "float32"))
    >>> rod.iterate("uniform:size=3", n=50, border="fixed").compute().round(1)
    array([0., 2., 4., 6., 8.], dtype=float32)
    """

    steps: Annotated[StepLike | Sequence[StepLike], _steps]
    n: Annotated[int | None, values.integer(0, _MAX_SWEEPS)] = None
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

    def ambiguous(self, scale: float, offset: float) -> str | None:
        return "tol" if self.tol and abs(scale) != 1 else None

    def unrolled(self) -> tuple[Step, ...]:
        return self.inner

    def with_inner(self, steps: Sequence[Step]) -> "Iterate":
        changes: Mapping[str, Any] = {"steps": tuple(steps)}
        return dataclasses.replace(self, **changes)

    @property
    def most_sweeps(self) -> int:
        return _DEFAULT_MAX_SWEEPS if self.n is None else self.n

    def sweeps(self, primitives: Sequence[Primitive], shape: tuple[int, ...]) -> Sweeps:
        n, is_fixed = self.most_sweeps, self.border == "fixed"
        return Sweeps(tuple(primitives), shape, n, self.tol, is_fixed, self.depth, self.checkpoint)

    def recipe(self, axes: str) -> list[Primitive]:
        return [
            self.sweeps([primitive for step in self.inner for primitive in step.recipe(axes)], ())
        ]


class IterationMethods(Chain):
    iterate = method(Iterate)
