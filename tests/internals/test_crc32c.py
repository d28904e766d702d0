"""Fails when google-crc32c no longer links to a C library that has `crc32c_value`."""

import numpy as np
import pytest
from numcodecs import CRC32C

from pipeline.internals.crc32c import crc32c


def test_the_check_value_of_the_standard():
    assert crc32c(b"123456789") == 0xE3069283


@pytest.mark.parametrize("size", [1, 2**20 - 1, 2**20, 3 * 2**20 + 5])
@pytest.mark.parametrize("kind", [bytes, memoryview, np.asarray])
def test_any_buffer_has_the_checksum_that_zarr_expects(size, kind):
    data = np.random.default_rng(size).integers(0, 256, size + 3, dtype="uint8")[3:]
    assert crc32c(kind(data)).to_bytes(4, "little") == bytes(CRC32C().encode(data)[-4:])
