"""Submitted steps in a whole process: Ctrl-C, garbage collection and exit."""

import pytest

from tests.test_process import posix, python


@posix
@pytest.mark.parametrize("wait", ["last.result()", "device.async_wait()", "device.submit(list)"])
def test_ctrl_c_in_a_wait_stops_the_submitted_steps(wait):
    done = python(f"""
        with pdev.ParallelDevice(2, grace=None, in_flight_limit=2) as device:
            go = threading.Event()
            first = device.submit(lambda: go.wait() and ctrl_c_while_stuck())
            last = device.submit(print, "never")
            try:
                go.set()
                {wait}
            except KeyboardInterrupt as error:
                print(*(outcome.state for outcome in pdev.outcomes(error)))
            print(type(first.exception()).__name__, last.cancelled())
            print(device.collect(pdev.all_reduce, 1))
    """)
    assert (done.stdout, done.stderr) == ("cancelled running\nCancelledError True\n[2, 2]\n", "")


@posix
def test_ctrl_c_frees_devices_that_wait_for_operations_in_any_way():
    done = python("""
        from tests.freeing import ends
        from tests.waiting import WAYS, wait_in_every_way

        def step():
            pdev.barrier()
            if pdev.rank() == len(WAYS):
                time.sleep(0.1)  # as the others settle into their waits, which they cannot announce
                os.kill(os.getpid(), signal.SIGINT)
            wait_in_every_way(float("inf"))

        with pdev.ParallelDevice(len(WAYS) + 1, grace=None) as device:
            for run in (device.execute, lambda fn: device.submit(fn).result()):
                try:
                    run(step)
                except KeyboardInterrupt:
                    print(*device.collect(wait_in_every_way, 0))
        assert all(map(ends, threading.enumerate()[1:]))
    """)
    assert (done.stdout, done.stderr) == ("wait wait_any probe done sent\n" * 2, "")


@pytest.mark.parametrize("dropped", [False, True])
def test_an_error_that_nobody_retrieved_is_printed_once(dropped):
    done = python(f"""
        from tests.freeing import ends

        device = pdev.ParallelDevice(2)
        device.submit(lambda: 1 / 0)
        device.submit(lambda: [][0]).exception()
        device.submit(list).result()
        device.collect(list)
        if {dropped}:
            del device
            assert all(map(ends, threading.enumerate()[1:]))
            os._exit(0)
    """)
    assert done.stderr.count("step 0, which nobody retrieved") == 1
    assert "ZeroDivisionError" in done.stderr
    assert "IndexError" not in done.stderr


def test_a_step_outlives_the_last_name_of_its_device_and_its_error_is_printed():
    done = python("""
        from tests.freeing import ends

        go = threading.Event()
        pdev.ParallelDevice(2).submit(lambda: go.wait() / 0)
        go.set()
        assert all(map(ends, threading.enumerate()[1:]))
        os._exit(0)
    """)
    assert "ZeroDivisionError" in done.stderr


def test_exit_with_an_unfinished_step_says_so():
    assert "unfinished" in python("pdev.ParallelDevice(2).submit(stuck)").stderr
