"""FLAIR's shape: 41,131 users of heavy-tailed size, with 256x256 JPEGs that every round really decodes."""

from benchmarks.data.measure import all_processes_mb, counts, measured  # isort: skip (it notes the bare import first)

import io
import struct
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn

import covey
from covey import client, data, sample
from covey.data.formats.tfrecord import masked_crc

USERS, LARGEST = 41_131, 4151


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _record(rng: np.random.Generator) -> bytes:
    image, content = Image.new("RGB", (256, 256), tuple(rng.integers(256, size=3))), io.BytesIO()
    for _ in range(4):
        ImageDraw.Draw(image).ellipse(sorted(rng.integers(256, size=4)), tuple(rng.integers(256, size=3)))
    image.save(content, "JPEG")
    features = {"image": _field(1, _field(1, content.getvalue()))}
    for name, classes in (("label", 17), ("fine_grained_label", 1628)):
        features[name] = _field(3, _field(1, b"".join(map(_varint, rng.choice(classes, 3, replace=False).tolist()))))
    example = _field(
        1, b"".join(_field(1, _field(1, name.encode()) + _field(2, own)) for name, own in features.items())
    )
    return b"".join(part + struct.pack("<I", masked_crc(part)) for part in (struct.pack("<Q", len(example)), example))


def write(folder: Path) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    records = [_record(rng) for _ in range(2000)]
    sizes = np.ceil(rng.lognormal(0.35, 1.85, USERS)).clip(max=LARGEST).astype(int)
    (folder / "flair/train").mkdir(parents=True, exist_ok=True)
    for user, size in enumerate(sizes):
        (folder / f"flair/train/{user}@N00.tfrecords").write_bytes(
            b"".join(records[at] for at in rng.integers(2000, size=size))
        )
    return {"images": int(sizes.sum()), "median": int(np.median(sizes)), "largest": int(sizes.max())}


def convert(folder: Path) -> dict[str, Any]:
    return measured(lambda: counts(data.write(folder / "flair-store", data.open(folder / "flair"), overwrite=True)))


def _thumbnails(batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    return batch["image"][:, 16::32, 16::32].flatten(1) / 255, batch["labels"]


def _train(path: Path) -> dict[str, Any]:
    """Memory is summed over all processes, as pairs of all that is resident and what no file backs."""

    def memory_by_round(rounds: int, seed: int) -> tuple[list[tuple[float, float]], float]:
        experiment = covey.Experiment(
            model=lambda: nn.Linear(192, 17),
            loss=F.binary_cross_entropy_with_logits,
            data=data.open(path).map(_thumbnails),
            sampler=sample.Uniform(cohort=200),
            client=client.LocalSGD(lr=0.1, batch_size=16),
            seed=seed,
        )
        steps = [(all_processes_mb(), run.metrics["seconds"]) for run in experiment.iterate(rounds, progress=False)]
        return [memory for memory, _ in steps], median(seconds for _, seconds in steps)

    def rounded(pair: Any) -> list[float]:
        return [round(float(own), 1) for own in pair]

    memory, seconds = memory_by_round(500, 0)
    at_rest = np.array(all_processes_mb())
    further = [memory_by_round(10, seed)[0][-1] for seed in range(1, 6)]
    return {
        "round_ms": round(1000 * seconds),
        "mb_at_round": {round_: rounded(memory[round_ - 1]) for round_ in (10, 50, 100, 200, 300, 400, 500)},
        "growth_50_to_500_mb": rounded(np.subtract(memory[499], memory[49])),
        "mb_at_round_10_of_further_runs": list(map(rounded, further)),
        "growth_over_five_runs_mb": rounded(all_processes_mb() - at_rest),
    }


def train_on_tfrecords(folder: Path) -> dict[str, Any]:
    return _train(folder / "flair")


def train_on_store(folder: Path) -> dict[str, Any]:
    return _train(folder / "flair-store")
