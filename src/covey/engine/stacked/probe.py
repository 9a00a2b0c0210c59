"""Tests before round 1 whether the experiment can be stacked, and whether that matches the sequential engine."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.core import BUFFERS, DELTA, Key, Layout, Role, Schedule, Slot, State, Update, Updates, Weights
from covey.core.layout import as_real
from covey.core.memory import is_out_of_memory
from covey.core.part import promised
from covey.core.randomness import python_draws, torch_draws
from covey.core.tree import checksum, cloned, leaves, map_leaves, take_rows, tensors_of
from covey.core.update import fault, merged
from covey.engine.blame import suppress_unless_out_of_memory
from covey.engine.convolutions import torch_kernels_only
from covey.engine.deferred import nothing_deferred
from covey.engine.job import ClientTask, Job, Needs
from covey.engine.sequential import Sequential
from covey.engine.stacked.calls import CallPlan, plan_calls
from covey.engine.stacked.engine import (
    STACK_BYTES,
    ProbeResult,
    as_obstacle,
    concluded,
    failure_reason,
    stack_context,
    train_stack,
)
from covey.engine.stacked.feed import require_one_shape
from covey.engine.stacked.joint import are_close
from covey.engine.stacked.obstacles import NeedsAutograd, Unstackable
from covey.engine.stacked.padding import TextPadding
from covey.engine.stacked.shortcut import one_pass
from covey.engine.stacked.stack import StackContext
from covey.engine.trial import activation_bytes, trained_change

_KEY = Key(0).fold("probe")


def probe(reference: Sequential, weights: Weights, pair: Sequence[ClientTask], job: Job) -> ProbeResult:
    """Trains two clients both ways, or raises `Unstackable` with the reason. Reseeds the global generators."""
    check_supported(reference)
    weights = perturbed(weights, reference.replica.layout)
    pair = [replace(task, key=_KEY.fold(index)) for index, task in enumerate(pair)]
    with as_obstacle(), warnings.catch_warnings(action="ignore"), torch_kernels_only():
        # Under privacy, one client's lengths must not decide another's dropout masks or rounding.
        padding = None if job.privacy else TextPadding.if_neutral(reference, weights, next(iter(pair[0].batches())))
        pair = _padded(pair, padding) if padding else pair
        result = _run_probe(_with_sensitive_lr(reference, weights, pair[0]), weights, pair, job)
    return replace(result, text_padding=padding)


def _padded(pair: Sequence[ClientTask], padding: TextPadding) -> list[ClientTask]:
    """Pads all their batches to one width, at which both engines draw the same dropout masks."""
    batches = iter(padding.to_longest([batch for task in pair for batch in task.batches()]))
    return [replace(task, batches=partial(cloned, [next(batches) for _ in task.lengths])) for task in pair]


def _with_sensitive_lr(reference: Sequential, weights: Weights, task: ClientTask) -> Sequential:
    """Raises the learning rate until a mistake in the stacked engine would show.

    At a small rate the update drowns in rounding, and a later step hardly depends on the earlier ones. So the rate is
    quadrupled until the update is well above rounding, and clearly no longer proportional to the rate.
    """
    if not isinstance(rate := getattr(reference.rule, "lr", None), float):
        return reference

    def trained_at(rate: float) -> tuple[Sequential, Tensor]:
        engine = replace(reference, rule=reference.rule.model_copy(update={"lr": rate}))
        return engine, trained_change(engine, task, weights)

    reference.replica.reset(weights)
    parameters = reference.replica.joined(reference.replica.parameters)
    rounding = 1e4 * torch.finfo(parameters.dtype).eps * parameters.norm()
    engine, change = trained_at(rate := max(rate, 1e-6))
    while rate < 10:
        faster_engine, faster = trained_at(rate := 4 * rate)
        is_curved = len(task.lengths) == 1 or (faster - 4 * change).norm() >= 0.05 * faster.norm()
        if faster.isnan().any() or (is_curved and change.norm() >= rounding):
            break
        engine, change = faster_engine, faster
    return engine


def _run_probe(reference: Sequential, weights: Weights, pair: Sequence[ClientTask], job: Job) -> ProbeResult:
    context = stack_context(reference, CallPlan(), is_joint=False)
    require_one_shape([batch for task in pair for batch in task.batches()])
    first, second = (next(iter(task.batches()))[0] for task in pair)
    _KEY.seed_globals()
    python_state = python_draws()
    example_bytes = activation_bytes(reference, weights, pair[0])
    if python_draws() != python_state:
        raise Unstackable("its forward pass draws from Python's or NumPy's generator, which all clients would share")
    # Some models mix examples only in a large batch, as experts with a fixed capacity do.
    repeats = min(64, max(1, STACK_BYTES // 8 // max(example_bytes * pair[0].lengths[0], 1)))
    apart = _keeps_examples_apart(context, weights, first, second, repeats)

    if reference.kept:  # each client then starts from tensors of its own
        results = zip(pair, _sequential_results(reference, weights, pair[::-1]), strict=True)
        pair = [replace(task, state={"local": local}) for task, (_, local) in results]
    elif job.needs == "mean" and apart and context.sgd_settings.is_plain and reference.rule.schedule.steps == 1:
        expected = [update for update, _ in _sequential_results(reference, weights, pair)]
        with suppress(Unstackable):  # a stack may still work, or else gives the reason
            together = one_pass(context, weights, pair)
            if together.delta.equal(one_pass(context, weights, [replace(t, key=_KEY) for t in pair]).delta):
                _compare(context.replica.layout, weights, together, merged(expected)[0])
            # Otherwise dropout's masks differ from those of the sequential engine, and the check above must suffice.
            return ProbeResult(apart, True, {}, example_bytes)

    calls = _plan_calls(context, weights, pair[0], apart, job)
    result = ProbeResult(apart, False, {}, example_bytes, calls)
    try:
        return _compare_engines(result, reference, weights, pair, job.needs)
    except Exception as error:
        if is_out_of_memory(error) or (isinstance(error, Unstackable) and not isinstance(error, NeedsAutograd)):
            raise
        if calls.mixing:
            raise Unstackable(f"its forward pass reads a value of the whole batch, by {calls.mixing}") from error
        if not apart:
            why = "an output depends on the whole batch, as BatchNorm's does, or a loss that `labels` ask of the model"
            raise Unstackable(f"{failure_reason(error)}; and {why}") from error
        if job.privacy:
            raise Unstackable("it would need one batch for several clients, whom privacy must keep apart") from error
    return _compare_engines(replace(result, is_joint=True), reference, weights, pair, job.needs)


def _plan_calls(context: StackContext, weights: Weights, task: ClientTask, apart: bool, job: Job) -> CallPlan:
    replica, objective, (inputs, targets) = context.replica, context.objective, next(iter(task.batches()))

    def forward_pass(copies: int) -> Callable[[], Any]:
        batch = map_leaves(lambda leaf: torch.cat([leaf[:1]] * copies), inputs) if apart else cloned(inputs)
        return partial(objective.forward, replica.module, batch)

    replica.reset(weights)
    with nothing_deferred():  # so that each trained layer's call shows
        calls = plan_calls([forward_pass(2), forward_pass(3)], replica.parameters)
    replica.reset(weights)
    output = objective.forward(replica.module, inputs)
    before = torch_draws(), python_draws()
    objective.loss(output, targets)
    with suppress_unless_out_of_memory():  # a faulty client fails in its round
        next(iter(job.client_tasks({task.client: None}, 1, objective, Schedule(1, steps=1))[0].batches()))
    return replace(calls, draws_outside_model=not torch_draws().equal(before[0]) or python_draws() != before[1])


def _compare_engines(
    result: ProbeResult, reference: Sequential, weights: Weights, pair: Sequence[ClientTask], needs: Needs
) -> ProbeResult:
    """Compares a stack with the sequential engine, and fills in the tensors that can be factored."""
    context, layout = stack_context(reference, result.calls, result.is_joint), reference.replica.layout
    has_penalty = context.sgd_settings.penalty
    candidates = {slot for slot in layout.stepped if len(slot.shape) == 2 and not has_penalty}
    factored = set(train_stack(context, weights, pair, candidates)[1])

    def compare(tasks: Sequence[ClientTask]) -> dict[Slot, int]:
        expected, expected_local = zip(*_sequential_results(reference, weights, tasks), strict=True)
        updates, rows = train_stack(context, weights, tasks, factored)
        for task, local, sequential_local in zip(tasks, updates.local, expected_local, strict=True):
            if task.state:
                _compare_local(local, sequential_local, task.state["local"], torch.finfo(layout.stepped[0].dtype).eps)
        if reference.is_personal:
            return rows
        for stacked, sequential in zip(concluded(context, tasks, updates, False)[0].rows(), expected, strict=True):
            _compare(layout, weights, stacked, sequential)
        if needs != "rows" and not context.sgd_settings.conclude:
            _compare(layout, weights, updates.merged()[0], merged(expected)[0])
        if needs == "norms" and not np.allclose(updates.norms(), Updates(updates.rows()).norms(), 1e-2, 1e-6):
            raise Unstackable("in the probe, stacking gave an update another norm than training one by one")
        return rows

    result = replace(result, factored={slot.name: n / pair[0].lengths[-1] for slot, n in compare(pair).items()})
    if result.keeps_examples_apart and result.calls.drawing and pair[0].lengths[0] > 1:
        try:
            compare([pair[0], _without_first_example(pair[1])])
        except Unstackable:  # padding would change what a client draws
            return replace(result, keeps_examples_apart=False)
    return result


def _sequential_results(
    reference: Sequential, weights: Weights, tasks: Sequence[ClientTask]
) -> list[tuple[Update, State]]:
    """Returns each client's update, and the tensors that it keeps."""
    results = [reference.train(task, weights) for task in tasks]
    if any(fault(update) for update, _ in results):
        raise Unstackable("the probe's clients did not train to finite values")
    return [(update, state.get("local", {})) for update, state in results]


def _without_first_example(task: ClientTask) -> ClientTask:
    first, *later = task.batches()
    lengths = [task.lengths[0] - 1, *task.lengths[1:]]
    return replace(task, lengths=lengths, batches=lambda: cloned([take_rows(first, slice(1, None)), *later]))


def check_supported(reference: Sequential) -> None:
    rule, module, layout = reference.rule, reference.replica.module, reference.replica.layout
    if not promised(rule, "sgd_settings"):
        raise Unstackable("the client rule is not SGD")
    if reference.replica.generators or reference.objective.generators:
        raise Unstackable("the model or the loss keeps a random generator, which all clients would share")
    if {slot.dtype for slot in layout.stepped} not in ({torch.float32}, {torch.float64}):
        raise Unstackable("the trained tensors are not all float32 or all float64")
    if not all(slot.requires_grad for slot in layout[Role.TRAINED]):
        raise Unstackable("some trained tensors change without a gradient")
    hooked_layers = any(layer._backward_hooks or layer._backward_pre_hooks for layer in module.modules())
    if hooked_layers or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters()):
        raise Unstackable("the model has hooks on its gradients")
    spans = sorted((p.data_ptr(), p.data_ptr() + p.nbytes) for p in module.parameters() if p.numel())
    if any(end > start for (_, end), (start, _) in pairwise(spans)):
        raise Unstackable("two of its parameters share memory without being one parameter")


def perturbed(weights: Weights, layout: Layout) -> Weights:
    """Adds noise to the weights, since a gate that is initialized to zero would hide a whole branch."""
    trained, generator = weights.trained.clone(), _KEY.generator()
    for view in layout.split(Role.TRAINED, trained):
        scale = max(view.square().mean().sqrt().item(), 0.1) / 10
        view.add_(torch.randn(view.shape, generator=generator, dtype=view.dtype), alpha=scale)
    return Weights(trained, weights.buffers)


def _keeps_examples_apart(context: StackContext, weights: Weights, first: Any, second: Any, repeats: int) -> bool:
    """Tests that an example's output and gradient do not depend on the rest of its batch, or on the batch size."""
    replica, rows = context.replica, len(next(leaves(first)))

    def run(*parts: Any, training: bool = True, compared: slice = slice(rows)) -> list[Tensor]:
        replica.reset(weights)
        if not training:
            replica.module.eval()
        _KEY.seed_globals()
        inputs = map_leaves(lambda *arrays: torch.cat(arrays), *parts)
        outputs = tensors_of(context.objective.forward(replica.module, inputs))
        if any(len(output) != len(next(leaves(inputs))) for output in outputs):
            raise Unstackable("its outputs do not have one row per example")
        outputs = [output[compared] for output in outputs]
        differentiable = (output for output in outputs if output.requires_grad)
        score = sum((output * torch.randn(output.shape, generator=_KEY.generator())).sum() for output in differentiable)
        gradients = torch.autograd.grad(score, replica.parameters, allow_unused=True)  # type: ignore[arg-type]
        return [*outputs, replica.joined(gradients)]

    with suppress_unless_out_of_memory(), ExitStack() as cleanup:
        cleanup.callback(replica.invalidate_frozen)
        _KEY.seed_globals()
        replica.reset(weights)
        before, local = torch.get_rng_state(), checksum(replica.copy_of(context.kept))
        duplicated = run(first, first)
        is_random = not torch.get_rng_state().equal(before)
        if replica.attributes.changed() or not replica.read(Role.AVERAGED).equal(weights.buffers):
            return False
        if checksum(replica.copy_of(context.kept)) != local:
            return False
        # Dropout masks match only between batches of one shape, so other shapes are tested in eval mode.
        resized = partial(run, training=not is_random)
        nans = map_leaves(lambda leaf: torch.full_like(leaf, math.nan) if leaf.is_floating_point() else leaf, second)
        return (
            are_close(run(first, second), duplicated)
            # NaN shows a path from other rows even where it has no effect at these values, as below a clamp.
            and are_close(run(first, nans)[:-1], duplicated[:-1])
            and are_close(resized(*[second] * repeats, first, compared=slice(-rows, None)), resized(first))
            and are_close(resized(take_rows(first, slice(1))), resized(first, second, compared=slice(1)))
        )
    return False  # whatever went wrong, batches cannot be padded or joined


def _compare(layout: Layout, weights: Weights, actual: Update, expected: Update) -> None:
    precision = torch.finfo(weights.trained.dtype).eps
    for role, name, start in ((Role.TRAINED, DELTA, weights.trained), (Role.AVERAGED, BUFFERS, weights.buffers)):
        pieces = (layout.split(role, vector) for vector in (actual.tensors[name], expected.tensors[name], start))
        _compare_tensors([slot.name for slot in layout[role]], list(zip(*pieces, strict=True)), precision)


def _compare_local(actual: State, expected: State, start: State, precision: float) -> None:
    triples = ([as_real(state[name]).double() for state in (actual, expected, start)] for name in start)
    changes = [(before - one, before - other, before) for one, other, before in triples]
    _compare_tensors(list(start), changes, precision)


def _compare_tensors(names: Sequence[str], changes: Sequence[tuple[Tensor, ...]], precision: float) -> None:
    """Compares tensor by tensor, so that an error in a small one is not hidden by a large one.

    `changes` has each tensor's actual change, its expected change, and its value before.
    """
    noise = 100 * precision * math.hypot(*(expected.norm() for _, expected, _ in changes))
    for name, (actual, expected, before) in zip(names, changes, strict=True):
        if not (actual - expected).norm() <= 1e-3 * expected.norm() + 4 * precision * before.norm() + noise:
            raise Unstackable(f"in the probe, stacking gave another {name!r} than training one by one")
