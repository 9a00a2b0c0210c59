"""The process-wide settings on which a result's bits depend."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from threadpoolctl import threadpool_limits


def thread_variables(threads: int) -> dict[str, str]:
    """The environment of a new process whose numerical libraries keep to `threads`."""
    names = (
        "OMP_NUM_THREADS",
        "MKL_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "NUMEXPR_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
    )
    return dict.fromkeys(names, str(threads))


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        with threadpool_limits(threads):
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True, slots=True)
class TorchSettings:
    """What a script may have set, and its workers must set too."""

    dtype: torch.dtype
    matmul_precision: str
    uses_onednn: bool

    @classmethod
    def current(cls) -> "TorchSettings":
        return cls(torch.get_default_dtype(), torch.get_float32_matmul_precision(), bool(torch.backends.mkldnn.enabled))

    def apply(self) -> None:
        torch.set_default_dtype(self.dtype)
        torch.set_float32_matmul_precision(self.matmul_precision)
        torch.backends.mkldnn.enabled = self.uses_onednn  # type: ignore[assignment]
