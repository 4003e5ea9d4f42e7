"""Opening, closing and dropping devices, and what they hold in between."""

import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest

import parallel_device as pdev
from tests.freeing import ends, eventually, is_freed

shared = pytest.mark.needs("shared_memory")


@pytest.mark.parametrize("call", ["execute", "collect", "start_execute", "submit"])
def test_a_closed_device_refuses_steps(make_device, call):
    with make_device(2) as device:
        pass
    device.close()
    with pytest.raises(pdev.FailedPreconditionError, match="closed"):
        getattr(device, call)(pdev.rank)


def test_close_raises_the_error_of_a_step_that_nobody_joined(make_device):
    device = make_device(2)
    device.start_execute(lambda: (pdev.sleep(0.02), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        device.close()
    with pytest.raises(pdev.FailedPreconditionError, match="closed"):
        device.collect(pdev.rank)


def test_leaving_by_an_exception_cancels_the_running_step(make_device):
    with pytest.raises(KeyError), make_device(2, grace=None) as device:
        device.start_execute(pdev.sleep, 1e6)
        raise KeyError


def test_an_initializers_error_reaches_the_host(make_device):
    with pytest.raises(ZeroDivisionError):
        make_device(2, initializer=lambda: 1 / pdev.rank()).collect(pdev.rank)


def test_an_initializer_takes_no_step_id(make_device):
    assert make_device(2, initializer=list).collect(pdev.step_id) == [0, 0]


@shared
def test_device_code_cannot_close_its_own_device(make_device):
    device = make_device(2)
    with pytest.raises(pdev.FailedPreconditionError, match="itself"):
        device.collect(device.close)
    assert device.collect(pdev.rank) == [0, 1]


@shared
def test_close_ends_the_threads(make_device):
    before = set(threading.enumerate())
    with make_device(3) as device:
        device.start_execute(pdev.rank)
    assert set(threading.enumerate()) <= before


@shared
def test_a_tensor_keeps_its_device_alive_and_no_longer(backend, no_collector):
    tensor = backend(2).device_ids
    workers = tensor.device.collect(threading.current_thread)
    with contextlib.suppress(ZeroDivisionError):
        tensor.device.execute(lambda x: 1 / int(x), tensor)
    del tensor
    for worker in workers:
        assert ends(worker)


@shared
def test_a_variable_keeps_its_device_alive_and_no_longer(backend, no_collector):
    variable = backend(2).variable(0)
    workers = variable.device.collect(threading.current_thread)
    assert variable.value.device is variable.device
    del variable
    for worker in workers:
        assert ends(worker)


@pytest.mark.needs("shared_memory", "real_time")
def test_a_pending_step_keeps_its_device_alive(backend, no_collector, release):
    done = threading.Barrier(3)

    def step():
        release.wait()
        pdev.barrier()
        done.wait(10)

    backend(2).start_execute(step)
    release.set()
    done.wait(10)


@shared
def test_a_device_is_collected_even_if_a_result_awaits_its_join(backend):
    device = backend(1)
    device.start_execute(pdev.rank)
    [worker] = device.collect(threading.current_thread)
    del device
    for _ in range(100):  # the step may take a moment to let go, and cannot announce that
        gc.collect()
        worker.join(0.1)
        if not worker.is_alive():
            break
    assert not worker.is_alive()


def fail_on_rank_1(x):
    if pdev.rank() == 1:
        raise KeyError
    pdev.all_reduce(x)


def fail_in_cleanup(x):
    try:
        fail_on_rank_1(x)
    finally:
        raise OSError


def catch_mismatch(x):
    with contextlib.suppress(pdev.MismatchError):
        pdev.all_reduce(x[pdev.rank() :])


STEPS = {
    "returns it": lambda x: x,
    "reduces it": lambda x: pdev.all_reduce({"x": x}),
    "raises": fail_on_rank_1,
    "raises twice": fail_in_cleanup,
    "mismatch": lambda x: pdev.all_reduce(x[pdev.rank() :]),
    "caught mismatch": catch_mismatch,
    "bad argument": lambda x: pdev.all_reduce(x, "median"),
    "deadlock": lambda x: pdev.all_reduce(x) if pdev.rank() else x,
    "unread": lambda x: pdev.send(x, 0),
    "sent too late": lambda x: pdev.rank() and (pdev.sleep(0.02), pdev.send(x, 0)),
    "never waited for": lambda x: bool(pdev.start(pdev.all_reduce, x)),
    "results differ": lambda x: (x,) if pdev.rank() else x,
    "timeout": lambda x: pdev.sleep(1e6) if pdev.rank() else pdev.all_reduce(x),
}


def in_halves(device, *args, **options):
    device.start_execute(*args, **options)
    return device.join()


@shared
@pytest.mark.parametrize("run", [pdev.ParallelDevice.execute, in_halves])
@pytest.mark.parametrize("name", STEPS)
def test_an_idle_device_holds_no_data(make_device, no_collector, name, run):
    device, manager = make_device(2), pdev.CancellationManager()
    x, freed = np.ones(4), threading.Event()
    weakref.finalize(x, freed.set)
    timeout = 0.02 if name == "timeout" else None
    with contextlib.suppress(pdev.ParallelDeviceError, OSError, KeyError):
        run(device, STEPS[name], x, timeout=timeout, cancellation=manager)
    del x
    assert eventually(freed.wait, 5)


@shared
@pytest.mark.parametrize("length", [4, 1 << 20])
def test_a_collectives_result_is_freed_within_the_step(make_device, no_collector, length):
    def step():
        total = pdev.all_reduce(np.ones(length))
        memory = weakref.ref(total if total.base is None else total.base)
        del total
        pdev.barrier()
        return is_freed(memory)

    assert make_device(3).collect(step) == [True] * 3
