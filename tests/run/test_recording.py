"""`run`'s recording when the collector fails, and when it is told to end."""

import os
import signal

import pytest

from raykeeper.raycompat.logs.layout import COMMAND_OUT
from raykeeper.run import recording
from tests.run.runs import Runs, read_line
from tests.testbed.waiting import wait_until

_RUN_WITH = """
import sys
from raykeeper.cli.main import main
{}
sys.argv[0] = "raykeeper"
main()
"""
_ONE_FAILURE = """
from raykeeper.collect.logs.segment_planner import SegmentPlanner
fill = SegmentPlanner.fill
def fail(*arguments, **options):
    SegmentPlanner.fill = fill
    raise ZeroDivisionError
SegmentPlanner.fill = fail
"""
_ENDLESS_DRAIN = """
import threading
from raykeeper.collect.drain import FinalDrain
from raykeeper.run import recording
recording._QUIET_SECONDS = recording._SECONDS_AFTER_SIGTERM = 0.1
recording._LEAST_DRAIN_SECONDS = recording._GIVING_UP_SECONDS = 0.1
FinalDrain.seal = lambda *_: threading.Event().wait()
"""


def test_one_failure_of_the_collector_does_not_end_the_recording(quick: Runs) -> None:
    words = ["run", "--", "sh", "-c", "echo said; read line; exit 4"]
    front = quick.spawn([*quick.python(_RUN_WITH.format(_ONE_FAILURE)), *words])

    wait_until(lambda: quick.archived(COMMAND_OUT, check=False) == b"said\n", 20)

    assert b"ZeroDivisionError" in front.communicate(b"\n")[1]
    assert quick.leftovers() == []
    listed = quick.raykeeper("ls", "--json")
    assert b'"command": "sh"' in listed
    assert b'"exit_status": "4"' in listed


def test_sigterm_ends_the_wait_for_the_archive_and_the_logs_stay(quick: Runs) -> None:
    front = quick.spawn([*quick.python(_RUN_WITH.format(_ENDLESS_DRAIN)), "run", "--", "echo", "precious"])
    assert front.stderr is not None
    while b"Still saving" not in (line := front.stderr.readline()):
        assert line

    front.send_signal(signal.SIGTERM)

    assert front.wait(20) == 0
    (kept,) = quick.temp_parent.glob(f"*/ray/session_*/logs/{COMMAND_OUT}")
    assert kept.read_bytes() == b"precious\n"
    assert f"{kept.parents[3]} stays" in front.stderr.read().decode()


@pytest.mark.parametrize(
    ("signum", "status", "to_front"),
    [(signal.SIGTERM, 0, True), (signal.SIGHUP, 3, True), (signal.SIGTERM, 15, False)],
    ids=["handled", "hang-up", "to the command alone, with Ray's handler"],
)
def test_the_one_signal_that_ends_the_command_limits_the_wait(
    quick: Runs, signum: int, status: int, to_front: bool
) -> None:
    job = ["sh", "-c", f"trap 'exit {status}' TERM HUP; echo $$; read line"]
    front = quick.spawn([*quick.python(_RUN_WITH.format(_ENDLESS_DRAIN)), "run", "--", *job])
    command = int(read_line(front))

    os.kill(front.pid if to_front else command, signum)

    assert front.wait(20) == status
    assert b"raykeeper import" in front.communicate()[1]


@pytest.mark.parametrize(("began", "deadline"), [(-60, 22), (4, 22), (20, 25), (600, 622)])
def test_the_limit_counts_from_the_signal_and_leaves_time_to_drain(began: int, deadline: int) -> None:
    assert recording.drain_deadline(0, began) == deadline
