"""Rules about the code itself."""

import ast
import pickle
import subprocess
import sys
from collections import Counter

import pytest
from paths import ROOT

TESTS = ROOT / "tests"


def test_imports_go_one_way():
    pytest.importorskip("importlinter")
    # The linter gets a process of its own, because it turns all loggers off.
    script = "from importlinter import cli; raise SystemExit(cli.lint_imports(no_cache=True))"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_every_error_survives_the_trip_from_a_worker():
    from distributed.core import error_message

    from pipeline import errors

    kinds = [k for k in vars(errors).values() if isinstance(k, type) and issubclass(k, Exception)]
    assert len(kinds) > 5
    for kind in kinds:
        arrived = pickle.loads(error_message(kind("why"))["exception"].data)
        assert (type(arrived), str(arrived)) == (kind, "why")


def imported_by(path):
    """Yield each part of every dotted name that the file imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in [getattr(node, "module", None) or "", *(each.name for each in node.names)]:
                yield from name.split(".")


def test_no_test_module_imports_another():
    """Code that tests share belongs in tests/helpers, and shared fixtures in conftest.py."""
    private = {"conftest", *(path.stem for path in TESTS.rglob("test_*.py"))}
    found = {str(path): private & set(imported_by(path)) for path in TESTS.rglob("*.py")}
    assert {path: names for path, names in found.items() if names} == {}


def test_the_modules_under_tests_have_names_of_their_own():
    """They are in no package, so a second module of one name would hide the first."""
    names = Counter(path.stem for path in TESTS.rglob("*.py"))
    assert [name for name, count in names.items() if count > 1] == []
    assert not names.keys() & sys.stdlib_module_names
