"""Pickles are read as data only."""

import contextlib
import itertools
import os
import pickle
import random

import pytest

from raykeeper.errors import DamageError
from raykeeper.raycompat import plain_pickle
from raykeeper.raycompat.flight_recorder import read_trace
from raykeeper.raycompat.plain_pickle import load_plain
from tests.doubles.flight_dumps import gloo_pickle, nccl_entry, nccl_pickle

NUMBERS = [0, 255, 65535, -1, 2**31, -(2**70), 10**300, 0.5]
PLAIN = [None, True, False, *NUMBERS, "", "é" * 300, [], [[1]], {}, {"a": {"b": 1, "c": 2}}]
PLAIN += [tuple(NUMBERS[:length]) for length in range(5)] + [list(map(str, range(300))) * 2]
REAL = gloo_pickle("other", 1)


@pytest.mark.parametrize("protocol", range(2, 6))
def test_plain_data_comes_back_equal(protocol):
    assert load_plain(pickle.dumps(PLAIN, protocol)) == PLAIN


def test_pytorchs_own_pickle_is_read_as_python_reads_it():
    assert load_plain(REAL) == pickle.loads(REAL)


@pytest.mark.parametrize("protocol", range(6))
def test_nothing_is_called(protocol, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(DamageError, match="more than plain data"):
        load_plain(pickle.dumps({"entries": [Hostile()]}, protocol))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\x80\x02Nr\xff\xff\xff\x7f.", id="a huge memo"),
        pytest.param(b"\x80\x02X\xff\xff\xff\xff.", id="a huge string"),
        pytest.param(b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", id="a deep key"),
    ],
)
def test_what_would_overwhelm_pythons_unpickler_is_refused(data):
    with pytest.raises(DamageError):
        load_plain(data)


def test_the_work_is_bounded(monkeypatch):
    monkeypatch.setattr(plain_pickle, "MOST_INSTRUCTIONS", 100)
    with pytest.raises(DamageError, match="too much"):
        load_plain(b"}" * 100 + b".")


def test_a_pickle_cut_anywhere_is_refused():
    for length in range(len(REAL)):
        with pytest.raises(DamageError):
            load_plain(REAL[:length])


def test_shared_and_circular_parts_are_not_expanded():
    ring = []
    ring += [ring] * 50_000
    entry = nccl_entry(1, is_open=True, frames=ring, input_sizes=[ring], timeout_ms=ring)
    assert list(read_trace(nccl_pickle(*[entry] * 50_000)).calls["0"]) == [1]


def test_a_changed_dump_is_read_or_refused():
    generator = random.Random(0)
    for at in range(len(REAL)):
        with contextlib.suppress(DamageError):
            read_trace(REAL[:at] + generator.randbytes(1) + REAL[at + 1 :])


def test_an_entry_with_any_value_is_read_or_refused():
    for key, value in itertools.product(nccl_entry(1), PLAIN):
        with contextlib.suppress(DamageError):
            read_trace(nccl_pickle({**nccl_entry(1), key: value}))
