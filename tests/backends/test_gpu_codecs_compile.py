"""The codecs' kernels are compiled here with no GPU."""

from types import SimpleNamespace

import pytest
from cuda_compiler import assert_no_spills, compile_for
from marks import slow

from pipeline.backends.cuda import codecs


@pytest.mark.parametrize("architecture", ["sm_75", slow("sm_90"), slow("sm_120")])
@pytest.mark.parametrize("file", ["rows.cu", "blosc.cu", "frames.cu", "lz4.cu"])
def test_they_compile_without_spills(file, architecture):
    report = compile_for(SimpleNamespace(source=codecs.source(file)), architecture)
    assert_no_spills(report)
