"""Ray contacts outside hosts by default, so it is only ever started in a network that has nothing but loopback."""

import json
import subprocess
import sys

import pytest
from support import ROOT, experiment

import covey

LOOPBACK_ONLY = ROOT / "scripts/loopback-only"


def on_ray(scenario, folder):
    pytest.importorskip("ray")
    if (trial := subprocess.run([LOOPBACK_ONLY, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(trial.stderr)
    command = [LOOPBACK_ONLY, "env", f"HOME={folder}", sys.executable, ROOT / "tests/on_ray.py", scenario, folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "found.json").read_text())


def test_a_new_local_cluster(tmp_path):
    found = on_ray("local", tmp_path)
    assert found["on ray"] == found["here"]
    assert all(address.endswith("127.0.0.1") for address in found["listening"])
    assert (found["reporting"], found["keeps its signal handler"]) == (["0"], True)
    assert found["left"] == found["warnings"] == []
    for absent in (found["mute"], found["closed"]):
        assert "No Ray cluster answers at 127.0.0.1" in absent["message"]
        assert absent["type"] == "SettingsError"


@pytest.mark.soak
def test_two_nodes_of_which_one_is_killed_in_mid_round(tmp_path):
    found = on_ray("two nodes", tmp_path)
    assert found["on ray"] == found["here"]
    assert found["sweeps"][0] == found["sweeps"][1]
    [warning] = found["warnings"]
    assert "on node 127.0.0.1 was lost" in warning
    assert "No node of the Ray cluster has 1 CPU and 1 GPU" in found["no gpu"]["message"]
    assert "no node with 1 CPU free, which one worker needs. Gave up after timeout=1 " in found["full"]["message"]
    assert "train data cannot be read" in found["no data"]["message"]
    assert "unmounted" in found["no data"]["message"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(covey.SettingsError, match=r"pip install '\.\[ray\]'"):
        experiment().run(1, resources=covey.Resources(ray="local"))
