"""How a chain is run on one block, on the CPU or on a GPU."""

from pipeline.backends.blocks import Device, filter_block
from pipeline.backends.losses import Counts
from pipeline.backends.parts import filter_part, gather

__all__ = ["Counts", "Device", "filter_block", "filter_part", "gather"]
