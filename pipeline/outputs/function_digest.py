"""A digest of a Python function that changes whenever its result may change.

Pickle refers to a module's functions by name, and a name stays the same when the code is edited.
Here the user's own functions are hashed by their code and by everything that it refers to or
imports, and installed packages by their versions. A function that depends on anything else, such as
a file or `eval`, has no digest.
"""

import contextlib
import dis
import functools
import hashlib
import importlib
import importlib.util
import json
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pipeline.outputs import module_origins
from pipeline.outputs.module_origins import is_users
from pipeline.util.file_digests import sha256_of
from pipeline.util.values import expanded

FORMAT_1_LENGTH = 16  # record format 1 stored only this many characters of a digest

_CLASS_INTERNALS = {
    "__dict__",
    "__doc__",
    "__firstlineno__",
    "__slotnames__",
    "__weakref__",
    "_abc_impl",
}
# The parts of the standard library that read nothing from outside the program.
_SELF_CONTAINED = """
    __future__ abc array bisect builtins cmath collections colorsys concurrent contextlib copy
    copyreg dataclasses decimal enum fractions functools gc heapq itertools json logging math
    numbers operator queue re reprlib statistics string struct thread threading time types typing
    warnings weakref
""".split()
_FETCHING_PACKAGES = (
    "aiohttp boto3 fsspec h5py httpx numexpr pooch requests s3fs sqlalchemy urllib3"
)
_FETCHING_CALLS = re.compile(
    r"([a-z]\w*_)?(im|vol|mim|url)?(open|read|load)(_\w+|txt|mat|lines?|[A-Z]\w*)?"
    r"|from_?(file|pretrained|regex|zarr|npy_stack)|genfromtxt|memmap|\w*(File|Reader|Capture)"
)
_DYNAMIC_BUILTINS = {"__builtins__", "__import__", "eval", "exec", "globals", "input"}
_DYNAMIC_ATTRIBUTES = {"__builtins__", "__globals__", "f_globals"}
_LOOKUPS = {
    "__dict__",
    "__getattribute__",
    "attrgetter",
    "getattr",
    "hasattr",
    "methodcaller",
    "vars",
}
_DATA_FILE = re.compile(
    r"\.(bin|ckpt|csv|dat|h5|hdf5|jpe?g|json|keras|mat|nc|np[yz]|onnx|pkl|png|pth?|safetensors"
    r"|tiff?|toml|tsv|txt|xml|ya?ml|zarr)$"
)
_SETTINGS = ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt"
_LONGEST_PATH = 4096


class Identity(NamedTuple):
    digest: str | None
    packages: dict[str, str]  # the versions of the installed packages that it uses
    why_unknown: str | None = None  # completes "the function ...", if there is no digest


class _UnknownError(Exception):
    """The function's result may depend on something that no digest covers."""


class Identified:
    """A function that carries its identity, since a worker's copy of it could give another."""

    def __init__(self, function: Callable[..., Any], *, may_load: bool = False) -> None:
        self.function, self.identity = function, identify(function, may_load=may_load)
        for name in ("__name__", "__qualname__"):
            if hasattr(function, name):
                setattr(self, name, getattr(function, name))
        self.__wrapped__ = function  # which gives it the function's signature

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def identify(function: object, *, may_load: bool = False) -> Identity:
    """A function that `may_load` can read the files that it names, which are then hashed too."""
    if isinstance(function, Identified):
        return function.identity
    try:
        return _Digester(may_load).identity(function)
    except _UnknownError as error:
        return Identity(None, {}, str(error))
    except Exception:
        return Identity(None, {}, "refers to something that cannot be pickled")


def named_files(function: object) -> tuple[tuple[str, str], ...]:
    """The files that a function which may load some names, each with its digest."""
    digester = _Digester(may_load=True)
    with contextlib.suppress(Exception):  # Those that were found until then still count.
        digester.identity(function)
    return tuple(digester.files.items())


class _Digester:
    """Pickles a function into a hash, and collects on the way what a pickle would leave out."""

    def __init__(self, may_load: bool) -> None:
        self._hash, self._may_load = hashlib.sha256(), may_load
        self._loads: list[str] = []  # the calls that may read a file
        self.files: dict[str, str] = {}  # the digests of those that it names
        self._numbers: dict[int, int] = {}  # objects seen so far, since references can be cyclic
        self._details: list[Any] = []  # hashed into the second half of the digest
        self._names = {"__getattr__"}  # every name that the user's code may look up
        self._modules: dict[str, types.ModuleType] = {}  # the user's modules that were reached
        self._defined: dict[str, set[str]] = {}  # the names pickled by reference, by module
        self._packages: set[str] = set()

    def identity(self, function: object) -> Identity:
        import cloudpickle

        def reduced(pickler: Any, value: Any) -> Any:
            return self._reduced(value) or cloudpickle.Pickler.reducer_override(pickler, value)

        hooks = {"reducer_override": reduced, "persistent_id": staticmethod(self._inspect)}
        sink = types.SimpleNamespace(write=self._hash.update)
        pickler = type("Digester", (cloudpickle.Pickler,), hooks)(sink)
        pickler.dump([function])
        first = self._hash.hexdigest()[:FORMAT_1_LENGTH]

        # One function may pass a module to another, so any name may be looked up in any module.
        taken: set[tuple[str, str]] = set()
        while (more := sorted(self._attributes() - taken)) or self._details:
            taken.update(more)
            details, self._details = self._details, []
            pickler.dump([details, [vars(self._modules[home])[name] for home, name in more]])
        if self._loads and not self.files:
            raise _UnknownError(
                f"uses {self._loads[0]}, which may read something outside the program"
            )
        if self._modules and (lookups := self._names & _LOOKUPS):
            raise _UnknownError(f"uses {min(lookups)}, which may reach all of {min(self._modules)}")

        # Workers import a module from its file, which may be newer than what is in memory here.
        for home in sorted({*self._modules, *self._defined} - {"__main__"}):
            if path := getattr(sys.modules.get(home), "__file__", None):
                names = self._names | self._defined.get(home, set())
                self._hash.update(module_origins.source_behind(path, names))
        packages = module_origins.versions(self._packages - {"cloudpickle"})
        self._hash.update(json.dumps(module_origins.with_requirements(packages)).encode())
        return Identity(first + self._hash.hexdigest()[:16], packages)

    def _attributes(self) -> set[tuple[str, str]]:
        modules = self._modules.items()
        return {(home, name) for home, each in modules for name in self._names & vars(each).keys()}

    def _inspect(self, value: Any) -> Any:
        """Inspect each object that is pickled. Return a stand-in for it, or None to keep it."""
        if self._may_load and isinstance(value, str | os.PathLike) and (found := _contents(value)):
            self.files[name := str(expanded(value))] = found
            if name.lower().endswith(_SETTINGS):
                raise _UnknownError(f"loads {name}, which may name further files")
            return found
        if isinstance(value, str):
            _check_text(value)
        elif isinstance(value, os.PathLike):
            raise _UnknownError(f"refers to the path {os.fspath(value)}")
        elif isinstance(value, set | frozenset) and len(value) > 1:
            if all(type(each) is str for each in value):  # set order differs between processes
                return sorted(value)
            if all(type(each) is tuple for each in value):
                return sorted(value, key=repr)
        elif isinstance(value, types.ModuleType):
            self._note_module(value)
        elif callable(value):
            self._note_callable(value)
        return None

    def _note_module(self, module: types.ModuleType) -> None:
        if is_users(vars(module)):
            self._modules[module.__name__] = module
        else:
            self._note_library(module.__name__)

    def _note_library(self, name: str) -> None:
        package = name.partition(".")[0]
        is_standard = package in sys.stdlib_module_names
        if (
            (is_standard and package.removeprefix("_") not in _SELF_CONTAINED)
            or package in _FETCHING_PACKAGES.split()
            or name.startswith("pipeline.storage")
        ):
            raise _UnknownError(f"uses {name}, which may depend on things outside the program")
        self._packages.add(package)

    def _note_callable(self, value: Any) -> None:
        home, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
        if not (isinstance(home, str) and (module := sys.modules.get(home))):
            return
        if is_users(vars(module)):
            if "<" not in name:  # a lambda or a nested function is sent to the workers as code
                self._defined.setdefault(home, set()).add(name.partition(".")[0])
            return
        self._check_name(name, is_dynamic=home == "builtins" and name in _DYNAMIC_BUILTINS)
        if home == "operator" and name in _LOOKUPS:
            self._names.add(name)
        self._note_library(home)

    def _check_name(self, name: str, *, is_dynamic: bool) -> None:
        loads = bool(_FETCHING_CALLS.fullmatch(name))
        if is_dynamic or (loads and not self._may_load):
            raise _UnknownError(f"uses {name}, which may read something outside the program")
        self._loads += [name] * loads

    def _reduced(self, value: Any) -> Any:
        if id(value) in self._numbers:
            return int, (self._numbers[id(value)],)
        if (parts := self._parts(value)) is None:
            return None
        self._numbers[id(value)] = len(self._numbers)
        return tuple, (parts,)

    def _parts(self, value: Any) -> list[Any] | None:
        """Return the parts to hash in place of `value`, or None if its usual pickle will do."""
        if isinstance(value, types.CodeType):
            self._details.append(_signature(value))
            constants = [
                sorted(map(repr, c)) if type(c) is frozenset else c for c in value.co_consts
            ]
            return [value.co_code, constants, value.co_names]
        if isinstance(value, types.FunctionType) and is_users(value.__globals__):
            return self._function_parts(value)
        if isinstance(value, types.ModuleType) and is_users(vars(value)):
            return [value.__name__]
        if isinstance(value, type) and is_users(vars(sys.modules.get(value.__module__, sys))):
            return [
                value.__bases__,
                *(item for item in vars(value).items() if item[0] not in _CLASS_INTERNALS),
            ]
        inner = getattr(value, "__wrapped__", None) if callable(value) else None
        if isinstance(inner, types.FunctionType) and is_users(inner.__globals__):
            self._details.append(_decorator_settings(value))
            return [inner, getattr(value, "__closure__", None)]
        return None

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        code, space = function.__code__, function.__globals__
        names = sorted({name for each in _nested(code) for name in each.co_names})
        self._names.update(names)
        self._details.append(vars(function))
        used = [*_named(space, names), *(c.cell_contents for c in function.__closure__ or ())]
        for each in _nested(code):
            used += self._imports(each, space)
            for name, is_dynamic in _names_used(each, space):
                self._check_name(name, is_dynamic=is_dynamic)
        return [
            code,
            function.__defaults__,
            function.__kwdefaults__,
            *self._expand_modules(used, names),
        ]

    def _imports(self, code: types.CodeType, space: dict[str, Any]) -> Iterator[types.ModuleType]:
        """Yield the user's modules that `code` imports. Installed ones are noted, not imported."""
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            name = "." * level.argval + step.argval
            try:
                name = importlib.util.resolve_name(name, space.get("__package__"))
                package = name.partition(".")[0]
                if module_origins.is_users_package(package) is not False:
                    __import__(name, fromlist=members.argval or ())
                    yield from (sys.modules[package], sys.modules[name])
                    continue
            except Exception:
                raise _UnknownError(f"imports {name}, which cannot be imported here") from None
            self._note_library(name)

    def _expand_modules(self, values: list[Any], names: list[str]) -> Iterator[Any]:
        """Yield `values`, with each of the user's modules replaced by its attributes in `names`."""
        seen = set()
        while values:
            value = values.pop()
            if not (isinstance(value, types.ModuleType) and is_users(vars(value))):
                yield value
            elif value not in seen:
                seen.add(value)
                self._note_module(value)
                values += _named(vars(value), names)


def _names_used(code: types.CodeType, space: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Yield the built-ins and attributes that the code uses, and whether each is like `eval`."""
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval not in space:
            yield step.argval, step.argval in _DYNAMIC_BUILTINS
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            yield step.argval, step.argval in _DYNAMIC_ATTRIBUTES


def _contents(name: str | os.PathLike[str]) -> str | None:
    """Return a digest of the file with this name, such as a model's weights, if there is one."""
    is_like_a_path = not isinstance(name, str) or (len(name) < _LONGEST_PATH and "." in name)
    if not (is_like_a_path and os.path.isfile(path := expanded(name))):  # noqa: PTH113
        return None
    if module_origins.is_installed(str(path)):
        return None
    return sha256_of(str(path))


def _check_text(text: str) -> None:
    """Raise `_UnknownError` for a string that is a path or a URL, which any library may open."""
    if re.match(r"[\w:+]+://", text):
        raise _UnknownError("refers to a URL")
    is_like_a_path = len(text) < _LONGEST_PATH and re.search(r"[./\\]\w|\w/", text)
    path = os.path.expanduser(text) if is_like_a_path else ""  # noqa: PTH111
    if os.path.exists(path) and not module_origins.is_installed(path):  # noqa: PTH110
        raise _UnknownError(f"refers to the path {text}")
    if found := _DATA_FILE.search(text):  # the function may assemble the rest of the path
        raise _UnknownError(f"refers to a {found[0]} file")


def _signature(code: types.CodeType) -> str:
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return repr([counts, code.co_varnames[: counts[0] + counts[2]], code.co_exceptiontable])


def _decorator_settings(wrapper: Any) -> Any:
    """Return the state of a decorator's wrapper that can affect the result.

    A library's wrapper also holds caches, so only its plain, public values are taken.
    """
    kind, state = type(wrapper), getattr(wrapper, "__dict__", {})
    if isinstance(wrapper, types.MethodType):
        return wrapper.__func__, wrapper.__self__
    if isinstance(wrapper, functools.partial):
        return wrapper.func, wrapper.args, wrapper.keywords
    if is_users(vars(sys.modules.get(kind.__module__, sys))):
        return kind, state
    settings = {}
    for name, value in sorted(state.items()):
        if hasattr(value, "__array__"):
            settings[name] = value
        try:
            if value and not name.startswith("_") and name != "doc":
                settings[name] = json.dumps(value, sort_keys=True)
        except (TypeError, ValueError):
            continue
    return settings, None if kind is types.FunctionType else kind


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _named(space: dict[str, Any], names: list[str]) -> list[Any]:
    return [space[name] for name in names if name in space]
