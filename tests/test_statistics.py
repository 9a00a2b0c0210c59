"""`covey stats`: what a site sends and holds back, and the plan that comes of it."""

import tomllib
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import run, wait_until

import covey
from covey.deploy.plan import Plan
from covey.deploy.statistics.page import as_page, differences
from covey.deploy.statistics.pooling import completed, moments_of_others, with_common_names
from covey.deploy.statistics.summary import Column, Summary, summarize

DRAFT = {
    "federation": {"sites": ["north", "south"]},
    "data": {"source": "sites", "label": "cured", "categories": ["sex"], "standardize": True, "missing": "mean"},
    "model": {"kind": "mlp", "hidden": []},
}


def table(count, seed, sexes="fm", outcomes=("no", "yes"), mean=50):
    rng = np.random.default_rng(seed)
    age = np.where(np.arange(count) < 10, np.nan, rng.normal(mean, 9, count).round())
    return pd.DataFrame({"age": age, "sex": rng.choice([*sexes], count), "cured": rng.choice(outcomes, count)})


def summaries_of(trial, *overrides, **tables):
    (trial.folder / "sites").mkdir(exist_ok=True)
    for site, rows in tables.items():
        rows.to_csv(trial.folder / f"sites/{site}.csv", index=False)
    plan = Plan(trial.plan, overrides)
    return plan, {site: summarize(plan, site, trial.folder / f"sites/{site}.csv", 5) for site in tables}


def test_every_party_gets_the_plan_that_pooled_data_would_give(federation):
    trial = federation(**DRAFT)
    tables = {"north": table(300, 0, outcomes=["no", "yes", "worse"]), "south": table(100, 1, "FMX", mean=70)}
    summaries_of(trial, **tables)
    hub = trial.start("stats", trial.plan, "--out=hub.toml", "--host=127.0.0.1", "--port", trial.port)
    wait_until(lambda: "Listening" in hub.said)

    def send(site, *more):
        where = ["--join", trial.url, "--identity", trial.identity(site), f"--data=sites/{site}.csv"]
        return trial.start("stats", trial.plan, *where, f"--out={site}.toml", *more)

    assert "data.missing is" in send("north", "--set=data.missing=zero").ends(2)
    for party in [*map(send, tables), hub]:
        party.ends()
    [text] = {(trial.folder / f"{party}.toml").read_text() for party in ("hub", *tables)}
    plan, ages = tomllib.loads(text), pd.concat(tables.values())["age"]
    assert plan["data"]["moments"] == {"age": pytest.approx([ages.mean(), ages.std(ddof=0)])}
    assert (plan["data"]["classes"], plan["data"]["categories"]) == (["no", "worse", "yes"], {"sex": ["X", "f", "m"]})
    assert (plan["model"]["input_shape"], plan["model"]["outputs"]) == ([4], 3)
    assert "At south, 'age' has the mean" in hub.said
    assert "<th>south</th>" in (trial.folder / "stats.html").read_text()
    assert (
        Plan(trial.folder / "hub.toml").for_aggregator().terms
        == Plan(trial.folder / "south.toml").for_site("south", trial.folder / "sites/south.csv").terms
    )
    assert "exists" in send("north").ends(2)
    private = ["privacy={kind='gaussian', clip=1, noise_multiplier=1, delta=1e-5}"]
    with pytest.raises(covey.SettingsError, match="epsilon does not cover"):
        Plan(trial.folder / "hub.toml", private).for_aggregator()
    with pytest.raises(covey.SettingsError, match="epsilon would not cover"):
        covey.deploy.gather_stats(trial.plan, overrides=private)
    assert run(covey.load(trial.folder / "hub.toml", [*private, "federation.statistics=public"]).experiment).metrics[
        "epsilon"
    ]


@given(counts=st.lists(st.integers(0, 12), min_size=5, max_size=5).filter(lambda counts: sum(counts[:4]) >= 5))
def test_no_small_count_is_sent_or_follows_from_the_total(counts, tmp_path_factory):
    (file := tmp_path_factory.getbasetemp() / "draft.toml").write_text(
        '[data]\nsource = "any"\ncategories = ["ward"]\nmissing = "zero"'
    )
    values = np.repeat([0.0, 10, 20, 30, np.nan], counts)
    rows = {"a": {"ward": values, "dose": values, "label": np.zeros(len(values), int)}}
    ward, dose = summarize(Plan(file), "a", rows, 5).columns.values()
    true = Counter(values[~np.isnan(values)].tolist())
    for column, cells in ((ward, ward.values), (dose, dose.bins)):
        sent = [count for _, count in cells if count is not None] + [column.missing] * bool(column.missing)
        assert all(count >= 5 for count in sent)
        assert not 0 < len(values) - sum(sent) < 5 or not dose.moments
    assert [value for value, _ in ward.values] == sorted((value for value in true if true[value] >= 5), key=str)
    assert all(count in (None, true[value]) for value, count in ward.values)
    if not 0 < counts[4] < 5:
        assert (dose.moments is None) == (len(true) <= 3 and min(true.values()) < 5)


def test_a_mean_does_not_give_away_a_few_gaps_and_a_held_back_count_is_no_difference(federation):
    north, south = table(110, 0)[7:], table(100, 1)[10:].rename(columns={"age": "AGE"})
    north.loc[20, "sex"] = "x"
    plan, summaries = summaries_of(federation(**DRAFT), north=north, south=south)
    [(mean, _)] = summaries["north"].columns["age"].moments
    [rows] = [count for count in range(85, 104) if abs(mean * count - round(mean * count)) < 1e-9]
    assert 103 - rows >= 3 + 5
    summaries = with_common_names(summaries)
    assert not differences(summaries, "cured")
    assert completed(plan, summaries)["data.features"] == ["age", "sex"]


def test_a_feature_in_two_units_gives_no_plan(federation):
    plan, summaries = summaries_of(federation(**DRAFT), north=table(50, 0), south=table(50, 1, mean=600))
    with pytest.raises(covey.DataError, match="Write it in one unit"):
        completed(plan, summaries)


def test_disagreements_are_found_and_names_stay_text(federation):
    north = table(200, 0, ["<b>f", "m"]).assign(weight=np.arange(200), extra=1)
    south = table(200, 1, ["female", "male"]).assign(weight=np.nan)
    plan, summaries = summaries_of(federation(**DRAFT), north=north, south=south)
    found = {(column, site, what[:12]) for column, site, what in differences(summaries, "cured")}
    assert found >= {
        ("sex", "south", "shares no va"),
        ("weight", "south", "is empty, so"),
        ("extra", "south", "is absent, s"),
    }
    assert not {"age", "cured"} & {column for column, *_ in found}
    assert completed(plan, summaries)["data.features"] == ["age", "sex", "weight"]
    assert b"<b>f" not in as_page(summaries, "cured", differences(summaries, "cured"), "title", [])


def with_column(columns, rows=100):
    return {site: Summary(terms={}, min_count=5, rows=rows, columns={"x": column}) for site, column in columns.items()}


@pytest.mark.parametrize("count", [2, 3, 4, 7])
def test_each_site_is_compared_with_the_pooled_rows_of_the_others(count):
    rng = np.random.default_rng(count)
    values = {str(site): rng.normal(site or 1e12, 1, 100 - 9 * site) for site in range(count)}
    columns = {site: Column(missing=100 - len(x), moments=[(x.mean(), x.std())]) for site, x in values.items()}
    summaries = with_column(columns)
    others = moments_of_others(summaries, columns)
    for site in values:
        rest = np.concatenate([x for other, x in values.items() if other != site])
        assert others[site] == pytest.approx((rest.mean(), rest.std()), rel=1e-6)
    columns["last"] = Column(missing=90)
    usual = np.median([0.09 * site for site in range(count)])
    expected = ("x", "last", f"is missing in 90% of rows, and elsewhere in {usual:.0%}")
    assert expected in differences(with_column(columns), "label")


def test_a_values_share_elsewhere_leaves_out_the_sites_that_hold_its_count_back():
    counts = {"a": [("F", 90)], "b": [("f", 20)], "c": [("f", None)], "d": []}
    summaries = with_column({site: Column(values=values) for site, values in counts.items()})
    assert differences(summaries, "label") == [("x", "a", "is F in 90% of rows, and elsewhere in 10%")]


def test_a_constant_is_no_difference_and_unequal_shapes_still_give_a_page():
    assert not differences(with_column(dict.fromkeys("abcd", Column(moments=[(0.1, 0)])), rows=7), "label")
    summaries = with_column({"a": Column(moments=[(0, 1)]), "b": Column(shape=(2,), moments=[(0, 1), (0, 1)])})
    assert as_page(summaries, "label", differences(summaries, "label"), "title", [])


def test_labels_written_in_two_ways_give_no_plan(federation):
    plan, summaries = summaries_of(federation(**DRAFT), north=table(50, 0), south=table(50, 1, outcomes=[0, 1]))
    with pytest.raises(covey.DataError, match=r"'north' has \['no', 'yes'\] and 'south' has \[0, 1\]"):
        completed(plan, summaries)


def test_pictures_give_their_classes_and_moments_by_channel(federation, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(18, 4, 6, 3), dtype=np.uint8)
    for at, picture in enumerate(pixels):
        (folder := tmp_path / ["north/a/benign", "north/a/malign", "south/a/malign"][at % 3]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(picture).save(folder / f"{at}.png")
    plan = Plan(federation(**DRAFT | {"data": {"source": "any", "standardize": True}}).plan)
    settings = completed(plan, {site: summarize(plan, site, tmp_path / site, 5) for site in plan.sites})
    assert (settings["data.classes"], settings["model.input_shape"]) == (["benign", "malign"], [3, 4, 6])
    expected = [(pixels / 255).mean((0, 1, 2)), (pixels / 255).std((0, 1, 2))]
    np.testing.assert_allclose(settings["data.moments"]["image"], expected, rtol=1e-5)


def test_arrays_give_a_standard_models_sizes(federation):
    plan = Plan(federation(**DRAFT | {"data": {"source": "any"}}).plan)
    rows = {"north": (np.zeros((12, 2, 5)), np.arange(12) % 2), "south": (np.zeros((6, 2, 5)), np.full(6, 3))}
    settings = completed(plan, {site: summarize(plan, site, pair, 5) for site, pair in rows.items()})
    assert (settings["model.input_shape"], settings["model.outputs"]) == ([2, 5], 4)
