"""A study from raw files to a report by site, each party in its own network namespace, by the manual's commands."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import closing

import pytest
from networks import Network
from parties import Party
from support import ROOT, wait_until

import covey

SITES = ["cleveland", "hungarian", "switzerland", "va"]
COMMANDS = re.findall(r"\$ covey (.*)", (ROOT / "docs/study.md").read_text())


@pytest.fixture
def network():
    try:
        made = Network(["hub", *SITES], delay=0.02, loss=0.01)
    except OSError as error:
        pytest.skip(f"no network namespace with a TUN device can be made: {error}")
    with closing(made):
        yield made


@pytest.mark.parametrize(
    ("outage", "deadline", "rounds"), [(3, 1.5, 16), pytest.param(60, 3, 45, marks=pytest.mark.soak)]
)
def test_four_hospitals_with_a_late_one_and_an_outage(outage, deadline, rounds, network, real_data, tmp_path, request):
    def start(party, beginning, *more, **words):
        """Runs the manual's first command that begins so."""
        command = next(line for line in COMMANDS if line.startswith(beginning))
        for word, value in {"hub.example.org": network.addresses["hub"], "cleveland": party, **words}.items():
            command = command.replace(word, value)
        log = tmp_path / f"{party}-{time.monotonic_ns()}.log"
        started = Party([*shlex.split(command), *more], tmp_path / party, log, space=network.space(party))
        request.addfinalizer(started.process.kill)
        return started

    def fingerprint(said):
        return re.search(r"(?:[0-9a-fA-F]{2,}[: -]?){8,}", said.rpartition("ingerprint")[2])[0].strip()

    def done():
        return len(covey.History(hub / "run/metrics.jsonl"))

    draft = (ROOT / "examples/federation/draft.toml").read_text()
    for party in ("hub", *SITES):
        (tmp_path / party).mkdir()
        (tmp_path / party / "draft.toml").write_text(draft)
    hub = tmp_path / "hub"
    authority = fingerprint(start("hub", "pki init").ends())
    for site in SITES:
        shutil.copy(real_data / f"uci-heart-disease/processed.{site}.data", tmp_path / site / "patients.csv")
        own = fingerprint(start(site, "pki request").ends())
        shutil.copy(tmp_path / site / f"identity/{site}.csr", hub)
        start("hub", "pki sign", cleveland=site, THE_SITES=own).ends()
        shutil.copy(hub / f"authority/issued/{site}.crt", tmp_path / site)
        start(site, "pki install", THE_AUTHORITYS=authority).ends()
    assert "Nothing was sent" in start("va", "stats draft.toml --data").ends()
    gathering = start("hub", "stats draft.toml")
    for party in [start(site, "stats draft.toml --join") for site in SITES]:
        party.ends()
    assert "At switzerland, 'chol' is always 0" in gathering.ends()
    assert len({(tmp_path / party / "plan.toml").read_text() for party in ("hub", *SITES)}) == 1

    parties = [start("hub", "serve", f"--rounds={rounds}", f"--set=federation.deadline={deadline}")]
    parties += [start(site, "join") for site in SITES[:3]]
    wait_until(lambda: done() >= 4)
    parties.append(start("va", "join"))
    wait_until(lambda: done() >= 7)
    network.cut_off = {"hungarian"}
    time.sleep(outage)
    network.cut_off = set()
    said = [party.ends() for party in parties]

    history = covey.History(hub / "run/metrics.jsonl")
    missed = {site: [line["round"] for line in history if site in line.get("missed", ())] for site in SITES}
    assert missed["va"][:4] == [1, 2, 3, 4]
    assert len(missed["hungarian"]) >= outage / deadline / 2
    assert (history[-1]["clients"], history[-1]["test_auroc"] > 0.8, network.lost > 0) == (4, True, True)
    events = map(json.loads, (hub / "run/audit.jsonl").read_text().splitlines())
    assert next(line["round"] for line in events if (line["event"], line.get("site")) == ("joined", "va")) in (5, 6)
    start("hub", "report").ends()
    assert all(f"<th>{site}</th>" in (hub / "run/report.html").read_text() for site in SITES)
    by_site = covey.open_run(hub / "run").client_metrics
    for site, text in zip(SITES, said[1:], strict=True):
        rows = {
            row["metric"]: row
            for row in csv.DictReader((tmp_path / site / "site/results.csv").read_text().splitlines())
        }
        assert float(rows["test_loss"]["federated"]) == pytest.approx(by_site[site]["test_loss"])
        assert rows["test_loss"]["alone"] != rows["test_loss"]["federated"]
        assert re.search(r"metric +federated +alone", text)
    assert start("va", "predict", **{"new.csv": "patients.csv"}).ends().count("Wrote 200 rows") == 1


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not on the PATH")
@pytest.mark.parametrize("unit", sorted((ROOT / "examples/federation").glob("*.service")), ids=lambda path: path.name)
def test_systemd_accepts_the_units(unit, tmp_path):
    def verified(text):
        (tmp_path / unit.name).write_text(re.sub(r"(?m)^(Exec\w+=-?)\S+", rf"\g<1>{sys.executable}", text))
        ended = subprocess.run(
            ["systemd-analyze", "verify", tmp_path / unit.name], capture_output=True, text=True, check=False
        )
        return [line for line in ended.stderr.splitlines() if unit.name in line]

    assert not verified(unit.read_text())
    assert verified(unit.read_text().replace("[Service]", "[Service]\nRestartt=no"))
