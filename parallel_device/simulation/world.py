"""The cluster, the faults and the accounts of one simulator."""

from parallel_device.simulation import faults
from parallel_device.simulation.accounts import Accounts
from parallel_device.simulation.algorithms import Planner
from parallel_device.simulation.cluster.cluster import Cluster
from parallel_device.simulation.faults import Faults
from parallel_device.simulation.links import Links
from parallel_device.simulation.scheduler import Scheduler


class World:
    """What lasts from one simulated step to the next. Only the running step changes it."""

    def __init__(
        self,
        devices: int,
        cluster: Cluster | None,
        scheduler: Scheduler,
        injected: Faults,
        measured: bool,
    ) -> None:
        self.cluster = cluster
        self.scheduler = scheduler
        self.faults = injected
        self.measured = measured
        self.accounts = Accounts(devices)
        self.slow_devices = injected.factors(faults.Slow)
        self.slow_links = injected.factors(faults.SlowLink)
        self.planner = cluster and Planner(Links(cluster, devices, self.slow_links))
        self.now = 0.0
