"""What the supervisor makes of each way in which a child can end."""

import os
import threading

import pytest

from parallel_device.stress.supervisor import Supervisor, send


def finishes(parent):
    send(parent, "last", is_last=True)


def crashes(parent):
    send(parent, "first", is_last=False)
    os._exit(3)


def falls_silent(parent):
    send(parent, "first", is_last=False)
    threading.Event().wait()


def finishes_when_asked(parent):
    send(parent, "first", is_last=False)
    parent.recv()
    finishes(parent)


def test_a_crash_keeps_what_was_sent_and_the_other_children_go_on():
    with Supervisor() as supervisor:
        crashed, finished = supervisor.start(crashes), supervisor.start(finishes)
        while supervisor.receive():
            pass
    assert (crashed.state, crashed.value) == ("crash", "first")
    assert crashed.describe_exit().endswith("status 3")
    assert (finished.state, finished.value) == ("finished", "last")


def test_a_child_that_falls_silent_is_a_hang_and_is_killed():
    with Supervisor(max_silence=0.05) as supervisor:
        child = supervisor.start(falls_silent)
        while supervisor.receive():
            pass
    assert (child.state, child.value) == ("hang", "first")
    assert not child.process.is_alive()


def test_ctrl_c_asks_for_the_last_message():
    with pytest.raises(KeyboardInterrupt), Supervisor() as supervisor:
        child = supervisor.start(finishes_when_asked)
        supervisor.receive()
        raise KeyboardInterrupt
    assert child.value == "last"
