"""What device code can ask about itself, and how it pauses."""

from contextlib import AbstractContextManager

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules.mesh import Over
from parallel_device.runtime.call import Call, current_member, identified_member
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.tracing.tracer import UNTRACED, tracer_of


class Generators(dict[str | None, "np.random.Generator"]):
    """A device's generators in this step: its own under `None`, and those of its groups."""


def rank(over: Over = None) -> int:
    """This device's place, from 0, among all devices or within its group `over`.

    >>> import parallel_device as pdev
    >>> with pdev.ParallelDevice({"dp": 2, "tp": 2}) as device:
    ...     device.collect(lambda: (pdev.rank(), pdev.rank("tp")))
    [(0, 0), (1, 1), (2, 0), (3, 1)]
    """
    member = identified_member("rank")
    return member.step.topology.mesh.group(member.rank, over).positions[member.rank]


def size(over: Over = None) -> int:
    """How many devices there are, in all or in this device's group `over`."""
    member = current_member("size")
    return member.step.topology.mesh.group(member.rank, over).size


def device_name() -> str:
    """This device's name, such as "CPU:1"."""
    member = current_member("device_name")
    return member.step.topology.names[member.rank]


def step_id() -> int | None:
    """The id of the running step, or `None` in work that has none, such as an initializer."""
    return current_member("step_id").step.id


def rng(*, same_over: Over = None) -> "np.random.Generator":
    """This device's generator for this step, fixed by the seed, the step id and the rank.

    Members of the group `same_over` draw the same stream. Calling it again within a step gives
    the same generator, which goes on from where it was.

    >>> import parallel_device as pdev
    >>> with pdev.ParallelDevice(2, seed=0) as device:
    ...     own = device.collect(lambda: pdev.rng().random())
    ...     same = device.collect(lambda: pdev.rng(same_over=[0, 1]).random())
    >>> own[0] == own[1], same[0] == same[1]
    (False, True)
    """
    member = identified_member("rng")
    step = member.step
    mesh = step.topology.mesh
    group = None if same_over is None else mesh.group(member.rank, same_over, "same_over")
    key = None if group is None else group.key
    generators = member.feature(Generators)
    if key not in generators:
        stream = (0, member.rank) if group is None else (1, group.fingerprint)
        number = 0 if step.id is None else step.id + 1
        sequence = np.random.SeedSequence(step.config.seed, spawn_key=(*stream, number))
        generators[key] = np.random.Generator(np.random.PCG64(sequence))
    return generators[key]


def check_cancelled() -> None:
    """Raise `Cancelled` if the step has been stopped. Call it now and then in long loops."""
    with Call("check_cancelled") as call:
        call.checkpoint()


def sleep(seconds: float) -> None:
    """Pause this device. Unlike `time.sleep`, it ends at once if the step is stopped."""
    with Call("sleep") as call:
        seconds = checks.amount(seconds, "seconds", finite=False)
        call.options = {"seconds": seconds}
        call.record()
        call.checkpoint()
        call.member.step.wait(call, (), seconds)


def work(seconds: float = 0, *, flops: float = 0, bytes: float = 0) -> None:
    """Declare computation for a simulator's clock. On real devices, only a cancellation point."""
    with Call("work") as call:
        amounts = map(checks.amount, (seconds, flops, bytes), ("seconds", "flops", "bytes"))
        seconds, flops, bytes = amounts
        call.checkpoint()
        call.member.step.clock.spend(call.rank, seconds, flops, bytes)


def now() -> float:
    """This device's clock in seconds. Only differences mean something."""
    member = current_member("now")
    return member.step.clock.read(member.rank)


def span(name: str) -> AbstractContextManager[None]:
    """Name a `with` block of device code in traces. Outside `device.trace` it does nothing."""
    member = current_member("span")
    if not isinstance(name, str):
        raise InvalidArgumentError(f"name must be a string, not {checks.shown(name)}")
    tracer = tracer_of(member.step)
    return tracer.span(member.rank, "span", name, stacks.caller()) if tracer else UNTRACED
