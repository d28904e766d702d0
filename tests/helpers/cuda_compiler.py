"""Choose CUDA kernels and compile them with NVRTC, neither of which needs a GPU."""

import re

import numpy as np
import pytest

from pipeline.backends.cuda import pixelwise, ranks, stencil
from pipeline.backends.cuda.kernel import OPTIONS
from pipeline.backends.cuda.schedule import is_one_launch, schedule
from pipeline.backends.evaluate import Evaluator
from pipeline.core.geometry import shape_of, whole
from pipeline.steps import lower, parse_steps

SHARED_BYTES = 227 * 1024  # an H100's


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

    fuses = staticmethod(is_one_launch)

    def rank(self, passes, block):
        launch, taken = ranks.plan(passes, block.dtype, True, SHARED_BYTES)
        self.kernels.append(launch.kernel)
        return np.empty(shape_of(passes[taken - 1].box), block.dtype), taken

    def non_flat(self, each, block):
        self.kernels.append(ranks.plan_non_flat(each, block.dtype, SHARED_BYTES).kernel)
        return np.empty(shape_of(each.box), block.dtype)

    def majority(self, each, block, valid):
        self.kernels.append(ranks.plan_majority(each, block.dtype, False, SHARED_BYTES).kernel)
        return np.empty(shape_of(each.box), block.dtype)


def kernels(shape, axes, dtype, steps, count=True):
    """Return the kernels that a GPU would run for these steps on such an image."""
    (stage,) = lower(parse_steps(steps), axes, shape, np.dtype(dtype))
    recorder = Recorder(count)
    image = np.zeros(shape, dtype)
    Evaluator(recorder, stage.work).result(stage.primitives, image, whole(shape), stage.dtype, None)
    return recorder.kernels


def stencil_kernel(step, dtype, border=None):
    """Return the kernel that runs as many sweeps of the step at once as it can."""
    steps = parse_steps({"iterate": {"steps": step, "n": 9, "border": border}})
    stage = lower(steps, "yx", (99, 100), np.dtype(dtype))[1]
    mask = stencil.Stencil.of(stage.sweeps, stage.work)
    return mask.launch(
        mask.most_sweeps(stage.work), (99, 100), whole((9, 9)), stage.work, True
    ).kernel


def hole_kernels(source, result):
    """Return the kernel of each task on holes, for these source and result dtypes."""
    source, result, real = np.dtype(source), np.dtype(result), np.dtype("float32")
    tasks = [("SURVEY", source, np.dtype("uint8")), ("FILL", source, source)]
    tasks += [("RENORMALISE", real, real), ("CENTRE", real, real), ("MARK", source, result)]
    return [pixelwise.holes(task, 9, *types, source, True).kernel for task, *types in tasks]


def compile_for(kernel, architecture):
    """Compile the kernel, and return the assembler's report."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cu12 or cu13 extra")
    # CuPy adds the first two of these options.
    options = [
        *OPTIONS,
        "-ftz=true",
        "-default-device",
        f"-arch={architecture}",
        "--ptxas-options=-v",
    ]
    _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    return log.decode()


def assert_no_spills(report):
    assert set(re.findall(r"(\d+) bytes spill stores", report)) == {"0"}
