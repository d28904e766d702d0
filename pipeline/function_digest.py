"""A digest of a function that changes when its result may.

Pickle knows a module's functions by name, which stays when they are edited. Here the user's own
count by their code and by all that it refers to, wherever in a file or a notebook they stand. Those
of installed packages count by name.
"""

import hashlib
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

_MACHINERY = {"__dict__", "__doc__", "__firstlineno__", "__slotnames__", "__weakref__", "_abc_impl"}


def digest(function: object) -> str | None:
    """None if it refers to something that cannot be pickled."""
    import cloudpickle

    numbers: dict[int, int] = {}  # of what has been met, since a function may refer to itself

    def reduced(pickler: Any, value: Any) -> Any:
        if id(value) in numbers:
            return int, (numbers[id(value)],)
        if (parts := _parts(value)) is None:
            return cloudpickle.Pickler.reducer_override(pickler, value)
        numbers[id(value)] = len(numbers)
        return tuple, (parts,)

    found = hashlib.sha256()
    pickler = type("Digester", (cloudpickle.Pickler,), {"reducer_override": reduced})
    try:
        pickler(types.SimpleNamespace(write=found.update)).dump([function])
    except Exception:
        return None
    return found.hexdigest()[:16]


def _parts(value: Any) -> list[Any] | None:
    """What stands for `value`. None if its pickle does."""
    if isinstance(value, types.CodeType):
        constants = [sorted(map(repr, c)) if type(c) is frozenset else c for c in value.co_consts]
        return [value.co_code, constants, value.co_names]
    if isinstance(value, types.FunctionType) and _is_users(value.__globals__):
        names = sorted(set(_names(value.__code__)))
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [*_named(value.__globals__, names), *cells]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_opened(used, names)]
    if isinstance(value, type) and _is_users(vars(sys.modules.get(value.__module__, sys))):
        return [
            value.__bases__,
            *(item for item in vars(value).items() if item[0] not in _MACHINERY),
        ]
    inner = getattr(value, "__wrapped__", None) if callable(value) else None
    if isinstance(inner, types.FunctionType) and _is_users(inner.__globals__):
        return [inner, getattr(value, "__closure__", None)]  # under a library's decorator
    return None


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _named(space: dict[str, Any], names: list[str]) -> list[Any]:
    return [space[name] for name in names if name in space]


def _opened(values: list[Any], names: list[str]) -> Iterator[Any]:
    """With each of the user's modules replaced by what the code may take from it."""
    seen = set()
    while values:
        value = values.pop()
        if not (isinstance(value, types.ModuleType) and _is_users(vars(value))):
            yield value
        elif value not in seen:
            seen.add(value)
            values += _named(vars(value), names)


def _is_users(module: dict[str, Any]) -> bool:
    name, file = str(module.get("__name__")), module.get("__file__")
    if file is None:
        return name == "__main__" or name not in sys.modules
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return name.partition(".")[0] != __package__ and not file.startswith(installed)
