"""Inputs that between them reach every CUDA kernel, in each of its forms."""

import generate
from reference import DTYPES, MODES


def _blur(sigma, **more):
    return {"gaussian": {"sigma": sigma, **more}}


def _mask(shape, zeros=0.0, **more):
    return {"correlate": {"weights": generate.mask(shape, zeros=zeros), **more}}


def _step(name, **given):
    return {name: given}


_HOLES = generate.mask((15, 16), zeros=0.3)
_SPARSE = generate.mask((40, 41), zeros=0.995)
_CLIP, _THRESHOLD = _step("clip", min=5), _step("threshold", value=200)
_STRETCH = {"linear": {"scale": 1.5, "offset": -3}}

# name: (shape, axes, dtype, steps, the templates that run)
CASES = {
    "fused, aligned": ((300, 1100), "yx", "float32", [_blur(2)], ["march"]),
    "fused, odd width": ((150, 1031), "yx", "uint8", [_blur(1)], ["march"]),
    "fused, narrow": ((3, 90, 67), "cyx", "uint16", [_blur([1, 2])], ["march"]),
    "two long lines": ((200, 600), "yx", "float32", [_blur(8)], ["march"] * 2),
    "longest float32 lines": ((150, 300), "yx", "int16", [_blur(16)], ["march"] * 2),
    "very long lines": ((140, 2300), "yx", "float32", [_blur([20, 80])], ["line"] * 2),
    "very long, colour": (
        (40, 45, 3),
        "yxc",
        "uint8",
        [_blur(17, mode="constant", cval=9)],
        ["line"] * 2,
    ),
    "very long, float64": ((40, 45), "yx", "float64", [_step("unsharp", sigma=17)], ["line"] * 2),
    "mask in bands": ((40, 150), "yx", "float32", [_mask((19, 21))], ["march"] * 2),
    "blend": ((40, 600), "yx", "uint16", [_step("unsharp", sigma=1), _CLIP], ["march"]),
    "blend, odd": ((40, 131), "yx", "uint8", [_step("sobel"), _THRESHOLD], ["march"] * 2),
    "blend in a column": (
        (8, 10, 33),
        "zyx",
        "int16",
        [_step("gaussian_laplace", sigma=1)],
        ["march"] * 6,
    ),
    "std": ((30, 70), "yx", "uint8", [_step("std", size=3)], ["march", "pointwise", "march"]),
    "bilateral": (
        (30, 70),
        "yx",
        "uint16",
        [_step("bilateral", sigma=1, sigma_range=9e3)],
        ["bilateral"],
    ),
    "network": ((70, 601), "yx", "uint16", [_step("median", size=3)], ["network"]),
    "network, colour": (
        (37, 101, 3),
        "yxc",
        "int8",
        [_step("median", size=5, mode="constant", cval=3)],
        ["network"],
    ),
    "network in 3-D": (
        (5, 2, 20, 70),
        "zcyx",
        "float32",
        [_step("median", size=3, mode="constant")],
        ["network"],
    ),
    "network, 64 bits": ((20, 70), "yx", "float64", [_step("median", size=4)], ["network"]),
    "extremum": ((101, 2400), "yx", "uint16", [_step("maximum", size=[170, 31])], ["extremum"] * 2),
    "extremum, odd": (
        (15, 301, 3),
        "yxc",
        "int8",
        [_step("maximum", size=[20, 17], mode="constant", cval=99)],
        ["extremum"] * 2,
    ),
    "extremum, floats": (
        (45, 301),
        "yx",
        "float32",
        [_step("minimum", size=[70, 12])],
        ["extremum"] * 2,
    ),
    "top-hat": ((101, 1300), "yx", "uint16", [_step("white_tophat", size=31)], ["morphology"]),
    "top-hat, colour": (
        (45, 301, 3),
        "yxc",
        "int8",
        [_step("black_tophat", size=[10, 17], mode="constant", cval=99), _STRETCH],
        ["morphology"],
    ),
    "top-hat, small": (
        (2, 40, 301),
        "cyx",
        "float32",
        [_step("white_tophat", size=3)],
        ["morphology"],
    ),
    "top-hat in 3-D": (
        (9, 20, 70),
        "zyx",
        "uint8",
        [_step("white_tophat", size=7)],
        ["extremum", "morphology"] * 2 + ["pointwise"],
    ),
    "erosion": ((90, 301), "yx", "int32", [_step("minimum", size=[70, 12])], ["morphology"]),
    **{
        f"closing, {mode}": (
            (40, 530),
            "yx",
            "int16",
            [_step("closing", size=[6, 9], mode=mode, cval=3)],
            ["morphology"] * (2 if mode == "mirror" else 1),
        )
        for mode in MODES
    },
    "sorted tile": ((45, 70), "yx", "uint8", [_step("median", size=15)], ["sorted_tile"]),
    "sorted tile, colour": (
        (35, 40, 3),
        "yxc",
        "float32",
        [_step("median", size=[31, 24], mode="constant")],
        ["sorted_tile"],
    ),
    "sorted tile in 3-D": (
        (11, 12, 35),
        "zyx",
        "int16",
        [_step("percentile", q=90, size=6)],
        ["sorted_tile"],
    ),
    "sliding": ((30, 50), "yx", "float32", [_step("median", footprint=_HOLES)], ["sliding_rank"]),
    "bisection": ((70, 90), "yx", "float32", [_step("median", footprint=_SPARSE)], ["bisect"]),
    "disk": ((90, 301), "yx", "uint16", [_step("opening", radius=9)], ["runs"] * 2),
    "ball": ((20, 21, 50), "zyx", "float32", [_step("maximum", radius=[2, 4, 4])], ["runs"]),
    "rolling ball": (
        (40, 150),
        "yx",
        "float32",
        [_step("rolling_ball", radius=9)],
        ["non_flat", "pointwise"],
    ),
    "majority": ((30, 70), "yx", "uint8", [_step("majority", size=5)], ["majority"]),
    "large majority": ((40, 70), "yx", "uint8", [_step("majority", size=9)], ["sliding_majority"]),
    "volume": ((40, 70, 136), "zyx", "uint16", [_blur(2)], ["volume"]),
    "volume, odd": ((29, 21, 33), "zyx", "float32", [_blur([1, 0.5, 1.5])], ["volume"]),
    "volume, shallow": ((9, 40, 136), "zyx", "uint16", [_blur(2)], ["march"] * 2),
    "volume, channels between": (
        (2, 20, 2, 11, 104),
        "tzcyx",
        "uint8",
        [_blur(1), _STRETCH, _CLIP],
        ["volume"],
    ),
    "volume, float64": ((20, 37, 100), "zyx", "float64", [_blur(1)], ["volume"]),
    "three branches": (
        (36, 40, 104),
        "zyx",
        "float32",
        [_step("gaussian_laplace", sigma=2)],
        ["volume"],
    ),
    "three branches, length": ((12, 70, 37), "zyx", "int16", [_step("sobel")], ["volume"]),
    **{
        f"volume, {mode}": (
            (14, 9, 104),
            "zyx",
            "int16",
            [_step("uniform", size=[4, 5, 6], mode=mode, cval=3)],
            ["volume"],
        )
        for mode in MODES
    },
    "one row": ((5000,), "x", "float32", [_blur(3)], ["march"]),
    "colour mask": ((70, 400, 3), "yxc", "uint8", [_mask((5, 5)), _STRETCH], ["march"]),
    "colour mask, odd": ((33, 401, 3), "yxc", "uint8", [_mask((4, 3))], ["march"]),
    "most shared memory": ((45, 101, 13), "yxc", "float64", [_blur(4.75)], ["march"] * 2),
    "large mask": ((60, 700), "yx", "float32", [_mask((15, 15))], ["march"]),
    "sparse mask": ((60, 200), "yx", "float32", [_mask((7, 6), zeros=0.6)], ["march"]),
    "mask in 3-D": ((9, 20, 70), "zyx", "uint16", [_mask((3, 2, 3)), _STRETCH], ["march"]),
    "mask in 3-D, channels between": (
        (2, 6, 2, 11, 40),
        "tzcyx",
        "uint8",
        [_mask((4, 3, 5), zeros=0.3, mode="constant", cval=70)],
        ["march"],
    ),
    "bands in 3-D": ((9, 12, 33), "zyx", "float32", [_mask((7, 7, 7))], ["march"] * 2),
    "bands in colour": ((20, 50, 3), "yxc", "uint8", [_mask((10, 45))], ["march"] * 2),
    "mask in 4-D": (
        (5, 6, 7, 40),
        "tzyx",
        "uint16",
        [_mask((2, 3, 2, 3), along="tzyx"), _STRETCH],
        ["general"],
    ),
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

# name: (shape, axes, dtype, step), for the selection network that skips holes
RANKS_WITH_HOLES = {
    "median": ((70, 301), "yx", "uint16", _step("median", size=5)),
    "even, colour": (
        (21, 50, 3),
        "yxc",
        "int8",
        _step("median", size=[2, 3], mode="constant", cval=3),
    ),
    "large": ((30, 90), "yx", "uint8", _step("median", size=6)),
    "3-D": ((5, 11, 40), "zyx", "float32", _step("median", size=3, mode="wrap")),
    "ring, 64 bits": (
        (20, 70),
        "yx",
        "int64",
        _step("percentile", q=70, footprint=[[1, 1, 1], [1, 0, 1], [0, 1, 1]]),
    ),
}
