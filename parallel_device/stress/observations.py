"""What is seen of one run, and where it is made to fail."""

from parallel_device.runtime.failures import stacks
from parallel_device.runtime.step import Step
from parallel_device.simulation.faults import InjectedFault
from parallel_device.stress.controller import Controller
from parallel_device.stress.trial import HOST, Injection, Trial
from parallel_device.stress.writes import WriteWatch


class Observations:
    """A trial's controls, and what is seen as it runs. Whoever has the turn writes to it."""

    def __init__(
        self,
        trial: Trial,
        controller: Controller,
        writes: WriteWatch,
        max_switches: float,
        home: str | None,
    ) -> None:
        self.trial = trial
        self.controller = controller
        self.writes = writes
        self.max_switches = max_switches
        self.home = home
        self.calls: list[list[int]] = []  # the cancellation points of each step, by rank
        self.host_calls: list[Injection] = []  # of `save` and `load`
        self.sent = False
        self.lent_out = False  # it has started a collective with `out`
        self.has_choices = False  # it has made a call whose outcome can depend on arrivals
        self.crossed: dict[tuple[str, frozenset[stacks.Site | None]], None] = {}
        self.warnings: list[str] = []  # that the program itself gives
        self.assumptions: tuple[str, ...] = ()  # that it adds to a proof
        self.injected: list[tuple[Injection, str]] = []  # each failure so far, with its call
        self.step: Step | None = None  # the latest
        self.hang: str | None = None  # once set, by any thread, the run is being torn down

    def pass_point(self, rank: int, call: object, site: stacks.Site | None) -> None:
        """Count a call at which a failure can be injected, and raise that if it is due."""
        __tracebackhide__ = True
        if rank == HOST:
            point = len(self.calls), HOST, len(self.host_calls)
            self.host_calls.append(Injection(*point))
        else:
            point = len(self.calls) - 1, rank, self.calls[-1][rank]
            self.calls[-1][rank] += 1
        if point in self.trial.injections:
            place = f"{call} at {stacks.show(site)}"
            self.injected.append((Injection(*point), place))
            raise InjectedFault(f"injected into {place}")

    def further_points(self) -> list[Injection]:
        """Where one more failure could have come, in order. A failed step needs no second one."""
        points = self.host_calls + [
            Injection(step, rank, call)
            for step, counts in enumerate(self.calls)
            for rank, count in enumerate(counts)
            for call in range(count)
        ]
        if self.trial.injections:
            last = self.trial.injections[-1]
            after = last if last.rank == HOST else (last.step + 1,)
            points = [point for point in points if point > after]
        return sorted(points)
