"""Inputs for the kernels that take a NumPy or CuPy array and a box of it."""

import itertools

import numpy as np
import pytest


def array_module(device):
    return np if device == "cpu" else pytest.importorskip("cupy")


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def awkward_view(image, device):
    """Return the image on the device, as a view that has gaps and runs backwards along an axis."""
    padded = np.pad(image[::-1], 1)
    padded.flags.writeable = False
    return array_module(device).asarray(padded)[(slice(1, -1),) * image.ndim][::-1]


def random_boxes(rng, shape):
    """Cut each axis in up to three, and return the boxes in C order."""
    edges = [sorted({0, length, *rng.integers(0, length, 2).tolist()}) for length in shape]
    spans = ([range(*pair) for pair in itertools.pairwise(each)] for each in edges)
    return list(itertools.product(*spans))
