"""Time a pass's kernels on a made-up sample, while a slow store has yet to deliver its input.

Progress weighs the stages by their costs. Without the cost of the kernels, it could not tell
whether the reading so far was most of the job or next to nothing.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

import numpy as np

from pipeline.core.geometry import Box, Shape, ceil_div, shape_of, size_of, whole
from pipeline.diagnostics.stage_costs import Costs
from pipeline.execution.cpu import Cpu
from pipeline.graph import Node
from pipeline.graph.evaluate import Block, demands, reads

_HALVINGS = 4  # from a block to the sample, so that its two runs take an eighth of a block's time
_MOST_INPUT = 2**25  # pixels


class Trial:
    """It is made at most once for a pass in each process, and its result goes into `costs`."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._begun = threading.Lock()  # is never released

    @contextlib.contextmanager
    def if_due(self, root: Node, halo: Shape, device: Cpu) -> Iterator[None]:
        """Make the trial beside this block, if no kernel has started by the time it is due."""
        if not self._is_wanted:
            yield
            return
        timer = threading.Timer(self._costs.until_slow, self._make, (root, halo, device))
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
        timer.join()  # An error or an interrupt does not wait for it.

    @property
    def _is_wanted(self) -> bool:
        return self._costs.computing_since is None and not self._begun.locked()

    def _make(self, root: Node, halo: Shape, device: Cpu) -> None:
        if self._is_wanted and self._begun.acquire(blocking=False):
            # A job must not fail over pixels that are not its own, or the memory that they take.
            with contextlib.suppress(Exception):
                self._time(root, _sample_box(device.setting.cpu_block, halo), device)

    def _time(self, root: Node, box: Box, device: Cpu) -> None:
        needed = reads(demands(root, box))
        is_allowed = all(node.op.takes_samples for node in root.nodes)
        if not is_allowed or sum(size_of(held) for _, held in needed) > _MOST_INPUT:
            return
        random, blocks = np.random.default_rng(0), []
        for node, held in needed:
            pixels = random.integers(1, 100, shape_of(held), np.uint8).astype(node.spec.dtype)
            blocks.append(Block(node.key, held, pixels))
        device.try_kernels(root, box, blocks)  # which also compiles them
        if self._costs.computing_since is None:
            started = time.perf_counter()
            device.try_kernels(root, box, blocks)
            self._costs.trial = (time.perf_counter() - started) / size_of(box)


def _sample_box(block: Shape, halo: Shape) -> Box:
    """A small part of a block. It is cut where it is thickest, so that it is not mostly halo."""
    shape = list(block)
    for _ in range(_HALVINGS):
        axis = max(range(len(shape)), key=lambda a: (shape[a] - 1) / (halo[a] + 1))
        shape[axis] = ceil_div(shape[axis], 2)
    return whole(tuple(shape))
