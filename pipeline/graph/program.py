"""Any graph as its inputs and a flat list of steps, in which `keep` and `use` make the branches.

Job files and records store this form. It is also how the same steps get onto another image.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.formats import Source
from pipeline.graph.building import opened, with_steps
from pipeline.graph.crop import Crop
from pipeline.graph.filter import Filter
from pipeline.graph.node import Applied, Node
from pipeline.graph.read import Read, origin
from pipeline.steps import Step, with_letters
from pipeline.steps.geometry import Affine
from pipeline.steps.selection import Keep, Use
from pipeline.steps.step import CURRENT, INPUT
from pipeline.storage import Folder
from pipeline.util.text import unused_name


class Line(NamedTuple):
    step: Step
    image: Node  # the one that it is applied to; for a run of filters, that of the first


@dataclass(frozen=True, eq=False)
class Program:
    main: Read
    others: Mapping[str, Read]  # the further inputs, by name
    lines: tuple[Line, ...]

    @classmethod
    def of(cls, graph: Node, *, as_written: bool = True) -> "Program":
        """Unless `as_written`, filters have their sizes in pixels, and unpacking is a step."""
        return _Writer(graph, as_written).program()

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(line.step for line in self.lines)


def run(steps: Sequence[Step], main: Node, others: Mapping[str, Read]) -> Node:
    """Build the graph of a program, given its main input as a node."""
    return with_steps(main, steps, {n: opened(r.source, r.options) for n, r in others.items()})


def replayed(
    graph: Node, source: Source | None = None, change: Callable[[Step], Step] = lambda step: step
) -> Node:
    """The same steps on another `source`, each as `change` gives it."""
    program = Program.of(graph)
    main = opened(source or program.main.source, program.main.options)
    return run([*map(change, program.steps)], main, program.others)


def first_image(graph: Node) -> Node:
    """The graph for the first image of a plate or a series. Any other graph stays as it is."""
    source = origin(graph).source
    is_one = source.collection is None
    return graph if is_one else replayed(graph, dataclasses.replace(source, collection=None))


def inputs(graph: Node) -> list[Source]:
    """Every input that the user has given, with the main one first."""
    program = Program.of(graph)
    return [read.source for read in (program.main, *program.others.values())]


def folders(graph: Node) -> list[Folder]:
    """The places that a graph reads from, which no output may touch."""
    return [folder for source in inputs(graph) for folder in source.folders()]


def texts(graph: Node, *, as_written: bool = False) -> list[str]:
    return list(map(str, Program.of(graph, as_written=as_written).steps))


def without_slices(graph: Node) -> tuple[Step, ...]:
    """The steps as they would be written for the whole input, where that has a meaning."""
    program = Program.of(graph)
    if any(isinstance(step, Keep | Use | Affine) or step.names() for step in program.steps):
        return program.steps
    steps, node = tuple[Step, ...](), graph
    while node.inputs:
        applied = _applied(node)
        if isinstance(node.op, Crop) and node.applied is None:
            lettered = (with_letters(step, node.spec.axis_names) for step in steps)
            steps = tuple(map(node.op.on_whole, lettered))
        else:
            steps = (*applied.written, *steps)
        node = applied.image
    return steps


def _applied(node: Node) -> Applied:
    if node.applied:
        return node.applied
    if isinstance(op := node.op, Filter):
        return Applied(op.written, op.steps, node.inputs[0], {})
    assert isinstance(op, Crop), "only steps can be listed"
    return Applied((op.step,), (op.step,), node.inputs[0], {})


class _Writer:
    def __init__(self, graph: Node, as_written: bool) -> None:
        self._as_written, self._main = as_written, graph.sources[0]
        self._result = self._behind(graph)
        self._nodes = list(self._in_order())
        # A name of ours must not hide a channel that an expression names.
        self._taken = {CURRENT, INPUT}
        for applied in map(_applied, self._nodes):
            self._taken |= {n for step in applied.written for n in step.names()} - {*applied.others}
        self._names = {self._main: INPUT}

    def _steps(self, node: Node) -> tuple[Step, ...]:
        return _applied(node).written if self._as_written else _applied(node).fitted

    def _behind(self, node: Node) -> Node:
        """Skip any nodes that have no step, such as the one that only rounds."""
        while node.inputs and not self._steps(node):
            node = _applied(node).image
        return node

    def _in_order(self) -> Iterator[Node]:
        """The nodes that steps have made. Each comes after its own image, if that is possible."""
        seen, pending = set[Node](), [(self._result, False)]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                yield node
            elif node.inputs and node not in seen:
                seen.add(node)
                applied = _applied(node)
                needed = applied.image, *reversed(list(applied.others.values()))
                pending += [(node, True), *((self._behind(each), False) for each in needed)]

    def _name(self, node: Node, wanted: str) -> str:
        if node not in self._names:
            name = unused_name(wanted, self._taken)
            self._taken.add(name)
            self._names[node] = name
        return self._names[node]

    def program(self) -> Program:
        runs, current = [], self._main
        for node in self._nodes:
            applied, lines = _applied(node), list[Line]()
            names = {n: self._name(self._behind(each), n) for n, each in applied.others.items()}
            if (image := self._behind(applied.image)) is not current:
                lines.append(Line(Use(self._name(image, "branch")), current))
            for step in self._steps(node):
                is_same = all(old == new for old, new in names.items())
                lines.append(Line(step if is_same else step.renamed(names), applied.image))
            runs.append((current := node, lines))
        lines = []
        for node, own in runs:  # Only now is it known which results later steps ask for.
            lines += own
            if node in self._names:
                lines.append(Line(Keep(self._names[node]), node))
        reads = {name: origin(node) for node, name in self._names.items() if not node.inputs}
        return Program(reads.pop(INPUT), reads, tuple(lines))
