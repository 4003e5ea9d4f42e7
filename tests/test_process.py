"""What only a whole process shows: signals, exit, fork, the debugger and logging."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")

PRELUDE = """
import os, signal, sys, threading, time
import parallel_device as pdev

def stuck():
    threading.Event().wait()

def ctrl_c_while_stuck():
    pdev.barrier()
    if pdev.rank() == 1:
        time.sleep(0.1)  # as the host settles into its wait, which it cannot announce
        os.kill(os.getpid(), signal.SIGINT)
        stuck()
    pdev.barrier()
"""


def python(source, *, before="", stdin="", status=0):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(before) + PRELUDE + textwrap.dedent(source)],
        cwd=Path(__file__).parent.parent,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert done.returncode == status, done.stderr
    return done


@posix
def test_one_ctrl_c_returns_control_and_the_next_step_works():
    done = python("""
        def in_halves(fn):
            device.start_execute(fn)
            device.join()

        with pdev.ParallelDevice(2, grace=None) as device:
            for run in (device.execute, in_halves):
                try:
                    run(ctrl_c_while_stuck)
                except KeyboardInterrupt as error:
                    print(*(outcome.state for outcome in pdev.outcomes(error)))
                print(device.collect(pdev.all_reduce, 1))
    """)
    assert (done.stdout, done.stderr) == ("cancelled running\n[2, 2]\n" * 2, "")


@posix
@pytest.mark.parametrize("then", ["device.join()", "device.close()", "time.sleep(60)"])
def test_one_ctrl_c_ends_a_program_with_a_stuck_device(then):
    source = f"""
        with pdev.ParallelDevice(2, grace=None) as device:
            device.start_execute(ctrl_c_while_stuck)
            {then}
    """
    assert "KeyboardInterrupt" in python(source, status=-2).stderr


@posix
def test_ctrl_c_beats_a_devices_own_error():
    done = python("""
        def step():
            if pdev.rank() == 0:
                raise KeyError
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)
            stuck()

        try:
            pdev.ParallelDevice(2, grace=None).execute(step)
        except KeyboardInterrupt as error:
            print(repr(pdev.outcomes(error)[0].error))
    """)
    assert done.stdout == "KeyError()\n"


def test_a_signal_handler_may_cancel_wherever_the_host_happens_to_be():
    python("""
        import itertools

        def run(device, moment):
            manager, events = pdev.CancellationManager(), itertools.count()
            # Python runs signal handlers where it calls a profiler: around calls.
            sys.setprofile(lambda *_: next(events) == moment and manager.start_cancel())
            try:
                device.collect(pdev.barrier, cancellation=manager)
            except pdev.CancelledError:
                pass
            sys.setprofile(None)
            return manager.is_cancelled

        with pdev.ParallelDevice(2) as device:
            moments = itertools.takewhile(lambda moment: run(device, moment), itertools.count())
            assert len(list(moments)) > 50
    """)


def test_ctrl_c_at_any_moment_of_a_wait_leaves_the_device_working():
    python("""
        import itertools

        def run(device, moment):
            events = itertools.count()

            def interrupt(frame, event, callee):
                # Only 3.14 reports the `__enter__` of a `with` as a call. An interrupt there skips
                # `__exit__`, which is the interpreter's fault (CPython's gh-148874) and not ours.
                if getattr(callee, "__name__", "") == "__enter__" != frame.f_code.co_name:
                    return
                # Python runs signal handlers as a function begins, and after a call into C.
                if event in ("call", "c_return") and next(events) == moment:
                    raise KeyboardInterrupt

            begun = threading.Event()
            device.start_execute(lambda: begun.set() or pdev.sleep(0.01))
            begun.wait()
            try:
                sys.setprofile(interrupt)
                device.join()
                sys.setprofile(None)
            except KeyboardInterrupt:
                try:
                    device.join()
                except (pdev.FailedPreconditionError, pdev.CancelledError):
                    pass
            assert device.collect(pdev.all_reduce, 1) == [2, 2]
            return next(events) > moment

        with pdev.ParallelDevice(2) as device:
            moments = itertools.takewhile(lambda moment: run(device, moment), itertools.count())
            assert len(list(moments)) > 10
    """)


def test_the_process_exits_with_devices_open_and_stuck():
    done = python("""
        idle, abandoned, busy = (pdev.ParallelDevice(2) for _ in range(3))
        try:
            abandoned.execute(stuck, timeout=0.05)
        except TimeoutError:
            busy.start_execute(stuck)
    """)
    assert "unfinished" in done.stderr


def test_an_exit_handler_can_close_a_thread():
    done = python(
        """
        from device_thread import DeviceThread
        thread = DeviceThread("worker")
        """,
        before="import atexit; atexit.register(lambda: print(thread.close()))",
    )
    assert (done.stdout, done.stderr) == ("None\n", "")


@posix
def test_a_forked_child_is_refused_the_old_device_and_can_make_a_new_one():
    done = python("""
        with pdev.ParallelDevice(2) as device:
            device.start_execute(pdev.sleep, 0.05)
            if os.fork() == 0:
                for call in (device.join, lambda: device.execute(pdev.rank)):
                    try:
                        call()
                    except pdev.FailedPreconditionError as error:
                        print("fork" in str(error))
                with pdev.ParallelDevice(3) as new:
                    print(new.collect(pdev.all_reduce, 1))
                sys.exit()
            print(os.wait()[1], device.join(), device.collect(pdev.all_reduce, 1))
    """)
    assert done.stdout == "True\nTrue\n[3, 3, 3]\n0 None [2, 2]\n"


def test_a_debugger_counts_as_running_and_quitting_releases_the_rest():
    source = """
        def step():
            if pdev.rank() == 1:
                breakpoint()
                pdev.rank()
            return pdev.all_reduce(1)

        os.environ.pop("PYTHONBREAKPOINT", None)
        with pdev.ParallelDevice(2) as device:
            print(device.collect(step))
            try:
                device.collect(step)
            except BaseException as error:
                print(*(outcome.state for outcome in pdev.outcomes(error)))
            print(device.collect(pdev.rank))
    """
    done = python(source, stdin="p time.sleep(0.1)\ncontinue\nquit\ny\n")
    assert "[2, 2]" in done.stdout
    assert done.stdout.endswith("cancelled failed\n[0, 1]\n")


@pytest.mark.parametrize("first", ["loguru", "parallel_device", "device_thread"])
def test_we_are_silent_until_enabled_and_log_nothing_per_collective(first):
    done = python(
        """
        def lines(collectives):
            records.clear()
            with pdev.ParallelDevice(2) as device:
                device.collect(lambda: [pdev.barrier() for _ in range(collectives)])
            return [line.record["name"].split(".")[0] for line in records]

        assert lines(1) == []
        logger.enable("parallel_device")
        assert set(lines(1)) == {"parallel_device"}
        logger.enable("device_thread")
        assert set(lines(1)) == {"parallel_device", "device_thread"}
        assert lines(1) == lines(50)
        """,
        before=f"""
        import {first}
        from loguru import logger
        records = []
        logger.remove()
        logger.add(records.append, level=0)
        """,
    )
    assert done.stdout + done.stderr == ""


def test_importing_us_installs_no_import_hook():
    python(
        "assert sys.meta_path == FINDERS",
        before="import sys, loguru, numpy, optree; FINDERS = list(sys.meta_path)",
    )


def test_a_step_imports_nothing_slow_that_it_does_not_use():
    python(
        """
        with pdev.ParallelDevice(2) as device:
            device.execute(pdev.all_reduce, device.device_ids)
        assert not {"rich", "zipfile"} & set(sys.modules) - AT_START
    """,
        before="import sys; AT_START = set(sys.modules)",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads each thread's own CPU clock")
def test_an_idle_device_uses_no_cpu():
    python("""
        with pdev.ParallelDevice(2) as device:
            clocks = [time.pthread_getcpuclockid(n) for n in device.collect(threading.get_ident)]
            # Workers may still be on their way to sleep, but then their clocks stand still.
            def still():
                before = list(map(time.clock_gettime_ns, clocks))
                time.sleep(0.25)
                return before == list(map(time.clock_gettime_ns, clocks))

            assert any(still() for _ in range(20))
    """)
