"""Tiny architectures from `transformers`, with LoRA, train in a stack as they do in a plain loop."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from plain import batched, fedavg
from support import assert_same_weights, bits, run

import covey
from covey import client

WORDS = 19
TEXT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 4}
IMAGE = TEXT | {"image_size": 8, "patch_size": 4}
SIZES = {
    "encoder": {
        "bert": TEXT,
        "roberta": TEXT,
        "distilbert": {"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 12},
        "albert": TEXT | {"embedding_size": 4},
        "electra": TEXT | {"embedding_size": 4},
        "deberta-v2": TEXT | {"pooler_hidden_size": 8, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
        "mpnet": TEXT,
        "modernbert": TEXT,
    },
    "decoder": {
        "gpt2": {"n_embd": 8, "n_layer": 2, "n_head": 2},
        "llama": DECODER,
        "mistral": DECODER | {"sliding_window": 3},
        "qwen3": DECODER,
        "gemma2": DECODER,
        "phi": TEXT,
        "gpt_neox": TEXT | {"rotary_pct": 0.5},
        "opt": {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "ffn_dim": 12},
        "bloom": {"hidden_size": 8, "n_layer": 2, "n_head": 2},
        "mixtral": DECODER | {"num_local_experts": 3},
    },
    "vision": {
        "vit": IMAGE,
        "beit": IMAGE | {"use_relative_position_bias": True},
        "dinov2": IMAGE,
        "swin": {"image_size": 8, "patch_size": 2, "embed_dim": 4, "depths": [2], "num_heads": [2], "window_size": 2},
        "convnext": {"patch_size": 2, "num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]},
        "resnet": {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"},
    },
}
HEADS = {
    "encoder": transformers.AutoModelForSequenceClassification,
    "decoder": transformers.AutoModelForCausalLM,
    "vision": transformers.AutoModelForImageClassification,
}
FAMILY = {kind: family for family, kinds in SIZES.items() for kind in kinds}
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def each_kind(*quick):
    """Experts take their rows from anywhere in a batch, so Mixtral is never stacked."""
    kinds = (
        pytest.param(kind, marks=() if kind in quick else pytest.mark.soak) for kind in FAMILY if kind != "mixtral"
    )
    return pytest.mark.parametrize("kind", list(kinds))


def next_token_loss(output, tokens):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=1)


def class_loss(output, labels):
    return F.cross_entropy(output.logits, labels)


def examples(family, size):
    """A third of the sentences have no padding, so some batches need no mask and others do."""
    if family == "vision":
        return {"pixel_values": torch.randn(size, 3, 8, 8)}, torch.randint(3, (size,))
    mask = torch.arange(6) < torch.randint(4, 7, (size, 1))
    tokens = torch.randint(2, WORDS, (size, 6)).masked_fill(~mask, 1)
    return {"input_ids": tokens, "attention_mask": mask.long()}, tokens if family == "decoder" else tokens[:, 0] % 3


def build(kind, dropout=0.0, adapts=True):
    family = FAMILY[kind]
    words = {} if family == "vision" else {"vocab_size": WORDS, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(
        kind, num_labels=3, initializer_range=0.3, **words, **SIZES[family][kind]
    )
    rates = (name for name, value in vars(config).items() if "drop" in name and isinstance(value, float))
    config.update({name: 0.0 if name == "layerdrop" else dropout for name in rates})
    model = HEADS[family].from_config(config)
    targets = ["convolution"] if kind == "resnet" else "all-linear"
    task = "SEQ_CLS" if family == "encoder" else None  # which trains the head too
    lora = peft.LoraConfig(r=2, target_modules=targets, lora_dropout=dropout, task_type=task)
    return peft.get_peft_model(model, lora) if adapts else model


def trial_of(kind, dropout=0.0, adapts=True, **sgd):
    clients = {index: examples(FAMILY[kind], size) for index, size in enumerate((8, 8, 5, 3))}
    loss = next_token_loss if FAMILY[kind] == "decoder" else class_loss
    rule = client.LocalSGD(lr=0.1, batch_size=3, shuffle=False, **sgd)
    return covey.Experiment(model=lambda: build(kind, dropout, adapts), loss=loss, data=clients, client=rule), clients


def assert_equals_a_plain_loop(trial, clients, engine="stacked", **sgd):
    start, batches = trial.initial_model().state_dict(), batched(clients, 3)
    expected = fedavg(trial.initial_model(), batches, trial.loss, 2, forward=lambda model, x: model(**x), **sgd)
    actual = run(trial, 2, engine=engine, block=4).model.state_dict()
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-3)
    assert (
        max((expected[name] - start[name]).abs().max() for name in start if "lora_B" in name or "weight" in name) > 1e-3
    )


@each_kind("bert", "llama", "opt", "bloom", "swin")
def test_lora_in_a_stack_equals_a_plain_loop(kind):
    assert_equals_a_plain_loop(*trial_of(kind, momentum=0.5), momentum=0.5)


@each_kind("gpt2")
def test_so_does_the_whole_model(kind):
    assert_equals_a_plain_loop(*trial_of(kind, adapts=False))


@each_kind("bert")
def test_with_dropout_each_client_draws_the_masks_that_it_would_alone(kind):
    trial, _ = trial_of(kind, dropout=0.2)
    assert_same_weights(*(run(trial, engine=engine, block=4).model for engine in ("stacked", "sequential")), 3e-4)


def test_a_mixture_of_experts_trains_one_client_at_a_time_and_says_why():
    explanation = trial_of("mixtral", adapts=False)[0].explain()
    assert (explanation.engine, "whole batch" in explanation.reason) == ("sequential", True)


def test_the_default_loss_does_not_teach_a_causal_model_to_copy_its_input():
    inputs, tokens = examples("decoder", 4)
    trial = covey.Experiment(model=lambda: build("gpt2"), data={0: (inputs, tokens)}, client=client.LocalSGD(lr=0.1))
    with pytest.raises(covey.SettingsError, match="teach it to copy"):
        run(trial)
    assert run(trial.replace(data={0: (inputs, tokens.roll(-1, 1))})).round
    labelled = inputs | {"labels": tokens}
    own_loss = trial.replace(data={0: (labelled, tokens)}, loss=lambda output, _: output.loss)
    assert bits(run(trial.replace(data={0: labelled})).model) == bits(run(own_loss).model)


def ragged(kind):
    trial, clients = trial_of(kind)
    inputs, targets = clients[1]
    clients[1] = (
        {name: tensor[:, :4] for name, tensor in inputs.items()},
        targets[:, :4] if targets.ndim > 1 else targets,
    )
    return trial.replace(data=clients), clients


@pytest.mark.parametrize("kind", ["bert", pytest.param("roberta", marks=pytest.mark.soak)])
def test_batches_that_are_padded_to_their_longest_text_share_a_stack(kind):
    assert_equals_a_plain_loop(*ragged(kind))


def test_but_not_if_more_padding_would_change_the_loss():
    trial = ragged("llama")[0].replace(loss=lambda output, tokens: F.cross_entropy(output.logits[:, -1], tokens[:, 0]))
    assert "padding to a fixed length" in trial.explain(block=4).reason


@each_kind("llama")
def test_lora_on_the_resident_engine_equals_a_plain_loop(kind):
    assert_equals_a_plain_loop(*trial_of(kind, momentum=0.5), engine="resident", momentum=0.5)
