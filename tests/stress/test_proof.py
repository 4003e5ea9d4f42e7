"""Every planted bug is found, and nothing correct is flagged."""

import runpy
import sys
from pathlib import Path

import pytest

from parallel_device.stress import explore, replay, tokens
from tests.stress.programs import CASES, DEEP

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "scripts" / "examples"
EXAMPLES = sorted(set(FOLDER.glob("*.py")) - {FOLDER / "train_torch.py"})  # see tests/libraries


def published(name, column):
    """A case's entry in the table of the docs."""
    page, family = (ROOT / "docs" / "proofs.md").read_text(encoding="utf-8"), CASES[name].family
    [row] = (line for line in page.splitlines() if line.startswith(f"| {family} |"))
    names = [other for other in CASES if CASES[other].family == family]
    return dict(zip(names, row.split("|")[column].split(","), strict=True))[name].strip()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_bug_is_found_and_its_token_replays(name):
    case = CASES[name]
    failures = explore(case.buggy, **{"runs": 70} | case.options).failures
    failure = {each.kind: each for each in failures}[case.kind]
    assert failure.confirmed
    with pytest.raises(type(failure.error)) as raised:
        replay(case.buggy, failure.token)
    assert f"Replayed as {case.kind}." in raised.value.__notes__[-1]
    trial = tokens.decode(failure.token).trial
    choices = len(trial.schedule) + len(trial.answers)
    assert choices >= 2 if case.family in (DEEP, "termination detection") else choices <= 1
    assert int(published(name, column=2)) == failure.run


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_correct_twin_passes(name):
    report = explore(CASES[name].twin, **CASES[name].options)
    assert report.failures == []
    assert report.runs >= CASES[name].options.get("runs", 200)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_twin_is_proved_as_published_and_the_same_search_finds_its_bug(name):
    case = CASES[name]
    assert published(name, column=4) == str(case.proof())
    if not case.shares_state:
        failures = explore(case.buggy, exhaustive=True, **case.options).failures
        assert case.kind in [each.kind for each in failures]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda p: p.stem)
@pytest.mark.slow
def test_an_example_passes(path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [path.name])
    main = runpy.run_path(str(path))["main"]
    main.__globals__["EPOCHS"] = 1  # for the one that trains
    devices = {"dp": 2, "pp": 2} if path.stem == "llm_training" else 3
    assert explore(main, devices=devices, runs=4).failures == []
