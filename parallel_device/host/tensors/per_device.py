"""Objects that stay on their devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from device_thread.errors import FailedPreconditionError
from parallel_device.host.core import Core
from parallel_device.rules.leaves import DeviceLocal, UnfitLeafError

T = TypeVar("T", covariant=True)


class PerDevice(DeviceLocal, Generic[T]):
    """A handle on one object on each device. Make one with `device.create`.

    As an argument of a step it arrives as that device's object. The objects are never copied, a
    failed step does not undo changes to them, and they are freed with the handle.

    >>> import parallel_device as pdev
    >>> with pdev.ParallelDevice(2) as device:
    ...     seen = device.create(list)
    ...     device.execute(lambda: seen.value.append(pdev.rank()))
    ...     device.collect(list, seen)
    [[0], [1]]
    """

    __slots__ = ("__weakref__", "_components", "_core", "_device")
    _components: Sequence[Any]  # by rank: the objects, or what the storage holds in their place
    _core: Core
    _device: object  # the core does not keep it alive

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("Make a PerDevice with device.create.")

    @property
    def value(self) -> T:
        """In device code, which includes a chunk or a task, this device's object."""
        member = self._core.running_member()
        if member is None:
            raise FailedPreconditionError(
                f"the objects of this PerDevice live on {self._device!r}, and only its device code "
                "has their .value. To read them, use that device's collect(fn, handle)."
            )
        if member.restriction is not None:
            member.restriction.require_values("a PerDevice")
        found: T = self._components[member.rank]
        return found

    def __reduce__(self) -> NoReturn:
        raise TypeError("A PerDevice cannot be pickled or copied. Use its .value in device code.")

    def __repr__(self) -> str:
        return f"<PerDevice on {self._device!r}>"

    def _here(self) -> NoReturn:
        raise UnfitLeafError("is a PerDevice, which only a step takes. Pass its .value.")


@dataclass(frozen=True)
class Kept:
    """A step's result that must not leave its device."""

    value: Any


def keep(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Kept:
    """The device code of `create`."""
    __tracebackhide__ = True
    return Kept(fn(*args, **kwargs))


def make_handle(core: Core, results: Sequence[Any]) -> PerDevice[Any]:
    """The handle for what `keep` gave, or for what the storage has put in its place."""
    handle: PerDevice[Any] = object.__new__(PerDevice)
    handle._core, handle._device = core, core.owner()
    handle._components = [each.value if type(each) is Kept else each for each in results]
    return handle
