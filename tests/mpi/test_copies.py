"""Workers have copies of the host's objects. That must never change a result in silence."""

import collections
import contextvars
import dataclasses
import functools
import importlib
import io
import logging
import mmap
import multiprocessing
import random
import sys
import tempfile
import threading

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.mpi import MpiDevice
from tests.mpi.ranks import script


@dataclasses.dataclass
class ImportableBatch:
    images: np.ndarray


@pytest.fixture(scope="module")
def device():
    with MpiDevice(2) as device:
        yield device


def test_every_use_in_a_forked_child_is_refused_and_the_parent_goes_on(tmp_path):
    text = """
        import os, warnings
        import numpy as np
        import parallel_device as pdev
        from parallel_device.mpi import MpiDevice

        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
        with MpiDevice(2) as device:
            ones, twos = (device.execute(np.full, 9999, value) for value in (1.0, 2.0))
            small, v = device.execute(pdev.rank), device.variable(1)
            uses = [
                lambda: device.concatenate(ones), lambda: ones.components, lambda: ones + 1,
                lambda: device.unpack(small), lambda: v.value, lambda: v.assign(2),
                lambda: device.split(np.ones(4)), lambda: device.map(abs, np.ones(4)),
                lambda: device.submit(int), lambda: device.save("saved", ones),
                device.is_alive, device.restart,
            ]
            if (child := os.fork()) == 0:
                for use in uses:
                    try:
                        print(uses.index(use), use())
                    except pdev.FailedPreconditionError as error:
                        assert "fork" in str(error)
                raise SystemExit  # through the `with`, which must leave the workers alone
            assert os.waitpid(child, 0)[1] == 0
            print(set(device.concatenate(twos).tolist()), device.collect(pdev.all_reduce, 1))
    """
    with script(tmp_path, text) as program:
        assert program.communicate()[0] == "{2.0} [2, 2]\n"


def test_a_forked_child_of_device_code_cannot_use_its_rank(device):
    def child():
        print("from a child")
        with pytest.raises(pdev.FailedPreconditionError, match="forked process"):
            pdev.all_reduce(100)

    def step():
        pdev.barrier()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        return process.exitcode, pdev.all_reduce(1)

    assert device.collect(step) == [(0, 2)] * 2


DRAWS = {
    "Generator": lambda: np.random.default_rng(5).random,
    "RandomState": lambda: np.random.RandomState(5).normal,
    "the global one": lambda: np.random.rand,
    "Random": lambda: random.Random(5).random,
    "SeedSequence": lambda: functools.partial(lambda s: len(s.spawn(1)), np.random.SeedSequence(5)),
}


@pytest.mark.parametrize("make", DRAWS.values(), ids=DRAWS)
def test_drawing_from_a_copied_generator_warns_once_at_the_users_line(device, make):
    draw = make()
    for use in (
        (lambda: device.execute(draw)),
        (lambda: device.map(lambda x: x + draw(), np.ones(9))),
    ):
        with pytest.warns(RuntimeWarning, match=r"pdev\.rng\(\)") as caught:
            use()
        assert [warning.filename for warning in caught] == [__file__]


def test_a_generator_that_only_travels_does_not_warn(device):
    generator = np.random.default_rng(5)
    assert device.collect(lambda: type(generator).__name__) == ["Generator"] * 2


def test_reading_a_copy_of_an_open_file_warns(device, tmp_path):
    (tmp_path / "lines").write_text("a\nb\n")
    with open(tmp_path / "lines") as file, pytest.warns(RuntimeWarning, match="reads repeat"):
        assert device.collect(lambda: file.readline()) == ["a\n"] * 2


def test_writes_to_a_memory_map_and_to_its_views_reach_the_file(device, tmp_path):
    table = np.lib.format.open_memmap(tmp_path / "table.npy", "w+", "i4", (2, 4))
    table[:, 0] = 5
    columns = np.asarray(table).T[2:]

    def fill():
        table[pdev.rank(), 1] = table[0, 0] + pdev.rank()
        columns[:, pdev.rank()] = 7 + pdev.rank()
        table.flush()

    device.execute(fill)
    assert (
        np.load(tmp_path / "table.npy").tolist() == table.tolist() == [[5, 5, 7, 7], [5, 6, 8, 8]]
    )


def test_a_write_to_a_map_that_workers_cannot_find_fails(device):
    with tempfile.TemporaryFile() as file:
        for table in np.memmap(file, "u1", "w+", shape=8), np.frombuffer(mmap.mmap(-1, 8), "u1"):
            assert device.collect(lambda table=table: table.sum()) == [0, 0]
            with pytest.raises(ValueError, match="read-only"):
                device.execute(lambda table=table: table.fill(1))


def test_a_reloaded_module_warns_until_a_restart(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name in "in_use", "unused":
        (tmp_path / f"{name}.py").write_text("def version():\n    return 1\n")
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
    module = sys.modules["in_use"]
    with MpiDevice(1) as device:
        assert device.collect(module.version) == [1]
        importlib.reload(sys.modules["unused"])
        assert device.collect(module.version) == [1]
        (tmp_path / "in_use.py").write_text("def version():\n    return 222\ndef new(): pass\n")
        importlib.reload(module)
        for _ in range(2):
            with pytest.warns(RuntimeWarning, match=r"reloaded in_use.*device\.restart\(\)"):
                device.collect(module.version)
        with pytest.raises(AttributeError, match=r"(?s)'new'.*reloaded in_use"):
            device.execute(module.new)
        device.restart()
        assert device.collect(module.version) == [222]


def test_log_records_follow_the_hosts_levels_and_keep_their_details(device, caplog):
    def step():
        log = logging.getLogger("job.part")
        log.debug("hidden")
        logging.info("hidden too")
        log.info("shard %d", pdev.rank(), extra={"epoch": 3, "odd": lambda: 0})
        try:
            raise KeyError("why")
        except KeyError:
            log.exception("failed")

    with caplog.at_level(logging.INFO, "job"):
        device.execute(step)
    assert sorted(caplog.messages) == ["failed", "failed", "shard 0", "shard 1"]
    first = caplog.records[0]
    assert (first.name, first.funcName, first.epoch) == ("job.part", "step", 3)
    assert "KeyError: 'why'" in caplog.text
    caplog.clear()
    device.execute(step)
    assert caplog.messages == ["failed"] * 2


def test_a_handler_that_a_module_adds_on_import_shows_each_record_once(tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import logging, sys\nlog = logging.getLogger('chatty')\n"
        "log.addHandler(logging.StreamHandler(sys.stdout))\ndef say(): log.warning('hello')\n"
    )
    text = """
        import chatty, sys
        from loguru import logger
        from parallel_device.mpi import MpiDevice

        logger.remove()
        logger.add(sys.stdout, format="{function} {level} {message}", level="INFO")
        with MpiDevice(1) as device:
            device.execute(chatty.say)
            device.execute(lambda: (logger.debug("hidden"), logger.info("{} {{}}", 7))[0])
    """
    with script(tmp_path, text) as program:
        assert program.communicate()[0] == "hello\n<lambda> INFO 7 {}\n"


def test_prints_arrive_in_the_callers_context_by_which_a_notebook_knows_its_cell(
    device, monkeypatch
):
    class Notebook(io.StringIO):
        def write(self, text):
            cells.append((cell.get(None), text))

    cell, cells = contextvars.ContextVar("cell"), []
    monkeypatch.setattr(sys, "stdout", Notebook())
    for name in "first", "second":
        cell.set(name)
        device.execute(print, name)
    assert cells == [("first", "first\n")] * 2 + [("second", "second\n")] * 2


@pytest.mark.parametrize(
    "dtype", [">M8[D]", ">m8[s]", ">f4", ">U2", [("t", ">M8[s]"), ("n", "<i2")]]
)
@pytest.mark.parametrize("length", [3, 30_000])
def test_byte_order_survives_every_way(device, dtype, length):
    def step(x):
        pdev.send(x, 1 - pdev.rank())
        return x, x[::2], pdev.recv(), pdev.shift(x)

    x = np.arange(length).astype(dtype)
    for results in device.collect(step, x):
        for result, expected in zip(results, (x, x[::2], x, x), strict=True):
            assert (result.dtype, result.tobytes()) == (x.dtype, expected.tobytes())


def test_an_array_subclass_keeps_its_attributes_both_ways(device):
    class Measured(np.ndarray):
        __slots__ = ("__dict__", "unit")

        def __array_finalize__(self, source):
            self.unit, self.name = getattr(source, "unit", None), getattr(source, "name", None)

    x = np.arange(3.0).view(Measured)
    x.unit, x.name = "m", "height"
    for back, captured in device.collect(lambda given: (given * 2, x.unit), x):
        assert (type(back), back.unit, back.name, captured) == (Measured, "m", "height", "m")
        assert back.tolist() == [0, 2, 4]


class Counted:
    """It counts how often this process has pickled and unpickled one."""

    pickled = loaded = 0

    def __getstate__(self):
        Counted.pickled += 1
        return True

    def __setstate__(self, state):
        Counted.loaded += 1


def test_a_function_and_its_arguments_are_pickled_once_and_loaded_once_by_each(device):
    thing, rows = Counted(), device.split(np.arange(2))
    steps = [
        lambda: device.collect(lambda tree: tree["thing"] is thing, {"thing": thing, "x": rows}),
        lambda: device.map(lambda x: x + bool(thing), np.zeros(64)),
    ]
    for step in steps:
        before = Counted.pickled, device.collect(lambda: Counted.loaded)
        assert all(step())
        loaded = np.subtract(device.collect(lambda: Counted.loaded), before[1])
        assert (Counted.pickled - before[0], loaded.tolist()) == (1, [1, 1])


def test_containers_of_tensors_keep_their_kind_and_order(device):
    rows = device.split(np.arange(2))
    Pair = collections.namedtuple("Pair", "left right")
    tree = {"z": Pair(rows, "text"), "a": collections.defaultdict(list, {"y": rows, "b": [rows]})}

    def look(tree):
        return list(tree), type(tree["z"]).__name__, list(tree["a"]), tree["a"]["b"][0].item()

    assert device.collect(look, tree) == [(["z", "a"], "Pair", ["y", "b"], r) for r in range(2)]


def test_a_function_that_cannot_travel_to_a_sibling_is_named(device):
    def step():
        lock = threading.Lock()
        return pdev.shift({"callback": lambda: lock})

    with pytest.raises(pdev.InvalidArgumentError, match=r"x holds a function .*lock"):
        device.execute(step)
    assert device.collect(lambda: pdev.shift({"callback": lambda: 1})["callback"]()) == [1, 1]


def test_a_class_that_only_the_host_has_registered_is_a_tree_in_the_workers(device):
    batch = pdev.register_dataclass(ImportableBatch)(np.arange(2))
    assert device.collect(lambda x: pdev.all_reduce(x).images, device.split(batch)) == [1, 1]


def test_a_created_file_is_written_out_when_the_device_closes(tmp_path):
    with MpiDevice(1) as device:
        file = device.create(open, tmp_path / "log", "w")
        device.execute(lambda own: own.write("hello"), file)
    assert (tmp_path / "log").read_text() == "hello"


def test_a_task_or_a_result_that_cannot_travel_is_named(device):
    def opened(number):
        return threading.Lock() if number == 3 else number

    with pytest.raises(pdev.InvalidArgumentError, match=r"(?s)task cannot be sent.*on task 3: <"):
        device.map_tasks(bool, map(opened, range(5)))
    with pytest.raises(pdev.InvalidArgumentError, match=r"(?s)result cannot be sent.*on task 3: 3"):
        device.map_tasks(opened, range(5))
    assert device.map_tasks(lambda number: bool(opened(number)), range(1, 5)) == [True] * 4
