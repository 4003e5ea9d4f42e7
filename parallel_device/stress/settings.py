"""The options of a search, checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules.topology import Topology
from parallel_device.stress.trial import Layout, Trial

Sends: TypeAlias = Literal["both", "buffered", "unbuffered"]

SAMPLED_RUNS, EXHAUSTIVE_RUNS = 200, 10_000


@dataclass(frozen=True)
class Settings:
    """The checked options of an exploration."""

    layouts: tuple[Layout, ...]
    runs: int
    seed: int
    exhaustive: bool
    sends: Sends
    faults: int
    lines: bool
    same_across_devices: bool
    duration: float
    max_switches: int
    max_seconds: float

    @classmethod
    def checked(
        cls,
        devices: Any,
        runs: int | None,
        seed: int,
        faults: int,
        preempt: str,
        same_across_devices: bool,
        duration: float | None,
        max_switches: int,
        max_seconds: float,
        exhaustive: bool = False,
        sends: Sends = "both",
    ) -> "Settings":
        """From the arguments of `explore`."""
        several = isinstance(devices, Iterable) and not isinstance(devices, Mapping | str)
        layouts = dict.fromkeys(map(_layout, devices if several else [devices]))
        if not layouts:
            raise InvalidArgumentError("devices is empty. Give counts such as (2, 3, 4).")
        _require_one_of(("calls", "lines"), preempt, "preempt")
        _require_one_of(get_args(Sends), sends, "sends")
        _require_one_of((True, False), exhaustive, "exhaustive")
        if exhaustive and preempt == "lines":
            raise InvalidArgumentError(
                "an exhaustive search cannot preempt between lines: it tries the outcomes of "
                "matching, and takes it that devices share no Python state. Make two searches, "
                "one exhaustive and one between lines."
            )
        if runs is None:
            runs = EXHAUSTIVE_RUNS if exhaustive else SAMPLED_RUNS
        if faults is None or isinstance(faults, bool | np.bool_):
            faults = int(bool(faults))
        return cls(
            tuple(sorted(layouts, key=lambda layout: Trial(layout, 0).count)),
            checks.integer(runs, "runs", least=1),
            checks.integer(seed, "seed", least=0),
            bool(exhaustive),
            sends,
            checks.integer(faults, "faults", least=0),
            preempt == "lines",
            bool(same_across_devices),
            checks.time_limit(duration, "duration"),
            checks.integer(max_switches, "max_switches", least=1),
            checks.amount(max_seconds, "max_seconds"),
        )

    @property
    def total_runs(self) -> int:
        """Not counting those with a fault, of which the program decides the number."""
        return self.runs * len(self.layouts)

    def plain(self, layout: Layout) -> Trial:
        """The run on these devices with which the others are compared."""
        return Trial(layout, 0, self.lines, never_buffered=self.sends == "unbuffered").plain()


def _require_one_of(allowed: tuple[object, ...], value: object, name: str) -> None:
    if not isinstance(value, str | int | np.bool_) or value not in allowed:
        *others, last = map(repr, allowed)
        raise InvalidArgumentError(
            f"{name} must be {', '.join(others)} or {last}, not {checks.shown(value)}"
        )


def _layout(devices: Any) -> Layout:
    if isinstance(devices, str | list | tuple) or devices is None:
        raise InvalidArgumentError(
            f"devices must hold counts or meshes, such as (2, 3, 4), not {checks.shown(devices)}"
        )
    mesh = Topology(devices).mesh
    return tuple(mesh.axes.items()) if isinstance(devices, Mapping) else mesh.size
