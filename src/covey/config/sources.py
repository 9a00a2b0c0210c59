"""The `[data]` table."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import Field

from covey import data
from covey.config.kinds import PARTITIONERS
from covey.core import ClientId, Key, Record
from covey.core.part import Count, Function, Positive
from covey.core.randomness import forked_globals
from covey.core.references import bind, resolve, users_traceback
from covey.core.types import Split
from covey.data.catalog import CATALOG
from covey.data.clients import Drawn, as_federated
from covey.data.examples import Rows, as_examples
from covey.data.holding import Cut, PooledHoldOut
from covey.data.numbering import renumbered
from covey.data.opening import Dataset, is_hugging_face
from covey.data.reading import Reading
from covey.data.sites import as_site, site_share
from covey.errors import CoveyError, DataError, SettingsError, suggest

logger = logging.getLogger("covey")

IN_MEMORY: dict[str, Callable[..., Any]] = {
    "digits": data.digits,
    "mnist": data.mnist,
    "fashion-mnist": data.fashion_mnist,
}
_ARGUMENTS = {"train": "data", "validation": "validation", "test": "test"}
_OF_TRAINING = ("partition", "validation", "test", "hold_out", "max_examples")
_OF_ONE_SOURCE = ("path", "options", "splits", "client", "split_column", "sheet")
_FUNCTION = re.compile(r"[\w.]{2,}:[\w.]+")

Regroup: TypeAlias = Callable[[data.FederatedData, dict[str, Rows]], dict[str, Rows]]
"""Given a site's data and the rows drawn for each split, returns the splits that are to have other rows."""


class Loaded(NamedTuple):
    splits: dict[str, Any]
    """The experiment's arguments `data`, `validation` and `test`."""
    fitted: data.Supervised | None = None


class Data(Reading, data.Supervised):
    source: Annotated[str, Field(min_length=1)]
    """A dataset's name, a path, or `module:function`. The function returns the training data, or a dict of splits."""
    path: Path | None = None
    """Where a named dataset's files are. It is passed on to a function of your own."""
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Further arguments of your function."""
    splits: dict[Split, str] | None = None
    """The source's names for the splits, where they cannot be guessed."""
    missing: Literal["refuse", "mean", "zero", "drop"] = "refuse"  # type: ignore[assignment]
    map: Function | None = None
    """Your own function from a batch to `(inputs, targets)`, in place of `features` and `label`."""
    augment: Function | None = None
    """A further function of `(inputs, targets)`, for the training data alone."""
    partition: Any = None
    validation: Positive | None = None
    test: Positive | None = None
    """These two hold out part of the training data: a fraction, or a count of examples that have no clients yet."""
    hold_out: Literal["examples", "clients"] = "examples"
    max_examples: Count | None = None
    """Each client trains on no more than its first so many."""

    def load(self, folder: Path, seed: int, *, for_task: bool = False) -> Loaded:
        """Loads all splits. With `for_task` the columns are not encoded, since a task does that itself."""
        return self._prepared(self._splits(folder, seed), seed, for_task)

    def load_evaluation_set(
        self, table: Mapping[str, Any], folder: Path, seed: int, fitted: data.Supervised | None
    ) -> Any:
        """Loads an `[eval_sets.<name>]` table. It is read and encoded as this data is, unless it says otherwise."""
        table, split = {key: table[key] for key in table if key != "split"}, table.get("split")
        if misplaced := sorted(table.keys() & {*_OF_TRAINING, *data.Supervised.model_fields} - {"missing"}):
            raise SettingsError(f"{misplaced[0]} belongs in [data]. An evaluation set is encoded as that is.")
        dropped = {*_OF_TRAINING, "augment", *(_OF_ONE_SOURCE if "source" in table else ())}
        settings = Data(**{name: value for name, value in self._given(Data).items() if name not in dropped} | table)
        splits = settings._splits(folder, seed)
        name = split or ("test" if "test" in splits else "train")
        if name not in splits:
            raise SettingsError(f"{settings.source} has no split {name!r}. {suggest(str(name), splits)}")
        rows = as_federated(splits[name])
        rows = rows.map(settings.map) if settings.map else self._supervised().encoder(fitted)(rows) if fitted else rows
        return rows.map(settings.augment) if settings.augment else rows

    def load_local(
        self,
        folder: Path,
        seed: int,
        site_data: Any,
        site: ClientId,
        *,
        for_task: bool,
        learns: bool = False,
        regroup: Regroup | None = None,
    ) -> Loaded:
        """Loads a path, or data in memory, as one site's data. Preprocessing is fitted only with `learns`."""
        return self._prepared(self.site_splits(folder, seed, site_data, site, regroup), seed, for_task, site, learns)

    def site_splits(
        self, folder: Path, seed: int, site_data: Any, site: ClientId, regroup: Regroup | None = None
    ) -> dict[str, data.FederatedData]:
        """Returns a site's splits as they are read, with any fractions held out."""
        if isinstance(site_data, str | os.PathLike):
            path = Path(site_data).expanduser().absolute()
            is_function = _FUNCTION.fullmatch(self.source)
            moved = self.replace(path=path) if is_function else self.replace(source=str(path), path=None)
            splits = moved._splits(folder, seed)
        else:
            splits = self._named(site_data)
        columns = getattr(splits["train"], "columns", None)
        if (
            getattr(splits["train"], "format", "") == "image folders"
            and self.label not in (columns or ())
            and not self.map
        ):
            raise DataError(
                f"{site_data} is read as <client>/<image>, so its pictures have no class. If its folders are classes, "
                "the plan's [data] needs folders = 'classes'. Or move them to <any name>/<class>/<image>."
            )
        splits = {name: as_site(data, site) if _has_clients(data) else data for name, data in splits.items()}
        train = splits["train"]
        splits = {name: as_site(rows, site) for name, rows in self._with_held_out(splits, seed).items()}
        if regroup and (self.test or self.validation):
            whole = as_site(train, site)
            numbers = (np.arange(whole.size(site)),) * 2
            numbered = {"train": {site: numbers} if _has_clients(train) else numbers}
            cut = {name: as_site(rows, site) for name, rows in self._with_held_out(numbered, seed).items()}
            rows = {name: part.read(site, np.arange(part.size(site)), Key(0))[0].numpy() for name, part in cut.items()}
            used = whole.select([*self.features, self.label]) if self.features and not self.map else whole
            splits |= {name: Drawn(whole, site, moved_rows) for name, moved_rows in regroup(used, rows).items()}
        return splits

    def load_share(
        self,
        folder: Path,
        seed: int,
        site: ClientId,
        sites: Sequence[ClientId],
        *,
        for_task: bool,
        regroup: Regroup | None = None,
    ) -> Loaded:
        """Loads a site's share of the source, partitioned as in a simulation. A source of one client is all its."""
        splits = self._splits(folder, seed)
        if not self.partition and len(as_federated(splits["train"]).client_ids) == 1:
            return self.load_local(folder, seed, splits, site, for_task=for_task, regroup=regroup)
        whole = self._prepared(splits, seed, for_task, learns=False).splits
        if site not in whole["data"].client_ids:
            raise DataError(f"{self.source} has no client {site!r}. Name this site's own files with --data.")
        return Loaded({name: site_share(as_federated(data).seeded(seed), site, sites) for name, data in whole.items()})

    def _prepared(
        self, splits: dict[str, Any], seed: int, for_task: bool, site: ClientId | None = None, learns: bool = True
    ) -> Loaded:
        if for_task and self.augment:
            raise SettingsError("A task does its own augmenting. Leave out augment.")
        partitioner = None if self.partition is None or site is not None else PARTITIONERS.build(self.partition)
        splits = self._with_held_out(splits, seed) if site is None else splits
        has_clients = _has_clients(splits["train"])
        if not has_clients and not partitioner:
            raise SettingsError('This data has no clients yet. Add, say: partition = { kind = "iid", clients = 100 }')
        splits = {name: as_federated(rows) if isinstance(rows, Mapping) else rows for name, rows in splits.items()}
        has_columns = has_clients and isinstance(splits["train"]._first(), dict)
        encode = fitted = None
        if self.map or for_task or not has_columns:
            what = "a task's data" if for_task else "data that has no named columns, or has a map"
            self._refuse(data.Supervised, what, but=["classes", *["label"] * has_columns])
        else:
            fitted = self._supervised().fitted(splits["train"], learns=learns)
            encode = self._supervised().encoder(fitted)
        if partitioner:
            splits["train"] = data.partition(splits["train"], partitioner, labels=self.label if has_columns else None)
        if self.max_examples:
            splits["train"] = splits["train"].head(self.max_examples)
        if self.classes and not encode:
            splits = {name: renumbered(as_federated(rows), self.label, self.classes) for name, rows in splits.items()}
        if self.map:
            splits = {name: as_federated(rows).map(self.map) for name, rows in splits.items()}
        splits = {name: encode(rows) if encode else rows for name, rows in splits.items()}
        if self.augment:
            splits["train"] = splits["train"].map(self.augment)
        return Loaded({_ARGUMENTS[name]: rows for name, rows in splits.items()}, fitted)

    def _with_held_out(self, splits: dict[str, Any], seed: int) -> dict[str, Any]:
        splits = {name: rows for name, rows in splits.items() if rows is not None}
        for name, amount in (("test", self.test), ("validation", self.validation)):
            if amount and name in splits:
                raise SettingsError(f"{self.source} has its own {name} data. Leave out {name}.")
            if amount:
                splits["train"], splits[name] = self._hold_out(splits["train"], amount, seed, name)
        return splits

    def _supervised(self) -> data.Supervised:
        settings = self._given(data.Supervised)
        settings["missing"] = "refuse" if self.missing == "drop" else self.missing
        return data.Supervised(**settings)

    def _given(self, record: type[Record]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in record.model_fields if name in self.model_fields_set}

    def _refuse(self, record: type[Record], what: str, but: Sequence[str] = ()) -> None:
        if names := [name for name in self._given(record) if name not in but]:
            raise SettingsError(f"{names[0]} does not apply to {what}. Leave it out.")

    def _splits(self, folder: Path, seed: int) -> dict[str, Any]:
        located = {"path": folder / self.path.expanduser()} if self.path else {}
        if self.source in IN_MEMORY:
            opener = bind(IN_MEMORY[self.source], self.options | located, positional=1)
            loaded: Any = {split: opener(split) for split in ("train", "test")}
        elif _FUNCTION.fullmatch(self.source):
            loaded = _call(self.source, self.options | located, seed)
        elif self.options or (self.path and self.source not in CATALOG):
            raise SettingsError(
                "options and path go with a function or a named dataset. Give the files' path as source."
            )
        elif self.source in CATALOG:
            opened = self._opened(located.get("path", self.source))
            return {split: dataset._with(is_public=True) for split, dataset in opened.items()}
        elif not (path := folder / Path(self.source).expanduser()).exists() and re.fullmatch(r"[\w-]+", self.source):
            raise SettingsError(
                f"There is no source or file {self.source!r}. {suggest(self.source, {*IN_MEMORY, *CATALOG})}"
            )
        else:
            return self._opened(path)
        if not is_hugging_face(loaded):
            self._refuse(Reading, self.source, but=["text_columns"])
            if self.splits:
                raise SettingsError(f"splits does not apply to {self.source}. Leave it out.")
        return self._named(loaded)

    def _named(self, loaded: Any) -> dict[str, Any]:
        if is_hugging_face(loaded):
            return self._opened(loaded)
        if not isinstance(loaded, Mapping) or "train" not in loaded:
            return {"train": loaded}
        for split in loaded:
            if split not in _ARGUMENTS:
                raise DataError(
                    f"{self.source} returned the unknown split {split!r}. {suggest(str(split), _ARGUMENTS)}"
                )
        return dict(loaded)

    def _opened(self, source: Any) -> dict[str, Any]:
        reading = self._given(Reading)
        if self.missing == "drop":
            if not self.features:
                raise SettingsError("With missing = 'drop', list the features, so that it is plain which gaps count.")
            reading["require"] = (*self.require, *self.features, self.label)
        dataset = Dataset(source, **reading)
        if self.splits is None and dataset.splits in (["test"], ["testing"]):
            logger.warning("%s has only a test split, so that is what is trained on.", self.source)
        guessed = {name: name for name in ("validation", "test") if dataset.find(name) and len(dataset.splits) > 1}
        names: dict[str, str | None] = {"train": None, **(guessed if self.splits is None else self.splits)}  # type: ignore[dict-item]
        return {split: dataset.open(name) for split, name in names.items()}

    def _hold_out(self, dataset: Any, amount: float, seed: int, split: str) -> tuple[Any, Any]:
        key = Key(seed).fold(split)
        if _has_clients(dataset):
            return data.hold_out(as_federated(dataset).seeded(seed), amount, by=self.hold_out, seed=key)
        examples, cut = as_examples(dataset), Cut(self.hold_out, amount, key)
        return PooledHoldOut(examples, cut, is_held=False), PooledHoldOut(examples, cut, is_held=True)


def _has_clients(dataset: Any) -> bool:
    return isinstance(dataset, data.FederatedData | Mapping)


def _call(reference: str, options: dict[str, Any], seed: int) -> Any:
    function = bind(resolve(reference), options)
    try:
        with forked_globals(Key(seed).fold("source")):  # so that a random split is the same on resume
            return function()
    except CoveyError:
        raise
    except Exception as error:
        raise DataError(f"{reference} failed:\n{users_traceback(error)}") from error
