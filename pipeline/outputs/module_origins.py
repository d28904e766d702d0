"""Where a Python module comes from, and what identifies its code: a version, or its source."""

import ast
import functools
import hashlib
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


def is_installed(path: str) -> bool:
    folders = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")
    return path.startswith(tuple(str(Path(folder, "_"))[:-1] for folder in folders))


def is_users(module: Mapping[str, Any]) -> bool:
    """Return whether a module, given by its globals, is the user's own code.

    Such code can change without a change of version: scripts, notebooks and editable installs.
    """
    name = str(module.get("__name__"))
    package = name.partition(".")[0]
    path = module.get("__file__") or next(iter(module.get("__path__") or ()), None)
    if package == "pipeline":
        return False
    if name == "__main__" or (not is_installed(path) if path else name not in sys.modules):
        return True
    return package not in sys.stdlib_module_names and package not in _distributions()


def is_users_package(name: str) -> bool | None:
    """Like `is_users` for a top-level module, without importing it.

    Return None if it is missing.
    """
    if (module := sys.modules.get(name)) is not None:
        return is_users(vars(module))
    if (spec := importlib.util.find_spec(name)) is None:
        return None
    if spec.origin in ("built-in", "frozen"):
        return False
    folders = spec.submodule_search_locations
    return is_users({"__name__": name, "__file__": spec.origin, "__path__": folders})


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Return the versions of the distributions that provide these top-level modules."""
    names = {name for package in packages for name in _distributions().get(package, ())}
    return {name: _installed(name)[0] for name in sorted(names)}


def with_requirements(distributions: Iterable[str]) -> dict[str, str]:
    """Return the versions of these distributions, and of all that they depend on."""
    found, waiting = dict[str, str](), list(distributions)
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name], required = _installed(name)
            waiting += required
    return dict(sorted(found.items()))


@functools.cache
def _installed(name: str) -> tuple[str, tuple[str, ...]]:
    """Return a distribution's version and requirements."""
    if (found := next(iter(metadata.distributions(name=name)), None)) is None:
        return "absent", ()
    version = found.version
    # An install from a folder or git can change while its version stays the same.
    if found.read_text("direct_url.json"):
        files = (found.read_text("RECORD") or "").encode()
        version += f" ({hashlib.sha256(files).hexdigest()[:8]})"
    needed = (each for each in found.requires or () if "extra" not in each.partition(";")[2])
    return version, tuple(re.split(r"[^\w.-]", each)[0] for each in needed)


def source_behind(path: str, names: Iterable[str]) -> bytes:
    """Return the statements of a module's file that `names` depend on, without comments.

    For a compiled module, return the whole file.
    """
    content = Path(path).read_bytes()
    if not path.endswith(".py"):
        return content
    statements, wanted = ast.parse(content).body, set(names)
    while True:
        kept = [statement for statement in statements if wanted & _bound(statement)]
        nodes = (node for statement in kept for node in ast.walk(statement))
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        if used <= wanted:
            return "\n".join(map(ast.unparse, kept)).encode()
        wanted |= used


def _bound(node: ast.AST) -> set[str]:
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(getattr(node, "ctx", None), ast.Store):  # also `table["gain"] = 2`
        return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return set().union(*map(_bound, ast.iter_child_nodes(node)))
