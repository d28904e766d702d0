"""Small inputs that other tools get wrong, with the right values written out."""

import dask.array as da
import numpy as np
import pytest

import pipeline as pl

NAN = np.nan


@pytest.mark.parametrize(
    ("values", "dtype", "block", "steps", "right"),
    [
        pytest.param(
            range(1, 10),
            "float64",
            5,
            ["maximum:size=3,mode=wrap"],
            [9, 3, 4, 5, 6, 7, 8, 9, 9],
            id="a wrapped maximum",
        ),
        pytest.param(
            [0, 0, 10, 0, 0],
            "uint16",
            2,
            ["laplace"],
            [0, 10, -20, 10, 0],
            id="signed from unsigned",
        ),
        pytest.param(
            [1, 2, NAN, 4, 5, 6],
            "float32",
            3,
            ["maximum:size=3"],
            [2, NAN, NAN, NAN, 6, 6],
            id="NaN in a maximum",
        ),
        pytest.param(
            [9, 0, 0, 0, 0, 0],
            "float32",
            3,
            ["uniform:size=3,mode=constant"] * 2,
            [2, 2, 1, 0, 0, 0],
            id="each step applies its own edge",
        ),
        pytest.param(
            [0, 1, 1, 0, 0], "uint8", 2, ["uniform:size=3"], [0, 1, 1, 0, 0], id="no truncation"
        ),
        pytest.param(
            [1, 1, NAN, *[1] * 9],
            "float32",
            6,
            ["uniform:size=3"],
            [1, NAN, NAN, NAN, *[1] * 8],
            id="NaN stays in its windows",
        ),
        pytest.param(
            range(1, 10),
            "float32",
            5,
            ["correlate:weights=[1,0,0],mode=wrap"],
            [9, 1, 2, 3, 4, 5, 6, 7, 8],
            id="wrap reaches the far block",
        ),
        pytest.param(
            range(1, 10),
            "float32",
            3,
            ["correlate:weights=[1,0,0],mode=wrap", "correlate:weights=[1,0,0],mode=nearest"],
            [9, 9, 1, 2, 3, 4, 5, 6, 7],
            id="wrap, then another mode",
        ),
    ],
)
def test_in_one_dimension(device, values, dtype, block, steps, right):
    image = np.array(values, dtype)
    for array in (image, da.from_array(image, block)):
        result = np.asarray(pl.apply(array, steps, device=device))
        np.testing.assert_allclose(result, right, atol=1e-6)


def test_a_halo_longer_than_an_axis(device):
    image = da.full((3, 16, 16), 7, dtype="uint16", chunks=(3, 8, 8))
    assert (pl.apply(image, "gaussian:sigma=1", device=device).compute() == 7).all()


def test_white_stays_white(device):
    image = np.full((16, 16), 255, "uint8")
    assert (pl.apply(image, "gaussian:sigma=2.5", device=device) == 255).all()
