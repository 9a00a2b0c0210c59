"""The savings on embedding tables and logits change no result."""

import pytest
import torch
import torch.nn.functional as F
from plain import batched, fedavg
from support import run
from torch import nn

import covey
from covey import client
from covey.core import DELTA, Update
from covey.engine import logits
from covey.engine.tables import Span
from covey.engine.worker import BlockResult
from covey.runtime.packing import pack, unpack

WORDS, PAD = 1000, 0


class Words(nn.Module):
    def __init__(self, finish=lambda scores: scores, tied=False, frozen_head=False, masks=True):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(WORDS, 4), nn.Linear(4, 4), nn.Linear(4, WORDS)
        self.finish, self.masks = finish, masks
        self.head.requires_grad_(not frozen_head)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        hidden = self.table(ids)
        if self.masks and not (ids != PAD).all():  # which keeps vmap from running it
            hidden = hidden * (ids != PAD)[..., None]
        return self.finish(self.head(self.mix(hidden).tanh()))


def sentences(size):
    ids = torch.randint(1, WORDS, (size, 6)) * (torch.arange(6) < torch.randint(2, 7, (size, 1)))
    return ids, ids


def flat(scores, ids, **options):
    return F.cross_entropy(scores[:, :-1].reshape(-1, WORDS), ids[:, 1:].flatten(), ignore_index=PAD, **options)


def masked_after_slicing(scores, ids):
    shifted = scores[:, :-1]
    scores[..., 0] = -9
    return F.cross_entropy(shifted.mT, ids[:, 1:], ignore_index=PAD)


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x / 2)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


DEFERRED = {
    "flattened": (Words, flat),
    "summed": (Words, lambda scores, ids: flat(scores, ids, reduction="sum") / 9),
    "classes on axis 1": (lambda: Words(lambda scores: scores.mT), nn.CrossEntropyLoss(ignore_index=PAD)),
    "as transformers does": (
        lambda: Words(lambda scores: scores.to(scores.device).contiguous().view(-1, 6, WORDS)),
        flat,
    ),
    "tied": (lambda: Words(tied=True), flat),
    "under vmap": (lambda: Words(frozen_head=True, masks=False), flat),
    "frozen head": (lambda: Words(frozen_head=True), flat),
}
COMPUTED = {
    "capped": (lambda: Words(torch.tanh), flat),
    "smoothed": (Words, lambda scores, ids: flat(scores, ids, label_smoothing=0.1)),
    "classes reversed": (lambda: Words(lambda scores: scores[..., list(range(WORDS))[::-1]]), flat),
    "masked after slicing": (Words, masked_after_slicing),
    "a function of its own": (lambda: Words(Halved.apply), flat),
}


@pytest.fixture
def chunks(monkeypatch):
    """The rows of each chunk of logits. A chunk has at most four."""
    seen, matmul = [], logits.matmul

    def spy(rows, matrix):
        seen.extend([len(rows)] if matrix.shape[1] == WORDS else [])
        return matmul(rows, matrix)

    monkeypatch.setattr(logits, "matmul", spy)
    monkeypatch.setattr(logits, "_MIN_CHUNK_ROWS", 4)
    monkeypatch.setattr(logits, "_CHUNK_VALUES", 1)
    return seen


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *((name, "sequential") for name in DEFERRED | COMPUTED),
        ("frozen head", "stacked"),
        ("under vmap", "stacked"),
        ("tied", "stacked"),
    ],
)
def test_training_equals_a_plain_loop(name, engine, chunks):
    (model, loss), clients = (DEFERRED | COMPUTED)[name], dict(enumerate(map(sentences, (7, 5, 3))))
    rule = client.LocalSGD(lr=0.5, batch_size=3, shuffle=False)
    trial = covey.Experiment(model=lambda: model().double(), loss=loss, data=clients, client=rule)
    expected = fedavg(trial.initial_model(), batched(clients, 3), loss, rounds=2, lr=0.5)
    resources = covey.Resources(workers=1)
    rounds = trial.iterate(2, engine=engine, block=3, progress=False, resources=resources)
    next(rounds)
    chunks.clear()
    torch.testing.assert_close(next(rounds).model.state_dict(), expected, atol=1e-10, rtol=1e-8)
    rounds.close()
    counted = sum(int((ids[:, int(name != "classes on axis 1") :] != PAD).sum()) for ids, _ in clients.values())
    is_deferred = name in DEFERRED and (name, engine) != ("tied", "stacked")
    assert (sum(chunks), max(chunks, default=0)) == ((counted, 4) if is_deferred else (0, 0))


def test_a_batch_of_nothing_but_padding_moves_nothing():
    clients = {0: sentences(4), 1: (torch.zeros(4, 6, dtype=torch.long),) * 2}
    trial = covey.Experiment(model=Words, loss=flat, data=clients, client=client.LocalSGD(lr=0.5, shuffle=False))
    expected = fedavg(trial.initial_model(), batched(clients, 32), flat, lr=0.5)
    torch.testing.assert_close(run(trial, engine="sequential").model.state_dict(), expected)


def test_untouched_rows_do_not_travel():
    delta, spans = torch.randn(3 + 2 * 4000 + 5), [Span(3, 1000, 4), Span(4003, 1000, 4)]
    for span in spans:
        span.of(delta)[10:] = 0
    delta[500], delta[501] = -0.0, float("nan")
    whole, compact = (
        pack(BlockResult([Update((0,), 1.0, {DELTA: delta}), Update((1,), 0.0, {})], tables=tables))
        for tables in ((), spans)
    )
    assert sum(map(len, compact[1])) < sum(map(len, whole[1])) / 20
    assert unpack(*compact).updates[0].delta.view(torch.int32).equal(delta.view(torch.int32))


def test_a_blocks_result_keeps_its_other_fields_on_the_way():
    result = BlockResult(missed=[1], uncaptured={2: "why"}, metrics={"clipped_values": 3}, aborted="too few")
    assert unpack(*pack(result)) == result
