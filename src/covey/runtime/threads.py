"""One limit for every pool of compute threads in this process."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import ThreadpoolController

from covey.runtime.variables import environment, thread_variables


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """A library that is first loaded inside obeys too, and afterwards gets as many threads as torch had."""
    before = {name: count for name, (count, _) in _pools().items()}
    try:
        with environment(thread_variables(threads)):
            for _, resize in _pools().values():
                resize(threads)
            yield
    finally:
        for name, (_, resize) in _pools().items():
            resize(before.get(name, before["torch"]))


def _pools() -> dict[str, tuple[int, Callable[[int], None]]]:
    """Each loaded pool's size and its setter. torch's also reaches its MKL, and stops that from resizing teams."""
    pools: dict[str, tuple[int, Callable[[int], None]]] = {"torch": (torch.get_num_threads(), torch.set_num_threads)}
    pools |= {own.filepath: (own.num_threads, own.set_num_threads) for own in ThreadpoolController().lib_controllers}
    if arrow := sys.modules.get("pyarrow"):
        pools["arrow"] = arrow.cpu_count(), arrow.set_cpu_count
    return pools
