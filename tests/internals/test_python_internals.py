"""Each test fails when Python changes a private interface that pipeline.internals uses."""

import os

from processes import python

from pipeline.internals import environment

SPAWNS = """
import multiprocessing
from pipeline.internals.spawning import is_importing_main

def report(where):
    print(where, is_importing_main(), flush=True)

report(__name__)
if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=report, args=["target"])
    child.start()
    child.join()
"""

WARNS = """
import logging, warnings
from pipeline.internals.warning_format import rewrite_warnings

with warnings.catch_warnings():
    rewrite_warnings(str.upper)
warnings.warn("printed")
logging.basicConfig()
logging.captureWarnings(True)
warnings.warn("logged")
"""


def test_only_a_child_that_imports_the_script_is_importing_main(tmp_path):
    (script := tmp_path / "script.py").write_text(SPAWNS)
    lines = python(script).stdout.splitlines()
    assert lines == ["__main__ False", "__mp_main__ True", "target False"]


def test_printed_and_logged_warnings_are_rewritten():
    shown = python("-c", WARNS).stderr
    assert "USERWARNING: PRINTED" in shown and "USERWARNING: LOGGED" in shown
    assert "printed" not in shown and "logged" not in shown


def test_a_snapshot_follows_the_environment(monkeypatch):
    before = environment.snapshot()
    assert environment.snapshot() == before
    monkeypatch.setenv("A_NEW_VARIABLE", "é")
    after = environment.snapshot()
    assert after != before
    assert {os.fsdecode(name): os.fsdecode(value) for name, value in after.items()} == os.environ


def test_a_snapshot_does_not_go_through_the_slow_public_interface(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(type(os.environ), "__getitem__", None)
        assert environment.snapshot()
