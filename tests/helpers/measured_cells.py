"""Small label images, and scikit-image's measurements of them."""

import numpy as np
import pytest
from scipy import ndimage


def cells(seed, shape=(24, 32)):
    """Return labels, and the values that they were found in: those above 700."""
    values = np.random.default_rng(seed).integers(0, 1000, shape, "uint16")
    return ndimage.label(values > 700)[0].astype("uint16"), values


def assert_measures(table, labels, values, spacing=1):
    regions = pytest.importorskip("skimage.measure").regionprops(labels, values, spacing=spacing)
    expected = [
        [each.label, each.area, *each.centroid, each.intensity_mean, each.bbox[3]]
        for each in regions
    ]
    columns = ["label", "size", "centroid_y", "centroid_x", "mean", "stop_x"]
    np.testing.assert_allclose(table[columns].to_numpy(float), expected)
