"""Fails when tifffile changes how it reports damage."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile

from pipeline.internals.tifffile_log import captured_messages


@pytest.fixture
def count_pages(tmp_path):
    """Counts the pages of a file of four, whose second half is missing."""
    with tifffile.TiffWriter(path := tmp_path / "cut.tif") as writer:
        for _ in range(4):
            writer.write(np.ones((64, 64), "uint8"), metadata=None)
    os.truncate(path, path.stat().st_size // 2 - 100)

    def count():
        with tifffile.TiffFile(path) as tiff:
            return len(tiff.pages)

    return count


def test_damage_is_heard_even_when_logging_is_off(count_pages):
    logging.disable(logging.CRITICAL)
    try:
        with captured_messages() as messages:
            assert count_pages() == 2
    finally:
        logging.disable(logging.NOTSET)
    assert any("invalid page offset" in message for message in messages)


def test_other_threads_and_later_calls_log_as_usual(count_pages, caplog):
    with captured_messages() as messages, ThreadPoolExecutor() as pool:
        pool.submit(count_pages).result()
    count_pages()
    assert not messages and caplog.text.count("invalid page offset") == 2


def test_a_capture_goes_on_after_a_nested_one(count_pages):
    with captured_messages() as outer:
        with captured_messages() as inner:
            pass
        count_pages()
    assert outer and not inner
