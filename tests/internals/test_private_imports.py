"""Only pipeline.internals may import a private module or name of another library."""

import ast
from pathlib import Path

import pytest

import pipeline

PACKAGE = Path(pipeline.__file__).parent


def imported_names(source):
    """The dotted name of each absolute import, including those by `import_module("name")`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=0):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield name


def private_imports(source):
    return [
        name
        for name in imported_names(source)
        if name.partition(".")[0] != "pipeline"
        and any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
    ]


def test_private_imports_stay_in_the_internals_package():
    found = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "internals")
        for name in private_imports(path.read_text())
    ]
    assert not found


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("import dask._task_spec", True),
        ("from dask._task_spec import Task", True),
        ("def late():\n    from distributed.client import _get_global_client as get", True),
        ("importlib.import_module('numpy._core')", True),
        ("from __future__ import annotations", False),
        ("from dask import __version__, config as _config", False),
        ("from pipeline._version import __version__", False),
    ],
)
def test_the_check_tells_private_imports_from_public_ones(source, is_private):
    assert bool(private_imports(source)) == is_private
