"""What crosses between the host and the workers, and what stays."""

import os
import sys
import threading
import traceback
import types
import weakref

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.mpi import MpiDevice
from tests.mpi.ranks import script


@pytest.fixture(scope="module")
def device():
    with MpiDevice(2) as device:
        yield device


def test_each_device_is_a_process_with_a_task_of_its_own(device):
    names = tuple(f"/job:worker/replica:0/task:{rank}/device:CPU:0" for rank in range(2))
    assert device.names == names == tuple(device.collect(pdev.device_name))
    assert len({os.getpid(), *device.collect(os.getpid)}) == 3


def test_messages_call_a_device_by_its_task(device):
    assert repr(device) == "<MpiDevice task:0-1>"
    with pytest.raises(pdev.MismatchError, match=r"\n  task:0  .*sum.*\n  task:1  .*max"):
        device.execute(lambda: pdev.all_reduce(1, ["sum", "max"][pdev.rank()]))


def test_a_script_sends_its_functions_classes_and_neighbours(tmp_path):
    (tmp_path / "beside.py").write_text("def triple(x):\n    return 3 * x\n")
    text = """
        import beside
        import parallel_device as pdev
        from parallel_device.mpi import MpiDevice

        class Mine(Exception):
            pass

        def shifted():
            return beside.triple(pdev.rank()) + OFFSET

        def fail():
            raise Mine

        OFFSET = 10
        with MpiDevice(2) as device:
            print(device.collect(shifted), device.collect(lambda: -pdev.rank()))
            print(device.collect(beside.triple, 2))
            try:
                device.execute(fail)
            except Mine:
                print("caught")
    """
    with script(tmp_path, text) as program:
        assert program.communicate()[0] == "[10, 13] [0, -1]\n[6, 6]\ncaught\n"
        assert program.returncode == 0


def test_prints_arrive_before_the_step_returns(device, capsys):
    def speak():
        print("out", pdev.rank())
        sys.stdout.buffer.write("é\n".encode())
        print("unfinished", end="", file=sys.stderr)

    device.execute(speak)
    out, err = capsys.readouterr()
    assert (sorted(out.splitlines()), err) == (["out 0", "out 1", "é", "é"], "unfinished" * 2)


def test_workers_follow_the_working_directory(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert device.collect(os.getcwd) == [str(tmp_path)] * 2


def test_an_exception_that_cannot_be_pickled_keeps_its_class_traceback_and_cause(device):
    class AwkwardError(Exception):
        def __init__(self, code, lock):
            super().__init__(f"code {code}")
            self.code, self.lock = code, lock

    def look_up():
        return {}["key"]

    def fail():
        try:
            look_up()
        except KeyError as cause:
            raise AwkwardError(7, threading.Lock()) from cause

    with pytest.raises(AwkwardError, match="code 7") as caught:
        device.execute(fail)
    error = caught.value
    assert (error.code, type(error.__cause__)) == (7, KeyError)
    assert traceback.extract_tb(error.__traceback__)[-1].line.startswith("raise AwkwardError")
    assert traceback.extract_tb(error.__cause__.__traceback__)[-1].line == 'return {}["key"]'
    assert traceback.extract_tb(error.__traceback__)[-1].colno is None  # or it would be wrong


def test_the_members_of_an_exception_group_keep_their_tracebacks(device):
    def fail():
        try:
            raise KeyError(threading.Lock())
        except KeyError as error:
            raise ExceptionGroup("several", [error, OSError()]) from None

    with pytest.raises(ExceptionGroup, match="several") as caught:
        device.execute(fail)
    first, second = caught.value.exceptions
    assert (type(first), type(second)) == (KeyError, OSError)
    assert traceback.extract_tb(first.__traceback__)[-1].line.startswith("raise KeyError")


def test_a_traceback_as_deep_as_the_recursion_limit_arrives(device):
    def forever():
        forever()

    with pytest.raises(RecursionError) as caught:
        device.execute(forever)
    assert len(traceback.extract_tb(caught.value.__traceback__)) > 900


def test_what_cannot_be_pickled_is_refused_with_the_remedy(device):
    with pytest.raises(pdev.InvalidArgumentError, match=r"cannot be pickled.*lock.*inside the"):
        device.execute(print, threading.Lock())
    with pytest.raises(pdev.InvalidArgumentError, match=r"result.*lock.*Return arrays"):
        device.collect(lambda: threading.Lock())
    assert device.collect(pdev.rank) == [0, 1]


def test_a_module_that_a_worker_lacks_is_named(device, monkeypatch):
    module = types.ModuleType("only_on_the_host")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(pdev.UnavailableError, match=r"only_on_the_host.*Install it on every"):
        device.execute(lambda: module.answer)


@pytest.mark.parametrize("keep", [lambda device, t: t, lambda device, t: device.variable(t)])
def test_data_stays_on_the_workers_until_it_is_dropped(device, keep, no_collector):
    def watch(held):
        array = held.value if isinstance(held, pdev.Variable) else held
        while isinstance(array.base, np.ndarray):
            array = array.base
        sys.watched = weakref.ref(array)

    tensor = device.execute(lambda: np.ones(1 << 16))
    held = keep(device, tensor)
    device.execute(watch, held)
    assert (tensor.shape, [part.local for part in tensor._components]) == ((1 << 16,), [None] * 2)
    assert device.collect(lambda: sys.watched() is None) == [False] * 2
    del tensor, held
    assert device.collect(lambda: sys.watched() is None) == [True] * 2


def test_a_read_only_memory_map_travels_as_its_path(device, tmp_path):
    def look(x):
        root = x
        while isinstance(root.base, np.ndarray):
            root = root.base
        return str(root.filename), x.tolist()

    whole, path = np.arange(24).reshape(6, 4), str(tmp_path / "data.npy")
    np.save(path, whole)
    found = device.collect(look, device.split(np.load(path, mmap_mode="r")[::-1, 1::2]))
    assert found == [(path, part.tolist()) for part in np.split(whole[::-1, 1::2], 2)]


def test_a_map_of_a_replaced_file_keeps_its_own_values(device, tmp_path):
    np.save(tmp_path / "data.npy", [1, 2])
    mapped = np.load(tmp_path / "data.npy", mmap_mode="r")
    np.save(tmp_path / "new.npy", [8, 9])
    os.replace(tmp_path / "new.npy", tmp_path / "data.npy")
    assert device.collect(lambda x: x.tolist(), device.split(mapped)) == [[1], [2]]


def test_shards_of_a_fortran_array_sum_to_the_bits_of_threads(device):
    x = np.asfortranarray(np.random.default_rng(0).normal(size=(2000, 5)))
    sums = device.collect(lambda x: x.sum(axis=0).tobytes(), device.split(x))
    assert sums == [part.sum(axis=0).tobytes() for part in np.split(x, 2)]


def test_a_checkpoint_restores_an_overwritten_variable(device, tmp_path):
    v = device.variable(device.pack([-1, 3]))
    device.save(tmp_path / "saved", v)
    v.assign(device.pack([100, 200]))
    v.assign(device.load(tmp_path / "saved"))
    assert device.unpack(v.value) == [-1, 3]


def test_results_can_be_unpacked_at_once(device):
    x = device.pack([3, -2])
    assert [device.unpack(device.execute(np.square, x)) for _ in range(100)] == [[9, 4]] * 100
