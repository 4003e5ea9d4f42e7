"""Variables under a real Ctrl-C."""

import pytest

from tests.test_process import posix, python


@posix
@pytest.mark.parametrize("run", ["device.execute(step)", "device.submit(step); v.value"])
def test_ctrl_c_discards_the_assignments_of_every_device(run):
    done = python(f"""
        def step():
            v.assign_add(1)
            ctrl_c_while_stuck()

        with pdev.ParallelDevice(2, grace=None) as device:
            v = device.variable(0)
            try:
                {run}
            except KeyboardInterrupt:
                v.assign_add(10)
                print(*device.unpack(v.value))
    """)
    assert (done.stdout, done.stderr) == ("10 10\n", "")


@posix
def test_ctrl_c_before_any_instruction_of_a_commit_leaves_all_or_nothing():
    done = python("""
        from parallel_device.runtime import state

        def interrupt_after(count):
            def trace(frame, event, arg):
                nonlocal count
                if frame.f_code.co_filename != state.__file__:
                    return None
                frame.f_trace_opcodes = True
                count -= 1
                if count == -1:
                    signal.raise_signal(signal.SIGINT)
                return trace
            return trace

        with pdev.ParallelDevice(2) as device:
            outcomes = set()
            for count in range(10_000):
                a, b = device.variable(0), device.variable(0)
                sys.settrace(interrupt_after(count))
                try:
                    device.collect(lambda: (a.assign(1), b.assign(1)))
                    break
                except KeyboardInterrupt:
                    outcomes.add(sum(map(int, a.value.components + b.value.components)))
                finally:
                    sys.settrace(None)
        print(sorted(outcomes))
    """)
    assert done.stdout == "[0, 4]\n"
