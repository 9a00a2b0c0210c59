"""`python -m benchmarks.score FOLDER WEIGHTS` prints a contender's test accuracy and loss."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.workload import Workload, class_scores, read_examples, read_model


@torch.inference_mode()
def score(folder: Path, weights: Path) -> tuple[float, float]:
    workload, model = Workload.read(folder), read_model(folder).eval()
    model.load_state_dict(load_file(weights))
    right = loss = counted = 0.0
    for batch in zip(*(own.split(50) for own in read_examples(folder / "test.safetensors")), strict=True):
        inputs, targets = workload.trimmed(*batch)
        scores, count = class_scores(model(inputs)), int((targets != workload.padding).sum())
        right += int(((scores.argmax(1) == targets) & (targets != workload.padding)).sum())
        loss, counted = loss + count * float(workload.loss(scores, targets)), counted + count
    return right / counted, loss / counted


if __name__ == "__main__":
    print(*score(Path(sys.argv[1]), Path(sys.argv[2])))
