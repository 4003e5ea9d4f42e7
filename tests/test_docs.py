"""The README and the pages under docs/ tell the truth.

- A page's `python` blocks run in order, in one namespace, each as the file `example.py`.
- The `text` block right after one is all that it prints, then its error without the traceback.
  With no such block it must print nothing and raise nothing.
- A `python` block that begins `# name.py` is also saved under that name.
  If it imports mpi4py, it is only saved.
- One that begins `# needs: torch` is left to tests/libraries/, so no other may depend on it.
- In `console` blocks, each `$ parallel-device ...` runs, and must print what follows it.
- In shown output, `...` stands for anything.
"""

import contextlib
import doctest
import inspect
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

import device_thread
import parallel_device as pdev
from parallel_device import autodiff, compat, mpi, simulation, stress

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\s*^```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)
NEEDS = "# needs: "

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_python(source, namespace):
    if name := re.match(r"# (\w+\.py)\n", source):
        Path(name[1]).write_text(source)
        if "from mpi4py" in source:
            return ""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            exec(compile(source, "example.py", "exec"), namespace)
        except Exception as error:
            print(*traceback.format_exception_only(error), sep="", end="")
    return output.getvalue()


def run_command(arguments):
    command = [sys.executable, "-m", "parallel_device", *shlex.split(arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=50)
    output = (done.stdout + done.stderr).replace(os.getcwd() + os.sep, "")
    return re.sub(r"(?m)^ *[~^]+\n", "", output)  # Python versions underline differently


def examples(text, has_libraries):
    """Run a page's examples, and yield each with its shown and its real output."""
    namespace = {"__name__": "example"}
    for language, body, shown in BLOCK.findall(text):
        assert language not in ("py", "python3", "pycon"), "write `python`, so that it is run"
        if language == "python" and (has_libraries or not body.startswith(NEEDS)):
            yield body, shown, run_python(body, namespace)
        elif language == "console":
            for arguments, shown in re.findall(
                r"(?m)^\$ parallel-device(.*)\n((?:(?!\$ ).*\n)*)", body
            ):
                yield arguments, shown, run_command(arguments)


def check(text, has_libraries=False):
    for source, shown, real in examples(text, has_libraries):
        if not doctest.OutputChecker().check_output(shown, real, doctest.ELLIPSIS):
            assert real == shown, source


@each_page
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "scripts" / "examples", "scripts/examples")
    check(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "planted",
    [
        "```python\nprint(1)\n```\n```text\n2\n```\n",
        "```python\n1 / 0\n```\n",
        "```python\nraise KeyError(1)\n```\n\n```text\nKeyError: 2\n```\n",
        "```console\n$ parallel-device run missing.py\nfine\n```\n",
    ],
)
def test_a_wrong_example_is_caught(planted):
    with pytest.raises(AssertionError):
        check(planted)


@each_page
def test_links_lead_to_files(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    links = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_api_page_names_every_export_and_its_members():
    named = set(re.findall(r"`(\w+)[`(]", (ROOT / "docs/api.md").read_text(encoding="utf-8")))
    public = set()
    for package in pdev, autodiff, compat, mpi, simulation, stress, device_thread:
        for name in package.__all__:
            public.add(name)
            if inspect.isclass(export := getattr(package, name)):
                public.update(member for member in vars(export) if not member.startswith("_"))
    assert public - named == set()
