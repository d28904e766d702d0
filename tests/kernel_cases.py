"""Inputs that between them reach every CUDA kernel, in each of its forms."""

import generate
from reference import DTYPES, MODES


def _blur(sigma, **more):
    return {"gaussian": {"sigma": sigma, **more}}


def _mask(shape, zeros=0.0, **more):
    return {"correlate": {"weights": generate.mask(shape, zeros=zeros), **more}}


_STRETCH = {"linear": {"scale": 1.5, "offset": -3}}

# name: (shape, axes, dtype, steps, the templates that run)
CASES = {
    "fused, aligned": ((300, 1100), "yx", "float32", [_blur(2)], ["march"]),
    "fused, odd width": ((150, 1031), "yx", "uint8", [_blur(1)], ["march"]),
    "fused, narrow": ((3, 90, 67), "cyx", "uint16", [_blur([1, 2])], ["march"]),
    "two long lines": ((200, 600), "yx", "float32", [_blur(8)], ["march"] * 2),
    "longest float32 lines": ((150, 300), "yx", "int16", [_blur(16)], ["march"] * 2),
    "lines summed in float64": ((40, 300), "yx", "float32", [_blur(80)], ["general"] * 2),
    "volume": ((30, 40, 136), "zyx", "uint16", [_blur(2)], ["march"] * 2),
    "volume, odd": ((19, 21, 33), "zyx", "float32", [_blur(1)], ["march"] * 2),
    "one row": ((5000,), "x", "float32", [_blur(3)], ["march"]),
    "colour mask": ((70, 400, 3), "yxc", "uint8", [_mask((5, 5)), _STRETCH], ["march"]),
    "colour mask, odd": ((33, 401, 3), "yxc", "uint8", [_mask((4, 3))], ["march"]),
    "most shared memory": ((45, 101, 13), "yxc", "float64", [_blur(4.75)], ["march"] * 2),
    "large mask": ((60, 700), "yx", "float32", [_mask((15, 15))], ["march"]),
    "sparse mask": ((60, 200), "yx", "float32", [_mask((7, 6), zeros=0.6)], ["march"]),
    "mask in 3-D": ((9, 20, 70), "zyx", "uint16", [_mask((3, 2, 3)), _STRETCH], ["general"]),
    "pointwise": ((5003,), "x", "uint16", [_STRETCH] * 2, ["pointwise"]),
    **{
        mode: ((40, 140), "yx", "float32", [_blur(1, mode=mode, cval=3)], ["march"])
        for mode in MODES
    },
    **{
        f"mask, {mode}": (
            (40, 47, 3),
            "yxc",
            "int16",
            [_mask((3, 4), mode=mode, cval=3)],
            ["march"],
        )
        for mode in MODES
    },
    **{
        dtype: ((20, 144), "yx", dtype, [_STRETCH, _blur(1), _STRETCH], ["pointwise", "march"])
        for dtype in DTYPES
    },
}
