"""Kernels are chosen and compiled here with no GPU."""

import dataclasses
import re
from importlib import resources

import numpy as np
import pytest
from kernel_cases import CASES

from pipeline.backends.cuda import general, pixelwise, ranks, stencil
from pipeline.backends.cuda.kernel import OPTIONS, Types
from pipeline.backends.cuda.schedule import schedule
from pipeline.backends.evaluate import Evaluator
from pipeline.backends.passes import Pass, dims_of
from pipeline.core.geometry import shape_of, whole
from pipeline.core.holes import Nodata
from pipeline.steps import lower, parse_steps


class Recorder:
    """A back end that only notes which kernels a GPU would run."""

    def __init__(self, count):
        self.kernels, self.count = [], count

    def arithmetic(self, passes, block, work, dtype, tally):
        shape = block.shape
        for each in schedule(
            passes, shape, block.dtype, work, dtype, aligned=True, count=self.count
        ):
            self.kernels.append(each.launch.kernel)
            shape = each.shape
        return np.empty(shape, dtype)

    def rank(self, each, primitive, block):
        self.kernels.append(
            ranks.plan(primitive, dims_of(each), block.dtype, True, 227 * 1024).kernel
        )
        return np.empty(shape_of(each.box), block.dtype)


def kernels(shape, axes, dtype, steps, count=True):
    (stage,) = lower(parse_steps(steps), axes, shape, np.dtype(dtype))
    recorder = Recorder(count)
    image = np.zeros(shape, dtype)
    Evaluator(recorder, stage.work).result(stage.primitives, image, whole(shape), stage.dtype, None)
    return recorder.kernels


def compile_for(kernel, architecture):
    """The assembler's report."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cu12 or cu13 extra")
    options = [*OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
    _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    return log.decode()


@pytest.mark.parametrize("name", CASES)
def test_each_case_takes_its_kernels_and_they_compile_without_spills(name):
    *case, templates = CASES[name]
    chosen = kernels(*case)
    assert [kernel.template for kernel in chosen] == templates
    for kernel in chosen:
        spills = re.findall(r"(\d+) bytes spill stores", compile_for(kernel, "sm_90"))
        assert spills and set(spills) == {"0"}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
def test_every_kernel_file_compiles_for_old_and_new_cards(architecture):
    chosen = {k.template: k for *case, _ in CASES.values() for k in kernels(*case, count=False)}
    chosen["holes"] = hole_kernels("uint16", "uint8")[-1]
    chosen["stencil"] = stencil_kernel("uniform:size=3", "float32")
    chosen["change"] = stencil.change((9,), whole((9,)), whole((9,)), np.dtype("f8"), True).kernel
    files = (resources.files("pipeline.backends.cuda") / "kernels").iterdir()
    assert set(chosen) == {file.name[:-3] for file in files if file.name.endswith(".cu")}
    for kernel in chosen.values():
        assert kernel.name in compile_for(kernel, architecture)


def stencil_kernel(step, dtype, border=None):
    steps = parse_steps({"iterate": {"steps": step, "n": 9, "border": border}})
    stage = lower(steps, "yx", (99, 100), np.dtype(dtype))[1]
    mask = stencil.Stencil.of(stage.sweeps, stage.work)
    return mask.launch(
        mask.most_sweeps(stage.work), (99, 100), whole((9, 9)), stage.work, True
    ).kernel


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


def hole_kernels(source, result):
    source, result, real = np.dtype(source), np.dtype(result), np.dtype("float32")
    tasks = [("SURVEY", source, np.dtype("uint8")), ("FILL", source, source)]
    tasks += [("RENORMALISE", real, real), ("CENTRE", real, real), ("MARK", source, result)]
    return [pixelwise.holes(task, 9, *types, source, True).kernel for task, *types in tasks]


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
