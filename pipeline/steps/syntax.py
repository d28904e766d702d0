"""Parse steps that are written as `name:key=value,key=value` or `{name: {key: value}}`."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import InvalidValueError
from pipeline.steps import psf, weights
from pipeline.steps.other_names import step_called
from pipeline.steps.step import Step
from pipeline.util import values, yaml_text

StepLike = str | Mapping[str, Any]
MOST_STEPS = 256

# The parameters that may name files, and how the paths in each are resolved.
_FROM_FILES = {
    **dict.fromkeys(("weights", "footprint", "structure"), weights.relative_to),
    "psf": psf.relative_to,
}
_KEY = re.compile(r"\s*(\w+)\s*=\s*")
# A value ends at a comma that is followed by the next `key=` and is not in quotes or brackets.
_END = re.compile(r"\s*(?:,(?=\s*\w+\s*=(?!=))|,?\s*$)")
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")


def parse_steps(steps: StepLike | Iterable[StepLike], base: Path | None = None) -> tuple[Step, ...]:
    """Parse one step or several. Relative paths to weights files are resolved against `base`."""
    if isinstance(steps, str | Mapping) or not isinstance(steps, Iterable):
        steps = [steps]
    written = list(itertools.islice(steps, MOST_STEPS + 1))
    check_count(len(written))
    parsed = []
    for step in written:
        with yaml_text.blaming(step):
            parsed.append(_parse(step, base))
    return tuple(parsed)


def check_count(steps: int) -> None:
    if steps > MOST_STEPS:
        raise InvalidValueError(f"There are more than {MOST_STEPS} steps, which is the limit.")


def _parse(written: object, base: Path | None) -> Step:
    given: Any
    if isinstance(written, str):
        name, _, given = written.partition(":")
    elif isinstance(written, Mapping) and len(written) == 1:
        ((name, given),) = written.items()
    else:
        raise InvalidValueError(
            "A step is written gaussian:sigma=2 or {gaussian: {sigma: 2}}, one name at a time, "
            f"not {values.shown(written)}."
        )
    name = str(name).strip().lower()
    step = step_called(name)
    example = f"{name}:{step.parameters()[0].name}=..."
    if given is None or isinstance(given, str):
        given = _keywords(given or "", example)
    if not isinstance(given, Mapping):
        raise InvalidValueError(f"Parameters need their names, as in {example}")
    for key, value in given.items():
        with yaml_text.blaming(key):
            if isinstance(value, str) and value.count("(") > value.count(")") and len(given) > 1:
                raise InvalidValueError(
                    f"{name}: {key} ends at a comma, after {values.shown(value)}. Put it in quotes."
                )
            step.check_name(str(key).lower())
    keywords = {str(key).lower(): value for key, value in given.items()}
    for key, resolved in _FROM_FILES.items():
        if base is not None and key in keywords:
            keywords[key] = resolved(base, keywords[key])
    if base is not None and "steps" in keywords:
        keywords["steps"] = parse_steps(rejoined(keywords["steps"]), base)
    return step.from_keywords(keywords)


def rejoined(written: Any) -> Any:
    """Rejoin the steps of a list that YAML has split at their commas.

    YAML reads [uniform:size=3,mode=wrap] as two items, but it is one step.
    """
    if not isinstance(written, list):
        return written
    steps: list[Any] = []
    for item in written:
        follows_text = isinstance(item, str) and steps and isinstance(steps[-1], str)
        steps.append(f"{steps.pop()},{item}" if follows_text and _KEY.match(item) else item)
    return steps


@functools.lru_cache(maxsize=64)
def _keywords(text: str, example: str) -> Mapping[str, Any]:
    keywords: dict[str, Any] = {}
    rest = text.strip()
    while rest:
        pair = _KEY.match(rest)
        if pair is None:
            raise InvalidValueError(
                f"Cannot read {values.shown(rest)}. Parameters need their names, as in {example}"
            )
        key, (value, rest) = pair[1].lower(), _first_value(rest[pair.end() :])
        if key in keywords:
            raise InvalidValueError(f"{key} is given twice in {values.shown(text)}.")
        starts = (
            ('"', "'") if key == "index" else ('"', "'", "[", "{")
        )  # YAML would misread [1:, 3]
        is_plain = not value.startswith(starts)
        keywords[key] = value if is_plain else _loaded(value, key)
    return keywords


def _first_value(text: str) -> tuple[str, str]:
    """Split `text` into its first value and the text that follows it."""
    start = depth = 0
    if (quoted := _QUOTED.match(text)) and _END.match(text, quoted.end()):
        start = quoted.end()
    for bracket in re.finditer(r"[][{}]", text) if text.startswith(("[", "{")) else ():
        if not (depth := depth + (1 if bracket[0] in "[{" else -1)):
            start = bracket.end()
            break
    end = _END.search(text, start)
    assert end
    return text[: end.start()], text[end.end() :]


def _loaded(text: str, key: str) -> Any:
    """Parse a value as YAML. In a list of steps, items may hold unquoted brackets and commas."""
    if key != "steps" or not (text.startswith("[") and text.endswith("]")):
        return yaml_text.load(text, f"{key}={values.shown(text)}")
    depth, cuts = 0, [0]
    for found in re.finditer(r""""[^"]*"|'[^']*'|[][{},]""", text):
        depth += (found[0] in "[{") - (found[0] in "]}")
        if found[0] == "," and depth == 1:
            cuts.append(found.start())
    items = (text[a + 1 : b].strip() for a, b in itertools.pairwise([*cuts, len(text) - 1]))
    return [_loaded(item, "a step") if item[0] in "{\"'" else item for item in items if item]
