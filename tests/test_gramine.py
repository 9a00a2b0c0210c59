"""The generated manifests, as they are, under `gramine-direct`. These tests skip unless that is on the PATH."""

import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import tomli_w
from support import wait_until

import covey

pytestmark = pytest.mark.skipif(not shutil.which("gramine-direct"), reason="Gramine is not installed")

CODE = """
from torch import nn
def net():
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2))
"""
SITES = ["north", "south"]


class Enclave:
    def __init__(self, covey_cli, trial, name, identity, *flags):
        self.folder, self.process = trial.folder / f"enclave-{name}", None
        status, _, errors = covey_cli(
            "enclave", trial.plan, "--direct", "--out", self.folder, "--identity", identity, *flags
        )
        assert status == 0, errors
        for manifest in ("covey", "courier"):
            command = ["gramine-manifest", f"{manifest}.manifest.template", f"{manifest}.manifest"]
            subprocess.run(command, cwd=self.folder, check=True)
        shutil.copytree(identity, self.folder / "plain/identity")

    def courier(self, data=None):
        if data:
            (self.folder / "plain/data").mkdir(exist_ok=True)
            shutil.copy(data, self.folder / "plain/data")
        self.start("courier").ends()

    def start(self, manifest="covey"):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(["gramine-direct", manifest], cwd=self.folder, stdout=log, stderr=log)
        return self

    @property
    def said(self):
        return (self.folder / "log").read_text()

    def says(self, text):
        wait_until(lambda: text in self.said or self.process.poll() is not None, 120)
        assert text in self.said

    def ends(self, status=0):
        assert self.process.wait(180) == status, self.said
        return self.said

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@pytest.fixture
def enclave(covey_cli, request):
    def make(*arguments):
        request.addfinalizer((made := Enclave(covey_cli, *arguments)).kill)
        return made

    return make


def test_a_hub_and_two_sites_survive_sigkill_and_give_the_hosts_model(federation, enclave):
    trial = federation(
        CODE,
        rounds=60,
        federation={"sites": SITES},
        data={"source": "none", "features": ["a", "b"], "test": 0.25},
        model={"kind": "own:net"},
        client={"kind": "scaffold", "lr": 0.05, "batch_size": 8},
    )
    files = {site: trial.folder / f"{site}.csv" for site in SITES}
    for index, file in enumerate(files.values()):
        file.write_text("a,b,label\n" + "".join(f"{row % 7},{row % 5 + index},{row % 7 // 4}\n" for row in range(64)))
    hub = enclave(trial, "hub", trial.authority / "aggregator", "--host=127.0.0.1", "--port", trial.port)
    sites = [enclave(trial, site, trial.identity(site), "--join", trial.url, "--data", files[site]) for site in SITES]
    hub.courier()
    hub.start()
    for site, file in zip(sites, files.values(), strict=True):
        site.courier(file)
        site.start()

    sites[0].says("Round 3: sent")
    sites[0].kill()
    sites[0].start().says("sent the update")
    hub.kill()
    assert "Done" not in hub.said
    hub.start()
    logs = [party.ends() for party in (hub, *sites)]
    assert [line for log in logs for line in log.splitlines() if re.search(r"(?i)error|disallow|traceback", line)] == []
    hub.courier()
    sealed = b"".join(file.read_bytes() for file in sites[0].folder.glob("sealed/**/*") if file.is_file())
    assert (b"a,b,label" in sealed, b"PRIVATE KEY" in sealed) == (False, False)

    on_host = [trial.serve(), *(trial.join(site, "--data", files[site]) for site in SITES)]
    assert [party.ends() for party in on_host]
    assert (hub.folder / "plain/model.safetensors").read_bytes() == trial.model
    assert len(covey.History(hub.folder / "plain")) == 60

    files["north"].write_text(files["north"].read_text().replace("3,3,0", "3,3,7"))  # of the same size
    sites[0].courier(files["north"])
    assert "label 7" in sites[0].start().ends(2)


ATTEMPTS = """
import fcntl, mmap, os, sys
if sys.argv[1:]:
    from covey.deploy.enclave import keep_limits
    keep_limits()
    os.chdir(sys.argv[1])
else:
    os.chdir("/sealed/run")
os.mkdir("folder")
file = open("file", "w+b", 0)
file.write(bytes(4096))
for attempt in (
    "os.rename('folder', 'moved')", "os.link('file', 'hard')", "os.symlink('file', 'soft')", "os.utime('file')",
    "fcntl.flock(file, fcntl.LOCK_EX)", "os.memfd_create('name')", "os.pidfd_open(os.getpid())",
    "os.fork() or os._exit(0)",
    "os.setxattr('file', 'user.name', b'')", "os.lockf(file.fileno(), os.F_TLOCK, 0)", "os.fsync(file.fileno())",
    "os.chmod('file', 0o600)", "mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)", "os.rename('file', 'renamed')",
):
    try:
        eval(attempt)
    except OSError:
        print(attempt, flush=True)
"""


def test_enclave_mode_refuses_on_the_host_what_gramine_refuses(federation, enclave, tmp_path):
    trial = federation()
    hub = enclave(trial, "hub", trial.authority / "aggregator")
    manifest = tomllib.loads((hub.folder / "covey.manifest").read_text())
    manifest["loader"]["argv"][3:] = ["-c", ATTEMPTS]
    (hub.folder / "attempts.manifest").write_text(tomli_w.dumps(manifest))
    inside = subprocess.run(["gramine-direct", "attempts"], cwd=hub.folder, capture_output=True, text=True, check=True)
    outside = subprocess.check_output([sys.executable, "-c", ATTEMPTS, tmp_path], text=True)
    assert inside.stdout.splitlines() == outside.splitlines() != []
