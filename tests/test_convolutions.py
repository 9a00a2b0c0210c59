"""The faster ways to convolve, against torch's own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_weights, experiment, make_clients, naive_fedavg, run
from torch import nn

from covey import client
from covey.core.kernels import extension, pooling, winograd
from covey.engine.convolutions import speed_up
from covey.engine.pooled import defer_convolution
from covey.runtime.threads import limited_threads

compiled = pytest.mark.skipif(not extension.compiled, reason="needs the C extension")


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def with_gradients(output, tensors):
    incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return [output, *torch.autograd.grad(output, tensors, incoming, create_graph=True)]


@given(kernel=pairs(1, 3), stride=pairs(1, 3), padding=pairs(0, 2), bias=st.booleans())
def test_on_few_places_it_is_a_product(kernel, stride, padding, bias):
    layer, images = nn.Conv2d(3, 48, kernel, stride, padding, bias=bias), torch.randn(2, 3, 4, 3, requires_grad=True)
    expected = with_gradients(layer(images), [images, *layer.parameters()])
    speed_up(layer)
    found = with_gradients(layer(images), [images, *layer.parameters()])
    assert "Convolution" not in found[0].grad_fn.name()
    torch.testing.assert_close(found, expected)


@compiled
@given(size=pairs(3, 13), padding=pairs(0, 3), channels=pairs(1, 3), count=st.integers(1, 5), cached=st.booleans())
def test_winograds_method_and_its_first_two_derivatives(size, padding, channels, count, cached):
    before, after = (8 * own for own in channels)
    tensors = [torch.randn(own).requires_grad_() for own in ((count, before, *size), (after, before, 3, 3), (after,))]

    def results(output):
        found = with_gradients(output, tensors)
        return [*found, *torch.autograd.grad(found[1].square().sum(), tensors[1])]

    expected = results(F.conv2d(*(own.double() for own in tensors), padding=padding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_CACHED", 2**21 if cached else 3000)
        found = results(winograd.convolve(*tensors, padding))
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= 1e-5 * other.norm()


@compiled
def test_an_image_keeps_to_itself_on_any_number_of_threads():
    images, weight = torch.randn(4, 8, 9, 9), torch.randn(8, 8, 3, 3)
    with limited_threads(1):
        expected = winograd.convolve(images, weight, None, (1, 1))
    images[1] = torch.nan
    with limited_threads(2):
        found = winograd.convolve(images, weight, None, (1, 1))
    torch.testing.assert_close(found[[0, 2, 3]], expected[[0, 2, 3]])


def smooth():
    layers = nn.Conv2d(2, 32, 1), nn.Conv2d(32, 32, 3, padding=1), nn.Tanh(), nn.Conv2d(32, 64, 3, stride=4)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 3))


@compiled
@pytest.mark.parametrize(("engine", "batch_size"), [("sequential", 4), ("stacked", 4), ("stacked", 99)])
def test_every_engine_uses_it_and_trains_as_plain_torch_does(engine, batch_size, monkeypatch, warned):
    calls, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "HAS_AVX512", False)
    monkeypatch.setattr(winograd, "convolve", lambda *own: calls.append(1) or convolve(*own))
    clients, steps = make_clients([9, 8, 4], (2, 8, 8)), {"steps": 1} if batch_size == 99 else {}
    trial = experiment(
        model=smooth, data=clients, client=client.LocalSGD(lr=0.1, batch_size=batch_size, shuffle=False, **steps)
    )
    result = run(trial, 2, engine=engine, block=3, callbacks=[lambda own: own.round == 1 and calls.clear()])
    assert_same_weights(result.model, naive_fedavg(trial.initial_model(), clients, 2, batch_size=batch_size))
    assert calls
    assert not warned()


@given(groups=st.integers(1, 4), width=st.integers(1, 3), size=pairs(2, 5), offset=st.sampled_from([0, 30]))
def test_group_norm_of_narrow_groups(groups, width, size, offset):
    layer, images = nn.GroupNorm(groups, groups * width), (offset + torch.randn(2, groups * width, *size))
    tensors = [own.requires_grad_() for own in (images, *map(nn.init.normal_, layer.parameters()))]
    expected = with_gradients(F.group_norm(images.double(), groups, *(own.double() for own in tensors[1:])), tensors)
    speed_up(layer)
    found = with_gradients(layer(images), tensors)
    assert "GroupNorm" not in found[0].grad_fn.name()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_dtype=False)


AFTERWARDS = {
    "relu": lambda x: F.max_pool2d(x.relu(), 2),
    "in place": lambda x: nn.MaxPool2d(2, 2)(nn.ReLU(inplace=True)(x)),
    "pooled first": lambda x: F.max_pool2d(x, (2, 2)).relu_(),
    "used again": lambda x: F.max_pool2d(F.relu(x), 2) + x.mean(),
    "changed first": lambda x: (y := x.relu(), x.mul_(-1), F.max_pool2d(y, 2) + F.max_pool2d(x, 2))[2],
    "overlapping": lambda x: F.max_pool2d(x.relu(), 2, 1),
    "rounded up": lambda x: F.max_pool2d(x.relu(), 2, ceil_mode=True),
}


@compiled
@settings(max_examples=100)
@given(
    channels=st.tuples(st.sampled_from([1, 3, 6, 32, 43]), st.integers(1, 19)),
    kernel=pairs(1, 5),
    size=pairs(6, 11),
    padding=pairs(0, 2),
    bias=st.booleans(),
    then=st.sampled_from(sorted(AFTERWARDS)),
    threads=st.integers(1, 2),
)
def test_a_convolution_with_its_pooling(channels, kernel, size, padding, bias, then, threads):
    """Whole numbers make every sum exact, and give many ties."""
    layer = nn.Conv2d(*channels, kernel, padding=padding, bias=bias)
    tensors = [torch.empty(3, channels[0], *size, requires_grad=True), *layer.parameters()]
    for tensor in tensors:
        tensor.data.random_(-2, 3)

    def results():
        output = AFTERWARDS[then](layer(tensors[0]))
        incoming = torch.arange(output.numel()).view(output.shape) % 7 - 3.0
        return [output, *torch.autograd.grad(output, tensors, incoming)]

    expected = results()
    defer_convolution(layer)
    with limited_threads(threads):
        torch.testing.assert_close(results(), expected, atol=1e-3, rtol=1e-5)


@compiled
def test_pooling_keeps_nan_and_goes_through_a_large_image_in_bands():
    layer, images = nn.Conv2d(64, 3, 3), torch.randint(-2, 3, (1, 64, 40, 40)).float()
    layer.weight.data.random_(-2, 3)
    expected = torch.autograd.grad(AFTERWARDS["relu"](layer(images)).sum(), layer.weight)
    defer_convolution(layer)
    torch.testing.assert_close(torch.autograd.grad(AFTERWARDS["relu"](layer(images)).sum(), layer.weight), expected)
    images[0, 0, 3, 3] = torch.nan
    assert AFTERWARDS["relu"](layer(images)).isnan().sum() == 3 * 4


@compiled
@pytest.mark.parametrize(("engine", "batch_size"), [("sequential", 4), ("stacked", 4), ("stacked", 99)])
def test_every_engine_pools_in_one_step_and_trains_as_plain_torch_does(engine, batch_size, monkeypatch):
    def lenet():
        first = nn.Conv2d(2, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 5, 1), nn.Tanh()
        return nn.Sequential(*first, nn.Conv2d(5, 4, 3), nn.MaxPool2d(2), nn.ReLU(True), nn.Flatten(), nn.Linear(4, 3))

    calls, apply = [], pooling.PooledConvolution.apply
    monkeypatch.setattr(pooling.PooledConvolution, "apply", lambda *own: calls.append(own[1].shape[1]) or apply(*own))
    clients, steps = make_clients([9, 8, 4], (2, 8, 8)), {"steps": 1} if batch_size == 99 else {}
    rule = client.LocalSGD(lr=0.1, batch_size=batch_size, shuffle=False, **steps)
    trial = experiment(model=lenet, data=clients, client=rule)
    result = run(trial, 2, engine=engine, block=3, callbacks=[lambda own: own.round == 1 and calls.clear()])
    assert_same_weights(result.model, naive_fedavg(trial.initial_model(), clients, 2, batch_size=batch_size))
    assert set(calls) == {6, 4}
