"""An image as a graph of ops. Each op infers its result's spec and says which boxes it needs."""

from pipeline.graph.building import (
    check_is_one,
    finished,
    first_image,
    last_stage,
    lineage,
    opened,
    origin,
    replayed,
    steps_on_input,
    texts,
    with_crop,
    with_steps,
)
from pipeline.graph.crop import Crop
from pipeline.graph.downsample import Downsample
from pipeline.graph.filter import Filter
from pipeline.graph.node import Node, Op, Reduction
from pipeline.graph.read import OpenOptions, Read

__all__ = [
    "Crop",
    "Downsample",
    "Filter",
    "Node",
    "Op",
    "OpenOptions",
    "Read",
    "Reduction",
    "check_is_one",
    "finished",
    "first_image",
    "last_stage",
    "lineage",
    "opened",
    "origin",
    "replayed",
    "steps_on_input",
    "texts",
    "with_crop",
    "with_steps",
]
