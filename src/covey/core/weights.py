"""Reads saved weights, and loads them into a module."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from covey.core.base_model import BaseModel, base_tensors
from covey.core.layout import check_patterns, matches
from covey.core.tensor_files import read_tensors
from covey.core.tree import dense_parts, sparse_tensor
from covey.errors import SettingsError, listed

_COMPILED = "_orig_mod."
EXTRA_STATE = "extra_state"
"""The note in a model's file that holds, as JSON, the entries of its state dict that are not tensors."""
BASE_MODEL = "covey_base_model"
"""The note that names the pretrained model whose frozen tensors the file leaves out."""


def extra_state(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in module.state_dict().items() if name.rpartition(".")[2] == "_extra_state"}


def storable(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors in forms that safetensors has: complex128 as pairs, and a sparse one as its parts."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            continue
        if tensor.layout is not torch.strided:
            (indices, values), shape = dense_parts(tensor), torch.tensor(tensor.shape)
            tensors |= {f"{name}%indices": indices, f"{name}%values": values, f"{name}%shape": shape}
        elif tensor.dtype is torch.complex128:
            tensors[f"{name}%complex"] = torch.view_as_real(tensor.resolve_conj())
        else:
            tensors[name] = tensor
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def restored(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undoes `storable`."""
    tensors = {}
    for key, tensor in stored.items():
        name, _, form = key.rpartition("%")
        if form == "complex" and name:
            tensors[name] = torch.view_as_complex(tensor.clone())
        elif form == "values" and name:
            indices, shape = stored[f"{name}%indices"], stored[f"{name}%shape"].tolist()
            tensors[name] = sparse_tensor(indices, tensor, tuple(shape)).coalesce()
        elif not (name and form in ("indices", "shape")):
            tensors[key] = tensor
    return tensors


def _in_layout_of(target: Any, saved: Any) -> Any:
    is_sparse = isinstance(target, Tensor) and target.layout is not torch.strided
    return saved.to_sparse(layout=target.layout) if is_sparse else saved


def read_weights(path: Path) -> dict[str, Any]:
    """Reads a model's state dict from a safetensors file, or from the run folder that holds one."""
    file = path / "model.safetensors" if path.is_dir() else path
    if file.with_name("adapter_config.json").exists() and (file.name.startswith("adapter") or not file.exists()):
        raise SettingsError(f"{file.parent} holds an adapter for peft. Name the run folder around it.")
    try:
        tensors, notes = read_tensors(file)
        base = {f"%{BASE_MODEL}": BaseModel(**json.loads(notes[BASE_MODEL]))} if BASE_MODEL in notes else {}
        return {**restored(tensors), **json.loads(notes.get(EXTRA_STATE, "{}")), **base}
    except OSError as error:
        raise SettingsError(
            f"Cannot read the weights in {file}: {error.strerror}. Name a run folder or a safetensors file."
        ) from None
    except (TypeError, ValueError):
        raise SettingsError(
            f"{file} is not a whole safetensors file. Covey unpickles nothing, so convert a .pt file with "
            "safetensors.torch.save_file(torch.load(path), new_path)."
        ) from None


def load_weights(module: nn.Module, saved: Mapping[str, Any], reinitialize: Sequence[str] = ()) -> str:
    """Like `load_state_dict`, but tied weights may be saved under one name, and a base model as only its digest.

    Tensors that match `reinitialize` keep their initial values, and saved ones that the module lacks are then ignored.
    Returns a sentence that names both kinds, or an empty string.
    """
    state, saved = module.state_dict(keep_vars=True), dict(saved)
    if base := saved.pop(f"%{BASE_MODEL}", None):
        base.require(BaseModel.of(module))
        saved = base_tensors(module) | saved
    # `torch.compile` adds a prefix to the names, and the same model may be loaded with or without it.
    names = {name.replace(_COMPILED, ""): name for name in state}
    saved = {names.get(name.replace(_COMPILED, ""), name): tensor for name, tensor in saved.items()}
    check_patterns("reinitialize", reinitialize, list(state))
    new = {name: value for name, value in state.items() if matches([name], reinitialize)}
    unused = [name for name in saved if reinitialize and name not in state]
    saved = {name: value for name, value in saved.items() if name not in (*new, *unused)}
    by_tensor = {id(state[name]): tensor for name, tensor in saved.items() if name in state}
    aliases = {name: by_tensor[id(tensor)] for name, tensor in state.items() if id(tensor) in by_tensor}
    if tied := new.keys() & aliases:
        raise SettingsError(f"{min(tied)!r} is tied to a tensor that is loaded. Have reinitialize match both or none.")
    others = {name: value for name, value in state.items() if not isinstance(value, Tensor)}
    loaded = {name: _in_layout_of(state.get(name), value) for name, value in {**aliases, **saved}.items()}
    try:
        module.load_state_dict(others | new | loaded)
    except RuntimeError as error:
        problems = " ".join(str(error).split("\n\t")[1:4])
        advice = _advice({name: value for name, value in state.items() if name not in (*new, *others)}, loaded)
        raise SettingsError(f"The saved weights are of another model. {problems[:600]}{advice}") from None
    unused_ones = f", and the saved {listed('tensor', unused)} had no place" if unused else ""
    return f"The {listed('tensor', new)} started from scratch{unused_ones}." if new else ""


def _advice(state: Mapping[str, Tensor], loaded: Mapping[str, Any]) -> str:
    """Says how to load the rest, if only a few layers do not fit."""
    unfit = [name for name, tensor in state.items() if getattr(loaded.get(name), "shape", None) != tensor.shape]
    layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in unfit))
    if not 0 < len(layers) <= 4 or len(unfit) == len(state):
        return ""
    return f" To take the rest and train these from scratch, add to the setting reinitialize: {json.dumps(layers)}."
