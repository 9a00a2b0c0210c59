"""Pretrained models in miniature: folders as transformers saves them, with random weights."""

import json

import tokenizers
import torch
import transformers

WORDS = 1000
"""Enough for the logits to be deferred. The tokenizer uses only the bytes and its special tokens."""
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = {"vocab_size": WORDS, "max_position_embeddings": 96, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "gpt2": (transformers.AutoModelForCausalLM, TEXT | {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "llama": (transformers.AutoModelForCausalLM, TEXT | SMALL),
    "bert": (transformers.AutoModel, TEXT | SMALL),
    "vit": (transformers.AutoModelForImageClassification, SMALL | {"image_size": 8, "patch_size": 4, "num_labels": 5}),
    "resnet": (
        transformers.AutoModel,
        {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"},
    ),
}


def tokenizer(kind):
    """A token for each byte. Llama's begins a text with <s>, and BERT's also ends it."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if single := {"llama": "<s> $A", "bert": "<s> $A </s>"}.get(kind):
        marks = [("<s>", 1), ("</s>", 2)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(single, f"{single} $B:1 </s>:1", marks)
    options = {"pad_token": "<pad>", "model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHATML if kind == "llama" else None,
        **options if kind == "bert" else {},
    )


def save(kind, folder, seed=0):
    auto, sizes = CONFIGS[kind]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **sizes)
        auto.from_config(config).save_pretrained(folder)
    if "vocab_size" in sizes:
        tokenizer(kind).save_pretrained(folder)
    else:
        transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(folder)
    return folder


def write_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
