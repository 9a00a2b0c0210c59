"""Fine-tune a language model with LoRA across the roles of Shakespeare's plays. Clients upload only the adapters.

pip install transformers peft
python examples/lora.py [--data input.txt]
"""

from argparse import ArgumentParser

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import covey
from covey import client, data, optim, sample

parser = ArgumentParser(description=__doc__)
parser.add_argument("--data", default="shakespeare", help="a dataset with the column `snippets`, or plays as text")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--rounds", type=int, default=20)
parser.add_argument("--workers", type=int)
parser.add_argument("--out", default="runs/lora")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token


class Adapted(nn.Module):
    """peft freezes all but the adapters, and Covey never sends what is frozen."""

    def __init__(self):
        super().__init__()
        config = LoraConfig(r=8, lora_alpha=32, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        self.inner = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), config)

    def forward(self, ids):
        return self.inner(ids, use_cache=False).logits.mT  # torch's losses take the classes second


def next_tokens(batch):
    texts = [tokenizer.eos_token + text + tokenizer.eos_token for text in batch["snippets"]]
    encoded = tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="pt")
    targets = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)
    return encoded.input_ids[:, :-1], targets[:, 1:]  # padding comes last, so no real token attends to it


train, test = data.hold_out(data.open(options.data).map(next_tokens), 0.1, by="clients")
experiment = covey.Experiment(
    model=Adapted,
    data=train.head(32),
    test=test,
    sampler=sample.Uniform(cohort=4),
    client=client.LocalSGD(lr=0.3, batch_size=8, max_grad_norm=1.0),
    server=optim.Adam(lr=0.003, tau=1e-4),
    evaluation=covey.Evaluation(every=5, examples=128, batch_size=8),
)
before = experiment.evaluate(experiment.initial_model())["test_loss"]
run = experiment.run(
    options.rounds, options.out, engine="sequential", resources=covey.Resources(workers=options.workers)
)
run.model.inner.save_pretrained(f"{options.out}/adapter")

whole = sum(parameter.nbytes for parameter in run.model.parameters())
print(f"test loss {before:.3f} before and {run.metrics['test_loss']:.3f} after")
print(f"each client uploads {run.metrics['bytes_up'] // run.metrics['clients']:,} of the model's {whole:,} bytes")
print(f"the adapter is in {options.out}/adapter")
