"""Federated learning for PyTorch: fast, flat in memory and exactly repeatable.

The names in `__init__.pyi` are imported on first use, so that `covey --help` does not wait for torch.
"""

import gc
import sys
from importlib import import_module

import lazy_loader

_import, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("covey")
    was_collecting, had_torch = gc.isenabled(), "torch" in sys.modules
    gc.disable()  # importing torch makes hardly any garbage, and spends a fifth of its time looking for some
    try:
        return _import(name)
    finally:
        if not had_torch and "torch" in sys.modules and not gc.get_freeze_count():
            gc.freeze()  # this pair moves all to the oldest generation, or each younger one would walk through torch
            gc.unfreeze()
        if was_collecting:
            gc.enable()
