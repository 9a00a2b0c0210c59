"""The workload that both of Flower's APIs run."""

import json
from pathlib import Path

import numpy as np


def initial(values: int) -> np.ndarray:
    return np.random.default_rng(0).random(values, dtype=np.float32)


def shift(site: int) -> float:
    """Differs by site: the SuperLink stores arrays by hash, and would take identical replies only once."""
    return 0.01 / (site + 1)


def finish(model: np.ndarray, values: int, sites: int, seconds: list[float], result: Path) -> None:
    step = sum(map(shift, range(sites))) / sites
    expected = initial(values) + step * len(seconds)
    if model.dtype != np.float32 or model.shape != expected.shape or not np.abs(model - expected).max() < step / 10:
        raise RuntimeError("the final model is not the mean of the sites' replies")
    result.write_text(json.dumps({"round_seconds": seconds}))
