"""An interrupt stops a job even if it arrives where Python cannot raise it."""

import signal
import sys

import generate
import pytest
from reference import assert_same_bits

import pipeline as pl

VALUES = generate.image((40, 40), "uint16")
HOW = {"device": "cpu", "tile": 10}


def in_a_finaliser(action):
    """Return a progress function that runs the action in a finaliser, a quarter of the way in."""

    class Finalised:
        def __del__(self):
            action()

    held = [Finalised()]
    return lambda done, total: held.clear() if 4 * done >= total else None


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def image(tmp_path, interruptible):
    return pl.open(generate.store(tmp_path / "in.zarr", VALUES, chunks=(10, 10))).gaussian(1)


def test_a_saved_job_stops_and_can_be_resumed(image, out):
    with pytest.raises(KeyboardInterrupt):
        image.save(out, progress=in_a_finaliser(interrupt), **HOW)
    assert not out.exists()
    assert 0 < image.save(out, resume=True, **HOW).resumed < 1
    assert_same_bits(generate.load(out), image.compute(**HOW))


def test_a_computed_job_stops(image):
    with pytest.raises(KeyboardInterrupt):
        image.compute(progress=in_a_finaliser(interrupt), **HOW)


def test_other_errors_of_finalisers_go_where_they_did(image, monkeypatch):
    heard = []
    monkeypatch.setattr(sys, "unraisablehook", lambda each: heard.append(each.exc_type))
    before = sys.unraisablehook
    image.compute(progress=in_a_finaliser(lambda: 1 / 0), **HOW)
    assert heard == [ZeroDivisionError] and sys.unraisablehook is before
