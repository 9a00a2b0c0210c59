"""`python -m benchmarks.score FOLDER WEIGHTS` prints a contender's test accuracy."""

import sys
from pathlib import Path

import torch

from benchmarks.workload import Workload, read_examples


@torch.inference_mode()
def accuracy(folder: Path, weights: Path) -> float:
    model = Workload.read(folder).model(weights).eval()
    inputs, targets = read_examples(folder / "test.safetensors")
    predictions = torch.cat([model(batch).argmax(1) for batch in inputs.split(50)])
    return int((predictions == targets).sum()) / len(targets)


if __name__ == "__main__":
    print(accuracy(Path(sys.argv[1]), Path(sys.argv[2])))
