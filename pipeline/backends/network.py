"""Selection networks: a fixed list of minima and maxima that yields a rank of a small window.

One network serves several pixels of a column. What their windows have in common is sorted once,
the values that can no longer be the answer are dropped, and the rest is merged in as the pixels are
split into halves. The method is from Andrew Adams, "Fast median filters using separable sorting
networks" (2021); here it is applied to any footprint and rank.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Tap = tuple[int, int, int]  # row, plane, column


class Node(NamedTuple):
    kind: str  # "tap", "min" or "max"
    of: tuple[int, ...]  # a `Tap`, or the indices of two earlier nodes


class Network(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]  # the nodes that hold the results, pixel by pixel from the top


def network(
    window: NDArray[np.bool_], rank: int, pixels: int, *, and_lower: bool = False
) -> Network:
    """Build the network that selects `rank` for a column of `pixels` pixels.

    The axes of `window` are plane, row and column. With `and_lower`, each pixel has a result for
    every rank up to `rank`, in ascending order.
    """
    taps = frozenset((y, z, x) for z, y, x in np.argwhere(window).tolist())
    return _network(taps, rank, pixels, and_lower)


@functools.lru_cache(maxsize=64)
def _network(taps: frozenset[Tap], rank: int, pixels: int, and_lower: bool) -> Network:
    nodes: dict[Node, int] = {}

    def node(kind: str, *of: int) -> int:
        return nodes.setdefault(Node(kind, of), len(nodes))

    def exchange(a: int, b: int) -> list[int]:
        return [node(kind, min(a, b), max(a, b)) for kind in ("min", "max")]

    def merge(a: Sequence[int], b: Sequence[int]) -> list[int]:
        """Batcher's odd-even merge, for any two lengths."""
        if not a or not b:
            return [*a, *b]
        if len(a) == len(b) == 1:
            return exchange(a[0], b[0])
        (first, *evens), odds = merge(a[::2], b[::2]), merge(a[1::2], b[1::2])
        pairs = [each for pair in zip(evens, odds, strict=False) for each in exchange(*pair)]
        return [first, *pairs, *evens[len(odds) :], *odds[len(evens) :]]

    def sort(some: Sequence[Tap]) -> list[int]:
        """Rows are sorted by themselves first, since other pixels need the same rows."""
        if len(some) <= 1:
            return [node("tap", *tap) for tap in some]
        rows = sorted({tap[0] for tap in some})
        half = sum(tap[0] < rows[len(rows) // 2] for tap in some) or len(some) // 2
        return merge(sort(some[:half]), sort(some[half:]))

    def select(group: range, kept: list[int], seen: frozenset[Tap], rank: int) -> list[int]:
        windows = (frozenset((y + pixel, z, x) for y, z, x in taps) for pixel in group)
        shared = frozenset.intersection(*windows)
        low = 0 if and_lower else max(rank - (len(taps) - len(shared)), 0)
        kept = merge(kept, sort(sorted(shared - seen)))[low : rank + 1]
        if len(group) == 1:
            return kept
        halves = group[: len(group) // 2], group[len(group) // 2 :]
        return [output for half in halves for output in select(half, kept, shared, rank - low)]

    outputs = select(range(pixels), [], frozenset(), rank)
    return _without_unused(list(nodes), outputs)


def _without_unused(nodes: Sequence[Node], outputs: Sequence[int]) -> Network:
    used = set(outputs)
    for index in reversed(range(len(nodes))):
        if index in used and nodes[index].kind != "tap":
            used.update(nodes[index].of)
    new = {old: index for index, old in enumerate(sorted(used))}
    kept = (
        Node(kind, of if kind == "tap" else tuple(new[old] for old in of))
        for kind, of in (nodes[old] for old in new)
    )
    return Network(tuple(kept), tuple(new[old] for old in outputs))
