"""Seeded graphs of every kind of op, each with its result on the whole image in float64."""

import dataclasses
from dataclasses import dataclass

import dask.array as da
import generate
import numpy as np
from reference import MODES, reference

import pipeline as pl
from pipeline import graph
from pipeline.backends import Counts
from pipeline.core.spec import ImageSpec
from pipeline.graph import Downsample, Node, Op, Reduction


@dataclass(frozen=True)
class Subtract(Op):
    """An op with two inputs."""

    def infer(self, first, second):
        return ImageSpec.plain(first.shape, np.dtype(float), first.axes)

    def required(self, box):
        return box, box

    def apply(self, box, device, first, second):
        return first.astype(float) - second.astype(float), Counts()


class Maximum(Reduction):
    def partial(self, block, box):
        return float(block.max())

    def merge(self, one, other):
        return max(one, other)


@dataclass(frozen=True)
class BelowTheMaximum(Op):
    """An op that needs a value of its whole input."""

    maximum: float | None = None
    reduction = Maximum()

    def with_value(self, value):
        return dataclasses.replace(self, maximum=value)

    def infer(self, spec):
        return ImageSpec.plain(spec.shape, np.dtype(float), spec.axes)

    def required(self, box):
        return (box,)

    def apply(self, box, device, pixels):
        return self.maximum - pixels.astype(float), Counts()


def random_graph(rng, folder):
    """Return an `Image` and its expected pixels."""
    axes = str(rng.choice(["yx", "yx", "zyx", "cyx"]))
    shape = tuple(int(rng.integers(2, 4) if a == "c" else rng.integers(12, 40)) for a in axes)
    made = [_source(rng, folder, shape, axes)]
    for _ in range(rng.integers(2, 7)):
        grow = rng.choice([_step, _step, _step, _crop, _crop, _halve, _join, _join, _reduce])
        made.append(grow(rng, folder, made))
    node, expected = made[-1]
    return pl.Image(node), expected


def _source(rng, folder, shape, axes):
    """In a store of which a part is absent, in memory, or in a Dask array."""
    values, kind = rng.random(shape), rng.choice(["store", "store", "numpy", "dask"])
    values[tuple(slice(rng.integers(n + 1)) for n in shape)] = 0
    chunks = tuple(int(rng.integers(n // 5 + 1, n // 2 + 2)) for n in shape)
    source = da.from_array(values, chunks) if kind == "dask" else values
    if kind == "store":
        source = generate.store(folder / f"{rng.integers(10**9)}.zarr", values, chunks=chunks)
    return pl.open(source, axes=axes)._node, values


def _step(rng, folder, made):
    node, values = made[-1]
    along = node.spec.axes.replace("c", "") or "c"
    given = {"size": int(rng.choice([2, 3, 5])), "mode": str(rng.choice([*MODES, "wrap"]))}
    step = {str(rng.choice(["uniform", "maximum"])): given | {"along": along}}
    return pl.Image(node).apply(step)._node, reference(values, [step], node.spec.axes)[0]


def _crop(rng, folder, made):
    node, values = made[-1]
    index = [slice(rng.integers(n // 3 + 1), n - rng.integers(n // 3 + 1)) for n in values.shape]
    if values.ndim > 2 and rng.random() < 0.5:
        index[0] = int(rng.integers(len(values)))
    return pl.Image(node)[*index]._node, values[*index]


def _halve(rng, folder, made):
    node, values = made[-1]
    factors = tuple(int(rng.integers(1, 3)) if n > 5 else 1 for n in values.shape)
    shape = tuple(n // factor for n, factor in zip(values.shape, factors, strict=True))
    whole_bins = values[tuple(slice(n * f) for n, f in zip(shape, factors, strict=True))]
    bins = whole_bins.reshape([n for pair in zip(shape, factors, strict=True) for n in pair])
    op = Downsample(values.shape, shape, factors, averages=True)
    return Node.of(op, node), bins.mean(tuple(range(1, bins.ndim, 2)))


def _join(rng, folder, made):
    """With an earlier node, with the same node shifted, or with a branch from a new source."""
    (node, values), kind = made[-1], rng.choice(["earlier", "shifted", "new"])
    alike = [each for each in made[:-1] if each[1].shape == values.shape]
    if kind == "earlier" and alike:
        other, others = alike[rng.integers(len(alike))]
    elif kind == "shifted" and values.shape[-1] > 6:
        other, others = pl.Image(node)[..., 3:]._node, values[..., 3:]
        node, values = pl.Image(node)[..., :-3]._node, values[..., :-3]
    else:
        other, others = _step(rng, folder, [_source(rng, folder, values.shape, node.spec.axes)])
    return Node.of(Subtract(), node, other), values - others


def _reduce(rng, folder, made):
    node, values = made[-1]
    return Node.of(BelowTheMaximum(), node), values.max() - values


def is_lazy(image):
    """Whether any source is a Dask array."""
    return any(graph.origin(node).source.blocks for node in image._node.sources)
