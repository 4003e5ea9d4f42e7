"""Run a program on virtual devices, and say where its time would go."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from loguru import logger

from device_thread.errors import InvalidArgumentError, ResourceExhaustedError, brief
from parallel_device.cli import failures, fault_flags, outputs, programs, scaling, values
from parallel_device.cli.failures import Status, UsageError
from parallel_device.rules.topology import Devices, axes_of
from parallel_device.runtime.tracing import files
from parallel_device.simulation import Cluster, Simulator
from parallel_device.simulation.alike import MAX_ALIKE, topology_of
from parallel_device.simulation.cluster.cluster import preset_file, preset_names
from parallel_device.simulation.faults import Faults
from parallel_device.stress.supervisor import Supervisor, send

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `simulate`."""
    add = parser.add_argument
    add(
        "--devices",
        type=partial(values.several_devices, check=partial(axes_of, most=MAX_ALIKE)),
        action="extend",
        required=True,
        help=f"{values.DEVICE_FORMS}. To compare runs, repeat it or give counts such as 1,2,4,8",
    )
    add(
        "--alike",
        type=values.axes,
        action="extend",
        default=[],
        metavar="AXES",
        help="mesh axes along which one device runs for all, such as dp,tp",
    )
    add(
        "--cluster",
        metavar="FILE",
        help=f"the links and the devices' speed: a TOML file, or {' or '.join(preset_names())}",
    )
    add(
        "--weak",
        action="store_true",
        help="compare runs as having the same work for each device, and not in all",
    )
    add(
        "--compute",
        choices=("declared", "measured"),
        help="charge phantoms and pdev.work (the default), or CPU time too (the default with "
        "--mpi4py)",
    )
    add("--seed", type=values.seed, default=0, metavar="N", help="fix pdev.rng() (default: 0)")
    add(
        "--schedule-seed",
        type=values.seed,
        default=0,
        metavar="N",
        help="fix the order of devices that could run at the same time (default: 0)",
    )
    add(
        "--fault",
        type=fault_flags.fault,
        action="append",
        default=[],
        dest="faults",
        metavar="KIND:KEY=VALUE,...",
        help=f"inject a fault; may be repeated. For example {fault_flags.EXAMPLES}",
    )
    add(
        "--trace",
        metavar="FILE",
        help="record the last run: a page if FILE ends in .html, and else Chrome trace JSON",
    )
    values.add_json(parser)


def perform(options: argparse.Namespace) -> None:
    """Simulate the program for each value of `--devices`, and report."""
    options.compute = options.compute or ("measured" if options.mpi4py else "declared")
    if options.mpi4py and options.alike:
        raise UsageError("argument --alike: every rank of an mpi4py program runs. Leave it out.")
    for devices in options.devices:
        with _blaming("--alike" if options.alike else "--devices"):
            topology = topology_of(devices, _alike(options, devices))
        with _blaming("--fault"):
            Faults(options.faults, topology)
    with _blaming("--cluster"):
        cluster = None if options.cluster is None else _cluster(options.cluster)
    with _blaming("--trace"):
        trace = None if options.trace is None else files.writable(options.trace)

    with outputs.json_output() if options.json else contextlib.nullcontext() as json_output:
        # This process is fresh too, until it has loaded the program. So it takes the last run.
        simulate = partial(_simulate, options, cluster)
        *earlier, last = options.devices
        runs = [_in_new_process(partial(simulate, devices)) for devices in earlier]
        runs.append(simulate(last, trace))

        rows, notes = scaling.compare(runs, options.weak), list(_notes(options, runs))
        if earlier and trace and files.is_page(trace):
            scaling.add_chart(trace, rows, options.weak)
        if json_output:
            print(json.dumps(_document(rows, notes, options.weak)), file=json_output)
        else:
            if earlier:
                print(
                    "== Scaling ==", scaling.table(rows), scaling.assumption(options.weak), sep="\n"
                )
            if notes:
                print("", *notes, sep="\n")
    if any(run.error for run in runs):
        raise SystemExit(Status.FAILED)


def _alike(options: argparse.Namespace, devices: Devices) -> list[str]:
    """The axes of `--alike` for one run. Plans that are compared need not all have every one."""
    elsewhere = {axis for each in options.devices for axis in axes_of(each, MAX_ALIKE)}
    elsewhere -= axes_of(devices, MAX_ALIKE).keys()
    return [axis for axis in options.alike if axis not in elsewhere]


def _cluster(name: str) -> Cluster:
    """A file goes before a preset of the same name."""
    if not os.path.isfile(name) and preset_file(name):
        return Cluster.preset(name)
    try:
        return Cluster.load(name)
    except FileNotFoundError as error:
        raise InvalidArgumentError(
            f"cannot read {name!r}: {error.strerror}. "
            f"Give a cluster file, or a preset: {' or '.join(preset_names())}."
        ) from None


def _simulate(
    options: argparse.Namespace,
    cluster: Cluster | None,
    devices: Devices,
    trace: Path | None = None,
) -> scaling.Run:
    """One run, with its failure and its report shown."""
    label = values.show_devices(devices)
    is_sweep = len(options.devices) > 1
    if is_sweep and not options.json:
        print(f"== --devices {label} ==", flush=True)
    if options.verbose:  # again, since this may be a new process
        logger.enable("parallel_device")
        logger.enable("device_thread")
    program = programs.load(options)
    device = Simulator(
        devices,
        alike=_alike(options, devices),
        cluster=cluster,
        seed=options.seed,
        schedule_seed=options.schedule_seed,
        faults=options.faults,
        compute=options.compute,
    )
    failure, fits = None, True
    try:
        with contextlib.ExitStack() as tracing, device:  # the device closes first, as in `run`
            if trace:
                tracing.enter_context(device.trace(trace))
            with outputs.ending_at_a_closed_pipe(), failures.telling_of_exits():
                program(device)
    except SystemExit as exit:
        if exit.code not in (None, 0):
            raise
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        failures.show(error, internals=options.verbose)
        failure, fits = brief(error), not isinstance(error, ResourceExhaustedError)
    report = device.report()
    if not options.json:
        heading = "Until the failure: " if failure else ""
        print(f"\n{heading}{report}", end="\n\n" if is_sweep else "\n", flush=True)
    return scaling.Run(label, failure, fits, json.loads(report.to_json()))


def _in_new_process(simulate: Callable[[], scaling.Run]) -> scaling.Run:
    """Run where no earlier run has left any state. Wrong usage, exits and Ctrl-C come back."""
    failures.flush_output()
    with Supervisor[scaling.Run]() as supervisor:
        child = supervisor.start(partial(_send_run, simulate))
        while supervisor.receive():
            pass
        child.process.join()  # the program's threads and exit handlers may still print
    if child.error is not None:
        raise child.error
    if child.value is None:
        print(f"parallel-device: {child.describe_exit()}", file=sys.stderr)
        raise SystemExit(max(child.process.exitcode or 0, Status.FAILED))
    return child.value


def _send_run(simulate: Callable[[], scaling.Run], parent: Connection) -> None:
    result: scaling.Run | BaseException
    try:
        with outputs.ending_at_a_closed_pipe():
            result = simulate()
    except (UsageError, SystemExit, KeyboardInterrupt) as error:
        result = error
    except BaseException as error:  # shown here, since neither it nor its frames may pickle
        failures.show(error)
        result = SystemExit(Status.FAILED)
    send(parent, result, is_last=True)


def _notes(options: argparse.Namespace, runs: Sequence[scaling.Run]) -> Iterator[str]:
    """What the times leave out, which a user could take for good news."""
    if options.cluster is None:
        yield "No cluster, so transfers and work(flops=...) take no time. Give --cluster FILE."
    computed = any(device["compute"] for run in runs for device in run.report["devices"])
    may_be_an_oversight = options.compute == "declared" and not options.mpi4py and not computed
    if may_be_an_oversight and not all(run.error for run in runs):
        yield "No compute time was declared. Call pdev.work(...), or give --compute measured."


def _document(rows: Sequence[scaling.Row], notes: list[str], weak: bool) -> dict[str, Any]:
    runs = [
        {"speedup": speedup, "efficiency": efficiency, "shares": shares, **run._asdict()}
        for run, speedup, efficiency, shares in rows
    ]
    kind = "weak" if weak else "strong"
    return {"format_version": FORMAT_VERSION, "notes": notes, "scaling": kind, "runs": runs}


@contextlib.contextmanager
def _blaming(option: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise UsageError(f"argument {option}: {error}") from None
    except OSError as error:
        raise UsageError(
            f"argument {option}: cannot read {error.filename!r}: {error.strerror}"
        ) from None
