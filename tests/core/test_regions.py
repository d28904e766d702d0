"""Regions, which are unions of boxes."""

import random

import numpy as np
import pytest

from pipeline.core.regions import Region


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_a_region_is_the_union_of_its_boxes(ndim):
    rng = random.Random(ndim)

    def any_box():
        return tuple(range(*sorted(rng.sample(range(10), 2))) for _ in range(ndim))

    def cover(boxes):
        times = np.zeros((9,) * ndim, int)
        for box in boxes:
            times[np.ix_(*box)] += 1
        return times

    for _ in range(200):
        boxes, asked = [any_box() for _ in range(rng.randrange(5))], any_box()
        region, inside = Region(boxes), cover(boxes) > 0
        assert (cover(region.boxes()) == inside).all() and region.size == inside.sum()
        assert (cover(region.missing(asked)) == cover([asked]) * ~inside).all()
