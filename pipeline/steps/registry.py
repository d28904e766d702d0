"""The list of all steps, and the method that each one becomes."""

import abc
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Concatenate, ParamSpec, Self, TypeVar, get_type_hints

from pipeline.errors import ParameterNameError
from pipeline.steps.docstrings import StepDoc
from pipeline.steps.step import Step, is_shared

P = ParamSpec("P")
C = TypeVar("C", bound="Chain")

_STEPS: dict[str, type[Step]] = {}


def catalogue() -> Mapping[str, type[Step]]:
    return _STEPS


class Chain(abc.ABC):
    """The base of classes that steps can be added to, such as `Image`."""

    @abc.abstractmethod
    def _then(self, step: Step) -> Self: ...


def register(step: type[Step]) -> None:
    """List `step` in the catalogue. The class keeps a short docstring, for `pipeline filters`."""
    step.kind = re.sub(r"(?<!^)(?=[A-Z])", "_", step.__name__).lower()
    _STEPS[step.kind] = step
    step.documentation = StepDoc.of(step, [field.name for field in step.parameters()])
    step.__doc__ = step.documentation.short({f.name for f in step.parameters() if is_shared(f)})


def method(step: Callable[P, Step]) -> Callable[Concatenate[C, P], C]:
    """Register `step`, and return the method that adds it to a chain, with the full docstring."""
    assert isinstance(step, type) and issubclass(step, Step)
    cls: type[Step] = step
    register(cls)
    fields = inspect.signature(cls).parameters
    hints = get_type_hints(cls)
    parameters = [fields[f.name].replace(annotation=hints[f.name]) for f in cls.parameters()]
    positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]

    def add(self: C, /, *args: P.args, **kwargs: P.kwargs) -> C:
        given = dict(zip(positional, args, strict=False))
        if len(given) < len(args) or given.keys() & kwargs.keys():
            raise ParameterNameError(f"{cls.kind} got too many values. Give each once, by name.")
        return self._then(cls.from_keywords({**given, **kwargs}))

    add.__name__ = add.__qualname__ = cls.kind
    add.__module__ = cls.__module__  # so that doctest finds the example
    add.__doc__ = cls.documentation.full()
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    add.__dict__["__signature__"] = inspect.Signature([this, *parameters])
    return add
