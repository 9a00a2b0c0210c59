"""Hashes values and the code behind them, so that a run can tell when something it depends on has changed."""

import functools
import importlib.util
import os
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64

from covey.core import bytecode
from covey.core.part import Record
from covey.core.tree import dense_parts, raw_bytes

WHOLE_BYTES = 2**31
"""An array or a set of files is read whole up to this size."""

_PLAIN = (type(None), bool, int, float, complex, bytes, range, slice, type(...), np.generic, torch.dtype, Enum)
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("purelib", "platlib")})
_MAX_DEPTH = 60


class Files(NamedTuple):
    """Tells `Digest`, from an object's `_facts`, that the object reads these files."""

    paths: list[str]


class Lazy(NamedTuple):
    """Tells `Digest`, from an object's `_facts`, of a user's data source whose attributes may name files."""

    source: Any


class Digest:
    """Hashes a value, following the user's code to the functions, classes and values that it refers to.

    Of an installed library only the code that is named counts. Covey's own objects add what their `_facts` returns.
    A value that the code itself changes, such as a counter or a cache, is left out.
    """

    def __init__(self, value: Any) -> None:
        self.files: list[str] = []
        """The files that the value refers to, for the caller to hash. Their names do not count, so they may move."""
        self.is_lazy = False
        """Whether the value has a lazy source, which may read more than its attributes show."""
        self._hash, self._seen = xxh3_64(), dict[int, tuple[int, Any]]()
        self._add(value, 0, False)
        self._seen.clear()

    def __str__(self) -> str:
        return self._hash.hexdigest()

    def _note(self, fact: object) -> None:
        self._hash.update(f"{fact!a};".encode())

    def _add(self, value: Any, depth: int, names_files: bool) -> None:
        if isinstance(value, str | PurePath):
            is_path = names_files and (isinstance(value, PurePath) or os.sep in value or "." in value[-9:])
            if not (is_path and os.path.exists(value)):  # noqa: PTH110 (which is False for text that is no path)
                self._note(str(value))
            elif os.path.isfile(value):  # noqa: PTH113
                self.files.append(str(value))
        elif isinstance(value, _PLAIN):
            self._note(value)
        elif isinstance(value, Files):
            self.files += value.paths
        elif isinstance(value, Lazy):
            self.is_lazy = True
            for part in self._once(value.source, functools.partial(_of_source, value.source)):
                self._add(part, depth + 1, True)
        elif depth < _MAX_DEPTH:
            for part in self._once(value, functools.partial(self._parts, value)):
                self._add(part, depth + 1, names_files and not isinstance(value, FunctionType | type))

    def _once(self, value: Any, parts: "functools.partial[Iterator[Any]]") -> Iterator[Any]:
        """Yields an object's parts, or its index if seen before. Equal tuples may be one object, so all are walked."""
        if id(value) in self._seen:
            yield self._seen[id(value)][0]
            return
        if not isinstance(value, tuple | frozenset):
            self._seen[id(value)] = len(self._seen), value
        yield from parts()

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Tensor | np.ndarray):
            yield from self._of_array(value)
        elif isinstance(value, dict):
            yield len(value)
            yield from (item for pair in list(value.items()) for item in pair)
        elif isinstance(value, list | tuple):
            yield len(value)
            yield from value
        elif isinstance(value, set | frozenset):
            yield from sorted(str(Digest(item)) for item in value)
        elif isinstance(value, FunctionType):
            yield from _of_function(value)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, type):
            yield from _of_class(value)
        elif isinstance(value, ModuleType):
            yield value.__name__
            if _origin(value.__name__) == "user":
                yield from (item for item in vars(value).values() if getattr(item, "__module__", "") == value.__name__)
        else:
            yield from _of_object(value)

    def _of_array(self, array: Any) -> Iterator[Any]:
        if isinstance(array, Tensor) and (array.is_meta or nn.parameter.is_lazy(array)):
            return
        yield from (str(array.dtype), tuple(array.shape))
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            yield from array.flat
            return
        if isinstance(array, Tensor) and (array.is_quantized or array.layout is not torch.strided):
            yield from dense_parts(array)
            return
        is_large = array.nbytes > WHOLE_BYTES  # it may be mapped from a file
        rows = array[:: array.nbytes // 2**26] if is_large else array
        self._hash.update(
            raw_bytes(rows) if isinstance(rows, Tensor) else np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data
        )


@functools.cache
def _origin(module: str | None) -> Literal["covey", "platform", "library", "user"]:
    package = (module or "").partition(".")[0]
    if package == "covey":
        return "covey"
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    if package in ("torch", "numpy", "pydantic") or (package in sys.stdlib_module_names and package != "__main__"):
        return "platform"
    return "library" if file.startswith(_INSTALLED) else "user"


def _of_function(function: FunctionType) -> Iterator[Any]:
    code, origin = function.__code__, _origin(function.__globals__.get("__name__"))
    closed = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            closed[name] = cell.cell_contents
    if origin in ("covey", "platform"):
        yield function.__qualname__ if origin == "platform" else None
        yield from (value for value in closed.values() if callable(value))  # it may wrap the user's
        return
    analysis = _read(code)
    yield from (tuple(analysis.steps), function.__defaults__, function.__kwdefaults__)
    scope = {**function.__globals__, **closed} if origin == "user" else closed
    for path in dict.fromkeys(analysis.reads):
        if path[0] in scope and not any(change and path[: len(change)] == change for change in analysis.changes):
            yield _follow_path(scope[path[0]], path[1:])
    for module in analysis.imports if origin == "user" else ():
        with suppress(ImportError, ValueError):
            if _is_users(module):
                yield importlib.import_module(module)


_read = functools.lru_cache(maxsize=1024)(bytecode.read)


def _is_users(module: str) -> bool:
    """Whether a module is the user's, decided without importing a library that may never be needed."""
    spec = importlib.util.find_spec(package := module.partition(".")[0])
    is_known = package == "covey" or package in sys.stdlib_module_names
    return bool(not is_known and spec and spec.origin and not spec.origin.startswith(_INSTALLED))


def _follow_path(value: Any, path: bytecode.Path) -> Any:
    """Returns what an attribute path leads to, since code that reads `args.lr` does not depend on `args.rounds`."""
    for step in path:
        if isinstance(value, ModuleType) and _origin(value.__name__) != "user":
            break
        inner = (
            value if isinstance(value, dict) else None if isinstance(value, type) else getattr(value, "__dict__", None)
        )
        if not inner or step not in inner:
            break
        value = inner[step]
    return value


def _of_class(kind: type) -> Iterator[Any]:
    if (origin := _origin(kind.__module__)) != "covey":
        yield kind.__qualname__
    if origin in ("covey", "platform"):
        return
    changed = _changed_attributes(kind)
    for name, member in vars(kind).items():
        if function := _function_in(member):
            yield from (name, function)
        elif origin == "user" and not name.startswith(("__", "_abc_", "model_")) and name not in changed:
            yield from (name, member)
    yield from (base for base in kind.__bases__ if origin == "user")


def _function_in(member: Any) -> FunctionType | None:
    """Returns the function itself, or the one inside a property, a static method or a cache."""
    wrappers = {property: "fget", functools.cached_property: "func"}
    if type(member) in wrappers:
        member = getattr(member, wrappers[type(member)])
    elif isinstance(member, staticmethod | classmethod) or type(member).__module__ == "functools":
        member = getattr(member, "__wrapped__", None)
    return member if isinstance(member, FunctionType) else None


@functools.lru_cache(maxsize=256)
def _changed_attributes(kind: type) -> Set[str]:
    """Returns the attributes that methods change after construction, or compute lazily."""
    changed = set()
    for base in (cls for cls in kind.__mro__ if _origin(cls.__module__) != "platform"):
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property):
                changed.add(name)
            elif (function := _function_in(member)) and "init" not in name:
                changed |= {path[1] for path in _read(function.__code__).changes if path[1:]}
    return changed


def _of_object(value: Any) -> Iterator[Any]:
    kind, origin = type(value), _origin(type(value).__module__)
    if hasattr(kind, "_facts"):
        yield from value._facts()
    elif isinstance(value, Record):  # its plain settings are compared by value
        yield kind
        yield from (setting for _, setting in value if not isinstance(setting, (*_PLAIN, str, PurePath)))
    elif origin == "covey":
        return
    elif hasattr(kind, "__array__") and origin != "user":
        yield np.asarray(value)
    elif wrapped := _function_in(value):
        yield wrapped
    elif (
        origin == "user"
        or isinstance(value, SimpleNamespace | Namespace | nn.Module | torch.utils.data.Dataset)
        or (callable(value) and origin == "library")
    ):
        yield from _of_source(value)
    else:  # a logger, a lock, a generator: its state is no setting
        yield getattr(value, "__qualname__", kind.__qualname__) if callable(value) else kind.__qualname__


def _of_source(value: Any) -> Iterator[Any]:
    """Yields an object's class and its attributes, without those that change as it runs."""
    if isinstance(value, list | tuple):
        yield from value
        return
    kind: type = type(value)
    yield kind
    is_users, changed = _origin(kind.__module__) == "user", _changed_attributes(kind)
    attributes: Mapping[str, Any] = getattr(value, "__dict__", None) or {
        name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())
    }
    if isinstance(value, nn.Module):
        yield from (value._modules, value._parameters, value._buffers)
        changed = {*changed, *vars(nn.Module())}
    for name, attribute in list(attributes.items()):
        if name not in changed and (is_users or not name.startswith("_")):
            yield from (name, attribute)
