"""Merged axes walk the same elements as the axes that they replace."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from pipeline.backends.strides import merged_axes


def random_view(random, shape):
    steps = random.choice([1, 1, 1, 2, -1], len(shape))
    lengths = np.where(random.random(len(shape)) < 0.2, 1, shape) * abs(steps)
    whole = random.random(lengths)
    return np.broadcast_to(whole[tuple(slice(None, None, step) for step in steps)], shape)


@pytest.mark.parametrize("seed", range(40))
def test_each_view_keeps_its_elements_and_their_order(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 4, random.integers(1, 6)))
    views = [random_view(random, shape) for _ in range(random.integers(1, 3))]
    lengths, *strides = zip(*merged_axes(shape, *(view.strides for view in views)), strict=True)
    for view, own in zip(views, strides, strict=True):
        np.testing.assert_array_equal(as_strided(view, lengths, own).ravel(), view.ravel())


def test_axes_are_joined_only_where_every_view_allows_it():
    assert merged_axes((2, 1, 3, 4), (12, 99, 4, 1)) == [(24, 1)]
    assert merged_axes((2, 3, 4), (12, 4, 1), (0, 4, 1)) == [(2, 12, 0), (12, 1, 1)]
    assert merged_axes((1, 1), (5, 1)) == [(1, 0)]
