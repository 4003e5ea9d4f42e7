import weakref
from types import SimpleNamespace

import numpy as np

from parallel_device.simulation.watchdog import _is_being_debugged


def test_a_look_at_a_device_that_has_yet_to_begin_keeps_none_of_the_hosts_data(no_collector):
    def wait(x):
        assert not _is_being_debugged(SimpleNamespace(member=SimpleNamespace(thread_id=None)))
        return weakref.ref(x)

    reference = wait(np.ones(1))
    assert reference() is None
