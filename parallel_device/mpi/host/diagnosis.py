"""Why a job did not start, and what would start it. It runs programs, so only a failure asks."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass

from parallel_device.mpi.host import addresses, command, nesting
from parallel_device.mpi.invitation import UNREACHABLE

_ASK_SECONDS = 10.0
_PRINT_VENDOR = (
    "import mpi4py; mpi4py.rc.initialize = False\n"
    "from mpi4py import MPI; print(MPI.get_vendor()[0])"
)
_OPEN_MPI, _MPICH = "Open MPI", "MPICH"  # the second stands for all that descend from it


@dataclass(frozen=True)
class Setback:
    """What ended the wait for the workers."""

    event: str  # in words
    size: int | None = None  # of the job, if a rank reported a wrong one
    timed_out: bool = False


@dataclass(frozen=True)
class Symptoms:
    """What the host saw of a failed start."""

    launcher: tuple[str, ...]  # its words, with `{n}` and `{hosts}` still in them
    count: int
    address: str | None
    setback: Setback
    complaint: str | None  # of a rank that could not join
    output: str


def explain(seen: Symptoms) -> str:
    """The cause and its remedy. The surest cause comes first."""
    if "cannot load MPI library" in seen.output:
        return (
            "mpi4py finds no MPI library. Run `pip install mpich`, or load your site's MPI, so "
            "that its libmpi is on LD_LIBRARY_PATH."
        )
    loaded, answer = _ask(sys.executable, "-c", _PRINT_VENDOR)
    mpi = (_OPEN_MPI if _OPEN_MPI in answer else _MPICH) if loaded else None
    return (
        _too_few_slots(seen)
        or (mpi and (_of_another_mpi(seen, mpi) or _srun_without_pmi(seen, mpi)))
        or _complaint(seen)
        or _wrong_size(seen, mpi)
        or nesting.problem()
        or _kept_waiting_by_slurm(seen)
        or _unexplained(seen, mpi)
    )


def _too_few_slots(seen: Symptoms) -> str | None:
    if "not enough slots" in seen.output:
        return (
            f"Open MPI has fewer than {seen.count} slots. Use fewer devices, or let them share "
            f"cores with {_amended(seen, '--oversubscribe')}."
        )
    if re.search("More processors requested|Requested (node|partition) config", seen.output):
        shared = f", or let them share CPUs with {_amended(seen, '--overcommit')}"
        return (
            f"Slurm cannot give this job {seen.count} tasks. Ask it for more, or use fewer "
            f"devices{shared if _name(seen) == 'srun' else ''}."
        )
    return None


def _of_another_mpi(seen: Symptoms, mpi: str) -> str | None:
    other = _mpi_of(command.find(seen.launcher[0]))
    if other in (None, mpi):
        return None
    return f"the launcher belongs to {other}, but mpi4py loads {mpi}. {_right_launcher(seen, mpi)}"


def _srun_without_pmi(seen: Symptoms, mpi: str) -> str | None:
    flag = "--mpi=pmix" if mpi == _OPEN_MPI else "--mpi=pmi2"
    if _name(seen) != "srun" or flag in seen.launcher:
        return None
    if seen.setback.size == 1 and _has(seen, "{n}"):
        what = "srun started separate jobs of one rank each"
    elif seen.setback.size is None and "PMI" in seen.output:
        what = "MPI could not start under srun"
    else:
        return None
    amended = _amended(seen, flag, instead_of=r"--mpi[ =]\S+")
    return f"{what}, because {mpi} needs {flag}. Pass {amended}."


def _complaint(seen: Symptoms) -> str | None:
    if seen.complaint is None or UNREACHABLE not in seen.complaint:
        return seen.complaint
    where = seen.address or "a socket that only this machine has"
    return f"{seen.complaint}, which listens on {where}. {addresses.advice()}"


def _wrong_size(seen: Symptoms, mpi: str | None) -> str | None:
    if seen.setback.size is None:
        return None
    if not _is_known(seen) or _has(seen, "{n}"):
        return f"{seen.setback.event}. {_what_a_launcher_does(seen, mpi)}"
    amended = _amended(seen, "-n {n}", instead_of=r"(-np?|--np|--ntasks)(\d+|[ =]\S+)")
    return f"{seen.setback.event}. Pass {{n}} to the launcher, as in {amended}."


def _kept_waiting_by_slurm(seen: Symptoms) -> str | None:
    if "queued and waiting" in seen.output:
        return (
            f"{seen.setback.event}, because the job was still in Slurm's queue. Run this "
            f"program under `salloc -n {seen.count}` or sbatch, or raise start_timeout."
        )
    if _name(seen) == "srun" and re.search("pending job step|step creation", seen.output):
        return (
            f"{seen.setback.event}, because another step holds the allocation's CPUs. Do not start "
            "this program with srun, and close other devices. Or share the CPUs with "
            f"{_amended(seen, '--overlap')}."
        )
    return None


def _unexplained(seen: Symptoms, mpi: str | None) -> str:
    if not seen.setback.timed_out:
        advice = (
            "Check that the command works by itself, and that every host has this Python, at "
            "this path, with parallel-device and mpi4py."
        )
    elif seen.address is None:
        advice = "Raise it if this machine is busy."
    else:
        login = "let you in without a password, and " if _has(seen, "{hosts}") else ""
        advice = f"Check that the hosts {login}can reach this machine at {seen.address}."
    doubt = "" if _is_known(seen) else f" {_what_a_launcher_does(seen, mpi)}"
    return f"{seen.setback.event}.{doubt} {advice}"


def _what_a_launcher_does(seen: Symptoms, mpi: str | None) -> str:
    doubt = "" if _is_known(seen) else f"{_name(seen)!r} may not be an MPI launcher. "
    rule = "A launcher must run the words that follow it as {n} ranks of one job."
    return doubt + rule + (f" {_right_launcher(seen, mpi)}" if mpi else "")


def _right_launcher(seen: Symptoms, mpi: str) -> str:
    if _mpi_of(command.find("mpiexec")) == mpi:
        return f"Leave out launcher, since the default, mpiexec, is {mpi}'s."
    # Where several MPIs share a folder, each has a name of its own as well.
    program = command.find("mpiexec.openmpi" if mpi == _OPEN_MPI else "mpiexec.hydra")
    if program is None:
        return f"Put {mpi}'s mpiexec first on the PATH, or give its path in launcher."
    words = [program, *command.default_words(_has(seen, "{hosts}"))[1:]]
    return f"Pass launcher={_text(words)!r}."


def _amended(seen: Symptoms, option: str, instead_of: str | None = None) -> str:
    """The user's launcher with one more option, as an argument to copy."""
    rest = "".join(f" {_text([word])}" for word in seen.launcher[1:])
    if instead_of is not None:
        rest = re.sub(f" {instead_of}", "", rest)
    return f"launcher={f'{_text(seen.launcher[:1])} {option}{rest}'!r}"


def _text(words: tuple[str, ...] | list[str]) -> str:
    return re.sub(r"'(\{n\}|\{hosts\})'", r"\1", shlex.join(words))


def _name(seen: Symptoms) -> str:
    return os.path.basename(seen.launcher[0])


def _has(seen: Symptoms, placeholder: str) -> bool:
    return any(placeholder in word for word in seen.launcher)


def _is_known(seen: Symptoms) -> bool:
    return _name(seen).startswith(("mpiexec", "mpirun", "srun"))


def _mpi_of(program: str | None) -> str | None:
    """Whose launcher it is. Other programs are not asked: they might take any word for a job."""
    if program is None or not os.path.basename(program).startswith(("mpiexec", "mpirun")):
        return None
    version = _ask(program, "--version")[1]
    if re.search("Open MPI|OpenRTE", version):
        return _OPEN_MPI
    return _MPICH if "HYDRA" in version else None


def _ask(*words: str) -> tuple[bool, str]:
    """Whether a command succeeds, and what it prints."""
    try:
        done = subprocess.run(
            words, input="", capture_output=True, errors="replace", timeout=_ASK_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return False, ""
    return done.returncode == 0, done.stdout
