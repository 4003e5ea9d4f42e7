import pytest

EXPIRED = "DeadlineExceededError: the program did not finish within --timeout 1 s"


@pytest.fixture
def overrun(write, run):
    def overrun(source):
        write(source)
        done = run("program.py", "--devices", "2", "--timeout", "1")
        assert done.returncode == 1
        return done

    return overrun


@pytest.mark.parametrize("call", ["execute(stuck)", "submit(stuck).result()"])
def test_a_timeout_shows_where_a_device_is_stuck_and_lets_the_host_clean_up(overrun, call):
    done = overrun(f"""
        def stuck():
            if pdev.rank() == 1:
                time.sleep(1000)
        def main(device):
            try:
                device.{call}
            finally:
                print("cleaned up")
    """)
    assert done.stderr.count(EXPIRED) == 1
    assert done.stderr.count("Stack of CPU:1") == 1
    assert "time.sleep(1000)" in done.stderr
    assert done.stdout == "cleaned up\n"


def test_a_timeout_covers_loading(overrun):
    done = overrun("time.sleep(1000)")
    assert EXPIRED in done.stderr
    assert "time.sleep(1000)" in done.stderr


def test_catching_the_timeout_does_not_make_a_success(overrun):
    done = overrun("""
        def main(device):
            try:
                time.sleep(1000)
            except TimeoutError:
                sys.exit(0)
    """)
    assert EXPIRED in done.stderr


@pytest.mark.slow
def test_a_host_that_will_not_stop_is_ended(overrun):
    done = overrun("""
        def main(device):
            print("kept")
            while True:
                try:
                    time.sleep(1000)
                except BaseException:
                    pass
    """)
    assert EXPIRED in done.stderr
    assert "Stack of the host" in done.stderr
    assert done.stdout == "kept\n"


@pytest.mark.slow
def test_a_thread_that_holds_up_the_exit_is_ended(overrun):
    done = overrun("def main(device): threading.Thread(target=time.sleep, args=[1000]).start()")
    assert EXPIRED in done.stderr


@pytest.mark.slow
def test_a_device_that_holds_the_gil_is_ended(overrun):
    done = overrun("""
        import ctypes
        def hog():
            ctypes.PyDLL(None).sleep(1000)
        def main(device):
            device.execute(hog)
    """)
    assert "line 4 in hog" in done.stderr


def test_a_forked_child_can_exit_under_a_timeout(write, run):
    write("""
        import os
        def main(device):
            if os.fork():
                print(os.wait()[1])
    """)
    done = run("program.py", "--timeout", "20")
    assert (done.returncode, done.stdout) == (0, "0\n")
