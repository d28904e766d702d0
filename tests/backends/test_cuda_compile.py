"""Kernels are chosen and compiled here with no GPU."""

import dataclasses
import re
from importlib import resources

import numpy as np
import pytest
from cuda_compiler import assert_no_spills, compile_for, hole_kernels, kernels, stencil_kernel
from kernel_cases import CASES, RANKS_WITH_HOLES
from marks import slow, slow_except

from pipeline.backends.cuda import bins, general, ranks, stencil
from pipeline.backends.cuda.kernel import Types
from pipeline.backends.passes import Pass, dims_of
from pipeline.core.geometry import whole
from pipeline.core.holes import Nodata
from pipeline.steps import lower, parse_steps

# The first case of each kernel file is quick.
QUICK = {template: name for name in reversed(CASES) for template in CASES[name][-1]}.values()
# The tests of these back ends compile their kernels, for old cards too.
IN_OWN_TESTS = (
    *("accumulation", "expression", "histograms", "interpolation"),
    *("ridges", "local_thresholds", "fourier", "banded"),
    *("components", "distance", "basins", "regions"),
)


@pytest.mark.parametrize("name", slow_except(CASES, *QUICK))
def test_each_case_takes_its_kernels_and_they_compile_without_spills(name):
    *case, templates = CASES[name]
    chosen = kernels(*case)
    assert [kernel.template for kernel in chosen] == templates
    for kernel in chosen:
        assert_no_spills(compile_for(kernel, "sm_90"))


@pytest.mark.parametrize("architecture", ["sm_75", slow("sm_120")])
def test_every_kernel_file_compiles_for_old_and_new_cards(architecture):
    chosen = {k.template: k for *case, _ in CASES.values() for k in kernels(*case, count=False)}
    chosen["holes"] = hole_kernels("uint16", "uint8")[-1]
    chosen["stencil"] = stencil_kernel("uniform:size=3", "float32")
    chosen["change"] = stencil.change((9,), whole((9,)), whole((9,)), np.dtype("f8"), True).kernel
    chosen["bins"] = bins.means((5, 6), (12, 2), (2, 2), np.dtype("int16"))[0].kernel
    files = (resources.files("pipeline.backends.cuda") / "kernels").iterdir()
    assert {*chosen, *IN_OWN_TESTS} == {f.name[:-3] for f in files if f.name.endswith(".cu")}
    for kernel in chosen.values():
        assert kernel.name in compile_for(kernel, architecture)


@pytest.mark.parametrize(
    ("step", "dtype", "border"),
    [
        ("correlate:weights=[[0,1,0],[1,0,1],[0,1,0]]", "float64", "fixed"),
        ("uniform:size=3", "float64", None),
        ("uniform:size=5,mode=constant", "float32", None),
        ("gaussian:sigma=1,along=y,mode=wrap", "float64", None),
    ],
)
def test_the_kernels_of_many_sweeps_do_not_spill(step, dtype, border):
    assert " 0 bytes spill stores" in compile_for(stencil_kernel(step, dtype, border), "sm_90")


@pytest.mark.parametrize(
    "types", [("float16", "int16"), ("int64", "int64"), ("float32", "float16")]
)
def test_the_kernels_for_holes_compile(types):
    steps, dtype = parse_steps(["median:size=3", "bilateral:sigma=1,sigma_range=1"]), np.dtype("f4")
    (stage,) = lower(steps, "yx", (9, 9), dtype, None, Nodata(0))
    median, bilateral = (
        Pass(primitive.primitives[0], (9, 9), whole((9, 9))) for primitive in stage.primitives
    )
    skipping, real = dataclasses.replace(bilateral.primitive, skips_nan=True), Types(*[dtype] * 5)
    source, result = {"float16": ("u2", "f4"), "int64": ("i8", "i8")}.get(types[0], ("f4", "f4"))
    own = real._replace(source=np.dtype(source), result=np.dtype(result))
    windows = [general.rank_among_valid(median.primitive, dims_of(median), own).kernel]
    if types[0] == "float32":
        windows.append(general.bilateral(skipping, dims_of(bilateral), real).kernel)
    for kernel in hole_kernels(*types) + windows:
        assert kernel.name in compile_for(kernel, "sm_90")


@pytest.mark.parametrize("name", slow_except(RANKS_WITH_HOLES, "even, colour"))
def test_the_networks_for_holes_compile_without_spills(name):
    shape, axes, dtype, step = RANKS_WITH_HOLES[name]
    source = np.dtype(dtype)
    (stage,) = lower(parse_steps([step]), axes, shape, source, None, Nodata(7))
    (window,) = stage.primitives
    each = Pass(window.primitives[0], shape, whole(shape))
    launch = ranks.plan_among_valid(each, source, window.dtype_after(source, stage.work))
    assert_all_in_registers(launch.kernel)


@pytest.mark.parametrize("side", [slow(9), 13])
def test_a_sparse_footprint_with_holes_takes_no_local_memory(side):
    """The driver would reserve it for every thread that the GPU can hold, which is gigabytes."""
    footprint, shape, dtype = np.zeros((side,) * 3, bool), (30, 30, 30), np.dtype("float32")
    footprint[:: side // 2, :: side // 2, :: side // 2] = True
    (stage,) = lower(parse_steps([{"median": {"footprint": footprint}}]), "zyx", shape, dtype)
    launch = ranks.plan_among_valid(Pass(stage.primitives[0], shape, whole(shape)), dtype, dtype)
    assert (launch is None) == (side > 9)
    if launch:
        assert_all_in_registers(launch.kernel)


def assert_all_in_registers(kernel):
    """The few bytes of stack that may remain hold the kernel's arguments."""
    report = compile_for(kernel, "sm_90")
    assert_no_spills(report)
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", report))) < 128
