"""Opens a run folder as a `Run`, with no need for its training data."""

import functools
import json
import logging
import os
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from covey import data
from covey.config.build import import_from, located, with_paths_from
from covey.config.kinds import PARTS
from covey.config.sources import IN_MEMORY, Data
from covey.core import Architecture, Batch, ClientId, Key, State
from covey.core.base_model import Saving
from covey.core.digest import Digest
from covey.core.part import describe
from covey.core.randomness import forked_globals
from covey.core.weights import load_weights
from covey.data.encoding import Encoder
from covey.data.examples import Rows
from covey.engine.losses import Outputs
from covey.engine.model_spec import unshared_module
from covey.errors import SettingsError
from covey.runs.exposure import EVERYTHING
from covey.runs.files import read_manifest, read_notes
from covey.runs.folder import BEST, MODEL, RunFolder
from covey.runs.history import History
from covey.runs.prediction.interface import INPUTS, TARGETS, Column, Interface, carried_over, text_column
from covey.runs.prediction.preprocessing import SUPERVISED, Preprocessing, steps_of
from covey.runs.profile import Profile
from covey.runs.protection import PrivacyScope
from covey.runs.run import Run
from covey.runs.saved import SavedModel
from covey.storage.folders import resolved
from covey.tasks import CausalLM, Task
from covey.tasks.pretrained.task import Pretrained

logger = logging.getLogger("covey")

Map = Callable[..., Batch]


def open_run(
    folder: str | os.PathLike[str],
    *,
    model: Callable[[], nn.Module] | None = None,
    map: Map | Sequence[Map] | None = None,
    base: str | os.PathLike[str] | None = None,
    changed_code: bool = False,
) -> Run:
    """Opens a run's folder, or its `best.safetensors`. Its training data is not needed.

    A run made in Python with a `model` or a `map` of your own needs those again. Code that an experiment file names is
    imported when it is first used, and is refused if it has been edited since, unless `changed_code` allows that.
    `base` is the pretrained model's folder, if that has moved.
    """
    path = resolved(folder)
    run, file = (RunFolder(path.parent), path) if path.name in (MODEL, BEST) else (RunFolder(path), path / MODEL)
    manifest = None if run.path.is_file() else run.read_manifest() or _site_manifest(run.path)
    if manifest is None:
        if cell := next(path.glob("*/experiment.json"), None):
            raise SettingsError(f"{folder} holds several runs. Name one of them, such as {cell.parent}.")
        raise SettingsError(f"{folder} is not a run folder, as it has no experiment.json. Name the one given to --out.")
    if not file.exists():
        raise SettingsError(f"{run.path} has no {file.name} yet. Let the run finish, or stop it to have it saved.")
    saved, history, settings = SavedModel.of(file), History(run.metrics), manifest["settings"]
    round = int(read_notes(file).get("round", run.checkpoints.newest_round() or len(history)))
    maps = None if map is None else [map] if callable(map) else map
    recorded = _RunBuilder(run.path, manifest, saved, model, maps, base, changed_code)
    return Run(
        round,
        history[round - 1] if 0 < round <= len(history) else {},
        history,
        run.read_client_metrics(),
        run.path,
        Profile(),
        recorded.build,
        Saving(None, set(), has_adapter=False),
        recorded.preprocessing,
        replace(saved, tensors={}),
        None,
        lambda: EVERYTHING if settings.get("privacy") or not saved.lineage.exposed else saved.lineage.exposed[-1],
        bool(settings.get("alone")),
        manifest.get("since", 0),
        PrivacyScope.of(settings),
        _refuse_log,
    )


def _site_manifest(folder: Path) -> dict[str, Any] | None:
    """Reads a site folder's manifest as a run's. Its model already holds the site's local tensors."""
    manifest = read_manifest(folder / "site.json", "Restore it.")
    if manifest and "settings" not in manifest:
        raise SettingsError(f"{folder} does not describe its model yet. Join the finished run again, and it will.")
    return manifest and manifest | {"settings": manifest["settings"] | {"alone": False}}


def _refuse_log(round: int, values: Mapping[str, Any]) -> None:
    raise SettingsError("run.log adds to the round that has just ended, and this run was opened from its folder.")


@dataclass(frozen=True)
class _RunBuilder:
    """Builds a run's model and preprocessing from its manifest."""

    folder: Path
    manifest: Mapping[str, Any]
    saved: SavedModel
    model: Callable[[], nn.Module] | None
    maps: Sequence[Map] | None
    base: str | os.PathLike[str] | None
    allows_changes: bool

    @property
    def _table(self) -> Mapping[str, Any]:
        """The experiment file, which a run from Python does not have."""
        return dict((self.manifest.get("file") or {}).get("table", {}))

    @functools.cached_property
    def _file_folder(self) -> Path:
        """Where the experiment file was; or if the project has moved, the folder above the run that has its code."""
        recorded = Path((self.manifest.get("file") or {}).get("folder", "."))
        modules = set(re.findall(r'"(\w+)[\w.]*:[\w.]+"', json.dumps(self._table)))

        def has_code(folder: Path) -> bool:
            return any((folder / f"{name}.py").exists() or (folder / name / "__init__.py").exists() for name in modules)

        return next(filter(has_code, (recorded, *self.folder.parents, Path.cwd())), recorded)

    def _require_unchanged(self, what: str, code: Any, recorded: str | None, *, is_given: bool) -> None:
        """Checks that the code is what the run trained with. Bytecode is comparable only within a Python version."""
        is_comparable = self.manifest["versions"]["python"].split(".")[:2] == [*platform.python_version_tuple()[:2]]
        if self.allows_changes or not (recorded and is_comparable) or str(Digest(code)) == recorded:
            return
        changed = f"The code of the {what}, or a value that it refers to, is not what {self.folder} was trained with."
        if not is_given:
            raise SettingsError(
                f"{changed} Restore it. If it computes the same, pass --changed-code (changed_code=True)."
            )
        logger.warning("%s If it computes the same, pass changed_code=True.", changed)

    def _part(self, key: str) -> Any:
        """Builds one of Covey's own parts from its recorded settings, and any other as the experiment file names it."""
        settings = self.manifest["settings"][key]
        if isinstance(settings, dict) and (kind := PARTS[key].kinds.get(settings.get("kind", ""))):
            return kind(**{name: value for name, value in settings.items() if name != "kind"})
        if key not in self._table:
            how = "Pass it, as covey.open_run(folder, model=...)" if key == "model" else "Use the Run that made it"
            raise SettingsError(f"{self.folder} was made in Python with a {key} of your own. {how}.")
        import_from(self._file_folder)
        with located(f"{self.folder}, [{key}]"):
            part = PARTS[key].build(self._table[key])
        if key == "model" and not isinstance(part, Architecture | nn.Module):
            self._require_unchanged(key, part, self.manifest["fingerprints"].get("model code"), is_given=False)
        return part

    @functools.cached_property
    def task(self) -> Task | None:
        if not self.manifest["settings"].get("task"):
            return None
        task: Task = with_paths_from(self._file_folder, self._part("task"))
        if (
            not isinstance(task, Pretrained)
            or not (recorded := self.manifest.get("base_model"))
            or not self._uses_task_model(task)
        ):
            return task
        name, revision = (recorded["name"], recorded["revision"]) if not self.base else (str(resolved(self.base)), None)
        if Path(name).is_absolute() and not Path(name).is_dir():
            raise SettingsError(f"The base model is not in {name}. Name its folder with --base (base=).")
        return task.replace(model=name, revision=revision)

    def _uses_task_model(self, task: Task) -> bool:
        """Whether the model was the task's own."""
        return bool(self.manifest["settings"]["model"] == describe(task.model_function))

    def build(self, local: State | None) -> nn.Module:
        function, sizes = self.model, self.saved.lineage.sizes
        if function is None:
            is_from_task = self.task and (
                self._uses_task_model(self.task) or (self._table and "model" not in self._table)
            )
            function = self.task.model_function if self.task and is_from_task else self._part("model")
        elif not isinstance(function, Architecture | nn.Module):
            self._require_unchanged("model", function, self.manifest["fingerprints"].get("model code"), is_given=True)
        if isinstance(function, Architecture) and sizes:
            function = function.sized(tuple(sizes["input_shape"]), sizes["outputs"])
        with forked_globals(Key(self.manifest["settings"]["seed"]).fold("model")):
            module = unshared_module(function)
        load_weights(module, self.saved.tensors)
        module.load_state_dict(local or {}, strict=False)
        return module

    def preprocessing(self) -> Preprocessing:
        recorded = self.manifest.get("interface")
        interface = Interface(**recorded) if recorded else self._assumed_interface()
        return Preprocessing(interface, functools.partial(self._steps, interface), self.task)

    @functools.cached_property
    def _data(self) -> Data | None:
        if "data" not in self._table:
            return None
        import_from(self._file_folder)
        with located(f"{self.folder}, [data]"):
            return Data(**self._table["data"])

    @functools.cached_property
    def _supervised(self) -> data.Supervised | None:
        """The fitted preprocessing, or in a federation the one that its plan states."""
        if fitted := self.saved.lineage.recipe.get("preprocessing"):
            return data.Supervised(**fitted)
        source = self._data
        if not source or source.map or self.task or not source._given(data.Supervised):
            return None
        stated, columns = source._supervised(), (self.manifest.get("interface") or {}).get("columns", ["image"])
        return stated.replace(categories=stated.categories or {}, features=stated.features or tuple(columns))

    def _steps(self, interface: Interface) -> Sequence[Any]:
        map_names, maps = [name for name in interface.steps if name != SUPERVISED], self.maps
        if maps is None:
            maps = [self._data.map] if map_names and self._data and self._data.map else []
            if len(maps) < len(map_names):
                raise SettingsError(
                    f"The data of {self.folder} went through your own {' and '.join(map_names)}. Pass that again, as "
                    "covey.open_run(folder, map=...)."
                )
        steps: list[Any] = list(maps)
        if len(steps) == len(map_names):
            self._require_unchanged("map", steps, interface.maps_code, is_given=self.maps is not None)
        if SUPERVISED in interface.steps and self._supervised:
            steps.insert(interface.steps.index(SUPERVISED), Encoder(self._supervised, self._supervised, []))
        if not self.task:
            return steps
        sample = {name: column.filled(1) for name, column in interface.columns.items()}
        rows: data.FederatedData = _OneRow(sample if interface.is_named else (sample[INPUTS], sample[TARGETS]))
        if interface.is_named and (label := getattr(self.task, "label", None)) and interface.classes and not steps:
            sample[label] = text_column(interface.classes[:1])
        for step in steps:
            rows = rows.map(step)
        return steps_of(self.task.prepare(rows, training=False))

    def _assumed_interface(self) -> Interface:
        """Infers the interface from the settings, for an aggregator's or an older run, which has recorded none."""
        settings, task, fitted, source = self.manifest["settings"], self.task, self._supervised, self._data
        model = settings["model"] if isinstance(settings["model"], dict) else {}
        shape = tuple(self.saved.lineage.sizes.get("input_shape") or model.get("input_shape") or ())
        described = settings.get("test") or settings.get("validation") or settings.get("data") or {}
        maps = [name for name in described.get("map") or () if "FederatedData.select" not in str(name)]
        has_map = bool(source.map or len(maps) > bool(source.augment) if source else maps)
        columns: dict[str, Column] = {}
        if isinstance(task, Pretrained):
            image = {task.image: Column(dtype="uint8", shape=(8, 8, 3))} if hasattr(task, "image") else {}
            columns = dict.fromkeys(task.text_columns, Column()) | image
        elif task or has_map:
            raise SettingsError(
                f"{self.folder} does not record the columns that its {'task' if task else 'map'} reads. Predict from a "
                f"run on some such data that starts from it, with weights = {str(self.folder)!r}; or use run.model."
            )
        elif not fitted:
            is_picture = bool(source and source.source in IN_MEMORY)
            inputs = Column.of(torch.zeros(1, *shape), is_unit_picture=is_picture) if shape else Column()
            columns = {INPUTS: inputs, TARGETS: Column()}
        elif len(shape) == 3 and fitted.features:
            pixels = torch.zeros(1, *shape[1:], shape[0], dtype=torch.uint8).squeeze(3)
            columns = {fitted.features[0]: Column.of(pixels)}
        reading = carried_over(self._table.get("data", {}))
        if source and source.missing == "drop":
            reading = reading.replace(require=(*reading.require, *(source.features or ())))
        return Interface(
            outputs="sequences" if isinstance(task, CausalLM) else _outputs_by_name(str(settings["loss"])),
            classes=getattr(task or fitted, "classes", ()),
            columns=columns,
            is_named=bool(task or fitted),
            reading=reading,
            steps=(SUPERVISED,) * bool(fitted),
        )


def _outputs_by_name(loss: str) -> Outputs:
    name = loss.lower().replace("_", "")
    if "binarycrossentropy" in name or "bce" in name:
        return "logits" if "withlogits" in name else "probabilities"
    return "class logits" if "crossentropy" in name or "nllloss" in name else "values"


class _OneRow(data.FederatedData):
    """A dataset of one placeholder row, from which a task builds its preprocessing."""

    client_ids: Sequence[ClientId] = ("all",)

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def size(self, client: ClientId) -> int:
        return 1

    def read(self, client: ClientId, rows: Rows, key: Key) -> Batch:
        return self._batch
