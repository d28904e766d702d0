"""The CUDA kernels for objects compile, with no GPU."""

import numpy as np
import pytest
from cuda_compiler import assert_no_spills, compile_for
from marks import slow

from pipeline.backends.cuda import objects


@pytest.mark.parametrize("architecture", ["sm_90", slow("sm_75")])
def test_every_kernel_compiles_without_spills(architecture):
    kernels = [objects.kernel(task) for task in objects.TEMPLATES]
    kernels.append(objects.kernel("values", np.dtype("int8"), np.dtype("float16")))
    for kernel in kernels:
        assert_no_spills(compile_for(kernel, architecture))
