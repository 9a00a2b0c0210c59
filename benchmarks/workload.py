"""An experiment in plain torch, as the peers read it: they never import Covey."""

import json
import pickle
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

Examples = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The settings. Clients are numbered by position, and their examples are stored in that order."""

    method: str  # one of `export.MIRRORED`
    engines: list[str]  # those that can run it, with the one that `auto` chooses first
    convolutional: bool
    values: int
    padding: int  # the target that the loss leaves out
    lr: float | None
    batch_size: int | None
    epochs: int
    momentum: float
    weight_decay: float
    max_grad_norm: float | None
    mu: float
    privacy: dict[str, float]
    server_rates: list[float]
    compressor: dict[str, float]
    attackers: list[int]
    sizes: list[int]
    tokens: list[int] | None  # each client's weight, where texts are padded for each batch
    cohorts: list[list[int]]

    @classmethod
    def read(cls, folder: Path) -> "Workload":
        return cls(**json.loads((folder / "workload.json").read_text()))

    def write(self, folder: Path) -> None:
        (folder / "workload.json").write_text(json.dumps(asdict(self)))

    def clients(self, folder: Path, device: str = "cpu") -> list[Examples]:
        inputs, targets = read_examples(folder / "train.safetensors", device)
        return list(zip(inputs.split(self.sizes), targets.split(self.sizes), strict=True))

    def trimmed(self, inputs: Tensor, targets: Tensor) -> Examples:
        """Texts are stored at one length, and a batch is cut to its longest."""
        if not self.tokens:
            return inputs, targets
        width = max((targets != self.padding).any(0).nonzero().flatten().tolist(), default=0) + 1
        return inputs[:, :width], targets[:, :width]

    def batch_loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        inputs, targets = self.trimmed(inputs, targets)
        return self.loss(model(inputs), targets)

    def loss(self, output: Any, targets: Tensor) -> Tensor:
        scores = class_scores(output)
        if scores.ndim == 3:  # torch would copy a sequence's scores to transpose them
            scores, targets = scores.mT.flatten(0, 1), targets.flatten()
        return cross_entropy(scores, targets, ignore_index=self.padding)


def class_scores(output: Any) -> Tensor:
    """With the classes in dimension 1. A model from transformers has them last, and inside an object."""
    return output if isinstance(output, Tensor) else output.logits.mT


def read_model(folder: Path, device: str = "cpu", *, channels_last: bool = False) -> nn.Module:
    """The very module that Covey trains, at its initial weights. Its classes were pickled with it."""
    model = pickle.loads((folder / "model.pickle").read_bytes()).to(device)
    return model.to(memory_format=torch.channels_last) if channels_last else model


def write_weights(model: nn.Module, path: Path) -> None:
    save_file({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()}, path)


def write_examples(batches: Iterable[Examples], path: Path) -> None:
    inputs, targets = zip(*batches, strict=True)
    if isinstance(inputs[0], dict):  # texts, which were padded for each batch
        width = max(batch.shape[1] for batch in targets)
        inputs = [pad(batch["input_ids"], (0, width - batch["input_ids"].shape[1])) for batch in inputs]
        targets = [pad(batch, (0, width - batch.shape[1]), value=-100) for batch in targets]
    save_file({"inputs": torch.cat(inputs), "targets": torch.cat(targets)}, path)


def read_examples(path: Path, device: str = "cpu") -> Examples:
    stored = load_file(path, device)
    return stored["inputs"], stored["targets"]
