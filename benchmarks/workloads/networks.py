"""What a user would write for the workloads `lenet`, `transformer` and `lora`."""

import torch
from torch import Tensor, nn

WORDS, LENGTH = 10_000, 24  # as `benchmarks.generate` writes them
IGNORED = -100  # by cross-entropy, unless it is told otherwise


def lenet() -> nn.Module:
    """LeNet-5's shapes, with ReLU and max pooling: 61,706 values."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def next_words(batch: dict) -> tuple[Tensor, Tensor]:
    """The word `w7` is token 7. One more token begins each sentence, and pads the inputs."""
    sentences = [[int(word[1:]) for word in sentence.split()] for sentence in batch["tokens"]]
    inputs = [[WORDS, *words[:-1]] + [WORDS] * (LENGTH - len(words)) for words in sentences]
    targets = [words + [IGNORED] * (LENGTH - len(words)) for words in sentences]
    return torch.tensor(inputs), torch.tensor(targets)


class Transformer(nn.Module):
    """A causal language model of three layers."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS + 1, width), nn.Parameter(torch.zeros(LENGTH, width))
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True), 3)
        self.output = nn.Linear(width, WORDS + 1)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, tokens.device)
        return self.output(self.layers(self.words(tokens) + self.positions, mask, is_causal=True)).mT


def llama_with_lora() -> nn.Module:
    """It needs no attention mask: padding comes last, where no earlier token attends to it."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS + 1, use_cache=False, **shape))
    return get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
