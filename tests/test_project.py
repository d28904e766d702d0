"""Rules about the code itself."""

import pickle
import subprocess
import sys

import pytest
from paths import ROOT


def test_imports_go_one_way():
    pytest.importorskip("importlinter")
    script = "from importlinter import cli; raise SystemExit(cli.lint_imports(no_cache=True))"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)  # it turns all loggers off


def test_every_error_survives_the_trip_from_a_worker():
    from distributed.core import error_message

    from pipeline import errors

    kinds = [k for k in vars(errors).values() if isinstance(k, type) and issubclass(k, Exception)]
    assert len(kinds) > 5
    for kind in kinds:
        arrived = pickle.loads(error_message(kind("why"))["exception"].data)
        assert (type(arrived), str(arrived)) == (kind, "why")
