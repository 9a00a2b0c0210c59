"""An experiment in plain torch, as the peers read it: they never import Covey."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

Examples = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The settings. Clients are numbered by position, and their examples are stored in that order."""

    kind: str
    widths: list[int]  # of an MLP, from its inputs to its outputs
    lr: float
    batch_size: int
    epochs: int
    sizes: list[int]
    cohorts: list[list[int]]

    @classmethod
    def read(cls, folder: Path) -> "Workload":
        return cls(**json.loads((folder / "workload.json").read_text()))

    def write(self, folder: Path) -> None:
        (folder / "workload.json").write_text(json.dumps(asdict(self)))

    def clients(self, folder: Path) -> list[Examples]:
        inputs, targets = read_examples(folder / "train.safetensors")
        return list(zip(inputs.split(self.sizes), targets.split(self.sizes), strict=True))

    def model(self, weights: Path) -> nn.Sequential:
        model = nn.Sequential(*(_cnn() if self.kind == "cnn" else _mlp(self.widths)))
        stored = load_file(weights)
        names = [name for name, _ in model.named_parameters()]
        model.load_state_dict({names[int(position)]: tensor for position, tensor in stored.items()})
        return model


def write_weights(model: nn.Module, path: Path) -> None:
    """Store parameters by position, since each framework names them in its own way."""
    save_file({str(position): p.detach().contiguous() for position, p in enumerate(model.parameters())}, path)


def write_examples(batches: Iterable[Examples], path: Path) -> None:
    inputs, targets = zip(*batches, strict=True)
    save_file({"inputs": torch.cat(inputs), "targets": torch.cat(targets)}, path)


def read_examples(path: Path) -> Examples:
    stored = load_file(path)
    return stored["inputs"], stored["targets"]


def _mlp(widths: list[int]) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return layers[:-1]


def _cnn() -> list[nn.Module]:
    return [
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10)),
    ]
