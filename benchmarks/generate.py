"""Writes the data of the workloads `lstm`, `lora` and `resnet`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from covey import data

FOLDER = Path(__file__).parent / "workloads/generated"
WORDS = 10_000


def users(count: int, rng: np.random.Generator) -> Iterator[tuple[str, dict[str, list[str]]]]:
    """Log-normal numbers of sentences of 3 to 24 words, whose frequencies follow Zipf's law."""
    frequencies = 1 / np.arange(1, WORDS + 1)
    for user in range(count):
        lengths = rng.integers(3, 25, int(np.ceil(rng.lognormal(3.6, 1.0))))
        ranks = rng.choice(WORDS, lengths.sum(), p=frequencies / frequencies.sum())
        sentences = np.split(ranks, lengths.cumsum()[:-1])
        yield str(user), {"tokens": [" ".join(f"w{rank}" for rank in sentence) for sentence in sentences]}


def sentences() -> None:
    rng = np.random.default_rng(0)
    for split, count in (("train", 1000), ("test", 5)):
        data.write(FOLDER / "sentences", users(count, rng), split, overwrite=True)
    (FOLDER / "stackoverflow.word_count").write_text("".join(f"w{rank} {WORDS - rank}\n" for rank in range(WORDS)))


def photos() -> None:
    """Fashion-MNIST enlarged to colour JPEGs of 96x96, 16 to a client, so that accuracy means something."""
    for split, count in (("train", 1600), ("test", 256)):
        images = data.fashion_mnist(split)
        for at in range(count):
            pixels, label = images[at]
            file = FOLDER / f"photos/{split}/{at // 16}/{label}/{at}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * pixels[0]).byte().numpy()).resize((96, 96)).convert("RGB").save(file)


if __name__ == "__main__":
    sentences()
    photos()
