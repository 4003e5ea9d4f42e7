"""The core of a real device, which turns calls into requests for its runner."""

import itertools
import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from device_thread import checks
from device_thread.cancellation import CancellationManager, optional_manager
from parallel_device.host.core import Core
from parallel_device.host.steps.arguments import Arguments, Placement
from parallel_device.host.steps.request import Request
from parallel_device.host.steps.runner import Runner
from parallel_device.host.tensors import packing
from parallel_device.host.tensors.per_device import keep, make_handle
from parallel_device.runtime.step import Step, this_thread
from parallel_device.runtime.tracing import tracer
from parallel_device.runtime.tracing.events import Recorder


class DeviceCore(Core):
    """The `Core` of `owner`, whose steps `runner` performs."""

    def __init__(self, owner: object, runner: Runner, placement: Placement) -> None:
        self.topology = runner.config.topology
        self.storage = runner.backend
        self.maps = itertools.count()
        self.owner = weakref.ref(owner)
        self.recorders: list[Recorder] = []  # of the open traces; each use of it is atomic
        self._runner = runner
        self._placement = placement

    def run(
        self,
        call: str,
        fn: Callable[..., Any],
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        cancellation: CancellationManager | None = None,
    ) -> Any:
        __tracebackhide__ = True
        request = self.request(call, fn, args, kwargs, timeout, cancellation, internal=True)
        return self._runner.run(request)

    def collect(self, call: str, fn: Callable[..., Any], *args: Any) -> list[Any]:
        __tracebackhide__ = True
        request = self.request(call, fn, args, None, internal=True)
        request.wrap, request.step.keeps_results = list, False
        results: list[Any] = self._runner.run(request)
        return results

    def request(
        self,
        call: str,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        timeout: float | None = None,
        cancellation: CancellationManager | None = None,
        step_id: int | None = None,
        misplaced: Collection[str] = (),
        *,
        internal: bool = False,
    ) -> Request:
        """Check the caller and the arguments of `call`, and make its step.

        An `internal` step is the library's own: it takes no id, and traces name it after `call`.
        """
        if misplaced:
            name = next(iter(misplaced))
            raise TypeError(
                f"{call} has no option {name!r}: it takes kwargs, timeout, cancellation and "
                f"step_id. To pass it on to fn, write kwargs={{{name!r}: ...}}."
            )
        runner = self._runner
        runner.require_open(call)
        runner.require_drivable(call)
        arguments = Arguments(self, self._placement, fn, args, kwargs)
        wrap = list if call == "collect" else partial(packing.pack_results, self)
        if call == "create":
            arguments.fn, wrap = partial(keep, fn), partial(make_handle, self)
        seconds = math.inf if timeout is None else checks.time_limit(timeout, "timeout")
        if cancellation is not None:
            cancellation = optional_manager(cancellation, "cancellation")
        if step_id is not None:
            step_id = checks.integer(step_id, "step_id", least=0)
        step = Step(runner.config, seconds, cancellation, this_thread.member)
        step.id, step.keeps_results = step_id, call != "collect"
        if self.recorders:
            name = call if internal else getattr(getattr(fn, "func", fn), "__name__", call)
            tracer.trace(step, self.recorders, str(name))
        numbered = step_id is None and not internal
        return Request(step, runner.backend, call, self.owner(), arguments.tasks, wrap, numbered)
