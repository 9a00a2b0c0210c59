import errno
import os
import signal
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import bits, experiment, finish, make_clients, run, start_python

import covey
from covey import models
from covey.core import memory
from covey.runtime.allowance import ProcessLimits
from covey.runtime.executor import InProcess
from covey.runtime.mailbox import Mailbox
from covey.runtime.packing import pack
from covey.runtime.pool import Pool


def pool_of_two():
    return Pool(["cpu"] * 2, ProcessLimits(), covey.Faults(retries=0))


def setup(device="cpu"):
    def work(shared, task):
        if task == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if task == "raise":
            raise covey.DataError("as raised")
        time.sleep(0.2 if task == 0 else 0.001)
        return shared * task

    return work


@pytest.fixture(scope="module", params=[InProcess, pool_of_two], ids=["in process", "pool"])
def executor(request):
    executor = request.param()
    executor.start(setup)
    yield executor
    executor.close()


class TestEveryExecutor:
    def test_results_come_in_order_and_few_are_held(self, executor):
        taken = []
        results = executor.map(torch.ones(3), (taken.append(task) or task for task in range(40)))
        first = next(results)
        assert len(taken) <= 8
        assert [int(result[0]) for result in (first, *results)] == list(range(40))

    def test_an_abandoned_map_does_not_leak_into_the_next(self, executor):
        next(executor.map(torch.ones(3), range(1, 9)))
        assert [int(result[0]) for result in executor.map(torch.full([2], 10), range(1, 5))] == [10, 20, 30, 40]
        assert list(executor.map(None, [])) == []

    def test_an_error_arrives_as_itself(self, executor):
        with pytest.raises(covey.DataError, match="as raised"):
            list(executor.map(1, [1, "raise", 2]))


def test_a_dead_worker_is_reported_and_nothing_is_left_open():
    pool, open_before = pool_of_two(), None
    for _ in range(2):  # the fork server starts with the first pool, and stays
        open_before = psutil.Process().num_fds()
        pool.start(setup)
        *workers, _ = pool.pids
        with pytest.raises(covey.RunError, match="ended by SIGKILL"):
            list(pool.map(1, [1, "die", 2]))
        pool.close()
    assert not any(map(psutil.pid_exists, workers))
    assert psutil.Process().num_fds() == open_before


def test_a_clients_exception_crosses_with_its_id_and_traceback():
    def train(model, batches, context):
        return {"ratio": 1 / (context.client - 2)}

    with pytest.raises(covey.ClientError, match=r"(?s)client 2 failed.*test_pool.py.*in train.*ZeroDivisionError"):
        run(experiment(client=train), workers=2)


def test_wide_layers_give_the_same_bits_in_a_pool():
    trial = experiment(model=models.CNN(), data=make_clients([23, 20, 20, 9, 14, 11, 5, 8], (1, 16, 16)))
    assert bits(run(trial, 2, workers=2, block=4).model) == bits(run(trial, 2, block=4).model)


def test_what_cannot_be_sent_is_explained():
    lock = threading.Lock()
    with pytest.raises(covey.SettingsError, match=r"cannot be sent to worker processes.*lock"):
        run(experiment(client=lambda model, batches, context: lock and None), workers=2)


def test_an_executor_of_your_own():
    class Counting(InProcess):
        maps = 0

        def map(self, shared, tasks):
            self.maps += 1
            return super().map(shared, tasks)

    executor = Counting()
    assert bits(run(experiment(), 3, executor=executor).model) == bits(run(experiment(), 3).model)
    assert executor.maps == 3


@given(
    shape=st.lists(st.integers(0, 4), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]),
    mapped=st.booleans(),
)
def test_tensors_pass_through_a_mailbox(shape, dtype, mapped):
    tensor = (3 * torch.randn(shape)).to(dtype).permute(list(range(len(shape)))[::-1])
    box = Mailbox.create()
    letter = box.put(pack({"twice": [tensor, tensor], "array": np.arange(5000.0), "sliced": torch.arange(9)[1::2]}))
    found = (box.view if mapped else box.get)(letter)
    box.close()
    assert len(letter.pickled) < 1000
    assert found["twice"][0] is found["twice"][1]
    torch.testing.assert_close(found["twice"][0], tensor, rtol=0, atol=0)
    assert found["twice"][0].data_ptr() % 64 == 0
    assert (found["array"][-1], found["sliced"].tolist()) == (4999, [1, 3, 5, 7])


def test_a_client_may_start_processes_and_python_exits_with_an_iterator_open():
    script = """if True:
        import covey, support, torch
        def train(model, batches, context):
            return {"loaded": len(list(torch.utils.data.DataLoader([1, 2], num_workers=1)))}
        steps = support.experiment(client=train).iterate(9, resources=covey.Resources(workers=2), progress=False)
        print(next(steps).metrics["client_loaded"])"""
    assert finish(start_python("-c", script)) == ("2.0\n", "")


def test_too_few_open_files_are_named_with_the_fix(monkeypatch, covey_cli):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("covey.runtime.pool.Pipe", refuse)
    with pytest.raises(covey.RunError, match=r"^Too many files are open\. Raise .*`ulimit -n 4096`"):
        run(experiment(), workers=2, block=1)
    monkeypatch.setattr("covey.config.build.read_table", refuse)
    status, _, errors = covey_cli("run", "any.toml")
    assert (status, errors.count("ulimit -n")) == (1, 1)


def test_a_freed_vectors_memory_is_reused_only_after_its_last_view_has_gone(monkeypatch):
    monkeypatch.setattr(memory, "_MAPPED_BYTES", 1)
    monkeypatch.setattr(memory, "spare_blocks", type(memory.spare_blocks)())  # which no open pool uses
    blocks, take = [], memory.spare_blocks.take
    monkeypatch.setattr(
        memory.spare_blocks, "take", lambda size: blocks.append(weakref.ref(block := take(size))) or block
    )
    with memory.spare_blocks.kept():
        view = memory.empty_vector(100, torch.float32).fill_(1)[50:].numpy().data
        second = memory.empty_vector(100, torch.float32).fill_(2)
        assert np.asarray(view).tolist() == [1] * 50
        del view
        assert memory.empty_vector(100, torch.float32).tolist() == [1] * 100
        assert blocks[2]() is blocks[0]() is not None
        memory.empty_vector(7, torch.float32)
        assert blocks[0]() is None
    del second
    assert not any(block() is not None for block in blocks)
