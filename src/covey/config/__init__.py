"""Experiment files: TOML that mirrors the Python objects."""

from covey.config.build import ExperimentFile, load, load_recorded

__all__ = ["ExperimentFile", "load", "load_recorded"]
