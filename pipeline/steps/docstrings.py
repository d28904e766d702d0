"""Assemble a step's documentation from the numpydoc docstrings of its class and its bases."""

import inspect
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

_HEADING = re.compile(r"^(\w+)\n-{3,}\n", re.MULTILINE)
_PARAMETER = re.compile(r"^(\w+) : (.+)\n((?: {4}.+\n?)+)", re.MULTILINE)
_RETURNS = """\
Image
    A new image with this step added. Nothing runs until `compute` or `save`."""


class Parameter(NamedTuple):
    name: str
    type: str
    description: str


class StepDoc(NamedTuple):
    """The parts of a step's documentation."""

    introduction: str  # the summary line, and any paragraphs that follow it
    parameters: tuple[Parameter, ...]
    sections: dict[str, str]  # the remaining sections by heading, such as "Examples"

    @classmethod
    def of(cls, step: type, names: Sequence[str]) -> "StepDoc":
        """Parse the docstring of `step`, and describe the parameters `names`.

        A parameter's description comes from the nearest class that documents it.
        """
        documented: dict[str, Parameter] = {}
        for base in reversed(step.__mro__):
            for name, kind, text in _PARAMETER.findall(_split(base)[1].get("Parameters", "")):
                documented[name] = Parameter(name, kind, textwrap.dedent(text).strip())
        introduction, sections = _split(step)
        sections.pop("Parameters", None)
        return cls(introduction, tuple(documented[n] for n in names if n in documented), sections)

    @property
    def summary(self) -> str:
        return _one_line(self.introduction.partition("\n\n")[0])

    def short(self, skipped: set[str]) -> str:
        """Return the summary, and then a line for each parameter that is not `skipped`."""
        shown = (each for each in self.parameters if each.name not in skipped)
        lines = (f"{each.name}: {_one_line(each.description)}" for each in shown)
        return "\n".join([self.summary, "", *lines]).strip()

    def full(self) -> str:
        """Return the docstring of the step's method."""
        parameters = "\n".join(
            f"{each.name} : {each.type}\n{textwrap.indent(each.description, '    ')}"
            for each in self.parameters
        )
        sections = {"Parameters": parameters, "Returns": _RETURNS, **self.sections}
        texts = (f"{heading}\n{'-' * len(heading)}\n{text}" for heading, text in sections.items())
        return "\n\n".join([self.introduction, *texts])


def _split(cls: type) -> tuple[str, dict[str, str]]:
    """Split a class's own docstring into its introduction and its sections by heading."""
    introduction, *rest = map(str.strip, _HEADING.split(inspect.cleandoc(cls.__doc__ or "")))
    return introduction, dict(zip(rest[::2], rest[1::2], strict=True))


def _one_line(text: str) -> str:
    return " ".join(text.split())
