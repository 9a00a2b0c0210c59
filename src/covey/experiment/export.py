"""Writes a fine-tuned model whole, as transformers loads it."""

import os
from pathlib import Path
from typing import Any

from covey import tasks
from covey.core.part import describe
from covey.core.randomness import forked_globals
from covey.core.weights import load_weights, read_weights
from covey.errors import SettingsError
from covey.runs.folder import RunFolder
from covey.runs.run import Run
from covey.storage.folders import is_taken, resolved, writing
from covey.tasks.pretrained.hub import quietly

_TASKS = {task.kind: task for task in (tasks.CausalLM, tasks.TextClassification, tasks.ImageClassification)}


def export(
    run: Run | str | os.PathLike[str], out: str | os.PathLike[str], *, base: str | os.PathLike[str] | None = None
) -> Path:
    """Saves a run's model with its adapters merged in, and its tokenizer or image processor, in the new folder `out`.

    `run` is a run of a fine-tuning task, its folder, or its `best.safetensors`. No data is needed. `base` is
    the base model's folder, if that is not where the run found it.
    """
    if (given := run.folder if isinstance(run, Run) else run) is None:
        raise SettingsError("Only a run that was saved can be exported. Give that run a folder, as out.")
    source, target = resolved(given), resolved(out)
    folder = RunFolder(source.parent if source.is_file() else source)
    if (manifest := folder.read_manifest()) is None:
        raise SettingsError(f"{source} is not a run folder, as it has no experiment.json. Name the one given to --out.")
    settings: dict[str, Any] = dict(manifest["settings"].get("task") or {})
    kind = _TASKS.get(settings.pop("kind", ""))
    if kind is None or manifest["settings"]["model"] != describe(kind(**settings).model_function):
        raise SettingsError(
            f"Only the model of a task ({', '.join(_TASKS)}) can be exported, and {folder.path} has another. "
            "For a peft model of your own, call run.model.merge_and_unload().save_pretrained(folder)."
        )
    if is_taken(target):
        raise SettingsError(f"{target} exists. Name a new or empty folder.")
    recorded, relative_to = manifest["base_model"], (manifest.get("file") or {}).get("folder", ".")
    model_name, revision = (recorded["name"], recorded["revision"]) if base is None else (str(resolved(base)), None)
    if Path(model_name).is_absolute() and not Path(model_name).is_dir():
        raise SettingsError(f"The base model is not in {model_name}. Name its folder with --base (base=).")
    settings |= {"model": model_name, "revision": revision, "relative_to": relative_to}
    task = kind(**settings)
    with forked_globals():
        model = task.model_function()
    load_weights(model, read_weights(source))
    with writing(target), quietly():
        task.save_merged(model, target)
    return target
