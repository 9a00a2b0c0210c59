"""Experiment files: TOML that mirrors the Python objects."""

import lazy_loader

# A command reads its file's resources before it waits for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
