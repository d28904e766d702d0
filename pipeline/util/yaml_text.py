"""Load YAML as dicts, lists and strings that know their line numbers, with limits on size.

Every scalar stays text, and is parsed later by the readers in `values`, because YAML 1.1 takes 1e-3
for a word, 010 for eight and `no` for false. No other object is built, so no text can run code.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import yaml

from pipeline.errors import InvalidValueError, PipelineError, brief

MOST_DEPTH = 32
MOST_VALUES = 2**20  # counted with every alias expanded
_TOO_DEEP = f"it is nested deeper than the limit of {MOST_DEPTH}"
_HINTS = {
    r"(?m)^ *\t": " Indent with spaces, not tabs.",
    r"(?m)^[^#\n]*\xa0": " It holds a no-break space; type a plain one.",
    r"(?m)^```": " Remove the lines with ```.",
}
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_PLAIN_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")


class _Text(str):
    line = 0


class _List(list[Any]):
    line = 0


class _Dict(dict[str, Any]):
    line = 0


def line_of(value: object) -> int | None:
    """Return the line number of a loaded value, or of an error that `blaming` has marked."""
    return getattr(value, "line", None) or None


@contextlib.contextmanager
def blaming(value: object) -> Iterator[None]:
    """Mark any error from the block with the line of `value`, unless it already has a line."""
    try:
        yield
    except PipelineError as error:
        vars(error)["line"] = line_of(error) or line_of(value)
        raise


def load(source: str | bytes, what: str) -> Any:
    """Parse a parameter's text, or a file's bytes, which YAML allows to be UTF-8 or UTF-16."""
    has_lines = isinstance(source, bytes) or "\n" in source
    try:
        return _Builder(yaml.parse(source, _LOADER), has_lines).document()
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        line = f", line {mark.line + 1}" if mark and has_lines else ""
        problem = _TOO_DEEP if "nesting depth" in str(error.problem) else error.problem
        raise InvalidValueError(f"Cannot read {what}{line}: {problem}.{_hint(source)}") from error
    except (yaml.YAMLError, UnicodeError) as error:
        advice = " Save it again as plain text with the encoding UTF-8."
        raise InvalidValueError(
            f"Cannot read {what}: {brief(error)}.{advice if isinstance(source, bytes) else ''}"
        ) from error


def _hint(source: str | bytes) -> str:
    """Return advice on a common cause of syntax errors, if `source` shows one."""
    text = source if isinstance(source, str) else source.decode("utf-8-sig", errors="replace")
    return next((hint for sign, hint in _HINTS.items() if re.search(sign, text)), "")


class _Builder:
    def __init__(self, events: Iterator[Any], lines: bool) -> None:
        self._events, self._lines = events, lines
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # each anchor's value, size and depth
        self._values = self._deepest = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                if (value := self._node(event, 0)) and found:
                    raise _syntax_error("a second document starts here", event)
                found = found or value
        return found

    def _node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _syntax_error(
                    f"*{event.anchor} is no known alias; put a pattern in quotes", event
                )
            value, size, height = self._anchors[event.anchor]
            self._count(size, depth + height, event)
            return value
        if event.tag and not _PLAIN_TAG.fullmatch(event.tag):
            raise _syntax_error(f"the tag {event.tag[:80]} is not allowed", event)
        before, deepest, self._deepest = self._values, self._deepest, depth
        self._count(1, depth, event)
        if isinstance(event, yaml.ScalarEvent):
            value = _Text(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = _List(self._node(each, depth + 1) for each in self._members())
        else:
            value = self._mapping(depth + 1)
        value.line = (event.start_mark.line + 1) * self._lines
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return value

    def _mapping(self, depth: int) -> _Dict:
        own: dict[str, tuple[str, Any]] = {}
        merged: dict[str, tuple[str, Any]] = {}
        for event in self._members():
            key, value = self._node(event, depth), self._node(next(self._events), depth)
            if not isinstance(key, str):
                raise _syntax_error(
                    "a key must be a word; put text that starts with { in quotes", event
                )
            if key.lower() in own:
                raise _syntax_error(f"{key!r} is given twice", event)
            if key == "<<" and isinstance(value, dict):
                merged |= {name.lower(): (name, item) for name, item in value.items()}
            else:
                own[key.lower()] = key, value
        return _Dict((merged | own).values())

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, values: int, depth: int, event: Any) -> None:
        self._values, self._deepest = self._values + values, max(self._deepest, depth)
        if depth > MOST_DEPTH:
            raise _syntax_error(_TOO_DEEP, event)
        if self._values > MOST_VALUES:
            raise _syntax_error(
                f"with its aliases it is over the limit of {MOST_VALUES:,} values", event
            )


def _syntax_error(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(None, None, problem, event.start_mark)
