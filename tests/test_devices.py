import copy
import functools
from contextlib import nullcontext

import on_device
import pytest
import torch
import zoo
from parties import ForkedPython
from support import ROOT, assert_same_weights, bits, experiment, finish, make_clients, normed
from torch import nn

import covey
from covey import client, sample
from covey.engine.device import computing_on

needs_cuda = pytest.mark.usefixtures("gpu")


@pytest.fixture
def set_precision(request):
    def set_for_this_test(backend, precision):
        request.addfinalizer(functools.partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = precision

    return set_for_this_test


def run(trial, rounds=2, out=None, engine="auto", **resources):
    asked = covey.Resources(**{"workers": 1, "device": "cpu"} | resources)
    return trial.run(rounds, out, engine=engine, block=2, resources=asked, progress=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real device is tested")
@pytest.mark.soak
def test_every_tensor_is_on_its_device():
    *cases, refusal = finish(ForkedPython(ROOT / "tests/on_device.py"))[0].splitlines()
    assert [line.rpartition(" ")[0] for line in cases] == list(on_device.CASES)
    assert all(int(line.rpartition(" ")[2]) > 100 for line in cases)
    assert "same device" in refusal


@needs_cuda
@pytest.mark.parametrize("case", on_device.CASES)
def test_cuda_agrees_with_the_cpu_and_repeats_with_any_workers(case, set_precision):
    set_precision(torch.backends.cudnn.conv, "ieee")  # by default they round to TF32
    on_device.check(case, "cuda", tolerance=5e-3, workers=2)


def test_workers_round_float32_as_the_script_does(set_precision):
    def train(model, batches, context):
        return {
            "follows": [torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision] == asked
        }

    asked = ["tf32", "ieee"]
    set_precision(torch.backends.cuda.matmul, asked[0])
    set_precision(torch.backends.cudnn.conv, asked[1])
    assert run(experiment(client=train), 1, workers=2).metrics["client_follows"] == 1


@needs_cuda
@pytest.mark.parametrize("engine", ["sequential", "stacked"])
def test_dropout_on_cuda_follows_the_seed_and_leaves_the_callers_generator(engine):
    trial, before = experiment(model=normed, data=make_clients([8] * 4)), torch.cuda.get_rng_state()
    results = [run(trial, engine=engine, device=device, workers=n) for device, n in (("auto", 1), ("cuda:all", 2))]
    assert bits(results[0].model) == bits(results[1].model)
    assert torch.cuda.get_rng_state().equal(before)


@pytest.mark.parametrize("engine", ["sequential", "stacked"])
@pytest.mark.parametrize(
    "rule", [client.LocalSGD(lr=0.1, batch_size=4), client.LocalSGD(lr=0.1, momentum=0.5), client.Gradient()]
)
def test_autocast_gives_nearly_the_same_with_float32_weights(rule, engine, device, warned):
    trial = experiment(client=rule, test=make_clients([30])[0])
    exact, rounded = (run(trial, engine=engine, device=device, autocast=own) for own in (False, True))
    assert_same_weights(rounded.model, exact.model, 3e-2)
    assert rounded.metrics["test_loss"] != exact.metrics["test_loss"]
    assert warned() == []


def test_autocast_reaches_a_training_function_and_is_kept_on_resume(tmp_path):
    def train(model, batches, context):
        inputs, seen = next(iter(batches))[0], []
        twin = copy.deepcopy(model).requires_grad_(False)
        twin[2].register_forward_hook(lambda layer, inputs, output: seen.append(output.dtype))
        return {"inside": twin(inputs).dtype is torch.float32 and seen == [torch.bfloat16]}

    trial = experiment(client=train)
    run(trial, 1, tmp_path, autocast=True)
    assert [line["client_inside"] for line in run(trial, 2, tmp_path).history] == [1, 1]
    assert run(trial, 1).metrics["client_inside"] == 0


def attending():
    return zoo.Sequences(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1))


@needs_cuda
@pytest.mark.filterwarnings("error:.*deterministic")
@pytest.mark.parametrize("engine", ["sequential", "stacked", "resident"])
def test_attention_on_cuda_repeats_and_resumes_bitwise(engine, tmp_path):
    trial = experiment(model=attending, data=make_clients([9, 8, 5, 12], (600, 6)))
    whole = run(trial, 3, engine=engine, device="cuda")
    run(trial, 1, tmp_path, engine=engine, device="cuda")
    assert bits(run(trial, 3, tmp_path, engine=engine, device="cuda").model) == bits(whole.model)
    assert "uncaptured" not in whole.metrics


@pytest.mark.parametrize("is_strict", [False, True])
def test_attention_is_fused_on_a_gpu_only_in_strict_mode_which_workers_follow(is_strict, monkeypatch, request):
    request.addfinalizer(lambda: torch.set_deterministic_debug_mode(0))
    torch.set_deterministic_debug_mode(2 * is_strict)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    with computing_on(torch.device("cuda")):
        assert torch.backends.cuda.mem_efficient_sdp_enabled() == torch.backends.cuda.flash_sdp_enabled() == is_strict
    trial = experiment(client=lambda model, batches, context: {"mode": torch.get_deterministic_debug_mode()})
    assert run(trial, 1, workers=2).metrics["client_mode"] == 2 * is_strict


@needs_cuda
@pytest.mark.soak
@pytest.mark.parametrize("engine", ["stacked", "resident"])
def test_gpu_memory_is_flat_over_1000_rounds(engine):
    trial, resources = (
        experiment(data=make_clients(range(1, 60)), sampler=sample.Uniform(cohort=16)),
        covey.Resources(device="cuda"),
    )
    rounds = trial.iterate(1000, engine=engine, resources=resources, progress=False)
    reserved = [torch.cuda.memory_reserved() for _ in rounds]
    assert max(reserved[100:]) == reserved[100]
