"""Python's operators on images. They add to the operands' expressions, so that one kernel runs."""

import keyword
import re
from collections.abc import Mapping
from pathlib import PurePath

from pipeline.core import expressions
from pipeline.core.expressions import Expression, Name
from pipeline.graph import calc
from pipeline.graph.building import with_steps
from pipeline.graph.node import Node
from pipeline.graph.read import origin
from pipeline.steps.arithmetic import Calc, Formula
from pipeline.steps.selection import Channel
from pipeline.steps.step import CURRENT, INPUT
from pipeline.util.text import unused_name


def combined(tree: Expression, operands: Mapping[str, Node]) -> Node:
    """The graph of `tree`. A name that is no operand's is a channel of the current image."""
    joined, nodes = _joined(tree, operands, takes_in=True)
    if not expressions.is_within_limits(joined):
        joined, nodes = _joined(tree, operands, takes_in=False)
    current = operands.get(CURRENT)
    main = max(nodes, key=lambda key: (calc.rank(nodes[key]), nodes[key] is current))
    names, used = {main: CURRENT}, expressions.names(joined)
    for key, node in nodes.items():
        names.setdefault(key, unused_name(_stem(node), names.values()))
    joined = expressions.substituted(joined, {n: Name(names[n.name], n.channel) for n in used})
    others = {names[key]: node for key, node in nodes.items() if key != main}
    step = Calc.from_keywords({"expression": expressions.text(joined)})
    return with_steps(nodes[main], [step], others)


def _joined(
    tree: Expression, operands: Mapping[str, Node], *, takes_in: bool
) -> tuple[Expression, dict[str, Node]]:
    """The tree with a key in place of each name, and the node of each key."""
    nodes: dict[str, Node] = {}

    def resolved(tree: Expression, named: Mapping[str, Node], takes_in: bool) -> Expression:
        found: dict[Name, Expression] = {}
        for name in expressions.names(tree):
            node = named.get(name.name, named.get(CURRENT))
            channel = name.channel if name.name in named else name.name
            assert node
            step = node.applied.written[0] if node.applied and takes_in else None
            if node.applied and channel is None and isinstance(step, Channel):
                node, channel = node.applied.image, step.name
            elif node.applied and channel is None and _can_join(step, node):
                assert isinstance(step, Formula)
                own = {**node.applied.others, CURRENT: node.applied.image}
                found[name] = resolved(step.tree(), own, takes_in=False)
                continue
            key = (
                f"key_{list(nodes.values()).index(node) if node in nodes.values() else len(nodes)}"
            )
            nodes[key], found[name] = node, Name(key, channel)
        return expressions.substituted(tree, found)

    return resolved(tree, operands, takes_in), nodes


def _can_join(step: object, node: Node) -> bool:
    return (
        isinstance(step, Formula) and isinstance(node.op, calc.Calc) and not node.op.kernel.chosen
    )


def _stem(node: Node) -> str:
    """A name for an operand, which is that of its file if it has no steps."""
    path = PurePath(origin(node).source.name if not node.inputs else "")
    stem = re.sub(r"[^a-z0-9]+", "_", path.name.partition(".")[0].lower()).strip("_")[:24]
    is_usable = stem.isidentifier() and not keyword.iskeyword(stem)
    return stem if is_usable and stem not in (CURRENT, INPUT, *_CONSTANTS) else "other"


_CONSTANTS = "pi", "nan", "inf", "true", "false"
