"""Writes a run's model with its preprocessing, in a form that needs no Covey."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from covey.core import ClientId
from covey.core.base_model import BaseModel
from covey.errors import SettingsError
from covey.inference.opening import open_run
from covey.inference.program import write_program
from covey.runs.run import Run
from covey.storage.folders import is_taken, resolved, writing
from covey.tasks.pretrained.hub import quietly
from covey.tasks.pretrained.task import Pretrained


def export(
    run: Run | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    client: ClientId | None = None,
    base: str | os.PathLike[str] | None = None,
) -> Path:
    """Saves a run's model, or with `client` a personal one, in the new folder `out`. No data is needed.

    `run` is a run, its folder, or its `best.safetensors`. A fine-tuning task's model is saved as transformers loads
    it, with its adapters merged in; `base` is its base model's folder, if that has moved. Any other is saved through
    `torch.export`, with its preprocessing, its class names and a script that predicts.
    """
    if is_taken(target := resolved(out)):
        raise SettingsError(f"{target} exists. Name a new or empty folder.")
    run = run if isinstance(run, Run) else open_run(run, base=base)
    preprocessing = run._preprocessing()
    model = replace(run)._model_to_use(client)  # of a copy, since merging changes the module
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".covey-") as scratch:
            # A personal model is for its owner alone, as clients' states are.
            (folder := Path(scratch) / "model").mkdir(0o777 if client is None else 0o700)
            if not isinstance(task := preprocessing.task, Pretrained):
                write_program(model, preprocessing, folder)
            elif BaseModel.of(model) and hasattr(model, "peft_config") == bool(task.lora_rank):
                with quietly():
                    task.save_merged(model, folder)
            else:
                raise SettingsError(
                    "This run has a model of your own in place of its task's. Save it as transformers does, with "
                    "run.model.save_pretrained(folder), after merge_and_unload() if it has adapters."
                )
            folder.replace(target)
    return target
