"""Replay tokens."""

import base64
import zlib
from typing import get_args

import parallel_device as pdev
from parallel_device.stress import tokens
from parallel_device.stress.controller import Shape
from parallel_device.stress.replaying import reproduce
from parallel_device.stress.strategies import STRATEGIES
from parallel_device.stress.trial import Asked, Injection, Kind, Moment, Seeded, Trial
from tests.fuzz.mutator import REFUSED, cases, mutate_text, outcome

NUMBERS = [0, 0, 1, 2, 3, 5, 31, 128, 0xD800, 0x110000, 2**32, 2**63, 2**64, 10**400]


def some_token(rng):
    """A token, and the numbers that its version stores for it. Only version 2 is ever late."""
    lines, buffered, mesh, seeded, injected, late = flags = [rng.random() < 0.5 for _ in range(6)]
    kind = rng.choice(get_args(Kind)[: None if late else 8])
    program, points, checksum, seed = (rng.getrandbits(rng.choice([3, 32])) for _ in range(4))
    numbers = [sum(2**bit for bit in range(6) if flags[bit]), get_args(Kind).index(kind)]
    numbers += program, points, checksum, seed
    devices = (("d", 1), ("é", 2)) if mesh else 2
    numbers += (2, 1, 1, ord("d"), 2, 1, ord("é")) if mesh else (2,)
    faults = tuple(Injection(*rng.choices([0, 1], k=3)) for _ in range(injected * (1 + late)))
    answers = tuple((Asked(0, rank, 0), rng.randint(-1, 1)) for rank in range(2 * late))
    if late:
        numbers += 0, len(faults), len(answers)
    numbers += [n for step, rank, call in faults for n in (step, rank + late, call)]
    numbers += [n for asked, answer in answers for n in (*asked, answer + 1)]
    limits = (rng.randint(999, 9999), rng.randint(9999, 99999)) if kind == "hang" else (0, 0)
    numbers += limits if kind == "hang" else ()
    if seeded:
        schedule = Seeded(rng.randrange(len(STRATEGIES)), rng.getrandbits(64), rng.randint(1, 99))
        numbers += schedule
    else:
        moments = [Moment(rng.randint(-1, 1), at, 0) for at in range(rng.randrange(4))]
        schedule = tuple((moment, rng.randrange(2)) for moment in moments)
        numbers += [n for (rank, *rest), chosen in schedule for n in (rank + 1, *rest, chosen)]
    trial = Trial(devices, seed, lines, buffered, schedule, faults, late, answers)
    return tokens.Token(trial, kind, Shape(points, checksum), program, limits), numbers


def pack(numbers):
    data = b""
    for number in numbers:
        *low, high = (number >> at & 127 for at in range(0, number.bit_length() or 1, 7))
        data += bytes([*(128 + digit for digit in low), high])
    return seal(data)


def seal(data):
    text = base64.b32encode(data + zlib.crc32(data).to_bytes(4)).decode()
    return f"pd{2 if data and data[0] & 32 else 1}-" + text.rstrip("=").lower()


def forged(rng):
    numbers = some_token(rng)[1]
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(numbers))
        numbers[at : at + rng.choice([0, 1, 1, 1])] = rng.choices(NUMBERS, k=rng.choice([0, 1, 1]))
    return pack(numbers)


def test_a_token_is_written_and_read_as_its_version_says():
    for rng in cases(300):
        token, numbers = some_token(rng)
        assert tokens.encode(token) == pack(numbers)
        assert tokens.decode(pack(numbers)) == token


def test_a_damaged_token_is_never_another_token():
    for rng in cases(1000):
        token, numbers = some_token(rng)
        text = mutate_text(rng, pack(numbers), "abcxyz234567")
        assert outcome(tokens.decode, text, pdev.InvalidArgumentError) in (REFUSED, token)


def test_any_content_with_a_right_checksum_is_refused_or_read_exactly():
    for rng in cases(1000):
        noise = bytes(rng.choice([0, 1, 2, rng.randrange(256)]) for _ in range(rng.randrange(24)))
        text = rng.choice([seal(noise), forged(rng)])
        if (token := outcome(tokens.decode, text, pdev.InvalidArgumentError)) is not REFUSED:
            assert tokens.encode(token) == text


def test_no_token_makes_a_sound_program_fail():
    def sound(device):
        device.collect(pdev.barrier)

    for rng in cases(250):
        text = forged(rng)
        token = outcome(tokens.decode, text, pdev.InvalidArgumentError)
        if token is not REFUSED and token.trial.count < 9:
            failure = outcome(lambda t: reproduce(sound, t), text, pdev.FailedPreconditionError)
            # With a low enough limit, any program counts as hung.
            assert failure in (REFUSED, None) or failure.kind == token.kind == "hang", token
