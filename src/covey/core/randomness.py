"""Randomness keyed by (seed, round, client, purpose), so that no draw depends on what ran before it."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from covey.core.references import reachable


@dataclass(frozen=True, slots=True)
class Key:
    """A position in a tree of independent random streams: `Key(seed).fold("shuffle", round, client)`.

    If its value is a secret, then so are the keys that are folded from it, and their `uniforms`.
    """

    value: int = field(repr=False)

    def fold(self, *labels: int | str) -> "Key":
        path = repr((self.value, *[str(label) if isinstance(label, str) else int(label) for label in labels]))
        return Key(int.from_bytes(hashlib.blake2b(path.encode(), digest_size=16).digest()))

    def uniform(self) -> float:
        """Returns one draw from [0, 1). The key must come from `fold`."""
        return (self.value % 2**53) / 2**53

    def uniforms(self, count: int) -> NDArray[np.float64]:
        """Returns draws from (0, 1) by SHAKE-256, so that none reveals anything about the key or the others."""
        words = np.frombuffer(hashlib.shake_256(str(self.value).encode()).digest(8 * count), "<u8")
        return np.asarray(((words >> 12) + 0.5) / 2**52)

    def rng(self) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(self.value))

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.value % 2**63)

    def seed_globals(self) -> None:
        """Seeds the generators that dropout and users' code draw from. Call it inside `forked_globals`."""
        self.seed_torch()
        self.seed_python()

    def seed_python(self) -> None:
        random.seed(self.value)
        np.random.seed((self.value >> 64) % 2**32)

    def seed_torch(self) -> None:
        torch.default_generator.manual_seed(self.value % 2**63)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(self.value % 2**63)


@contextmanager
def forked_globals(key: Key | None = None) -> Iterator[None]:
    """Restores torch's, NumPy's and Python's global generators on exit. Inside, they are seeded by `key`."""
    saved = torch.get_rng_state(), np.random.get_state(), random.getstate()
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    try:
        if key is not None:
            key.seed_globals()
        yield
    finally:
        torch.set_rng_state(saved[0])
        np.random.set_state(saved[1])
        random.setstate(saved[2])
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu)


def torch_draws() -> torch.Tensor:
    """A value that changes whenever torch's global generators are drawn from."""
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])])


def python_draws() -> object:
    """A value that changes whenever Python's or NumPy's global generator is drawn from."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


class PrivateGenerators:
    """The random generators that a user's dataset, module or function keeps for itself."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._owner,)  # another process has its own copy of a module's globals

    @cached_property
    def _generators(self) -> list[Any]:
        kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
        shared = (torch.default_generator, vars(np.random.mtrand)["_rand"], vars(random)["_inst"])
        return [item for item in reachable(self._owner) if type(item) in kinds and item not in shared]

    def __bool__(self) -> bool:
        return bool(self._generators)

    def following(self, key: Key) -> ExitStack:
        """Returns a context in which they are seeded by `key`, so that no draw depends on what ran before."""
        restore = ExitStack()
        for index, generator in enumerate(self._generators):
            seed = key.fold("generator", index).value
            if isinstance(generator, torch.Generator):
                restore.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed % 2**63)
            elif isinstance(generator, random.Random):
                restore.callback(generator.setstate, generator.getstate())
                generator.seed(seed)
            elif isinstance(generator, np.random.RandomState):
                restore.callback(generator.set_state, generator.get_state())
                generator.seed(seed % 2**32)
            else:
                bits = generator.bit_generator
                restore.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(seed).state
        return restore
