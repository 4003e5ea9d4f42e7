"""`MPI.Request`: calls that have been started, and all ways to wait for them and to test them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from . import _environment
from ._constants import UNDEFINED, Error, error
from ._handles import Handle, checked, predefine
from ._link import link
from ._loans import Loan, require_unlent
from ._plans import Plan
from ._status import Status, checked_status
from ._uncovered import refusal

_Requests: TypeAlias = Sequence["Request"]
_Statuses: TypeAlias = list[Status] | None


class Started:
    """What a request refers to."""

    def __init__(self, plan: Plan, comm: int | None, name: str) -> None:
        self.plan = plan
        self.call = f"{name}({plan.options})"
        require_unlent(plan.sent, plan.filled)
        # The device's numbers for the operations that have yet to end.
        self.open: list[int] = (
            link.ask("start", comm, plan.posts, call=self.call) if plan.posts else []
        )
        self._last = self.open[-1] if self.open else None
        self._loan = (
            Loan(self.call, plan.sent, plan.filled) if link.is_strict and self.open else None
        )
        self._result: Any = None
        self._outcome: tuple[Any, Error | None] | None = None
        self.status = Status()
        self.is_retired = False  # through any copy of its handle

    def note(self, number: int, result: Any) -> None:
        """One of its operations has ended."""
        self.open.remove(number)
        if number == self._last:
            self._result = result
        if self._loan and not self.open:
            self._loan.end()

    def test(self, call: str) -> bool:
        """Whether it has ended, without waiting."""
        while self.open and (ended := link.ask("test", self.open[0], call=call)):
            self.note(self.open[0], *ended)
        return not self.open

    def outcome(self) -> tuple[Any, Error | None]:
        """Its value or its error, once it has ended. The first call fills its buffers."""
        if self._outcome is None:
            self._outcome = None, None
            try:
                if not self.status.cancelled:
                    self._outcome = self.plan.finish(self._result, self.status, self.call), None
            except Error as failure:
                self._outcome, self.status.error = (None, failure), failure.error_code
            self._result = None
        return self._outcome


class Request(Handle[Started], error_class="ERR_REQUEST"):
    """The uppercase methods say what has ended, and the lowercase ones give its objects too."""

    def Wait(self, status: Status | None = None) -> bool:
        _one(_wait_all([self], "Wait"), status)
        return True

    def wait(self, status: Status | None = None) -> Any:
        return _one(_wait_all([self], "wait"), status)

    def Test(self, status: Status | None = None) -> bool:
        return _test_any([self], status, "Test")[1]

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return _test_any([self], status, "test")[1:]

    def Get_status(self, status: Status | None = None) -> bool:
        return _test_any([self], status, "Get_status", retire=False)[1]

    @classmethod
    def Waitany(cls, requests: _Requests, status: Status | None = None) -> int:
        return _wait_any(requests, status, "Waitany")[0]

    @classmethod
    def waitany(cls, requests: _Requests, status: Status | None = None) -> tuple[int, Any]:
        return _wait_any(requests, status, "waitany")

    @classmethod
    def Testany(cls, requests: _Requests, status: Status | None = None) -> tuple[int, bool]:
        return _test_any(requests, status, "Testany")[:2]

    @classmethod
    def testany(cls, requests: _Requests, status: Status | None = None) -> tuple[int, bool, Any]:
        return _test_any(requests, status, "testany")

    @classmethod
    def Get_status_any(cls, requests: _Requests, status: Status | None = None) -> tuple[int, bool]:
        return _test_any(requests, status, "Get_status_any", retire=False)[:2]

    @classmethod
    def Waitall(cls, requests: _Requests, statuses: _Statuses = None) -> bool:
        _several(_wait_all(requests, "Waitall"), statuses)
        return True

    @classmethod
    def waitall(cls, requests: _Requests, statuses: _Statuses = None) -> list[Any]:
        return _several(_wait_all(requests, "waitall"), statuses)

    @classmethod
    def Testall(cls, requests: _Requests, statuses: _Statuses = None) -> bool:
        return _test_all(requests, statuses, "Testall")[0]

    @classmethod
    def testall(cls, requests: _Requests, statuses: _Statuses = None) -> tuple[bool, Any]:
        return _test_all(requests, statuses, "testall")

    @classmethod
    def Get_status_all(cls, requests: _Requests, statuses: _Statuses = None) -> bool:
        return _test_all(requests, statuses, "Get_status_all", retire=False)[0]

    @classmethod
    def Waitsome(cls, requests: _Requests, statuses: _Statuses = None) -> Any:
        return _some(requests, statuses, "Waitsome", first=_await_one)[0]

    @classmethod
    def waitsome(cls, requests: _Requests, statuses: _Statuses = None) -> tuple[Any, Any]:
        return _some(requests, statuses, "waitsome", first=_await_one)

    @classmethod
    def Testsome(cls, requests: _Requests, statuses: _Statuses = None) -> Any:
        return _some(requests, statuses, "Testsome")[0]

    @classmethod
    def testsome(cls, requests: _Requests, statuses: _Statuses = None) -> tuple[Any, Any]:
        return _some(requests, statuses, "testsome")

    @classmethod
    def Get_status_some(cls, requests: _Requests, statuses: _Statuses = None) -> Any:
        return _some(requests, statuses, "Get_status_some", retire=False)[0]

    def Cancel(self) -> None:
        """Only a receive that has not matched is withdrawn."""
        _environment.require_running()
        started = self._state
        if len(started.open) == 1 and link.ask("cancel", started.open[0], call="Cancel()"):
            started.status.cancelled = True
            started.note(started.open[0], None)

    def Free(self) -> None:
        """A send goes on by itself."""
        _environment.require_running()
        started = self._state
        if started.open and any(kind != "send" for kind, _, _ in started.plan.posts):
            raise refusal(f"Request.Free of the open {started.call}")
        if started.open:
            link.ask("detach", started.open.pop(), False, call="Free()")
        self._end(retire=True)

    def _end(self, retire: bool) -> tuple[Any, Status, Error | None]:
        """The value, status and error of one that has ended, or is null."""
        started = self._held
        if retire:
            self._held = None
        if started is None or started.is_retired:
            return None, Status(), None
        started.is_retired = retire
        value, failure = started.outcome()
        return value, started.status, failure

    cancel, get_status = Cancel, Get_status
    get_status_any, get_status_all = Get_status_any, Get_status_all
    get_status_some = Get_status_some


predefine("REQUEST_NULL", Request())


def _active(requests: _Requests) -> dict[int, Started]:
    """By their places in the list."""
    _environment.require_running()
    len(requests)  # refuses a generator, which would be used up here
    held = (checked(request, Request, "each of requests")._held for request in requests)
    return {index: each for index, each in enumerate(held) if each and not each.is_retired}


def _by_number(active: dict[int, Started]) -> dict[int, Started]:
    return {number: started for started in active.values() for number in started.open}


def _wait_all(requests: _Requests, name: str) -> _Requests:
    if awaited := _by_number(_active(requests)):
        results = link.ask("wait", list(awaited), call=f"{name}()")
        for (number, started), result in zip(awaited.items(), results, strict=True):
            started.note(number, result)
    return requests


def _await_one(active: dict[int, Started], name: str) -> None:
    while all(started.open for started in active.values()):
        awaited = _by_number(active)
        number, result = link.ask("wait_any", list(awaited), call=f"{name}()")
        awaited[number].note(number, result)


def _wait_any(requests: _Requests, status: Status | None, name: str) -> tuple[int, Any]:
    active = _active(requests)
    if not active or not all(started.open for started in active.values()):
        return _test_any(requests, status, name)[::2]  # an earlier one may have ended too
    _await_one(active, name)
    index = next(index for index, started in active.items() if not started.open)
    return index, _one([requests[index]], status)


def _test_any(
    requests: _Requests, status: Status | None, name: str, retire: bool = True
) -> tuple[int, bool, Any]:
    active = _active(requests)
    for index, started in active.items():
        if started.test(f"{name}()"):
            return index, True, _one([requests[index]], status, retire)
    return UNDEFINED, not active, None if active else _one([Request()], status)


def _test_all(
    requests: _Requests, statuses: _Statuses, name: str, retire: bool = True
) -> tuple[bool, Any]:
    if all(started.test(f"{name}()") for started in _active(requests).values()):
        return True, _several(requests, statuses, retire)
    return False, None


def _some(
    requests: _Requests,
    statuses: _Statuses,
    name: str,
    first: Callable[[dict[int, Started], str], None] | None = None,
    retire: bool = True,
) -> tuple[Any, Any]:
    if not (active := _active(requests)):
        return None, None
    if first is not None:
        first(active, name)
    indices = [index for index, started in active.items() if started.test(f"{name}()")]
    return indices, _several([requests[index] for index in indices], statuses, retire)


def _one(requests: _Requests, status: Status | None, retire: bool = True) -> Any:
    """The value of the only one of `requests`, which has ended."""
    target = checked_status(status)
    value, own, failure = requests[0]._end(retire)
    own._copy_to(target)
    if failure is not None:
        raise failure
    return value


def _several(requests: _Requests, statuses: _Statuses, retire: bool = True) -> list[Any]:
    """The values of `requests`, which have all ended. A list of `statuses` grows to fit."""
    endings = [request._end(retire) for request in requests]
    if isinstance(statuses, list):
        statuses += (Status() for _ in range(len(endings) - len(statuses)))
    for (_, own, _), status in zip(endings, statuses or (), strict=False):
        own._copy_to(checked_status(status))
    for _, _, failure in endings:
        if failure is not None:
            raise error("ERR_IN_STATUS", failure.error_string)
    return [value for value, _, _ in endings]
