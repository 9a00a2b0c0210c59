"""Prepares a federation's experiment file for the aggregator or a site, and compares the two sides' settings."""

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from covey.aggregate import TrustingRule
from covey.config.build import ExperimentFile, Load, from_table, import_from, located, modules_in
from covey.config.federation import Federation
from covey.config.kinds import PARTS
from covey.config.sources import Data, Loaded, Regroup
from covey.config.text import Table, override, read_table
from covey.core import ClientId, Role
from covey.core.part import describe
from covey.core.tree import checksum
from covey.data import Supervised
from covey.data.clients import as_federated
from covey.data.layers import is_public
from covey.data.numbering import source_classes
from covey.data.sites import Sites
from covey.engine.job import Job
from covey.errors import DataError, SettingsError, suggest
from covey.experiment.preparation import prepare, sizes_from_data, with_start
from covey.runs.fingerprint import dotted, shapes
from covey.storage.files import StrPath
from covey.trainer.prepared import Prepared, RunOptions

_SHARED_DATA_KEYS = (*Supervised.model_fields, "map", "augment", "max_examples", "image_size", "validation", "test")
"""The data settings that all sites must share. The others describe a site's files, and may differ."""
_SPLITS = ("data", "validation", "test")
_MEANINGS = {
    "shapes": "the model's tensors have other names, shapes or roles",
    "frozen weights": "the model's frozen tensors have other values, so give all parties the same base model",
}


@dataclass(frozen=True)
class PreparedPlan:
    """The plan as prepared for the aggregator or for one site."""

    file: ExperimentFile
    prepared: Prepared
    terms: dict[str, Any]
    """The settings and code digests that must match between a site and the aggregator."""
    sites: Mapping[str, ClientId]
    """Each site's client id, by the name in its certificate."""
    table: Table

    @property
    def options(self) -> RunOptions:
        """Options that train one client at a time in this process, to match a sequential simulation with block=1."""
        resources, faults = self.file.resources.replace(workers=1, ray=None), self.file.faults.replace(timeout=None)
        return RunOptions(engine="sequential", block=1, resources=resources, faults=faults)


class Plan:
    def __init__(self, path: StrPath, overrides: Iterable[str] = ()) -> None:
        self.path = Path(path).expanduser()
        self.table, self.folder = override(read_table(self.path), overrides), self.path.resolve().parent
        if self.table.get("centralized"):
            raise SettingsError(f"{self.path}: a federation cannot pool its data. Leave out centralized.")

    @property
    def sites(self) -> dict[str, ClientId]:
        with located(f"{self.path}, [federation]"):
            table = self.table.get("federation", {})
            if not isinstance(table, dict) or not (sites := Federation(**table).sites):
                raise SettingsError(
                    'It should list the sites, as in sites = ["north", "south"]. '
                    "`covey plan FILE` prints the file with that filled in."
                )
        return {str(site): site for site in sites}

    def site_id(self, name: str) -> ClientId:
        if name not in self.sites:
            raise SettingsError(
                f"{self.path} has no site {name!r}, which is the certificate's name. {suggest(name, self.sites)} "
                "A site that was added later needs the plan that lists it."
            )
        return self.sites[name]

    @property
    def source(self) -> Data:
        import_from(self.folder)
        with located(f"{self.path}, [data]"):
            return Data(**self.table.get("data", {}))

    @property
    def shared_data(self) -> dict[str, Any]:
        source = self.source
        return {name: getattr(source, name) for name in _SHARED_DATA_KEYS}

    def for_aggregator(self, trusted: StrPath | None = None, run: RunOptions | None = None) -> PreparedPlan:
        """Prepares the plan, and loads data only if the rule needs trusted data. `run` has the folder and parent."""
        ids = list(self.sites.values())

        def load(source: Data, seed: int, for_task: bool) -> dict[str, Any]:
            if unstated := source.unstated():
                raise SettingsError(unstated)
            rule, local = self.table.get("aggregator"), dict[str, Any]()
            if rule and isinstance(PARTS["aggregator"].build(rule), TrustingRule):
                splits = self._load(source, seed, for_task, trusted).splits
                local = {name: as_federated(split) for name, split in splits.items()}
            elif trusted:
                raise SettingsError("This plan's aggregation rule uses no trusted data. Leave out --data.")
            return {name: Sites(ids, held=local.get(name)) for name in _SPLITS}

        return self._prepare(load, self.table, run)

    def for_site(self, name: str, data: Any = None, regroup: Regroup | None = None) -> PreparedPlan:
        """Prepares the plan for a site. `data` is a path or data in memory, and defaults to the plan's source."""
        site, ids = self.site_id(name), list(self.sites.values())

        def load(source: Data, seed: int, for_task: bool) -> dict[str, Any]:
            if data is None:
                local = source.load_share(self.folder, seed, site, ids, for_task=for_task, regroup=regroup).splits
            else:
                local = source.load_local(self.folder, seed, data, site, for_task=for_task, regroup=regroup).splits
            if not local["data"].sizes.any():
                raise DataError(f"There are no training examples for the site {name!r}. Name its files with --data.")
            return {name: Sites(ids, held=split, site=site) for name, split in local.items() if split.sizes.any()}

        # The aggregator decides what is evaluated, and never asks a site for a split that the site lacks.
        return self._prepare(load, override(self.table, ["evaluation.on=none"]))

    def completed(self, data: StrPath | None = None) -> list[str]:
        """Returns as overrides the settings that a simulation infers from pooled data, and a federation must state."""
        inferred: dict[str, Any] = {}

        def load(source: Data, seed: int, for_task: bool) -> dict[str, Any]:
            loaded, fitted = self._load(source, seed, for_task, data)
            if fitted:
                moments = {name: [row if row[1:] else row[0] for row in pair] for name, pair in fitted.moments.items()}
                stated = dict(fitted) | {"moments": moments}
                for name in ("features", "categories", "moments", "classes"):
                    if stated[name]:
                        inferred[f"data.{name}"] = stated[name]
            train, task = as_federated(loaded["data"]), self.table.get("task")
            task_has_classes = task and "classes" in PARTS["task"].build(task).inferred
            if not (source.classes or task_has_classes or is_public(train)) and (
                names := source_classes(train, source.label)
            ):
                inferred.setdefault("data.classes", names)
            return loaded

        # A data sample may have fewer clients than these parts need. By passing one, the user declares it public.
        left_out = ("sampler", "aggregator", "attack", "timing", "evaluation", *(() if data is None else ("privacy",)))
        table = {key: value for key, value in self.table.items() if key not in left_out}
        experiment = from_table(table, self.folder, str(self.path), load).experiment
        inferred |= sizes_from_data(experiment)
        if "sites" not in self.table.get("federation", {}):
            if data is not None or len(ids := experiment.data.client_ids) > Federation.MOST_SITES:
                raise SettingsError(
                    f"{self.path} should list its sites, at most {Federation.MOST_SITES}. Add [federation] with "
                    'sites = ["north", "south"], or simulate fewer clients.'
                )
            inferred["federation.sites"] = list(ids)
        return [f"{key}={_toml(value)}" for key, value in inferred.items()]

    def module_files(self) -> dict[str, Path]:
        """Returns the file of each module that the plan names, except the data source, which may differ by site."""
        table = self.table | {"data": self.table["data"] | {"source": None}}
        matches = (re.fullmatch(r"([\w.]+?)(?:\.py)?:[\w.]+", text) for text in _strings(table))
        modules = {match[1] for match in matches if match and match[1].partition(".")[0] not in ("covey", "torch")}
        files = {name: getattr(sys.modules.get(name), "__file__", None) for name in sorted(modules)}
        return {name: Path(file) for name, file in files.items() if file and file.endswith(".py")}

    def files(self) -> list[Path]:
        """Returns the plan's file, the modules imported from its folder, and the files that it names."""
        code = [*modules_in(self.folder).values(), *self.module_files().values()]
        named = _strings([self.table.get("weights"), self.table.get("task")])
        paths = (self.folder / Path(text).expanduser() for text in named)
        inputs = [file for path in paths if path.exists() for file in _read_from(path)]
        return list(dict.fromkeys([self.folder / self.path.name, *code, *inputs]))

    def _load(self, source: Data, seed: int, for_task: bool, path: StrPath | None) -> Loaded:
        """Loads all the data at `path`, or else the plan's source as a simulation would."""
        if path is None:
            return source.load(self.folder, seed, for_task=for_task)
        return source.load_local(self.folder, seed, path, "all", for_task=for_task, learns=True)

    def _prepare(self, load: Load, table: Table, run: RunOptions | None = None) -> PreparedPlan:
        file = from_table(table, self.folder, str(self.path), load)
        with located(str(self.path)):
            prepared = prepare(with_start(file.experiment, run) if run else file.experiment)
        model_spec, data = prepared.job.model_spec, self.shared_data
        code = {name: _digest(path.read_bytes().replace(b"\r\n", b"\n")) for name, path in self.module_files().items()}
        added = {"federation": {"sites": list(self.sites.values())}, "data": data, "code": code}
        settings = {key: value for key, value in prepared.settings.items() if key not in _SPLITS} | added
        frozen = checksum([model_spec.fixed[slot.name] for slot in model_spec.layout[Role.FROZEN]])
        agreed = {key: value for key, value in settings.items() if key not in ("evaluation", "timing")}
        if not (prepared.job.attack or prepared.job.secure):  # these draw attackers and neighbours from the list
            del agreed["federation"]  # so that adding a site needs no new plan at the other sites
        agreed["evaluation"] = {"fine_tune": prepared.job.fine_tune} if prepared.job.fine_tune else {}
        agreed["evaluation"] |= {"per_client": prepared.evaluation.per_client} if prepared.job.secure else {}
        terms = dict(dotted(describe(agreed))) | {"shapes": shapes(model_spec.layout), "frozen weights": frozen}
        return PreparedPlan(
            file, replace(prepared, settings=settings), json.loads(json.dumps(terms)), self.sites, self.table
        )


def _read_from(path: Path) -> list[Path]:
    """Returns the file itself, all files of a pretrained model's folder, or the model in a run folder."""
    if (path / "config.json").is_file():
        return sorted(file for file in path.iterdir() if file.is_file())
    return [path / "model.safetensors" if path.is_dir() else path]


def needs_sizes(job: Job) -> bool:
    """Whether the aggregator needs each site's exact and unchanging size, for control variates or for its epsilon."""
    return bool(job.per_example or (job.rule.needs_exact_sum and job.weighting == "examples"))


def digest(terms: Mapping[str, Any]) -> str:
    return _digest(json.dumps(terms, sort_keys=True).encode())


def differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    """Describes how a site's terms differ from the aggregator's. A setting that one side lacks counts as unset."""
    lines = []
    for name in (name for name in {**ours, **theirs} if theirs.get(name) != ours.get(name)):
        site, aggregator = (json.dumps(terms.get(name))[:100] for terms in (theirs, ours))
        values = f"{name[:100]} is {site} at the site and {aggregator} at the aggregator"
        code = f"the code of the module {name.removeprefix('code.')[:100]!r} differs"
        lines.append(code if name.startswith("code.") else _MEANINGS.get(name, values))
    return lines


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
