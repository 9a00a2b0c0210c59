"""Replays steps as CUDA graphs, which launch all of a step's kernels at the cost of one."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from covey.core.tree import cloned

Step = Callable[[], None]


def recorder(device: torch.device) -> Callable[[Step], Step] | None:
    """Returns a function that captures a step without running it, or None if the device has no graphs."""
    if device.type != "cuda":
        return None
    pool = torch.cuda.graph_pool_handle()  # a step leaves nothing in it, so graphs can share it in any order
    graphs = list[torch.cuda.CUDAGraph]()  # discarded ones too, since torch ends a pool with its last graph

    def capture(step: Step) -> Step:
        graphs.append(graph := torch.cuda.CUDAGraph())
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture would leave its own stream current
            torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
        ):
            step()
        return graph.replay

    return capture


class Replays:
    """Keeps a graph for each shape of step. A step reads and writes only tensors that stay where they are."""

    def __init__(self, device: torch.device, state: Sequence[Tensor]) -> None:
        """`state` has every tensor that a step writes."""
        self._capture, self._state = recorder(device), state
        self._graphs: dict[Hashable, Step] = {}
        self._failures: dict[Hashable, str] = {}

    def run(self, shape: Hashable, step: Step) -> str | None:
        """Takes the step, and returns why it could not be captured, if so. The result is bitwise the same."""
        if shape in self._graphs:
            self._graphs[shape]()
        elif shape in self._failures or not self._capture:
            step()
        else:
            before = cloned(self._state)
            step()
            expected = cloned(self._state)
            try:
                replay = self._capture(step)
                self._restore(before)
                replay()
                if all(map(_are_identical, self._state, expected)):
                    self._graphs[shape] = replay
                else:
                    self._failures[shape] = "its replay gave other values than the step itself"
            except RuntimeError as error:
                self._failures[shape] = str(error).partition("\n")[0].rstrip(".")
            self._restore(expected)
        return self._failures.get(shape)

    def _restore(self, saved: Sequence[Tensor]) -> None:
        for tensor, values in zip(self._state, saved, strict=True):
            tensor.copy_(values)


def _are_identical(one: Tensor, other: Tensor) -> bool:
    return one.flatten().view(torch.uint8).equal(other.flatten().view(torch.uint8))
