"""The kernels of the ridge filters and the local thresholds compile with no GPU."""

import numpy as np
import pytest
from cuda_compiler import compile_for
from marks import slow

from pipeline.backends.cuda import local_thresholds, ridges

U8, U16, F16, F32, F64 = map(np.dtype, ("u1", "u2", "f2", "f4", "f8"))
USUAL = [
    ridges.depth_kernel(U16, F32),
    ridges.plane_kernel("frangi", 3, F32, F32, F32),
    local_thresholds.sums_kernel(U16, False, False, False),
    local_thresholds.sums_kernel(F64, True, False, True),
    local_thresholds.plane_kernel(U16, U8, False, False, True),
]
OTHERS = [
    ridges.plane_kernel("sato", 2, F16, F32, F32),
    ridges.plane_kernel("norm", 3, F64, F64, F32),
    ridges.plane_kernel("frangi", 3, F64, F64, F64),
    local_thresholds.sums_kernel(F64, True, True, False),
    local_thresholds.plane_kernel(F32, F32, True, True, False),
]


@pytest.mark.parametrize("architecture", ["sm_75", slow("sm_120")])
@pytest.mark.parametrize("kernel", [*USUAL, *map(slow, OTHERS)], ids=lambda kernel: kernel.name)
def test_each_kernel_compiles_for_old_and_new_cards(kernel, architecture):
    assert kernel.name in compile_for(kernel, architecture)
