"""One of the two threads that drive a device at the same time."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor


class Host:
    """It owns the element `number` of a variable that it shares with the other host."""

    def __init__(self, number, device, variable, random, kind_of_plan):
        self.number, self.device, self.variable, self.random = number, device, variable, random
        self.kind_of_plan = kind_of_plan
        self.total = 0  # what its successful steps have added to the variable
        self.endings = Counter()
        self.abandonments = 0

    def drive(self, steps):
        """Take so many steps, in all the ways that there are to take one."""
        device = self.device
        with ThreadPoolExecutor(1, "canceller") as canceller:
            while steps:
                way = self.random.choices(["collect", "execute", "join", "submit"], [5, 2, 1, 1])[0]
                count = min(steps, self.random.randint(1, 6)) if way == "submit" else 1
                steps -= count
                started = []
                for _ in range(count):
                    plan = self.kind_of_plan(self.random, len(device), self.variable, self.number)
                    if plan.rival == "future" and way != "submit":
                        plan.rival = None
                    if plan.rival == "manager":
                        canceller.submit(_cancel_later, plan.manager, time.monotonic() + plan.delay)
                    started.append((plan, self._start(way, plan)))
                for plan, finish in started:
                    self._settle(plan, finish)

    def _start(self, way, plan):
        """Return the function that gives the step's results by rank."""
        device = self.device
        if way == "collect":
            return lambda: device.collect(plan.run, **plan.options)
        if way == "execute":
            return lambda: device.unpack(device.execute(plan.run, **plan.options))
        if way == "join":
            device.start_execute(plan.run, **plan.options)
            return lambda: device.unpack(device.join())
        future = device.submit(plan.run, **plan.options)
        if plan.rival == "future":
            future.cancel()
        return lambda: device.unpack(future.result())

    def _settle(self, plan, finish):
        try:
            results = finish()
        except BaseException as error:
            self.abandonments += plan.judge_error(error)
            self.endings[type(error).__name__] += 1
        else:
            plan.judge_results(results, self.total)
            self.total += plan.amount
            self.endings["succeeded"] += 1


def _cancel_later(manager, when):
    time.sleep(max(0, when - time.monotonic()))
    manager.start_cancel()
