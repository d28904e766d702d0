"""How a stage is run on one block, on the CPU or on a GPU."""

from pipeline.backends.blocks import Counts, Device, filter_block

__all__ = ["Counts", "Device", "filter_block"]
