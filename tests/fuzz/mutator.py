"""Seeded damage to text and to JSON, and what every parser owes to damaged input.

`FUZZ_SCALE=100 pytest tests/fuzz --timeout 0` runs a hundred times as many cases.
"""

import json
import math
import os
import random
import re

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
MAX_MESSAGE = 400
REFUSED = object()

PIECES = [
    *"0159.,:;=_-+eE/\\#'\"[]{}() \t\n\r\0\x1b\x1c\x85\xa0\u2028\u200b\ufeff\ud800\udcff",
    *"\u0663\uff15\U0001d7d7²½\u2212",  # digits and a sign that are not ASCII
    *"\u0130\u0131\u017f\u212aßµ",  # letters that change oddly with their case
    *("nan", "inf", "true", "-1", "1e308", "1e999", "1e-999", str(2**63), "9" * 400, "9" * 5000),
    *("-" + "9" * 4000, "0x" + "f" * 5000, "x" * 3000, "[" * 2000, "a." * 200),
]
VALUES = [
    *(None, True, False, 0, 1, 2, -1, 2**31, 2**40, 2**62, 2**64, 10**4000, -(10**4000)),
    *(0.0, 1.0, math.nan, math.inf, "", "1", "ab", "\0", "\ud800", "x" * 3000),
    *(
        [],
        {},
        [[]],
        [0],
        [0, 2**59],
        [1] * 65,
        [["x" * 80] * 8] * 8,
        json.loads("[" * 99 + "]" * 99),
    ),
]


def cases(count):
    """A generator of random numbers for each case. A failure prints its input."""
    return map(random.Random, range(count * SCALE))


def outcome(parse, given, refusal, besides=""):
    """What `parse` makes of `given`, or `REFUSED` if it raises a readable `refusal`.

    `besides` is a file's name, which does not count towards the length of the message.
    """
    try:
        try:
            return parse(given)
        except refusal as error:
            message = str(error).replace(str(besides), "")
        assert 0 < len(message) <= MAX_MESSAGE and message.isprintable(), ascii(message[:600])
    except Exception as error:
        error.add_note("The input: " + re.sub(r"(..?)\1{40,}", r"\1\1\1...", ascii(given)))
        raise
    return REFUSED


def mutate_text(rng, text, pieces=()):
    """`text` after a few edits. `pieces` are words of its format."""
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(len(text) + 1)
        start, stop = at, at + rng.choice([0, 0, 1, 1, 4])
        new = rng.choice(pieces if pieces and rng.random() < 0.4 else PIECES)
        match rng.randrange(8):
            case 0:
                stop, new = len(text), ""
            case 1:
                stop, new = at + rng.randint(1, 4), ""
            case 2:
                text *= 2
                continue
            case 3 | 4 | 5 if words := list(re.finditer(r"\w+", text)):
                start, stop = rng.choice(words).span()
        text = text[:start] + new + text[stop:]
    return text


def mutate_json(rng, document, values=()):
    """A copy of `document` with a part changed, dropped or repeated. `values` suit its format."""
    root = [_copy(document)]
    places = list(_places(root))
    parent, key = rng.choice(places[1:] or places)
    match rng.randrange(8):
        case 0 if parent is not root:
            del parent[key]
        case 1 if isinstance(parent, list):
            parent.insert(key, parent[key])
        case 1:
            parent[mutate_text(rng, key)] = parent.pop(key)
        case 2:
            other, its_key = rng.choice(places)
            parent[key] = _copy(other[its_key])
        case 3 | 4 if isinstance(parent[key], str):
            parent[key] = mutate_text(rng, parent[key])
        case 5 | 6 if values:
            parent[key] = _copy(rng.choice(values))
        case _:
            parent[key] = _copy(rng.choice(VALUES))
    return root[0]


def _copy(document):
    return json.loads(json.dumps(document))


def _places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])
