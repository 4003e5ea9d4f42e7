"""Where a simulation's time went."""

import dataclasses
import html
import json
from collections.abc import Sequence
from dataclasses import dataclass

from parallel_device.rules.topology import Topology
from parallel_device.runtime.failures import stacks
from parallel_device.simulation.accounts import Accounts
from parallel_device.simulation.cluster.units import show_bytes, show_seconds
from parallel_device.simulation.faults import Fault

FORMAT_VERSION = 1
_SHOWN_SITES = 12
_SHOWN_KINDS = 12  # of devices whose times differ
_COLOURS = {"compute": "#2a78b5", "transfer": "#e8a33d", "wait": "#b8b8b8"}


@dataclass(frozen=True)
class DeviceReport:
    """One device's seconds, which add up to the elapsed time, and its traffic.

    `overlapped` is the part of `compute` during which a transfer that it had started went on.
    """

    name: str
    compute: float
    transfer: float
    wait: float
    bytes_sent: int
    overlapped: float = 0.0


@dataclass(frozen=True)
class SiteReport:
    """One call on one line. The figures are means over the devices that made it."""

    call: str
    label: str | None
    line: str
    devices: int
    calls: float
    transfer: float
    wait: float
    bytes_sent: int


@dataclass(frozen=True, repr=False)
class Report:
    """What `Simulator.report` returns. It prints as a table, and draws in a notebook.

    Attributes:
        elapsed: the virtual seconds of all steps so far.
        devices: by rank, each one's `name`, `compute`, `transfer`, `wait`, `bytes_sent` and
            `overlapped`.
        straggler: the rank that others waited for most, or `None` if nobody waited.
        call_sites: most costly first, each with its `call`, `label`, `line` and `devices`, and
            their mean `calls`, `transfer`, `wait` and `bytes_sent`.
        unfired_faults: the faults that had no effect.
    """

    elapsed: float
    devices: tuple[DeviceReport, ...]
    straggler: int | None
    call_sites: tuple[SiteReport, ...]
    unfired_faults: tuple[Fault, ...]
    _topology: Topology = dataclasses.field(compare=False)

    def to_json(self) -> str:
        """The report as JSON text."""
        return json.dumps(
            {
                "format_version": FORMAT_VERSION,
                "elapsed": self.elapsed,
                "straggler": self.straggler,
                "devices": [vars(device) for device in self.devices],
                "call_sites": [vars(site) for site in self.call_sites],
                "unfired_faults": [repr(fault) for fault in self.unfired_faults],
            }
        )

    def __repr__(self) -> str:
        parts = [self._headline(), table(self._device_rows())]
        if self.call_sites:
            parts.append(table(self._site_rows(), left=2))
        return "\n\n".join([*parts, *self._remarks()])

    def _repr_html_(self) -> str:
        kinds = self._kinds()
        bars = ["", *(self._bar(self.devices[ranks[0]]) for ranks in kinds), ""]
        legend = " ".join(f'<b style="color:{c}">&#9632;</b> {n}' for n, c in _COLOURS.items())
        return "".join(
            [
                f"<p><b>{html.escape(self._headline())}</b> {legend}</p>",
                _html_table(self._device_rows(), bars),
                _html_table(self._site_rows(), []) if self.call_sites else "",
                *(f"<p>{html.escape(remark)}</p>" for remark in self._remarks()),
            ]
        )

    def _headline(self) -> str:
        count = len(self.devices)
        elapsed = show_seconds(self.elapsed) if self.elapsed else "No time"
        return f"{elapsed} on {count} simulated device{'s' * (count > 1)}"

    def _remarks(self) -> list[str]:
        remarks = [f"Never fired: {fault!r}" for fault in self.unfired_faults]
        if self.straggler is not None:
            remarks.insert(
                0, f"The others waited most for {self._topology.labels[self.straggler]}."
            )
        return ["\n".join(remarks)] if remarks else []

    def _kinds(self) -> list[list[int]]:
        """The ranks that print alike. Of too many kinds, those that waited least and most."""
        alike: dict[tuple[str, ...], list[int]] = {}
        for rank, device in enumerate(self.devices):
            alike.setdefault(_cells(device), []).append(rank)
        kinds = sorted(
            alike.values(), key=lambda r: (self.straggler not in r, self.devices[r[0]].wait)
        )
        del kinds[_SHOWN_KINDS - 3 : -3]
        return sorted(kinds)

    def _device_rows(self) -> list[Sequence[str]]:
        kinds = self._kinds()
        rows: list[Sequence[str]] = [
            ("Devices", "Compute", "Transfer", "Wait", "Sent", "Overlapped")
        ]
        rows += [(self._topology.listing(r, most=3), *_cells(self.devices[r[0]])) for r in kinds]
        if hidden := len(self.devices) - sum(map(len, kinds)):
            rows.append((f"and {hidden} more", *[""] * 5))
        has_overlap = any(device.overlapped for device in self.devices)
        return rows if has_overlap else [row[:-1] for row in rows]

    def _site_rows(self) -> list[Sequence[str]]:
        rows: list[Sequence[str]] = [("Call", "Line", "Calls", "Transfer", "Wait", "Sent")]
        for site in self.call_sites[:_SHOWN_SITES]:
            name = site.call if site.label is None else f"{site.call} {site.label!r}"
            times = show_seconds(site.transfer), show_seconds(site.wait)
            rows.append((name, site.line, f"{site.calls:g}", *times, show_bytes(site.bytes_sent)))
        if len(self.call_sites) > _SHOWN_SITES:
            rows.append((f"and {len(self.call_sites) - _SHOWN_SITES} more", *[""] * 5))
        return rows

    def _bar(self, device: DeviceReport) -> str:
        widths = ((getattr(device, name) / (self.elapsed or 1), c) for name, c in _COLOURS.items())
        spans = "".join(f'<span style="width:{w:.1%};background:{c}"></span>' for w, c in widths)
        return f'<div style="display:flex;width:240px;height:12px">{spans}</div>'


def make_report(
    topology: Topology, elapsed: float, accounts: Accounts, unfired: tuple[Fault, ...]
) -> Report:
    """A snapshot of the accounts."""
    sent = map(round, accounts.bytes_sent.tolist())
    devices = map(
        DeviceReport, topology.names, *accounts.seconds.values(), sent, accounts.overlapped
    )
    call_sites = []
    for (call, label, _), totals in accounts.sites.copy().items():
        count = len(totals.ranks)
        means = (total / count for total in (totals.calls, totals.transfer, totals.wait))
        calls, transfer, wait = means
        figures = calls, transfer, wait, round(totals.bytes_sent / count)
        call_sites.append(SiteReport(call, label, stacks.show(totals.site), count, *figures))
    call_sites.sort(key=lambda site: (-site.transfer - site.wait, site.line, site.call))
    most = max(accounts.waited_for)
    # Sums in different orders differ in their last bits, and that makes nobody a straggler.
    straggler = accounts.waited_for.index(most) if most > 1e-9 * elapsed else None
    return Report(elapsed, tuple(devices), straggler, tuple(call_sites), unfired, topology)


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Plain columns: the first `left` of them text, and the rest figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust] * left + [str.rjust] * (len(widths) - left)
    lines = ([a(cell, w) for a, cell, w in zip(aligns, row, widths, strict=True)] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _cells(device: DeviceReport) -> tuple[str, ...]:
    times = map(show_seconds, (device.compute, device.transfer, device.wait))
    return *times, show_bytes(device.bytes_sent), show_seconds(device.overlapped)


def _html_table(rows: Sequence[Sequence[str]], last_cells: Sequence[str]) -> str:
    lines = []
    for index, row in enumerate(rows):
        tag = "td" if index else "th"
        cells = [*map(html.escape, row), *last_cells[index : index + 1]]
        lines.append("<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>")
    return f"<table>{''.join(lines)}</table>"
