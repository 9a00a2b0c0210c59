"""The manual's examples run, as a user would run them."""

import importlib
import operator
import re
import runpy
import shlex
from collections import OrderedDict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from parties import Party
from support import ROOT, experiment, finish, make_clients, run, start_python
from torch import nn

import covey
from covey.config.federation import Federation
from covey.config.kinds import CALLBACKS, PARTITIONERS, PARTS, PREAGGREGATORS, SCHEDULES
from covey.config.sources import Data
from covey.data.catalog import CATALOG

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pages_with("python")
def test_python_examples_run_as_a_script_without_a_guard(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    if page.name == "README.md":
        said = "".join(finish(start_python("example.py", cwd=tmp_path)))
    else:  # forked, which spares the imports
        said = Party([tmp_path / "example.py"], tmp_path, tmp_path / "log").ends()
    assert said
    assert "Warning" not in said


@pages_with("toml")
def test_toml_examples_train(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "example.toml").write_text(text)
        assert run(covey.load(tmp_path / "example.toml").experiment, 2).metrics["train_loss"] > 0


@pytest.mark.parametrize(
    "command",
    [line for page in PAGES for text in blocks(page, "sh") for line in text.splitlines() if line.startswith("covey ")],
)
def test_commands_succeed(command, covey_cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert covey_cli(*shlex.split(command, comments=True)[1:], "--workers", 1)[0] == 0


@pytest.mark.parametrize(
    "path", [ROOT / "examples/digits.toml", ROOT / "examples/own_code/experiment.toml"], ids=lambda path: path.name
)
def test_example_files_learn(path):
    file = covey.load(path)
    history = run(file.experiment, file.rounds).history
    assert history[-1]["train_loss"] < history[0]["train_loss"] / 4


def test_the_reference_is_up_to_date(capsys):
    runpy.run_path(str(ROOT / "scripts/reference.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs/reference.md").read_text(), "run `make reference`"


def test_every_cell_of_the_example_sweep_trains(tmp_path):
    settings = {"rounds": 1, "overrides": ["grid.seed=[0]"], "resources": covey.Resources(workers=1)}
    assert [own["status"] for own in covey.sweep(ROOT / "examples/sweep.toml", tmp_path, **settings)] == ["done"] * 12


def test_every_kind_and_setting_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES if page.name != "reference.md")
    parts = [
        part
        for family in (*PARTS.values(), CALLBACKS, PARTITIONERS, PREAGGREGATORS, SCHEDULES)
        for part in family.kinds.values()
    ]
    names = {
        name
        for part in (*parts, covey.Experiment, covey.Evaluation, covey.Resources, covey.data.Supervised)
        for name in (part.__name__, *part.model_fields)
    }
    names |= {*Data.model_fields, *Federation.model_fields}
    assert not [name for name in names if not re.search(rf"[`(. ]{name}[`(),=]", manual)]


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("docs/tutorials/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text(errors="replace")
        assert not anchor or re.search(rf"(?im)^#+ {anchor.replace('-', '.')}$", text.replace("'", ""))


def test_the_walk_through_a_round_names_what_the_source_has():
    places = re.findall(r"`([\w.]+)` in `([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(places) > 20
    for name, path in places:
        module = importlib.import_module("covey." + path.removesuffix(".py").replace("/", "."))
        assert operator.attrgetter(name)(module).__module__ == module.__name__, name


def test_the_manuals_own_parts_agree_with_a_plain_loop():
    page = {"__name__": __name__}
    exec("\n".join(blocks(ROOT / "docs/parts.md", "python")), page)
    clients = {id: (3 * inputs, targets) for id, (inputs, targets) in make_clients([4, 12]).items()}
    start = experiment(data=clients).initial_model()

    def gradients(vector):
        nn.utils.vector_to_parameters(vector, start.parameters())
        for inputs, targets in clients.values():
            loss = nn.functional.cross_entropy(start(inputs), targets)
            yield loss.item(), nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(start.parameters())))

    def trained(**parts):
        model = run(experiment(data=clients, **{"client": covey.client.Gradient(), **parts}), 3).model
        return nn.utils.parameters_to_vector(model.parameters())

    clipped = lion = fair = nn.utils.parameters_to_vector(start.parameters()).detach()
    momentum, mean_loss = 0, 1
    for _ in range(3):
        (_, small), (_, large) = gradients(clipped)
        clipped = clipped - (small / max(1, small.norm()) + 3 * large / max(1, large.norm())) / 4
        (_, small), (_, large) = gradients(lion)
        lion = lion - 0.01 * (0.9 * momentum + 0.1 * (small + 3 * large) / 4).sign()
        momentum = 0.99 * momentum + 0.01 * (small + 3 * large) / 4
        (first, small), (second, large) = gradients(fair)
        fair, mean_loss = fair - (first * small + 3 * second * large) / 4 / mean_loss, (first + 3 * second) / 4
    torch.testing.assert_close(trained(aggregator=page["ClippedMean"]()), clipped)
    assert not torch.allclose(trained(), clipped)
    torch.testing.assert_close(trained(server=page["Lion"](lr=0.01)), lion)
    torch.testing.assert_close(trained(client=page["FairGradient"]()), fair)


def test_every_variant_of_the_personalization_example_trains(real_data, tmp_path):
    overrides = ["grid.seed=[0]", f"data.source={real_data / 'femnist-leaf-gz'}", "data.max_examples=10"]
    file, alone = ROOT / "examples/files/femnist-personalization.toml", covey.Resources(workers=1)
    results = covey.sweep(file, tmp_path, rounds=1, overrides=overrides, resources=alone)
    assert [row["status"] for row in results] == ["done"] * 6


def test_the_opening_example_on_models():
    def make_model():
        return nn.Sequential(OrderedDict(backbone=nn.Linear(4, 8), neck=nn.Linear(8, 8), head=nn.Linear(8, 3)))

    page = {
        "covey": covey,
        "client": covey.client,
        "nn": nn,
        "make_model": make_model,
        "clients": make_clients([9, 7], (4,)),
    }
    exec(blocks(ROOT / "docs/models.md", "py")[0], page)
    before, after = page["experiment"].initial_model(), run(page["experiment"], 1).model
    assert [name for name, layer in after.named_children() if not layer.weight.equal(getattr(before, name).weight)] == [
        "neck"
    ]


def test_the_opening_example_on_formats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sites").mkdir()
    for name in ("north", "south"):
        (tmp_path / f"sites/{name}.csv").write_text("age,cured\n61,1\n")
    pq.write_table(pa.table({"hospital": ["a", "b", "a"], "age": [61, 47, 55]}), "visits.parquet")
    *local, named = blocks(ROOT / "docs/formats.md", "py")[0].splitlines()
    exec("\n".join(local), page := {})
    assert (list(page["sites"].client_ids), page["visits"].sizes.tolist()) == (["north", "south"], [2, 1])
    assert re.search(r'open\("(\w+)"', named)[1] in CATALOG  # which would be downloaded


def test_the_opening_example_on_runs(covey_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for command in blocks(ROOT / "docs/runs.md", "console")[0].splitlines():
        assert covey_cli(*shlex.split(command, comments=True)[2:], "--workers", 1)[0] == 0
    assert covey.open_run("runs/digits").round == 200
