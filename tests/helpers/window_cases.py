"""A case of each step that has a window, for images with one to three axes."""

import generate
from reference import RANK_STEPS

WINDOWS = {
    "gaussian": lambda n: {"gaussian": {"sigma": [1.5, 0.7, 2][:n]}},
    "derivative": lambda n: {"gaussian": {"sigma": 1.2, "order": [1, 0, 2][:n]}},
    "uniform": lambda n: {"uniform": {"size": [4, 3, 6][:n]}},
    "correlate": lambda n: {"correlate": {"weights": generate.mask([4, 3, 2][:n], zeros=0.3)}},
    "convolve": lambda n: {
        "convolve": {"weights": generate.mask([4, 5, 2][:n]), "origin": [1, -2, -1][:n]}
    },
    "sobel": lambda n: {"sobel": {}},
    "sobel along one axis": lambda n: {"sobel": {"axis": n - 1}},
    "laplace": lambda n: {"laplace": {}},
    "gaussian_laplace": lambda n: {"gaussian_laplace": {"sigma": [1, 0.7, 1.2][:n]}},
    "gradient": lambda n: {"gaussian_gradient_magnitude": {"sigma": 0.8}},
    "band-pass": lambda n: {"difference_of_gaussians": {"low_sigma": 0.5, "high_sigma": 1}},
    "unsharp": lambda n: {"unsharp": {"sigma": 1, "amount": 1.5}},
    "background": lambda n: {"subtract_background": {"sigma": 1}},
    "bilateral": lambda n: {"bilateral": {"sigma": [0.6, 1, 0.4][:n], "sigma_range": 50}},
    "std": lambda n: {"std": {"size": [4, 3, 2][:n]}},
    "majority": lambda n: {"majority": {"size": [4, 3, 2][:n]}},
    "ball": lambda n: {"median": {"radius": [2, 1.5, 1][:n]}},
    "non-flat": lambda n: {
        "opening": {"structure": 900 * generate.mask([4, 3, 2][:n]), "origin": [1, -1, -1][:n]}
    },
    "percentile": lambda n: {"percentile": {"q": 30, "size": [4, 3, 2][:n]}},
    **{
        name: lambda n, name=name: {name: {"footprint": generate.mask([4, 3, 2][:n], zeros=0.3)}}
        for name in RANK_STEPS
        if name != "percentile"
    },
}


def windowed(kind, ndim, **more):
    """Return the step of that case for `ndim` axes, with further parameters."""
    ((name, given),) = WINDOWS[kind](ndim).items()
    return {name: given | more}
