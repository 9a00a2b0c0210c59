"""Finds the layers of a model that have a faster implementation with the same gradients, and switches them to it."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from covey.core import ClientRule, Weights
from covey.core.layout import as_real
from covey.core.part import promised
from covey.engine.blame import suppress_unless_out_of_memory
from covey.engine.deferred import Deferred
from covey.engine.frozen_layers import large_frozen_layers, speed_up_frozen
from covey.engine.job import ClientTask
from covey.engine.logits import defer_logits, widest_head
from covey.engine.pooled import can_defer, defer_convolution
from covey.engine.replica import Replica
from covey.engine.sequential import Sequential
from covey.engine.tables import large_tables
from covey.engine.trial import sketched


@dataclass(frozen=True)
class FastLayers:
    """The names of the layers that get each optimisation."""

    deferred: tuple[str, ...] = ()
    """The output layer of a language model, and the convolutions that are followed by max pooling."""
    sparse: tuple[str, ...] = ()
    """The embeddings whose gradients have only the rows that a batch has read."""
    frozen: tuple[str, ...] = ()
    """The large frozen linear layers. A stack cannot use their custom backward pass."""

    def apply(self, replica: Replica) -> None:
        """Switches the replica's layers over, until its next reset."""
        layers: dict[str, Any] = dict(replica.module.named_modules())
        for name in self.deferred:
            (defer_convolution if isinstance(layers[name], nn.Conv2d) else defer_logits)(layers[name])
        for name in self.sparse:
            layers[name].sparse = True
        for name in self.frozen:
            speed_up_frozen(layers[name])

    def apply_permanently(self, replica: Replica) -> None:
        self.apply(replica)
        replica.attributes.save(replica.module)


def find_fast_layers(engine: Sequential, weights: Weights, task: ClientTask, on_cpu: bool) -> FastLayers:
    """Returns the optimisations that take effect and leave a batch's gradients unchanged, and applies them."""
    replica, rule, trials = engine.replica, engine.rule, _Trials(engine, weights, task)
    fast_layers, sgd = FastLayers(), promised(rule, "sgd_settings")
    if _is_builtin(rule):
        fast_layers = trials.with_more(fast_layers, deferred=widest_head(replica.module))
    if replica.channels_last:
        convolutions = tuple(name for name, layer in replica.module.named_modules() if can_defer(layer))
        fast_layers = trials.with_more(fast_layers, deferred=convolutions)
    if on_cpu and sgd and sgd.is_plain:
        fast_layers = trials.with_more(fast_layers, sparse=tuple(large_tables(replica.module)))
    replica.reset(weights)
    fast_layers.apply_permanently(replica)
    return fast_layers


def with_frozen_layers(fast_layers: FastLayers, engine: Sequential, weights: Weights, task: ClientTask) -> FastLayers:
    """Adds the large frozen linear layers, which only the sequential engine on a CPU can speed up."""
    engine.replica.reset(weights)
    layers = large_frozen_layers(engine.replica.module) if _is_builtin(engine.rule) else ()
    return _Trials(engine, weights, task).with_more(fast_layers, frozen=layers)


def _is_builtin(rule: ClientRule) -> bool:
    """Whether the rule is Covey's. Only those are known to pass the output to the loss, and take one gradient."""
    return rule.uses_loss and type(rule).train.__module__.startswith("covey.")


@dataclass
class _Trials:
    engine: Sequential
    weights: Weights
    task: ClientTask

    def with_more(self, fast_layers: FastLayers, **more: tuple[str, ...]) -> FastLayers:
        """Adds those of these layers whose optimisation takes effect, unless that changes the gradients."""
        candidate = replace(fast_layers, **{kind: getattr(fast_layers, kind) + names for kind, names in more.items()})
        if candidate == fast_layers:
            return fast_layers
        with suppress_unless_out_of_memory(), warnings.catch_warnings(action="ignore"):
            actual, fused = self._run(candidate)
            if fused != candidate.deferred:
                return self.with_more(fast_layers, deferred=fused[len(fast_layers.deferred) :])
            if (actual - self._expected).norm() <= 1e-4 * self._expected.norm():
                return candidate
        return fast_layers

    @cached_property
    def _expected(self) -> Tensor:
        return self._run(FastLayers())[0]

    def _run(self, fast_layers: FastLayers) -> tuple[Tensor, tuple[str, ...]]:
        """Returns the gradients, and the deferred layers whose full output was never needed."""
        replica, objective, task = self.engine.replica, self.engine.objective, self.task
        layers = dict(replica.module.named_modules())
        replica.reset(self.weights)
        fast_layers.apply(replica)
        (inputs, targets), outputs = next(iter(task.batches())), dict[nn.Module, Tensor]()
        task.key.seed_globals()
        with ExitStack() as context:
            context.enter_context(replica.generators.following(task.key))
            for name in fast_layers.deferred:
                context.enter_context(
                    layers[name].register_forward_hook(lambda layer, _, y: outputs.update({layer: y}))
                )
            objective.loss(objective.forward(replica.module, inputs), targets).value.backward()
        fused = {layer for layer, y in outputs.items() if isinstance(y, Deferred) and not y.origin.is_computed}
        dense = (torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in replica.parameters)
        gradients = torch.cat([sketched(as_real(gradient).flatten()).float() for gradient in dense])
        return gradients, tuple(name for name in fast_layers.deferred if layers[name] in fused)
