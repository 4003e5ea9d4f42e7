"""Find the schedule that breaks a program, shrink it, and replay it.

>>> import parallel_device as pdev
>>> def swap():
...     pdev.send(pdev.rank(), 1 - pdev.rank())
...     return pdev.recv()
>>> report = explore(lambda device: device.collect(swap), devices=2, runs=10)
>>> [failure.kind for failure in report.failures]
['buffering']
"""

from parallel_device.stress.exploration import explore
from parallel_device.stress.replaying import replay
from parallel_device.stress.report import Failure, Report

__all__ = ["Failure", "Report", "explore", "replay"]
