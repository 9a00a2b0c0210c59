"""Identifies the pretrained model that a module from transformers or peft starts from."""

import logging
import sys
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from xxhash import xxh3_128

from covey.core.layout import Layout, Role
from covey.core.tree import dense_parts, raw_bytes
from covey.errors import SettingsError, listed

logger = logging.getLogger("covey")

REVISION = "_covey_revision"
"""The attribute of a transformers model that holds its commit on the Hub, if Covey has loaded it."""


@dataclass(frozen=True)
class BaseModel:
    name: str
    revision: str | None
    """Its commit on the Hugging Face Hub. A folder has none."""
    digest: str
    """A hash of its weights' types, shapes and values."""

    @classmethod
    def of(cls, module: nn.Module) -> "BaseModel | None":
        models = _instances(module, "transformers.modeling_utils", "PreTrainedModel")
        frozen = base_tensors(module)
        if not (models or frozen):
            return None
        digest = xxh3_128()
        for tensor in {id(each): each for each in frozen.values() or models[0].base_model.parameters()}.values():
            digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
            for part in dense_parts(tensor):
                digest.update(raw_bytes(part))
        name = models[0].name_or_path if models else ""
        revision = getattr(models[0], REVISION, None) or _cached_revision(name) if name else None
        return cls(name, revision, f"xxh3-128:{digest.hexdigest()}")

    def __str__(self) -> str:
        revision = f" at revision {self.revision}" if self.revision else ""
        return f"{self.name or 'a model without a name'}{revision} ({self.digest})"

    def require(self, other: "BaseModel | None") -> None:
        """Raises unless weights that were trained on this base model fit the other one."""
        if other is None or other.digest != self.digest:
            fix = f'Set revision = "{self.revision}"' if self.revision else "Restore that model"
            raise SettingsError(
                f"The base model has changed. The saved weights were trained on {self}, and it is now "
                f"{other or 'not a peft model'}. {fix}, with the same dtype as before."
            )


@dataclass(frozen=True)
class Saving:
    """What a model's files hold."""

    base: BaseModel | None = None
    left_out: Set[str] = frozenset()
    """The names of the base model's frozen tensors. Its digest stands for them."""
    has_adapter: bool = False
    """Whether the model is also saved as peft does it."""


def adapter_holds(module: Any, layout: Layout) -> bool:
    """Whether this is a peft model whose adapter has all that training changes. If it lacks some, a warning says so."""
    if module not in _instances(module, "peft", "PeftModel"):
        return False
    from peft import get_peft_model_state_dict

    saved = get_peft_model_state_dict(module, adapter_name=module.active_adapter, save_embedding_layers=False)
    pointers = {tensor.data_ptr() for tensor in saved.values()}
    changing = layout[Role.TRAINED] + layout[Role.AVERAGED]
    is_complete = getattr(module.active_peft_config, "is_prompt_learning", False)  # which saves what it computes
    lacking = [slot.name for slot in changing if not is_complete and slot.of(module).data_ptr() not in pointers]
    if lacking:
        logger.warning(
            "No adapter folder is written, since peft would not save the %s. List each one's layer under peft's "
            "modules_to_save, or the tensor under frozen=.",
            listed("tensor", lacking),
        )
    return not lacking and list(module.peft_config) == ["default"]  # peft puts any other into a subfolder


def base_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns the frozen parameters beneath any peft adapters, by their names in the state dict.

    It leaves out the adapters' parameters, even if frozen, and the original of a head that peft has copied.
    """
    ids = set[int]()
    for model in _instances(module, "peft", "PeftModel"):
        marks = {*model.peft_config, "original_module"}
        named = model.named_parameters()
        ids |= {id(tensor) for name, tensor in named if not tensor.requires_grad and marks.isdisjoint(name.split("."))}
    return {name: tensor for name, tensor in module.named_parameters(remove_duplicate=False) if id(tensor) in ids}


def _instances(module: nn.Module, library: str, name: str) -> list[Any]:
    """Finds a library's modules without importing it, since none can exist before it is imported."""
    kind = getattr(sys.modules.get(library), name, ())
    return [layer for layer in module.modules() if isinstance(layer, kind)]


def _cached_revision(name: str) -> str | None:
    """Returns the commit that `from_pretrained` last fetched under this name."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not a valid name on the Hub
        if not Path(name).is_dir() and isinstance(path := try_to_load_from_cache(name, "config.json"), str):
            return Path(path).parent.name
    return None
