"""A token replays its failure anywhere, or says why it cannot."""

import base64
import contextlib
import json
import random
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import parallel_device as pdev
from parallel_device.stress import explore, replay, tokens
from parallel_device.stress.exploration import reproduce
from tests.stress.programs import CASES

# Users keep tokens in their own tests, so these may be added to, and never changed.
VERSION_1 = json.loads(Path(__file__).with_name("tokens_v1.json").read_text())
RACE, TOKEN = CASES["size_then_data"], VERSION_1["size_then_data"]


@pytest.mark.parametrize("name", VERSION_1)
def test_a_version_1_token_still_replays(name):
    case = CASES[name.partition(",")[0]]
    assert reproduce(case.buggy, VERSION_1[name]).kind == case.kind


def long_race(device):
    def step():
        if pdev.rank():
            return [pdev.send(pdev.rank(), 0) for _ in range(500)]
        order = [pdev.recv() for _ in range(1000)]
        assert sum(map(int.__ne__, order, order[1:])) < 100, "well mixed"
        return None

    device.collect(step)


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


def test_random_content_with_a_right_checksum_is_read_or_refused():
    rng, read = random.Random(0), 0
    for _ in range(5000):
        data = bytes(rng.choice([0, 1, 2, 3, rng.randrange(256)]) for _ in range(rng.randrange(24)))
        text = "pd1-" + base64.b32encode(data + zlib.crc32(data).to_bytes(4)).decode().rstrip("=")
        with contextlib.suppress(pdev.InvalidArgumentError):
            assert tokens.encode(tokens.decode(text)) == text.lower()
            read += 1
    assert read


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
