"""An image as a graph of ops. Each op infers its result's spec and says which boxes it needs."""

from pipeline.graph.building import (
    check_is_one,
    finished,
    last_stage,
    opened,
    with_crop,
    with_steps,
)
from pipeline.graph.crop import Crop
from pipeline.graph.downsample import Downsample
from pipeline.graph.filter import Filter
from pipeline.graph.node import Node, Op
from pipeline.graph.program import Program, first_image, folders, inputs, replayed, texts
from pipeline.graph.read import OpenOptions, Read, lineage, origin
from pipeline.graph.reduction import Reduction

__all__ = [
    "Crop",
    "Downsample",
    "Filter",
    "Node",
    "Op",
    "OpenOptions",
    "Program",
    "Read",
    "Reduction",
    "check_is_one",
    "finished",
    "first_image",
    "folders",
    "inputs",
    "last_stage",
    "lineage",
    "opened",
    "origin",
    "replayed",
    "texts",
    "with_crop",
    "with_steps",
]
