"""Finds and inspects the user's own code, which an experiment file names as `module:attribute`."""

import functools
import importlib
import inspect
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from covey import errors
from covey.errors import SettingsError, suggest


def resolve(reference: str) -> Any:
    module_name, _, path = reference.partition(":")
    module_name = module_name.removesuffix(".py")
    if not all(word.isidentifier() for word in (*module_name.split("."), *path.split("."))):
        raise SettingsError(f"{reference!r} is not of the form 'module:attribute', such as 'my_model:Net'.")
    try:
        target: Any = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            fix = f"Put {module_name.replace('.', '/')}.py beside the experiment file, or install it."
            raise SettingsError(f"There is no module {module_name!r}. {fix}") from None
        raise SettingsError(f"Importing {module_name!r} failed:\n{users_traceback(error)}") from error
    for name in path.split("."):
        if not hasattr(target, name):
            public = (known for known in dir(target) if not known.startswith("_"))
            raise SettingsError(f"{module_name!r} has no {name!r}. {suggest(name, public)}")
        target = getattr(target, name)
    return target


def torch_optimizer(name: str) -> type[torch.optim.Optimizer]:
    """A class of `torch.optim` by its name in any case."""
    classes = (cls for cls in vars(torch.optim).values() if isinstance(cls, type))
    known = {cls.__name__.lower(): cls for cls in classes if torch.optim.Optimizer in cls.__mro__[1:]}
    if name.lower() not in known:
        raise SettingsError(f"torch has no optimiser {name!r}. {suggest(name, known)}")
    return known[name.lower()]


def loss_named(name: str) -> Any:
    """`module:attribute`, or a loss of `torch.nn.functional` such as "cross-entropy" or "mse_loss"."""
    if ":" in name:
        return resolve(name)
    functions = vars(torch.nn.functional)
    known = {key: loss for key, loss in functions.items() if key.endswith("_loss") or "cross_entropy" in key}
    spelt = name.replace("-", "_")
    if spelt not in known:
        raise SettingsError(f"torch has no loss {name!r}. {suggest(spelt, known)}")
    return known[spelt]


def name_of(function: Any) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return str(named.__qualname__)


def bind(function: Callable[..., Any], options: Mapping[str, Any], positional: int = 0) -> Callable[..., Any]:
    """Returns `function` with `options` bound, after checking that it takes them and `positional` more arguments."""
    if not callable(function):
        raise SettingsError(f"Expected a function or a class, but found a {type(function).__name__}.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return functools.partial(function, **options)
    accepted = list(signature.parameters.values())[positional:]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted):
        known = [parameter.name for parameter in accepted]
        for name in options:
            if name not in known:
                raise SettingsError(f"{name_of(function)} has no setting {name!r}. {suggest(name, known)}")
    try:
        signature.bind(*[None] * positional, **options)
    except TypeError as error:
        raise SettingsError(f"{name_of(function)}{signature} cannot be called: {error}.") from None
    return functools.partial(function, **options) if options else function


def users_traceback(error: BaseException) -> str:
    """The traceback of `error` without the frames of Covey, torch and the import machinery."""
    libraries = (
        *(f"{Path(package.__file__ or '').parent}{os.sep}" for package in (errors, torch, importlib)),
        "<frozen",
    )
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(libraries)]
    return "".join(report.format()).rstrip()


def reachable(root: Any, limit: int = 2000) -> list[Any]:
    """Returns the objects nearest to `root`, through attributes, short containers, and the names that functions use."""
    objects, seen = [root], {id(root)}
    for value in objects:
        children: Iterable[Any] = ()
        if isinstance(value, dict | list | tuple):
            children = () if len(value) > 256 else value.values() if isinstance(value, dict) else value
        elif isinstance(value, functools.partial):
            children = (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType | BuiltinMethodType):
            children = (value.__self__, getattr(value, "__func__", None))
        elif isinstance(value, FunctionType):
            with suppress(ValueError):  # a variable of its closure has no value yet
                used, package = inspect.getclosurevars(value), (value.__module__ or "").partition(".")[0]
                is_platform = package in ("covey", "torch", "numpy") or package in sys.stdlib_module_names
                children = (
                    *used.nonlocals.values(),
                    value.__defaults__,
                    *(() if is_platform else used.globals.values()),
                )
        elif not isinstance(value, type | ModuleType | torch.Tensor | logging.Logger):
            methods = (vars(type(value)).get(name) for name in ("__getitem__", "__call__", "forward"))
            children = (*getattr(value, "__dict__", {}).values(), *methods)
        for child in children:
            is_trivial = isinstance(child, str | int | float | None) or (isinstance(child, dict | set) and not child)
            if not is_trivial and id(child) not in seen and len(objects) < limit:
                seen.add(id(child))
                objects.append(child)
    return objects
