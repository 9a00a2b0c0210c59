"""The `[data]` table."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from covey import data
from covey.config.kinds import PARTITIONERS
from covey.core import Key, Record
from covey.core.part import Count
from covey.core.randomness import forked_globals
from covey.core.references import bind, resolve, users_traceback
from covey.data.examples import Selection, as_examples
from covey.errors import CoveyError, DataError, SettingsError, suggest

_NAMED: dict[str, Callable[..., Any]] = {
    "digits": data.digits,
    "mnist": data.mnist,
    "fashion-mnist": data.fashion_mnist,
}
_ARGUMENTS = {"train": "data", "validation": "validation", "test": "test"}


class Data(Record):
    source: str
    """A dataset's name, or `module:function`. The function returns the training data, or a dict of splits."""
    path: Path | None = None
    """Where the files are. It is passed on to a function of your own."""
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Further arguments of your function."""
    partition: Any = None
    validation: Count | None = None
    """How many training examples to hold out, before the rest is partitioned."""

    def load(self, folder: Path, seed: int) -> dict[str, Any]:
        """The experiment's arguments `data`, `validation` and `test`."""
        how = None if self.partition is None else PARTITIONERS.build(self.partition)
        splits = self._splits(self.options | ({"path": folder / self.path.expanduser()} if self.path else {}), seed)
        has_clients = isinstance(splits["train"], data.FederatedData | Mapping)
        if has_clients and (how or self.validation):
            raise SettingsError(f"{self.source} has its own clients. Leave out partition and validation.")
        if not has_clients and not how:
            raise SettingsError('This data has no clients yet. Add, say: partition = { kind = "iid", clients = 100 }')
        if self.validation:
            if splits.get("validation") is not None:
                raise SettingsError(f"{self.source} has its own validation data. Leave out validation.")
            splits["train"], splits["validation"] = _hold_out(splits["train"], self.validation, seed)
        if how:
            splits["train"] = data.partition(splits["train"], how)
        return {_ARGUMENTS[split]: dataset for split, dataset in splits.items()}

    def _splits(self, options: dict[str, Any], seed: int) -> dict[str, Any]:
        if ":" not in self.source:
            if self.source not in _NAMED:
                raise SettingsError(f"There is no source {self.source!r}. {suggest(self.source, _NAMED)}")
            opener = bind(_NAMED[self.source], options, positional=1)
            return {split: opener(split) for split in ("train", "test")}
        function = bind(resolve(self.source), options)
        try:
            with forked_globals(Key(seed).fold("source")):  # so that a random split is the same on resume
                loaded = function()
        except CoveyError:
            raise
        except Exception as error:
            raise DataError(f"{self.source} failed:\n{users_traceback(error)}") from error
        if not isinstance(loaded, Mapping) or "train" not in loaded:
            return {"train": loaded}
        for split in loaded.keys() - _ARGUMENTS.keys():
            raise DataError(f"{self.source} returned the unknown split {split!r}. {suggest(str(split), _ARGUMENTS)}")
        return dict(loaded)


def _hold_out(dataset: Any, count: int, seed: int) -> tuple[Selection, Selection]:
    examples = as_examples(dataset)
    if count >= len(examples):
        raise SettingsError(f"validation = {count} leaves none of the {len(examples)} examples for training. Lower it.")
    order = Key(seed).fold("validation").rng().permutation(len(examples))
    return Selection(examples, np.sort(order[count:])), Selection(examples, np.sort(order[:count]))
