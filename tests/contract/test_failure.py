"""Cancellation points, the choice of the error, and the report on it."""

import contextlib
import dataclasses
import pickle
import re
import traceback

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import MESSAGE_LIMIT

FOREVER = 1e6

POINTS = {
    "all_reduce": lambda: pdev.all_reduce(1),
    "all_reduce alone": lambda: pdev.all_reduce(1, over=[pdev.rank()]),
    "reduce": lambda: pdev.reduce(1),
    "scan": lambda: pdev.scan(1),
    "broadcast": lambda: pdev.broadcast(1),
    "scatter": lambda: pdev.scatter(np.ones(2)),
    "all_gather": lambda: pdev.all_gather(1),
    "gather": lambda: pdev.gather(1),
    "reduce_scatter": lambda: pdev.reduce_scatter(np.ones(2)),
    "all_to_all": lambda: pdev.all_to_all(np.ones(2)),
    "permute": lambda: pdev.permute(1, [(0, 1)]),
    "shift": lambda: pdev.shift(1),
    "barrier": lambda: pdev.barrier(),
    "assert_replicated": lambda: pdev.assert_replicated(1),
    "send": lambda: pdev.send(1, 1),
    "recv": lambda: pdev.recv(1),
    "sleep": lambda: pdev.sleep(0),
    "work": lambda: pdev.work(),
    "check_cancelled": lambda: pdev.check_cancelled(),
}


def failure(device, kind, fn, *args, **options):
    """The error of a step, which must leave the devices ready for the next one."""
    with pytest.raises(kind) as caught:
        device.collect(fn, *args, **options)
    assert device.collect(lambda: pdev.all_reduce(1)) == [len(device)] * len(device)
    return caught.value


def states(error):
    return [outcome.state for outcome in pdev.outcomes(error)]


def notes(error):
    return "\n".join(error.__notes__)


def line_of(name, text):
    return next(line for line in text.splitlines() if line.strip().startswith(name))


def until_cancelled():
    with contextlib.suppress(pdev.Cancelled):
        pdev.sleep(FOREVER)


# Cancellation points


@pytest.mark.parametrize("point", POINTS.values(), ids=POINTS)
def test_a_cancellation_point_raises_even_if_it_need_not_wait(make_device, point):
    def step():
        if pdev.rank() == 1:
            raise KeyError
        until_cancelled()
        point()
        raise AssertionError("not cancelled")

    assert states(failure(make_device(2), KeyError, step)) == ["cancelled", "failed"]


def test_nothing_else_is_a_cancellation_point(make_device):
    def step():
        if pdev.rank() == 1:
            raise KeyError
        until_cancelled()
        pdev.now(), pdev.rng(), pdev.step_id()
        raise LookupError(pdev.rank(), pdev.size(), pdev.device_name())

    error = failure(make_device(2), KeyError, step)
    assert pdev.outcomes(error)[0].error.args == (0, 2, "CPU:0")


def test_a_step_that_has_begun_runs_on_every_device(make_device):
    def step():
        raise KeyError(pdev.rank())

    error = failure(make_device(8), KeyError, step)
    assert [outcome.error.args for outcome in pdev.outcomes(error)] == [(n,) for n in range(8)]
    assert error.args == (0,)


def test_except_exception_cannot_swallow_cancellation(make_device):
    def step():
        if pdev.rank() == 1:
            raise KeyError
        while True:
            with contextlib.suppress(Exception):
                pdev.barrier()

    assert states(failure(make_device(2), KeyError, step)) == ["cancelled", "failed"]


# The caller's manager


def test_a_failure_never_cancels_the_callers_manager(make_device):
    manager = pdev.CancellationManager()
    failure(make_device(2), ZeroDivisionError, lambda: 1 / 0, cancellation=manager)
    assert not manager.is_cancelled


def test_a_cancelled_manager_runs_nothing(make_device):
    manager = pdev.CancellationManager()
    manager.start_cancel("the user left")
    error = failure(make_device(2), pdev.CancelledError, lambda: 1 / 0, cancellation=manager)
    assert "the user left" in str(error)


@pytest.mark.needs("shared_memory")
def test_cancelling_stops_a_running_step(make_device):
    parent = pdev.CancellationManager()

    def step():
        if pdev.rank() == 0:
            parent.start_cancel("enough")
        pdev.barrier()

    child = pdev.CancellationManager(parent)
    error = failure(make_device(3), pdev.CancelledError, step, cancellation=child)
    assert "enough" in str(error)
    assert states(error) == ["cancelled"] * 3


# The device's own exception


def test_a_failed_check_between_two_good_steps(make_device):
    def step(flag, x):
        assert flag, "flag is down"
        return pdev.all_reduce(x)

    device = make_device(2)
    x = device.pack([1, 2])
    assert device.collect(step, device.pack([True, True]), x) == [3, 3]
    with pytest.raises(AssertionError, match="flag is down") as caught:
        device.collect(step, device.pack([True, False]), x)
    assert "assert flag" in str(caught.getrepr())
    assert device.collect(step, device.pack([True, True]), x) == [3, 3]


def test_the_error_has_its_traceback_and_says_what_each_device_did(make_device):
    def explode():
        raise KeyError("boom") from OSError("cause")

    def step():
        if pdev.rank() == 1:
            explode()
        if pdev.rank() == 0:
            pdev.all_reduce(1, over=[0, 1])

    error = failure(make_device(3), KeyError, step)
    assert (error.args, type(error.__cause__)) == (("boom",), OSError)
    assert "in explode" in "".join(traceback.format_exception(error))
    assert "Raised on CPU:1" in notes(error)
    assert re.search(r"all_reduce.*test_failure.py:\d+ in step", line_of("CPU:0", notes(error)))
    assert [(each.name, each.state, each.error) for each in pdev.outcomes(error)] == [
        ("CPU:0", "cancelled", None),
        ("CPU:1", "failed", error),
        ("CPU:2", "ok", None),
    ]


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    pass


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "kind",
    [SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration, FrozenError, UnprintableError],
)
def test_any_kind_of_exception_reaches_the_caller(make_device, kind):
    def step():
        if pdev.rank() == 1:
            raise kind
        pdev.barrier()

    assert states(failure(make_device(2), kind, step)) == ["cancelled", "failed"]


def test_the_host_never_sees_cancelled_itself(make_device):
    def step():
        raise pdev.Cancelled

    failure(make_device(2), pdev.CancelledError, step)


RANKED = [
    KeyError,
    pdev.UnavailableError,
    pdev.MismatchError,
    pdev.DeadlockError,
    pdev.DeadlineExceededError,
    pdev.CancelledError,
]


@pytest.mark.parametrize("best", range(len(RANKED) - 1))
def test_a_cause_beats_a_symptom_on_a_lower_rank(make_device, best):
    kinds = RANKED[best:][::-1]

    def step():
        raise kinds[pdev.rank()]("text")

    failure(make_device(len(kinds)), RANKED[best], step)


def fail_in_cleanup():
    try:
        pdev.sleep(FOREVER)
    finally:
        raise OSError("cleanup")


def test_an_error_in_cleanup_does_not_hide_the_cause(make_device):
    error = failure(
        make_device(2), ZeroDivisionError, lambda: 1 / 0 if pdev.rank() else fail_in_cleanup()
    )
    assert isinstance(pdev.outcomes(error)[0].error, OSError)


def test_an_error_in_cleanup_does_not_hide_a_timeout(make_device):
    failure(make_device(2), pdev.DeadlineExceededError, fail_in_cleanup, timeout=0.02)


def test_an_error_in_cleanup_beats_a_bare_cancellation(make_device):
    def step():
        if pdev.rank() == 0:
            raise pdev.Cancelled
        fail_in_cleanup()

    failure(make_device(2), OSError, step)


def test_outcomes_have_every_devices_recent_calls(make_device):
    def step():
        pdev.barrier()
        pdev.all_gather(1)
        pdev.all_reduce(1, label="loss")
        if pdev.rank() == 1:
            raise KeyError

    for outcome in pdev.outcomes(failure(make_device(3), KeyError, step)):
        names = [re.match(r"\w+", call)[0] for call in outcome.recent_calls]
        assert names == ["barrier", "all_gather", "all_reduce"]
        assert "loss" in outcome.recent_calls[-1]


def test_an_error_pickles_with_its_outcomes(make_device):
    error = failure(make_device(2), ZeroDivisionError, lambda: pdev.all_reduce(1 / pdev.rank()))
    copy = pickle.loads(pickle.dumps(error))
    assert (states(copy), notes(copy)) == (["failed", "cancelled"], notes(error))


@pytest.mark.needs("shared_memory")
def test_an_exception_that_is_raised_again_tells_of_the_latest_step_only(make_device):
    error = KeyError()
    error.add_note("the user's note")

    def step():
        raise error

    device = make_device(2)
    failure(device, KeyError, step, step_id=41)
    failure(device, KeyError, step, step_id=42)
    assert "step 42" in notes(error) and "step 41" not in notes(error)
    assert error.__notes__[0] == "the user's note"


@pytest.mark.needs("many_devices")
def test_a_report_on_many_devices_fits_a_screen(make_device):
    error = failure(make_device(64), ZeroDivisionError, lambda: pdev.shift(1 / (pdev.rank() - 9)))
    assert len(notes(error).splitlines()) < 10


# Calls that disagree, and waits that cannot end


def test_different_calls_are_listed_with_their_lines(make_device):
    def step():
        if pdev.rank() == 0:
            return pdev.all_gather(1)
        return pdev.all_reduce(1)

    text = str(failure(make_device(2), pdev.MismatchError, step))
    first = step.__code__.co_firstlineno
    assert re.search(f"all_gather.*test_failure.py:{first + 2}", line_of("CPU:0", text))
    assert re.search(f"all_reduce.*test_failure.py:{first + 3}", line_of("CPU:1", text))


@pytest.mark.parametrize("early", [0, 1], ids=["returns first", "waits first"])
def test_a_device_that_returns_too_soon_is_named(make_device, early):
    def step():
        pdev.all_reduce(1), pdev.all_reduce(1)
        pdev.sleep(0 if pdev.rank() == early else 0.01)
        if pdev.rank() == 1:
            pdev.all_reduce(1)

    error = failure(make_device(2), pdev.DeadlockError, step)
    assert "CPU:0 has returned" in str(error)
    assert "waits for CPU:0" in line_of("CPU:1", str(error))
    assert states(error) == ["ok", "failed"]


def test_a_hopeless_wait_is_reported_while_others_still_run(make_device):
    def step():
        if pdev.rank() == 1:
            pdev.recv(0)
        if pdev.rank() == 2:
            pdev.sleep(FOREVER)

    error = failure(make_device(3), pdev.DeadlockError, step)
    assert states(error) == ["ok", "failed", "cancelled"]


def test_a_ring_of_receives_says_who_waits_for_whom(make_device):
    text = str(
        failure(make_device(3), pdev.DeadlockError, lambda: pdev.recv((pdev.rank() + 1) % 3))
    )
    for rank in range(3):
        assert f"waits for CPU:{(rank + 1) % 3}" in line_of(f"CPU:{rank}", text)


STUCK = {
    "anybody": lambda: pdev.recv(),
    "itself": lambda: pdev.recv(pdev.rank()),
    "call and message": lambda: pdev.barrier() if pdev.rank() else pdev.recv(1),
    "two groups": lambda: pdev.barrier(over=[0, 1] if pdev.rank() else [1, 0]),
}


@pytest.mark.parametrize("step", STUCK.values(), ids=STUCK)
def test_devices_that_all_wait_are_deadlocked(make_device, step):
    failure(make_device(2), pdev.DeadlockError, step)


def test_a_late_device_is_no_deadlock(make_device):
    def step():
        pdev.sleep(0.1 if pdev.rank() == 2 else 0)
        return pdev.all_reduce(pdev.rank())

    assert make_device(3, grace=0).collect(step) == [3, 3, 3]


def test_small_sends_may_cross(make_device):
    def step():
        pdev.send(pdev.rank(), 1 - pdev.rank())
        return pdev.recv()

    assert make_device(2).collect(step) == [1, 0]


def test_sends_that_outgrow_the_buffer_are_a_deadlock_and_no_hang(make_device):
    def step():
        for _ in range(MESSAGE_LIMIT + 1):
            pdev.send(0, 1 - pdev.rank())

    assert "send" in str(failure(make_device(2), pdev.DeadlockError, step))


def exchange():
    pdev.send("fresh", 1 - pdev.rank())
    return pdev.recv()


@pytest.mark.parametrize("late", [0, 1], ids=["sent to a returned device", "left unread"])
def test_an_unread_message_fails_the_step_and_does_not_leak(make_device, late):
    def step():
        pdev.sleep(0.01 if pdev.rank() == late else 0)
        if pdev.rank() == 0:
            pdev.send("stale", 1)

    device = make_device(2)
    text = str(failure(device, pdev.MismatchError, step))
    assert "unread" in text
    assert re.search(r"send.*test_failure.py:\d+", line_of("CPU:0", text))
    assert device.collect(exchange) == ["fresh", "fresh"]


def test_messages_in_flight_die_with_their_step(make_device):
    def step():
        pdev.send("stale", 1 - pdev.rank())
        pdev.barrier()
        raise KeyError

    device = make_device(2)
    failure(device, KeyError, step)
    assert device.collect(exchange) == ["fresh", "fresh"]


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (pdev.MismatchError, lambda: pdev.all_reduce(np.ones(1 + pdev.rank()))),
        (pdev.DeadlockError, lambda: pdev.recv()),
        (pdev.InvalidArgumentError, lambda: pdev.all_reduce(1, "median")),
        (pdev.InvalidArgumentError, lambda: pdev.barrier(over="nowhere")),
        (pdev.InvalidArgumentError, lambda: pdev.send(1, 99)),
    ],
)
def test_an_error_in_a_call_fails_the_step_even_if_it_is_caught(make_device, kind, call):
    def step():
        with contextlib.suppress(Exception):
            call()

    assert "caught" in notes(failure(make_device(2), kind, step))


# Timeouts


def test_a_timeout_shows_the_stack_of_the_device_that_runs(make_device):
    def dawdle():
        pdev.sleep(FOREVER)

    def step():
        if pdev.rank() == 1:
            dawdle()
        pdev.barrier()

    error = failure(make_device(2), pdev.DeadlineExceededError, step, timeout=0.5)
    assert re.search(r"Stack of CPU:1.*in step.*in dawdle", notes(error), re.DOTALL)
    assert "Stack of CPU:0" not in notes(error)
    assert states(error) == ["cancelled", "cancelled"]


@pytest.mark.parametrize("timeout", [30, 1e300, float("inf")])
def test_a_timeout_that_is_not_reached_changes_nothing(make_device, timeout):
    assert make_device(2).collect(pdev.rank, timeout=timeout) == [0, 1]


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1"])
def test_a_bad_timeout_is_refused(make_device, timeout):
    error = failure(make_device(2), pdev.InvalidArgumentError, pdev.rank, timeout=timeout)
    assert "timeout" in str(error)
