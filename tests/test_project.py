"""Rules about the code itself."""

import pytest
from conftest import ROOT


def test_imports_go_one_way(monkeypatch):
    linter = pytest.importorskip("importlinter.cli")
    monkeypatch.chdir(ROOT)
    assert linter.lint_imports(no_cache=True) == 0


def test_every_error_survives_the_trip_from_a_worker():
    from distributed.core import clean_exception, error_message

    from pipeline import errors

    kinds = [k for k in vars(errors).values() if isinstance(k, type) and issubclass(k, Exception)]
    assert len(kinds) > 5
    for kind in kinds:
        arrived = clean_exception(**error_message(kind("why")))[1]
        assert (type(arrived), str(arrived)) == (kind, "why")
