"""Telling a lack of memory from other errors. torch reports it in several ways."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )
