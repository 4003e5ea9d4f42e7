"""A token replays its failure anywhere, or says why it cannot."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import parallel_device as pdev
from parallel_device.stress import explore, replay, tokens
from parallel_device.stress.replaying import reproduce
from parallel_device.stress.trial import Seeded
from tests.stress.programs import CASES

# Users keep tokens in their own tests, so these may be added to, and never changed.
VERSION_1 = json.loads(Path(__file__).with_name("tokens_v1.json").read_text())
VERSION_2 = json.loads(Path(__file__).with_name("tokens_v2.json").read_text())
RACE, TOKEN = CASES["size_then_data"], VERSION_1["size_then_data"]


@pytest.mark.parametrize(("name", "token"), [*VERSION_1.items(), *VERSION_2.items()])
def test_a_released_token_still_replays(name, token):
    case = CASES[name.partition(",")[0]]
    assert reproduce(case.buggy, token).kind == case.kind


def test_a_token_of_a_later_version_asks_for_an_upgrade():
    with pytest.raises(pdev.InvalidArgumentError, match=r"version 3.*Upgrade"):
        replay(RACE.buggy, TOKEN.replace("pd1", "pd3"))


def long_race(device):
    def step():
        if pdev.rank():
            return [pdev.send(pdev.rank(), 0) for _ in range(500)]
        order = [pdev.recv() for _ in range(1000)]
        assert sum(map(int.__ne__, order, order[1:])) < 100, "well mixed"
        return None

    device.collect(step)


@pytest.mark.slow
def test_a_very_long_run_has_a_short_token_that_works_in_a_new_process(monkeypatch):
    monkeypatch.setattr("parallel_device.stress.shrinking._MAX_TRIALS", 5)
    [failure] = explore(long_race, devices=3, runs=8).failures
    assert len(failure.token) < 60
    code = f"from tests.stress.test_tokens import *; replay(long_race, {failure.token!r})"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert "AssertionError: well mixed" in done.stderr


def test_damage_to_any_character_is_refused():
    for at, old in enumerate(TOKEN):
        others = {"", old * 2, *"abcdefghijklmnopqrstuvwxyz0123456789-=é"} - {old}
        for text in (TOKEN[:at], *(TOKEN[:at] + new + TOKEN[at + 1 :] for new in others)):
            with pytest.raises(pdev.InvalidArgumentError, match=r"token|damaged"):
                replay(RACE.buggy, text)


def test_a_token_that_no_search_makes_is_refused():
    token = tokens.decode(TOKEN)
    meshes = (), (("", 2),), (("a", 2), ("a", 2)), tuple((axis, 1) for axis in "abcdefghijklmnopq")
    for bad in (
        *(token._replace(trial=replace(token.trial, devices=mesh)) for mesh in meshes),
        token._replace(trial=replace(token.trial, schedule=Seeded(1, 0, 10**400))),
        token._replace(kind="hang", limits=(1, 10**400)),
    ):
        with pytest.raises(pdev.InvalidArgumentError, match="is damaged"):
            replay(RACE.buggy, tokens.encode(bad))


@pytest.mark.parametrize("text", [None, 7, "", b"pd1-", "pd1-" + "a" * 10**6], ids=range(5))
def test_what_is_no_token_is_refused(text):
    with pytest.raises(pdev.InvalidArgumentError, match="not a replay token"):
        replay(RACE.buggy, text)


def test_a_token_survives_a_wrapped_line():
    assert reproduce(RACE.buggy, f" {TOKEN[:20]}\n{TOKEN[20:]} ").kind == "error"


def test_a_mended_program_with_the_same_calls_passes():
    assert replay(CASES["mean_of_means"].twin, VERSION_1["mean_of_means"]) is None


@pytest.mark.parametrize("name", ["size_then_data", "failed_step_skipped", "lost_update"])
def test_a_program_that_changed_is_no_pass(name):
    def other(device):
        device.collect(pdev.barrier)

    with pytest.raises(pdev.FailedPreconditionError, match="another name"):
        replay(other, VERSION_1[name])
    other.__name__ = name
    with pytest.raises(pdev.FailedPreconditionError, match="other calls"):
        replay(other, VERSION_1[name])
