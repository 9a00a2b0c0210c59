"""Each tutorial runs from an empty folder to the result that it promises, and the Flower example is FedAvg."""

import csv
import importlib
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbclient
import nbformat
import pytest
import torch
from support import ROOT, run

import covey

FOLDER = ROOT / "docs/tutorials"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def commands_of(page, folder):
    """Saves the page's files, and returns its command lines."""
    text = (FOLDER / page).read_text()
    for name, content in re.findall(r'(?s)```\w+ title="(.*?)"\n(.*?)```', text):
        (folder / name).write_text(content)
    return "".join(re.findall(r"(?s)```bash\n(.*?)```", text)).splitlines()


@pytest.fixture
def follow(covey_cli, tmp_path, monkeypatch):
    """Runs command lines in this process, which spares their imports. Returns what the last `covey` printed."""
    monkeypatch.chdir(tmp_path)

    def run_all(commands):
        for command in commands:
            command, _, file = command.partition(" > ")
            program, *arguments = shlex.split(command)
            if program == "python":
                runpy.run_path(*arguments, run_name="__main__")
                continue
            status, output, errors = covey_cli(*arguments)
            assert status == 0, errors
            if file:
                Path(file).write_text(output)
        return output

    return run_all


def test_the_notebook_is_the_page_and_the_own_rule_withstands_the_attack(tmp_path):
    notebook = nbformat.read(FOLDER / "compare.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    page = re.findall(r"(?s)```python\n(.*?)\n```", (FOLDER / "compare.md").read_text())
    assert [cell.source for cell in cells] == page, "run `make reference`"
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3")
    plain, attacked = (
        float(next(output.text for output in cell.outputs if output.get("name") == "stdout")) for cell in cells[1:3]
    )
    assert (plain > 0.85, attacked < 0.2) == (True, True)
    assert all("image/png" in cells[at].outputs[-1].data for at in (0, 4))
    own = [row for row in covey.Results(tmp_path / "runs/compare") if "DropLongest" in str(row["aggregator"])]
    assert [row["test_accuracy"] > 0.8 for row in own] == [True] * 6
    assert "DropLongest" in (tmp_path / "compare.html").read_text()


def test_hospitals(follow, tmp_path):
    predicted = csv.DictReader(follow(commands_of("hospitals.md", tmp_path)).splitlines())
    truth = csv.DictReader((tmp_path / "new.csv").read_text().splitlines())
    pairs = list(zip(predicted, truth, strict=True))
    assert all(row["patient_id"] == known["patient_id"] for row, known in pairs)
    assert sum(row["prediction"] == known["diagnosis"] for row, known in pairs) >= 4
    simulated, real = (covey.open_run(tmp_path / "runs" / name).metrics for name in ("together", "rehearsal"))
    assert real["test_loss"] == pytest.approx(simulated["test_loss"], rel=1e-2)
    assert "valley" in (tmp_path / "comparison.html").read_text()


def test_the_language_models_commands_on_a_tiny_model(follow, tiny, tmp_path):
    commands, file = commands_of("language-model.md", tmp_path), tmp_path / "experiment.toml"
    follow(commands[:2])
    file.write_text(re.sub("max_length.*", "", file.read_text().replace(SMOL, str(tiny("llama")))))
    follow(command + " --workers 1" * command.startswith("covey run") for command in commands[2:])
    history = covey.open_run(tmp_path / "runs/libraries").history
    assert history[-1]["train_loss"] < history[0]["train_loss"]


@pytest.mark.soak
def test_the_language_model_learns_the_house_style(tmp_path):
    script = "\n".join(commands_of("language-model.md", tmp_path))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    answer = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True).splitlines()[-1]
    assert f"`{answer}`" in (FOLDER / "language-model.md").read_text()


def test_a_flower_client_gives_the_weighted_mean_of_its_own_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/flower")
    for name in ("flwr", "flwr.client"):  # Flower is not among the tests' packages, and the example only subclasses it
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(NumPyClient=object))
    example = importlib.import_module("run")
    arrays = [tensor.numpy() for tensor in example.experiment.initial_model().state_dict().values()]
    for _ in range(2):
        results = [example.FlowerClient(number).fit(arrays, {"lr": 0.1}) for number in range(5)]
        arrays = [sum(count * layers[at] for layers, count, _ in results) / 1100 for at in range(len(arrays))]
    trained = run(example.experiment, 2).model.state_dict().values()
    torch.testing.assert_close(list(trained), list(map(torch.as_tensor, arrays)))
