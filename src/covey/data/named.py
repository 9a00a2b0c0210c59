"""Datasets that Covey knows by name. Each is a torch dataset of (image, label) with pixels in [0, 1]."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from covey.data.download import cache_folder, download
from covey.data.examples import Arrays, Examples, Images
from covey.data.formats.idx import read_idx
from covey.errors import DataError, SettingsError, suggest

Half = Literal["train", "test"]
Folder = str | os.PathLike[str] | None


def digits(split: Half = "train") -> Examples:
    """The 8x8 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, 1998).

    Of the 1,797 images every fifth is in the test split.
    """
    from sklearn.datasets import load_digits

    _check(split)
    pixels, labels = load_digits(return_X_y=True)
    chosen = (np.arange(len(labels)) % 5 == 0) == (split == "test")
    return Arrays((pixels[chosen] / 16).astype(np.float32).reshape(-1, 1, 8, 8), labels[chosen].astype(np.int64))


def mnist(split: Half = "train", path: Folder = None) -> Examples:
    """MNIST (LeCun, Cortes and Burges), from the IDX files in `path` or else downloaded once into the cache."""
    return _MNIST.open(split, path)


def fashion_mnist(split: Half = "train", path: Folder = None) -> Examples:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence).

    It is read from the IDX files in `path`, or from Debian's `dataset-fashion-mnist`, or else downloaded once.
    """
    return _FASHION_MNIST.open(split, path)


def _check(split: str) -> None:
    if split not in ("train", "test"):
        raise SettingsError(f"This dataset has no split {split!r}. {suggest(split, ['train', 'test'])}")


@dataclass(frozen=True)
class IdxDataset:
    name: str
    url: str
    sha256: Mapping[str, str]
    torchvision_name: str
    system_folder: Path | None = None

    def open(self, split: Half, path: Folder) -> Examples:
        _check(split)
        prefix = "train" if split == "train" else "t10k"
        files = [self._find(f"{prefix}-{name}-ubyte", path) for name in ("images-idx3", "labels-idx1")]
        images, labels = map(read_idx, files)
        if images.ndim != 3 or images.dtype != np.uint8 or labels.shape != images.shape[:1]:
            raise DataError(
                f"{files[0]} and {files[1]} should hold byte images and one label for each, "
                f"but hold {images.dtype}{list(images.shape)} and {labels.dtype}{list(labels.shape)}."
            )
        return Images(images[:, None], labels.astype(np.int64))

    def _find(self, name: str, path: Folder) -> Path:
        cache = cache_folder() / self.name
        if path is None:
            folders = [folder for folder in (self.system_folder, cache) if folder]
        else:
            given = Path(path).expanduser()
            folders = [given, given / "raw", given / self.torchvision_name / "raw"]
        # Some archives unpack to "train-images.idx3-ubyte".
        for file in (
            folder / form for folder in folders for form in (name, f"{name}.gz", name.replace("-idx", ".idx"))
        ):
            if file.is_file():
                return file
        if path is not None:
            raise DataError(
                f"There is no {name} or {name}.gz in {path}. Correct the path, or leave it out to download."
            )
        download(f"{self.url}{name}.gz", cache / f"{name}.gz", self.sha256[name])
        return cache / f"{name}.gz"


_MNIST = IdxDataset(
    name="mnist",
    url="https://storage.googleapis.com/cvdf-datasets/mnist/",
    sha256={
        "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    },
    torchvision_name="MNIST",
)
_FASHION_MNIST = IdxDataset(
    name="fashion-mnist",
    url="https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    sha256={
        "train-images-idx3-ubyte": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    },
    torchvision_name="FashionMNIST",
    system_folder=Path("/usr/share/datasets/fashion-mnist"),
)
