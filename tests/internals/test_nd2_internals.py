"""The table of contents that is taken from nd2's private reader."""

import numpy as np
import pytest
from microscope_files import nd2_file

from pipeline.internals.nd2_chunks import chunk_offsets


def test_each_offset_leads_to_the_chunk_of_that_name(tmp_path):
    nd2 = pytest.importorskip("nd2")
    path = nd2_file(tmp_path / "a.nd2", np.ones((3, 4, 4, 1), "uint8"), "t", without=[1])
    with nd2.ND2File(path) as opened:
        offsets = chunk_offsets(opened)
    assert b"ImageDataSeq|2!" in offsets and b"ImageDataSeq|1!" not in offsets
    assert all(path.read_bytes().startswith(name, at + 16) for name, at in offsets.items())
