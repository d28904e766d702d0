"""The op for steps/ridges.py."""

from collections.abc import Mapping

from pipeline.graph.node import Node
from pipeline.steps import Step


def build(step: Step, image: Node, others: Mapping[str, Node]) -> Node:
    raise NotImplementedError
