"""Print Markdown tables of what `mpiexec` and `--mpi4py` make of the same programs."""

import argparse
import contextlib
import importlib.metadata
import json
import runpy
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

from parallel_device.compat import mpi4py_program
from parallel_device.stress import explore

HERE = Path(__file__).parent
BUGS = HERE.parents[1] / "tests" / "compat" / "scripts" / "bugs.py"
MODULES = "cco_obj cco_buf cco_vec p2p_obj p2p_buf comm_topo request status group"
# These need a compiler, a GPU or a command line of their own.
LEFT_OUT = "wrap-", "libmpi-cffi", "cuda-aware-mpi", "test-run", "futures"
TRIES = 5


def mpiexec(ranks, script, *arguments):
    return ["mpiexec", "-n", str(ranks), sys.executable, script, *arguments]


def ours(ranks, script, *arguments):
    return ["parallel-device", "run", script, "--mpi4py", "--devices", str(ranks), "--", *arguments]


def launch(command, seconds, folder=None):
    """Its status, or `None` for a hang, and its output and its errors."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, text=True, errors="replace", **pipes) as process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            streams = process.communicate(timeout=seconds)
            return process.returncode, *streams
        process.terminate()
        return None, *process.communicate()


def download(folder):
    wanted = f"mpi4py=={importlib.metadata.version('mpi4py')}"
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary", "mpi4py"]
    subprocess.run([*pip, "--dest", folder, wanted], check=True)
    [archive] = folder.glob("*.tar.gz")
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def head(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def outcomes(launcher, source, module):
    """How many tests end in each way. One on which the two ranks differ has failed."""
    with tempfile.TemporaryDirectory() as folder:
        command = launcher(2, HERE / "outcomes.py", module, folder)
        subprocess.run(command, cwd=source / "test", check=True, timeout=600)
        first, second = (json.loads(Path(folder, f"{rank}.json").read_text()) for rank in (0, 1))
    return Counter(first[test] if first[test] == second[test] else "failed" for test in first)


def tests(source):
    head("Module", "Pass under mpiexec", "Pass", "NotImplementedError", "Fail")
    columns = []
    for module in (f"test_{name}" for name in MODULES.split()):
        real, own = (outcomes(launcher, source, module) for launcher in (mpiexec, ours))
        columns.append([real["passed"], own["passed"], own["not covered"], own["failed"]])
        row(module, *columns[-1])
    totals = list(map(sum, zip(*columns, strict=True)))
    row("All", *totals)
    return totals[-1]


def demos(source):
    head("Demo", "Here")
    counts = Counter()
    for path in sorted((source / "demo").rglob("*.py")):
        name = str(path.relative_to(source / "demo"))
        if name.startswith(LEFT_OUT):
            continue
        if launch(mpiexec(2, path.name), 60, path.parent)[0] != 0:
            outcome = "does not run under mpiexec -n 2 either"
        else:
            status, _, errors = launch(ours(2, path.name), 600, path.parent)
            outcome = "passes" if status == 0 else "fails"
            outcome = "NotImplementedError" if "NotImplementedError" in errors else outcome
        counts[outcome] += 1
        row(name, outcome)
    row("All", ", ".join(f"{outcome}: {count}" for outcome, count in counts.items()))
    return counts["fails"]


def under_mpiexec(ranks, name, right):
    status, output, _ = launch(mpiexec(ranks, BUGS, name), 3)
    if status != 0:
        return "hangs" if status is None else "fails"
    return "passes" if sorted(output.splitlines()) == right else "exits with other output"


def bugs(source):
    head("Family", "Bug", f"mpiexec, {TRIES} times", "stress", "First found in run")
    missed = 0
    for name, (family, kind, options, _) in runpy.run_path(str(BUGS))["CASES"].items():
        ranks = options["devices"]
        right = sorted(launch(mpiexec(ranks, BUGS, name, "twin"), 60)[1].splitlines())
        seen = Counter(under_mpiexec(ranks, name, right) for _ in range(TRIES))
        with contextlib.redirect_stdout(None):
            report = explore(mpi4py_program(BUGS, [name], compare_output=True), **options)
        run = {failure.kind: failure.run for failure in report.failures}.get(kind)
        missed += run is None
        row(family, name, ", ".join(f"{what} ({n})" for what, n in seen.items()), kind, run)
    return missed


PARTS = {part.__name__: part for part in (tests, demos, bugs)}
parser = argparse.ArgumentParser(prog="scripts/compare-mpi4py", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}")
chosen = parser.parse_args().parts or list(PARTS)
if unknown := set(chosen) - set(PARTS):
    parser.error(f"no part {', '.join(sorted(unknown))}; choose from {', '.join(PARTS)}")
with tempfile.TemporaryDirectory() as scratch:
    source = None if chosen == ["bugs"] else download(Path(scratch))
    sys.exit(any([PARTS[name](source) for name in chosen]))  # noqa: C419 (all parts must run)
