"""The contract of federated data, over every way of making it."""

import math
import os
from operator import itemgetter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import experiment, run
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import covey
from covey import data
from covey.core import Key
from covey.data.encoding import Encoder
from covey.data.order import Order
from covey.data.sites import as_site
from covey.data.store.reader import Store

ROWS = torch.arange(50)
PAIR = (ROWS[:, None].float(), ROWS % 5)
GROUPS = {"007": slice(0, 1), "empty": slice(1, 1), 7: slice(1, 18), "b": slice(18, 50)}


class Plain(Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, row):
        return PAIR[0][row], int(PAIR[1][row])


def grouped(make):
    return data.from_clients({client: make(PAIR[0][rows], PAIR[1][rows]) for client, rows in GROUPS.items()})


def stored():
    clients = {client: {"x": PAIR[0][rows], "y": PAIR[1][rows]} for client, rows in GROUPS.items()}
    return data.write(Path(os.environ["COVEY_CACHE"]).with_name("store"), clients)


def paired(batch):
    return batch["x"], batch["y"]


SOURCES = {
    "tensors": lambda: grouped(lambda x, y: (x, y)),
    "numpy": lambda: grouped(lambda x, y: (x.numpy(), y.numpy())),
    "datasets": lambda: grouped(TensorDataset),
    "lists of items": lambda: grouped(lambda x, y: list(zip(x, y, strict=True))),
    "partitioned pair": lambda: data.partition(PAIR, data.LogNormal(clients=4)),
    "partitioned dataset": lambda: data.partition(Plain(), data.Dirichlet(alpha=1, clients=4)),
    "partitioned subset": lambda: data.partition(Subset(Plain(), range(49, -1, -1)), data.Shards(clients=4)),
    "mapped": lambda: data.partition((PAIR[0] + 1, PAIR[1]), data.IID(clients=3)).map(lambda b: (b[0] - 1, b[1])),
    "store": lambda: stored().map(paired),
    "store with a built-in map": lambda: stored().map(itemgetter("x", "y")),
    "subset of a store": lambda: stored().subset(["b", 7, "007"]).map(paired),
    "subset of a mapped store": lambda: stored().map(paired).subset([7, "b", "007"]),
    "partitioned store": lambda: data.partition(stored(), data.Shards(clients=4), labels="y").map(paired),
    "subset": lambda: grouped(lambda x, y: (x, y)).subset(["b", 7, "007"]),
}


def rows_of(batches):
    return [[int(row) for row in inputs] for inputs, _ in batches]


@pytest.fixture(params=SOURCES)
def source(request, monkeypatch):
    """Pages of a few rows and a buffer of a dozen, so that these 50 rows stream as millions would."""
    monkeypatch.setattr("covey.data.store.writer.run_bytes", lambda columns: 40)
    monkeypatch.setattr("covey.data.columnar.run_bytes", lambda columns: 400)
    monkeypatch.setattr("covey.data.columnar.WINDOW_BYTES", 1400)
    return SOURCES[request.param]()


@pytest.mark.parametrize("batch_size", [1, 7, 100])
@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_hold_each_example_once_with_its_label(source, batch_size, shuffle):
    seen = []
    for client, size in zip(source.client_ids, source.sizes, strict=True):
        batches = list(source.batches(client, batch_size, shuffle=shuffle))
        assert [len(targets) for _, targets in batches] == [
            len(chunk) for chunk in torch.arange(size).split(batch_size) if size
        ]
        assert all(targets.equal(inputs[:, 0].long() % 5) for inputs, targets in batches)
        seen += [row for batch in rows_of(batches) for row in batch]
    assert sorted(seen) == list(range(50))
    assert source.largest_label() == 4


def test_shuffling_follows_the_seed(source):
    client = source.client_ids[int(source.sizes.argmax())]
    first, again, other = (rows_of(source.batches(client, 4, shuffle=True, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    limited = rows_of(source.batches(client, 4, shuffle=True, seed=1, limit=6))
    assert [len(set(batch)) for batch in (*limited, limited[0] + limited[1])] == [4, 2, 6]


def test_pooled_batches_run_across_clients(source):
    batches = rows_of(source.pooled(8, shuffle=False))
    assert [len(batch) for batch in batches] == [8] * 6 + [2]
    in_order = [row for client in source.client_ids for batch in rows_of(source.batches(client, 50)) for row in batch]
    assert [row for batch in batches for row in batch] == in_order


def test_a_shuffled_pooled_pass_holds_each_example_once_and_follows_the_seed(source):
    first, again, other = (rows_of(source.pooled(8, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert [len(batch) for batch in first] == [8] * 6 + [2]
    assert sorted(row for batch in first for row in batch) == list(range(50))
    assert all(targets.equal(inputs[:, 0].long() % 5) for inputs, targets in source.pooled(8))


@pytest.mark.parametrize("by", ["examples", "clients"])
def test_holding_out_parts_the_examples(source, by):
    kept, held = (
        {row for batch in rows_of(side.pooled(8)) for row in batch} for side in data.hold_out(source, 0.45, by=by)
    )
    assert (kept | held, kept & held) == (set(range(50)), set())
    assert by == "clients" or 21 <= len(held) <= 24


@given(runs=st.lists(st.integers(1, 9), min_size=1, max_size=9), window=st.integers(1, 20), cut=st.integers(0, 200))
def test_a_stream_resumes_anywhere_and_each_pass_is_whole(runs, window, cut):
    def rows(start, stop):
        order = Order(np.cumsum([5, *runs]), window, Key(1))
        return [row for rows, picks in order.loads(start, stop) for row in rows[picks].tolist()]

    total, whole = sum(runs), rows(0, 200)
    assert rows(0, cut) + rows(cut, 200) == whole
    assert sorted(whole[:total]) == sorted(whole[total : 2 * total]) == list(range(5, 5 + total))


def test_changing_a_batch_does_not_change_the_data(source):
    before = rows_of(source.pooled(50))
    for inputs, _ in source.batches(source.client_ids[0], 50):
        inputs.add_(1)
    assert rows_of(source.pooled(50)) == before


@pytest.mark.parametrize("client", ["nobody", 99, -1])
def test_an_unknown_client_is_named(source, client):
    with pytest.raises(covey.DataError, match=f"no client {client!r}"):
        source.size(client)
    with pytest.raises(covey.DataError, match=f"no client {client!r}"):
        source.subset([client])


def jittered(batch, generator):
    return batch | {"x": batch["x"] + torch.rand(batch["x"].shape, generator=generator) / 2}


SCATTERED = {
    "held out": lambda store: data.hold_out(store, 0.3)[1],
    "held out twice": lambda store: data.hold_out(data.hold_out(store, 0.2)[0], 0.2, seed=1)[0],
    "held out of a random map": lambda store: data.hold_out(store.map(jittered), 0.2)[0],
    "partitioned": lambda store: data.partition(store, data.IID(clients=2)),
    "held out and partitioned": lambda store: data.partition(data.hold_out(store, 0.2)[0], data.IID(clients=2)),
    "one site": lambda store: as_site(store, "site"),
    "held out at a site": lambda store: data.hold_out(as_site(store.subset(["b"]), "site"), 0.2)[0],
}


@pytest.mark.parametrize("window", [1400, 2**20])
@pytest.mark.parametrize("name", SCATTERED)
def test_scattered_rows_are_fetched_a_window_at_a_time_and_are_those_that_read_gives(name, window, monkeypatch):
    monkeypatch.setattr("covey.data.columnar.WINDOW_BYTES", window)
    store, key = stored(), Key(3)
    view = SCATTERED[name](store)
    order = key.rng().permutation(view.size(client := view.client_ids[-1]))
    expected = [view.read(client, order[start : start + 2], key.fold(start)) for start in range(0, len(order), 2)]
    with mock.patch.object(Store, "_gather", autospec=True, side_effect=Store._gather) as gather:
        found = list(view.batches(client, 2, shuffle=True, seed=key))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert gather.call_count == math.ceil(len(order) / (store._grain().window // 2 * 2)) < len(found)


@pytest.mark.parametrize("limit", [None, 7])
def test_columns_are_encoded_many_batches_at_once_unless_a_map_would_notice(limit):
    def batches(view):
        encoded = data.Supervised(label="y", standardize=True).fit(view)(view)
        with mock.patch.object(Encoder, "__call__", autospec=True, side_effect=Encoder.__call__) as encode:
            return list(encoded.batches("b", 3, limit=limit)), encode.call_count

    train = data.hold_out(stored(), 0.2)[0]
    (found, calls), (expected, mapped_calls) = batches(train), batches(train.map(dict))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (calls, mapped_calls) == (1, math.ceil((limit or 26) / 3))


@pytest.mark.parametrize("encode", [data.Supervised(label="y").fit, lambda _: lambda view: view.map(paired)])
def test_an_evaluation_fetches_many_clients_at_once_and_scores_each_on_its_own_rows(encode):
    def evaluated(source):
        settings = covey.Evaluation(per_client=True, batch_size=4)
        trial = experiment(model=lambda: torch.nn.Linear(1, 5), data=in_memory, test=source, evaluation=settings)
        return dict(run(trial).client_metrics)

    in_memory = data.hold_out(grouped(lambda x, y: (x, y)), 0.5)[1]
    held = data.hold_out(store := stored(), 0.5)[1]
    encoded = encode(store)(held)
    assert evaluated(encoded) == evaluated(in_memory)
    with mock.patch.object(Store, "_gather", autospec=True, side_effect=Store._gather) as gather:
        encoded._fetch([(7, range(3)), ("b", range(5))])
    assert gather.call_count == 1


def test_a_shuffled_pooled_pass_draws_each_clients_split_once():
    train = data.hold_out(stored(), 0.2)[0]
    with mock.patch.object(type(train), "_side", autospec=True, side_effect=type(train)._side) as side:
        found = [row for batch in train.pooled(4) for row in batch["x"].flatten().tolist()]
    assert side.call_count == 3
    own = [row for client in train.client_ids for batch in train.batches(client, 50) for row in batch["x"].flatten()]
    assert sorted(found) == own != found


def test_an_encoding_keeps_the_batches_that_a_map_below_it_makes():
    doubled = stored().map(lambda batch: {name: column.repeat_interleave(2, 0) for name, column in batch.items()})
    encoded = data.Supervised(label="y").fit(doubled)(doubled)
    assert [len(targets) for _, targets in encoded.batches(7, 10)] == [20, 14]


def test_a_bad_cell_among_many_clients_test_rows_is_blamed_on_its_own_client(tmp_path):
    (tmp_path / "rows.csv").write_text("site,x,y\na,1,0\nb,2,1\nc,,1\n")
    rows = data.open(tmp_path / "rows.csv", client="site")
    encode = data.Supervised(label="y").fit(train := rows.subset(["a", "b"]))
    trial = experiment(model=lambda: torch.nn.Linear(1, 2), data=encode(train), test=encode(rows))
    with pytest.raises(covey.DataError, match=r"test data of client 'c'.*row 4"):
        run(trial)


def test_map_is_lazy_and_its_generator_is_keyed():
    calls = []

    def noisy(batch, generator):
        calls.append(len(batch[1]))
        return torch.randint(10**6, batch[1].shape, generator=generator), batch[1]

    mapped = data.from_clients({0: PAIR}).map(noisy)
    assert not calls
    first, again, other = (rows_of(mapped.batches(0, 25, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]
    assert calls == [25] * 6


def test_text_waits_for_a_map():
    texts = data.from_clients({0: (["a", "bcd"], [0, 1])}).map(lambda b: (torch.tensor(list(map(len, b[0]))), b[1]))
    assert rows_of(texts.batches(0, 2)) == [[1, 3]]


def test_collate_pads_each_batch():
    items = [(torch.ones(length), 0) for length in (1, 2, 5, 3)]

    def pad(batch):
        return torch.nn.utils.rnn.pad_sequence([x for x, _ in batch], True), torch.tensor([y for _, y in batch])

    assert [x.shape for x, _ in data.from_clients({0: items}, collate=pad).batches(0, 2)] == [(2, 2), (2, 5)]
    pooled = data.from_clients({0: items[:1], 1: items[1:]}, collate=pad).pooled(2, shuffle=False)
    assert [x.shape for x, _ in pooled] == [(2, 2), (2, 5)]
    with pytest.raises(covey.DataError, match="pass collate="):
        next(data.from_clients({0: items}).batches(0, 2))


def test_declared_targets_spare_reading_the_images():
    class Pictures(Plain):
        targets = PAIR[1].tolist()

        def __getitem__(self, row):
            raise AssertionError("an image was read")

    assert data.partition(Pictures(), data.Shards(clients=5)).sizes.tolist() == [10] * 5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.from_clients({}), "at least one client"),
        (lambda: data.from_clients({1.5: PAIR}), "string or an integer"),
        (
            lambda: data.from_clients({"a": (PAIR[0], PAIR[1][:3])}),
            r"Client 'a'.*one row per example.*\[50, 1\].*\[3\]",
        ),
        (lambda: data.from_clients({"a": ([[1], [1, 2]], [0, 1])}), "differ in shape"),
        (lambda: data.from_clients({"a": DataLoader(Plain())}), r"Pass its \.dataset"),
        (lambda: data.partition(PAIR[0], data.IID(clients=2)), "or a pair"),
        (lambda: data.partition((PAIR[0], np.linspace(0, 1, 50)), data.Shards(clients=2)), "one class for each"),
        (lambda: data.from_clients({0: PAIR}).subset([0, 0]), "2 times"),
        (lambda: data.from_clients({0: PAIR}).subset([]), "at least one client"),
    ],
)
def test_bad_data_is_explained(make, message):
    with pytest.raises(covey.DataError, match=message):
        make()
