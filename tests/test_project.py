"""Rules about the code itself."""

import pytest
from conftest import ROOT


def test_imports_go_one_way(monkeypatch):
    linter = pytest.importorskip("importlinter.cli")
    monkeypatch.chdir(ROOT)
    assert linter.lint_imports(no_cache=True) == 0
