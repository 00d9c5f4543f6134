"""Seeded ways to spoil bytes, text and records. FUZZ_ROUNDS multiplies the rounds; FUZZ_SEED picks others."""

import copy
import os
import random
import re

# Sets the title, writes the clipboard, clears the screen, and does the same with an 8-bit introducer.
ESCAPES = "\x1b]0;owned\x07\x1b]52;c;b3duZWQ=\x07\x1b[2J\x9b2J\x1bP+q\x1b\\\x08"
TEXTS = [
    *("", " ", ".", "..", "../../out", "/", "/etc/x", "a/b", "\0", "\n", "%", "%00", "%2e%2e/x", "%FF"),
    *("-1", "0", "9" * 20, "9" * 5000, "1e999", "nan", "inf", "²", "٣", "é ü", "[", "*", "{}", "[::1]:1"),
    *("1.2.3.4:²", "slurm:", "x" * 300, ESCAPES),
]
INTEGERS = [-1, 0, 1, 2**31, 2**53, 2**63 - 1, 2**64, -(2**63), 10**30, 10**400]
FLOATS = [-1.0, 0.0, 1e-300, 3e11, -3e11, 1e18, 1e308, -1e308]
_MISFITS = [None, True, [], {}, [None], [[]], {"": None}, "x", 7, 0.5]


def rounds(count):
    """A generator of random numbers for each round, so that a round can be run again alone."""
    first = int(os.environ.get("FUZZ_SEED", "0"))
    for seed in range(first, first + count * int(os.environ.get("FUZZ_ROUNDS", "1"))):
        yield seed, random.Random(seed)


def spoil_bytes(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at, length = chance.randrange(len(data) + 1), chance.choice([1, 2, 4, 8, 64])
        data[at : at + length] = chance.choice(
            [
                chance.randbytes(length),
                b"\xff" * length,
                b"\0" * length,
                b"",
                data[at : at + length] * 3,
                chance.choice(TEXTS).encode(),
            ]
        )
    return bytes(data[: chance.randrange(len(data) + 1)] if chance.random() < 0.1 else data)


def spoil_text(chance, text):
    at = chance.randrange(len(text) + 1)
    return text[:at] + chance.choice(TEXTS) + text[at + chance.choice([0, 1, len(text)]) :]


def spoil_numbers(chance, data):
    absurd = [b"0", b"99", b"9" * 19, b"9" * 400, b"9" * 5000, "²".encode(), b"1.2.3"]
    return re.sub(rb"\b\d+", lambda found: chance.choice(absurd) if chance.random() < 0.1 else found[0], data)


def spoil_record(chance, record, times=1):
    """Most changes keep the type, and so get past a schema."""
    holder = [copy.deepcopy(record)]
    for _ in range(times):
        parent, key = chance.choice(list(_slots(holder)))
        value = parent[key]
        if isinstance(parent, dict) and chance.random() < 0.1:
            del parent[key]
        elif chance.random() < 0.2 or not isinstance(value, str | int | float):
            parent[key] = copy.deepcopy(chance.choice(_MISFITS))
        elif isinstance(value, bool):
            parent[key] = not value
        else:
            parent[key] = chance.choice({str: [*TEXTS, "\ud800"], int: INTEGERS, float: FLOATS}[type(value)])
    return holder[0]


def _slots(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list):
            yield from _slots(child)
