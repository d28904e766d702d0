"""The command that lists and explains the steps. It imports nothing but the steps."""

import inspect
import shutil
import textwrap
from argparse import Namespace
from dataclasses import MISSING

from pipeline.cli.terminal import DONE, show
from pipeline.steps import Step, catalogue, step_called

_WIDEST = 100


def filters(arguments: Namespace) -> int:
    if arguments.name is None:
        _list()
        return DONE
    # The user may paste a whole step, such as gaussian:sigma=2.
    name = arguments.name.partition(":")[0].strip().lower().replace("-", "_")
    _explain(step_called(name))
    return DONE


def _list() -> None:
    for step in catalogue().values():
        show(step.usage())
        show(textwrap.indent((inspect.getdoc(step) or "").replace("\n\n", "\n"), "    ") + "\n")
    show(
        "channels: those to filter, by index or name. along: the axes to filter; by default, space."
    )
    show("mode: reflect, mirror, nearest, wrap, or constant (cval) outside the image.")
    show("`pipeline filters NAME` explains one step.")


def _explain(step: type[Step]) -> None:
    doc = step.documentation
    show(f"{step.usage()}\n")
    _paragraphs(doc.introduction, "")
    for each in doc.parameters:
        show(f"\n{each.name} ({each.type})")
        _paragraphs(each.description, "    ")
    for heading, text in doc.sections.items():
        show(f"\n{heading}{' in Python' * (heading == 'Examples')}")
        show(textwrap.indent(text, "    "))
    needed = ",".join(f"{f.name}=..." for f in step.parameters() if f.default is MISSING)
    show(f"\nOn the command line\n    pipeline run IN OUT {step.kind}{':' * bool(needed)}{needed}")


def _paragraphs(text: str, indent: str) -> None:
    width = min(shutil.get_terminal_size().columns, _WIDEST)
    wrapper = textwrap.TextWrapper(width, indent, indent, break_on_hyphens=False)
    show("\n\n".join(wrapper.fill(" ".join(each.split())) for each in text.split("\n\n")))
