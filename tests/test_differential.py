"""Random modules, losses, batch forms and client sizes give, on every engine, what plain FedAvg gives."""

import functools

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import batched, fedavg, local_methods
from support import make_clients, run
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import covey
from covey import client, compress, privacy
from covey.engine.stacked import factored, joint, probe

WIDTH = 4


class Layer(nn.Module):
    def __init__(self, function, *children, **tensors):
        super().__init__()
        self.function, self.inner = function, nn.ModuleList(children)
        for name, tensor in tensors.items():
            setattr(self, name, tensor)

    def forward(self, x):
        return self.function(self, x)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def averaging(self, x):
    if self.training:
        self.mean.lerp_(x.detach().mean(0), 0.5)
    return x - self.mean.clone()


LAYERS = {
    "linear": linear,
    "no bias": lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    "tanh": nn.Tanh,
    "prelu": nn.PReLU,
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "frozen": lambda: linear().requires_grad_(False),
    "used twice": lambda: Layer(lambda self, x: self.inner[0](self.inner[0](x).tanh()), linear()),
    "transposed": lambda: Layer(lambda self, x: self.inner[0](x).tanh() @ self.inner[0].weight, linear()),
    "unused": lambda: Layer(lambda self, x: x, linear()),
    "gated": lambda: Layer(
        lambda self, x: x + self.gate * self.inner[0](x), linear(), gate=nn.Parameter(torch.zeros(()))
    ),
    "branching": lambda: Layer(lambda self, x: self.inner[0](x) if x[0, 0] > 0 else x, linear()),
    "asking for gradients": lambda: Layer(lambda self, x: self.inner[0](x) * (1 + x.requires_grad), linear()),
    "voting": lambda: Layer(lambda self, x: x if (x < -9).any() else self.inner[0](x), linear()),
    "voting apart": lambda: Layer(lambda self, x: x / 2 if (x > 1).any() else x),
    "centred": lambda: Layer(lambda self, x: x - x.mean(0) / 2),
    "averaging": lambda: Layer(averaging, mean=nn.Buffer(torch.zeros(WIDTH))),
    "convolution": lambda: Layer(lambda self, x: self.inner[0](x[:, None])[:, 0], nn.Conv1d(1, 1, 3, padding=1)),
    "recurrent": lambda: Layer(lambda self, x: self.inner[0](x.T[..., None])[1][0], nn.GRU(1, WIDTH)),
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "checkpointed": lambda: Layer(lambda self, x: checkpoint(self.inner[0], x, use_reentrant=True), linear()),
}


class Net(nn.Module):
    def __init__(self, layers, outputs, has_logits):
        super().__init__()
        self.body = nn.Sequential(linear(), *(LAYERS[name]() for name in layers), nn.Linear(WIDTH, outputs))
        self.has_logits = has_logits

    def forward(self, x, shift=0):
        return {"logits": self.body(x + shift)} if self.has_logits else self.body(x + shift)


WEIGHTS = torch.tensor([0.5, 1, 2], dtype=torch.float64)
LOSSES = {
    "cross-entropy": (F.cross_entropy, "labels"),
    "weighted": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), "labels"),
    "ignoring": (functools.partial(F.cross_entropy, ignore_index=0), "labels"),
    "a sum": (functools.partial(F.cross_entropy, reduction="sum"), "labels"),
    "soft": (F.cross_entropy, "shares"),
    "binary": (nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), "shares"),
    "squares": (F.mse_loss, "shares"),
}
FORMS = {
    "tensor": (lambda x: x, lambda model, inputs: model(inputs)),
    "tuple": (lambda x: (x, x.sin()), lambda model, inputs: model(*inputs)),
    "dict": (lambda x: {"shift": x.sin(), "x": x}, lambda model, inputs: model(**inputs)),
}


@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@settings(max_examples=60)
@given(
    layers=st.lists(st.sampled_from(sorted(LAYERS)), max_size=3),
    loss=st.sampled_from(sorted(LOSSES)),
    form=st.sampled_from(sorted(FORMS)),
    has_logits=st.booleans(),
    sizes=st.lists(st.integers(1, 11), min_size=2, max_size=4),
    batch_size=st.integers(2, 6),
    one_step=st.booleans(),
    sgd=st.sampled_from([{}, {}, {"momentum": 0.5}, {"weight_decay": 0.1}]),
)
def test_any_small_experiment(layers, loss, form, has_logits, sizes, batch_size, one_step, sgd):
    (loss, kind), (shape, call), random = LOSSES[loss], FORMS[form], torch.Generator().manual_seed(0)

    def examples(size):
        scores = torch.randn(size, WIDTH, generator=random, dtype=torch.float64)
        return shape(scores), scores[:, :3].argmax(1) if kind == "labels" else scores[:, :3].softmax(1)

    def forward(model, inputs):
        return call(model, inputs)["logits"] if has_logits else call(model, inputs)

    clients = dict(enumerate(map(examples, sizes)))
    rule = client.LocalSGD(lr=0.05, batch_size=batch_size, steps=1 if one_step else None, shuffle=False, **sgd)
    trial = covey.Experiment(model=lambda: Net(layers, 3, has_logits).double(), loss=loss, data=clients, client=rule)
    batches = [(size, every[: 1 if one_step else None]) for size, every in batched(clients, batch_size)]
    expected = fedavg(trial.initial_model(), batches, loss, rounds=2, lr=0.05, forward=forward, **sgd)
    for engine in ("sequential", "auto"):  # models this small are stacked whenever the probe allows it
        torch.testing.assert_close(
            run(trial, 2, engine=engine, block=4).model.state_dict(), expected, atol=1e-9, rtol=1e-7
        )


class Squared(torch.autograd.Function):
    """vmap refuses it, so a model that has it runs on one large batch."""

    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x + x.square() / 4)
    backward = staticmethod(lambda ctx, gradient: gradient * (1 + ctx.saved_tensors[0] / 2))


class EachByItself(compress.Uncompressed):
    def encode(self, vector, state, context):  # so it is no longer known to be linear
        return super().encode(vector, state, context)


METHODS = {
    "plain": {},
    "momentum": {"momentum": 0.8},
    "decay": {"weight_decay": 0.3},
    "FedProx": {"mu": 1.5},
    "clipping": {"max_grad_norm": 0.8},
    "all four": {"momentum": 0.5, "weight_decay": 0.2, "mu": 0.7, "max_grad_norm": 0.8},
    "SCAFFOLD": {"scaffold": True},
    "SCAFFOLD with the rest": {"scaffold": True, "weight_decay": 0.3, "max_grad_norm": 0.8},
    "privacy": {"clip": 0.2},
    "privacy with the rest": {"clip": 0.2, "momentum": 0.5, "weight_decay": 0.2, "mu": 0.7, "max_grad_norm": 0.8},
}


def assert_method_agrees(method, width=24, sizes=(23, 9, 9, 2), batch_size=4, is_joint=False, by_rows=False):
    """The first client outgrows the factors of a layer of width 24, and the others do not."""

    def model():
        middle = Layer(lambda self, x: self.inner[0](self.inner[0](x).tanh()), nn.Linear(width, width))
        bend = Layer(lambda self, x: Squared.apply(x.tanh())) if is_joint else nn.Tanh()
        layers = nn.Linear(30, width), bend, nn.LayerNorm(width), middle, nn.Linear(width, 40), nn.Linear(40, 30)
        return nn.Sequential(*layers).double()

    settings, clients = dict(METHODS[method]), make_clients(sizes, (30,), dtype=torch.float64)
    rule = client.Scaffold if settings.pop("scaffold", 0) else client.FedProx if "mu" in settings else client.LocalSGD
    clip = settings.pop("clip", None)
    trial = covey.Experiment(
        model=model,
        data=clients,
        client=rule(lr=0.1, batch_size=batch_size, shuffle=False, **settings),
        privacy=clip and privacy.Gaussian(clip=clip, noise_multiplier=0, delta=1e-5),
        compressor=EachByItself() if by_rows else None,
    )
    batches = batched(clients, batch_size)
    expected = local_methods(trial.initial_model(), batches, F.cross_entropy, 2, 0.1, **METHODS[method])
    actual = run(trial, 2, engine="stacked", block=9).model.state_dict()
    torch.testing.assert_close(actual, expected, atol=1e-7 if clip else 1e-10, rtol=1e-8)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_in_a_stack(method):
    assert_method_agrees(method)


@settings(max_examples=25)
@given(
    method=st.sampled_from(sorted(METHODS)),
    width=st.sampled_from([3, 24, 60]),
    sizes=st.lists(st.integers(1, 30), min_size=2, max_size=4),
    batch_size=st.integers(1, 20),
    is_joint=st.booleans(),
    by_rows=st.booleans(),
)
def test_any_method_in_any_stack(method, width, sizes, batch_size, is_joint, by_rows):
    assert_method_agrees(method, width, sizes, batch_size, is_joint and "privacy" not in method, by_rows)


def with_result(change):
    return lambda original: lambda *arguments, **options: change(original(*arguments, **options))


def with_scalar(name, change):
    return with_result(lambda both: [each._replace(**{name: change(getattr(each, name))}) for each in both])


@pytest.mark.parametrize(
    ("method", "owner", "name", "broken"),
    [
        ("momentum", factored, "_scalars", with_scalar("response", lambda values: values.clip(max=0.1))),
        ("momentum", factored, "_scalars", with_result(lambda both: (both[0], both[0]))),
        ("decay", factored, "_scalars", with_scalar("kept", np.ones_like)),
        ("FedProx", factored, "_scalars", with_scalar("response", lambda values: 0.1 * (values > 0))),
        ("SCAFFOLD", factored, "_scalars", with_scalar("drift", np.zeros_like)),
        ("clipping", factored.Factored, "squared_gradient_norms", with_result(lambda squares: squares * 1.001)),
        ("privacy", factored.Factored, "squared_norms", with_result(lambda squares: squares * 1.001)),
        ("plain", joint.JointPass, "_joined", with_result(lambda rows: rows.detach() + (rows - rows.detach()) * 1.001)),
    ],
)
def test_a_fast_path_that_is_broken_on_purpose_is_noticed(method, owner, name, broken, monkeypatch):
    monkeypatch.setattr(probe, "_compare", lambda *_: None)  # which would otherwise notice first
    monkeypatch.setattr(owner, name, broken(getattr(owner, name)))
    with pytest.raises(AssertionError, match="not close"):
        assert_method_agrees(method, is_joint=owner is joint.JointPass)


TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 11}


def next_token_loss(output, tokens):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)


def checkpointed_lora(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    return lora(model)


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))


ARCHITECTURES = {
    "bert": ("bert", transformers.AutoModelForSequenceClassification, TINY, None),
    "bert with LoRA": ("bert", transformers.AutoModelForSequenceClassification, TINY, lora),
    "bert on tokens": ("bert", transformers.AutoModelForTokenClassification, TINY, None),
    "gpt2": (
        "gpt2",
        transformers.AutoModelForCausalLM,
        {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 11},
        None,
    ),
    "llama with LoRA, checkpointed": ("llama", transformers.AutoModelForCausalLM, TINY, checkpointed_lora),
    "vit": ("vit", transformers.AutoModelForImageClassification, TINY | {"image_size": 8, "patch_size": 4}, None),
    "resnet": (
        "resnet",
        transformers.AutoModelForImageClassification,
        {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"},
        None,
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_tiny_transformer(name):
    kind, auto, sizes, adapt = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(kind, num_labels=3, pad_token_id=0, use_cache=False, **sizes)
    config.update({key: 0.0 for key, value in vars(config).items() if "drop" in key and isinstance(value, float)})
    is_causal, is_per_token = auto is transformers.AutoModelForCausalLM, "tokens" in name

    def examples(size):
        if auto is transformers.AutoModelForImageClassification:
            return {"pixel_values": torch.randn(size, 3, 8, 8)}, torch.randint(3, (size,))
        tokens = torch.randint(1, 11, (size, 5)) * (torch.arange(5) < torch.randint(2, 6, (size, 1)))
        labels = (
            tokens if is_causal else (tokens % 3).masked_fill(tokens == 0, -100) if is_per_token else tokens[:, 0] % 3
        )
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}, labels

    def plain_loss(output, labels):
        return next_token_loss(output, labels) if is_causal else F.cross_entropy(output.logits.movedim(-1, 1), labels)

    clients = dict(enumerate(map(examples, (6, 8, 3))))
    trial = covey.Experiment(
        model=lambda: (adapt or (lambda model: model))(auto.from_config(config)),
        loss=next_token_loss if is_causal else None,
        data=clients,
        test=clients[1],
        client=client.LocalSGD(lr=0.1, batch_size=4, shuffle=False),
    )
    start = trial.initial_model().state_dict()
    expected = fedavg(trial.initial_model(), batched(clients, 4), plain_loss, 2, forward=lambda model, x: model(**x))
    done = run(trial, 2, block=3)
    torch.testing.assert_close(done.model.state_dict(), expected, atol=1e-5, rtol=1e-3)
    assert not any(expected[name].equal(start[name]) for name in expected if "lora_B" in name)
    assert done.metrics["test_loss"] == pytest.approx(
        plain_loss(done.model(**clients[1][0]), clients[1][1]).item(), rel=1e-4
    )
    assert 0 <= done.metrics["test_accuracy"] <= 1
