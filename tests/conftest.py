import functools
import gc
import logging
import os
import signal
import sys
import tomllib
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from covey.config import build
from covey.runtime import threads

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
gc.set_threshold(50_000)  # a full collection walks through every library that any test has imported
# A shell's background job ignores Ctrl-C, and so would the processes that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
HAS_GPU, VISIBLE = torch.cuda.is_available(), os.environ.get("CUDA_VISIBLE_DEVICES", "0")


@pytest.fixture(scope="session", autouse=True)
def _without_a_gpu():
    """Tests compare with the CPU's bits and plans, so only those that ask for `gpu` see one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _reusing_library_scans():
    """A run looks for thread pools among the loaded libraries many times. Here a scan serves until the next import."""
    scan = threads.ThreadpoolController
    cached = functools.lru_cache(1)(lambda modules: scan())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "ThreadpoolController", lambda: cached(len(sys.modules)))
        yield


@pytest.fixture(autouse=True)
def _forgetting_spent_folders():
    """Loading a file looks for modules in the folder of every file before it. Most have none, so they are dropped."""
    before = list(build._imported_from)
    yield
    if build._imported_from != before:
        build._imported_from[:-1] = [folder for folder in build._imported_from[:-1] if build.modules_in(Path(folder))]


@pytest.fixture
def gpu(monkeypatch):
    if not HAS_GPU:
        pytest.skip("there is no GPU")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    # Once CUDA has started, torch keeps the first count that it takes. A test without this fixture may have taken 0.
    monkeypatch.setattr(torch.cuda, "_cached_device_count", None)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture
def warned(caplog):
    """The warnings that Covey has logged so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def real_data():
    folder = os.environ.get("COVEY_TEST_DATA")
    if not folder:
        pytest.skip("COVEY_TEST_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture
def covey_cli(monkeypatch, capsys):
    """Runs the command line in this process, and returns its exit status, standard output and standard error."""
    from covey.cli import main

    logger = logging.getLogger("covey")

    def call(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr("sys.argv", ["covey", *map(str, arguments)])
            patch.setattr(logger, "handlers", [])
            patch.setattr(logger, "propagate", True)
            with pytest.raises(SystemExit) as ended:
                main()
        logger.setLevel(logging.NOTSET)
        return ended.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def config(covey_cli, request):
    """The experiment file that the test module's `COMMAND` stands for with further flags, and its warnings."""

    def printed(flags):
        status, output, errors = covey_cli(*request.module.COMMAND, *flags.split(), "--print-config")
        assert status == 0, errors
        return tomllib.loads(output), errors

    return printed


@pytest.fixture
def federation(tmp_path):
    """Makes one of three sites on the digits, with these tables in place of the usual ones."""
    from parties import Federation

    usual = {
        "rounds": 3,
        "federation": {"sites": [0, 1, 2]},
        "data": {"source": "digits", "partition": {"kind": "log-normal", "clients": 3}, "max_examples": 60},
        "model": {"kind": "mlp", "hidden": [16], "input_shape": [1, 8, 8], "outputs": 10},
        "client": {"kind": "local-sgd", "lr": 0.1, "batch_size": 20},
    }
    with ExitStack() as held:
        yield lambda code="", **tables: held.enter_context(closing(Federation(tmp_path, usual | tables, code)))


@pytest.fixture(autouse=True)
def _no_hidden_fallback(request, caplog):
    """A broken stacked engine would pass most tests through its fallback. Mark a test that expects one `falls_back`."""
    yield
    fallbacks = [
        record.getMessage() for record in caplog.get_records("call") if "trained one by one" in record.getMessage()
    ]
    assert bool(fallbacks) <= bool(request.node.get_closest_marker("falls_back")), fallbacks


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns the folder of a tiny pretrained model of that architecture."""
    import tiny_models

    return functools.cache(lambda kind: tiny_models.save(kind, tmp_path_factory.mktemp(kind)))
