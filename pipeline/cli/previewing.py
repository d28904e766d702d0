"""The command that shows what steps would do to one region."""

import re
from argparse import Namespace
from typing import Any

from pipeline.cli.running import given_options, read_job
from pipeline.cli.terminal import DONE, say, show
from pipeline.core.axes import CHANNEL
from pipeline.errors import InvalidValueError
from pipeline.graph import folders
from pipeline.jobs.options import read_options
from pipeline.util.text import printable
from pipeline.views.preview import check_place
from pipeline.views.regions import by_letter

_INDEX_OR_RANGE = re.compile(r"(-?\d{1,18})|(-?\d{1,18})?:(-?\d{1,18})?")


def preview(arguments: Namespace) -> int:
    options, position = read_options(given_options(arguments)), _position(arguments.at)
    image = read_job(arguments, options).image()
    check_place(arguments.output, folders(image._node))
    how = {name: options[name] for name in ("device", "dtype") if name in options}
    shown = image.preview(size=arguments.size, **how, **by_letter(image._node, position))
    for note in shown.notes:
        say("note", note)
    shown.save(arguments.output)
    show(printable(f"Wrote {arguments.output}: {shown._view}"))
    return DONE


def _position(texts: list[str]) -> dict[str, Any]:
    """Parse the values of --at, such as "z=118,y=0:512,c=DAPI,GFP", for `Image.preview`."""
    position: dict[str, Any] = {}
    for pair in re.split(r",(?=\s*\w+\s*=)", ",".join(texts)) if texts else ():
        axis, _, text = map(str.strip, pair.partition("="))
        axis, found = axis.lower(), _INDEX_OR_RANGE.fullmatch(text)
        may_be_channel = axis == CHANNEL or len(axis) > 1
        if not axis or not (found or (text and may_be_channel)):
            raise InvalidValueError(f"--at is written z=118,y=0:512,c=DAPI, not {pair!r}.")
        if found is None:
            position[axis] = [name.strip() for name in text.split(",")]
        else:
            at, start, stop = (None if each is None else int(each) for each in found.groups())
            position[axis] = slice(start, stop) if at is None else at
    return position
