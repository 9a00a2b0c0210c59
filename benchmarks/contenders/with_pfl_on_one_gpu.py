"""One of several ranks of pfl that share a GPU. pfl would choose NCCL, which wants a GPU for each."""

import functools
import os
import runpy

import torch

if __name__ == "__main__":
    os.environ["LOCAL_RANK"] = "0"  # which pfl takes for the GPU's number
    with_gloo = functools.partial(torch.distributed.init_process_group, "gloo")
    torch.distributed.init_process_group = lambda backend, **options: with_gloo(**options)
    runpy.run_module("benchmarks.contenders.with_pfl", run_name="__main__")
