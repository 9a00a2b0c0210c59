"""What needs no Gramine: the manifests' own commands run on the host, under their own variables."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jinja2
import pytest
from parties import ForkedPython
from support import finish

import covey
from covey.data.cache import derived
from covey.deploy import enclave
from covey.deploy.enclave.limits import threads_needed

CODE = "from torch import nn\nfrom sizes import HIDDEN\ndef net():\n    return nn.Linear(HIDDEN, 2)\n"


def rendered(path):
    return tomllib.loads(jinja2.Template(path.read_text()).render(gramine={"runtimedir": lambda: "/gramine"}))


@pytest.fixture
def written(federation, covey_cli):
    source = {"source": "none", "features": ["a", "b"], "test": 0.5}
    trial = federation(CODE, federation={"sites": ["north"]}, data=source, model={"kind": "own:net"})
    (trial.folder / "sizes.py").write_text("HIDDEN = 2\n")
    (data := trial.folder / '{{ "own" }}.csv').write_text("a,b,label\n" + "1,2,0\n2,1,1\n" * 9)
    site = ["--join", trial.url, "--data", data, "--identity", trial.identity("north"), "--threads=2", "--libgomp"]
    for name, flags in {
        "site": site,
        "hub": ["--identity", trial.authority / "aggregator", "--port", trial.port],
    }.items():
        status, _, errors = covey_cli("enclave", trial.plan, "--out", trial.folder / name, *flags)
        assert status == 0, errors
    return trial, data


def test_a_manifest_fixes_and_protects_all_that_it_should(written):
    trial, data = written
    manifest = rendered(path := trial.folder / "site/covey.manifest.template")
    arguments, variables, sgx = manifest["loader"]["argv"], manifest["loader"]["env"], manifest["sgx"]
    assert arguments[arguments.index("--data") + 1] == f"/sealed/data/{data.name}"
    assert (variables["OMP_NUM_THREADS"], variables["LD_PRELOAD"], arguments[-1]) == (
        "2",
        "/lib/libgomp.so.1",
        "--enclave",
    )
    assert (sgx["max_threads"], sgx["enclave_size"] in ("2G", "4G", "8G")) == (2 * threads_needed(2), True)
    encrypted = {own["path"] for own in manifest["fs"]["mounts"] if own.get("type") == "encrypted"}
    assert encrypted == {"/sealed/identity", "/sealed/data", "/sealed/run"}
    beside = {Path(own).name for own in sgx["trusted_files"] if str(trial.folder) in own and not own.endswith(".pyc")}
    assert beside == {"plan.toml", "own.py", "sizes.py", "hosts"}
    trusted, courier = (
        rendered(path.with_name(f"{name}.manifest.template"))["sgx"]["trusted_files"] for name in ("covey", "courier")
    )
    assert [own for own in trusted if own.endswith("/") or "/sympy/" in own] == ["file:/gramine/"]
    assert [own for own in courier if "-packages" in own] == []
    assert not (trial.folder / "cache").exists()  # the trial leaves no copy of the data in the clear
    mounted = [own["uri"] for own in manifest["fs"]["mounts"] if "uri" in own]
    assert all(own.startswith(tuple(mounted)) for own in sgx["trusted_files"])
    assert ("insecure__" in path.read_text(), "allowed_files" in sgx, enclave.check(path)) == (False, False, [])
    assert_it_finds_the_libraries_that_this_python_uses(rendered(trial.folder / "hub/covey.manifest.template"))


def assert_it_finds_the_libraries_that_this_python_uses(manifest):
    code = "import ssl, torch; print(open('/proc/self/maps').read())"

    def load(command, variables):
        done = subprocess.run([*command, "-c", code], env=variables, capture_output=True, text=True, check=True)
        return set(re.findall(r"/\S+\.so[.\d]*$", done.stdout, re.MULTILINE)), done.stderr

    inside, log = load(manifest["loader"]["argv"][:3], manifest["loader"]["env"] | {"LD_DEBUG": "libs"})
    assert inside == load([sys.executable], {"LC_ALL": "C"})[0]
    assert "search cache=" not in log  # an enclave has no ld.so.cache to fall back on
    trusted = tuple(manifest["sgx"]["trusted_files"])
    assert [path for path in inside if not f"file:{path}".startswith(trusted)] == []


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
@pytest.mark.soak
def test_a_trace_of_the_manifests_commands_shows_no_process_shared_mapping_link_or_flock(written):
    trial, data = written

    def start(name, template, *tracing):
        manifest, home = rendered(trial.folder / name / f"{template}.manifest.template"), trial.folder / name
        mounts = {"/sealed": f"{home}/sealed", "/plain": f"{home}/plain"}

        def outside(text):
            return re.sub("/sealed|/plain", lambda found: mounts[found[0]], text)

        variables = {key: outside(value) for key, value in manifest["loader"]["env"].items()}
        variables.pop("LD_PRELOAD", None)  # Gramine's libgomp, which is not installed here
        more = ["--host=127.0.0.1"] * ("serve" in manifest["loader"]["argv"])
        command = [*tracing, *map(outside, manifest["loader"]["argv"]), *more]
        return subprocess.Popen(command, env=variables | {"HOME": str(home)}, stderr=subprocess.PIPE, text=True)

    shutil.copytree(trial.identity("north"), trial.folder / "site/plain/identity")
    shutil.copytree(trial.authority / "aggregator", trial.folder / "hub/plain/identity")
    (trial.folder / "site/plain/data").mkdir()
    shutil.copy(data, trial.folder / "site/plain/data")
    assert [start(name, "courier").communicate()[1] for name in ("hub", "site")] == ["", ""]
    calls = "--trace=%process,mmap,link,linkat,symlink,symlinkat,flock,memfd_create,timerfd_create"
    strace = [shutil.which("strace"), "-f", "--seccomp-bpf", calls, "-o"]
    parties = {name: start(name, "covey", *strace, trial.folder / f"{name}.trace") for name in ("hub", "site")}
    try:
        for name, party in parties.items():
            errors = party.communicate(timeout=120)[1]
            assert party.returncode == 0, errors
            trace = (trial.folder / f"{name}.trace").read_text()
            started = re.findall(r"\b(?:clone3?|v?fork)\(.*", trace)
            assert [own for own in started if "CLONE_THREAD" not in own] == []
            assert len(started) + 4 <= threads_needed(1 + (name == "site"))  # all there ever were, with Gramine's
            assert re.findall(r".*(?:MAP_SHARED|link(?:at)?\(|flock\(|fd_create).*", trace) == []
            assert trace.count("execve(") == 1
    finally:
        for party in parties.values():
            party.kill()
    start("hub", "courier").communicate()
    assert (trial.folder / "hub/plain/metrics.jsonl").read_text().count("\n") == 3


def test_a_changed_file_of_the_same_size_is_noticed_where_files_have_no_times(tmp_path, monkeypatch):
    stat = os.stat
    monkeypatch.setattr(os, "stat", lambda *given, **named: os.stat_result((*stat(*given, **named)[:7], *[0] * 9)))
    labels = []
    for label in (1, 2):
        (file := tmp_path / "rows.csv").write_text(f"client,label\na,{label}\n")
        labels += next(covey.data.open(file, client="client").pooled(9))["label"].tolist()
    assert (labels, os.stat(file).st_ctime_ns) == ([1, 2], 0)  # noqa: PTH116


def test_a_cache_entry_that_a_kill_cut_short_is_made_again(tmp_path):
    (source := tmp_path / "source").write_text("text")
    code = (
        "import os, sys; from pathlib import Path; from covey.data.cache import derived; source = Path(sys.argv[1])\n"
    )
    (script := tmp_path / "killed.py").write_text(
        code + "derived(source, [source], 0, lambda f: os._exit((f / 'half').touch() or 0))"
    )
    finish(ForkedPython(script, source))
    assert len(list(tmp_path.glob("cache/imports/*/*/half"))) == 1
    folder = derived(source, [source], 0, lambda folder: (folder / "whole").touch())
    assert [file.name for file in folder.iterdir()] == ["whole"]
    assert derived(source, [source], 0, pytest.fail) == folder


def test_in_enclave_mode_a_users_code_is_told_why_it_cannot_start_a_process(federation):
    code = "import subprocess\ndef train(model, batches, context):\n    subprocess.run('true')\n"
    trial = federation(code, federation={"sites": [0]}, client={"kind": "own:train"})
    trial.serve()
    assert "In an enclave a process cannot start a process" in trial.join(0, "--enclave").ends(1)


OLD = """
loader.entrypoint = "file:{{ gramine.libos }}"
libos.entrypoint = "{{ entrypoint }}"
loader.insecure__use_cmdline_argv = true
loader.env.OMP_NUM_THREADS = { value = "4" }
loader.env.MKL_NUM_THREADS = { passthrough = true }
{% if debug %}
sgx.debug = false
{% else %}
sgx.debug = true
{% endif %}
sgx.edmm_enable = {{ 'true' if edmm else 'false' }}
sgx.thread_num = 16
sgx.nonpie_binary = true
sgx.enclave_size = "6G"
fs.mount.lib.path = "/lib"
"""


def test_a_manifest_of_ones_own_is_checked(tmp_path, covey_cli):
    (path := tmp_path / "old.manifest.template").write_bytes(OLD.replace("\n", "\r\n").encode("utf-8-sig"))
    status, output, _ = covey_cli("enclave", "--check", path)
    assert status == 1
    assert [line.split()[0] for line in output.splitlines()] == [
        *("sgx.thread_num", "sgx.nonpie_binary", "fs.mount", "loader.entrypoint"),
        *("loader.env.MKL_NUM_THREADS", "loader.env.OPENBLAS_NUM_THREADS", "loader.env.MALLOC_ARENA_MAX"),
        *("sgx.max_threads", "loader.insecure__use_cmdline_argv", "sgx.enclave_size"),
    ]
    assert f"4 compute threads need {threads_needed(4)} slots" in output
    path.write_text("sgx = [")
    assert covey_cli("enclave", "--check", path)[0] == 2
