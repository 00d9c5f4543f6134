from __future__ import annotations

import dataclasses
import os
import signal
import subprocess
import sys

import psutil

from raykeeper.host.processes import Process, descendants_in, observe, parse_stat, send, terminate


def entry(pid: int, parent: int, started: int = 100) -> Process:
    return Process(pid, started, name="", parent=parent, group=0, session=0, exited=False)


def test_a_name_cannot_forge_the_fields_after_it() -> None:
    process = parse_stat(b"42 (a) Z 1 (b) S 7 8 9 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 555 0 0\n")
    assert dataclasses.astuple(process) == (42, 555, "a) Z 1 (b", 7, 8, 9, False, False)


def test_descendants_leave_out_strangers_spared_subtrees_and_children_of_a_reused_pid() -> None:
    table = [entry(10, 1), entry(11, 10), entry(12, 11), entry(13, 11, started=50), entry(20, 1)]
    table += [entry(14, 10), entry(15, 14)]
    assert [process.pid for process in descendants_in(table, 10, spare=[entry(14, 10)])] == [11, 12]


def test_a_signal_for_an_earlier_life_of_the_pid_is_not_sent() -> None:
    with subprocess.Popen(["sleep", "600"]) as child:
        process = observe(child.pid)
        assert process is not None
        os.kill(child.pid, signal.SIGSTOP)

        send(dataclasses.replace(process, started=process.started - 1), signal.SIGKILL)

        assert terminate([process], 60) == []
        assert child.wait() == -signal.SIGTERM


def test_daemons_that_left_their_parent_and_session_are_killed() -> None:
    owner = """
import subprocess
from raykeeper.host import processes
processes.adopt_orphans()
subprocess.run(["sh", "-c", "sleep 600 >/dev/null & echo $!"], start_new_session=True)
assert processes.kill_descendants() == []
"""
    daemon = int(subprocess.check_output([sys.executable, "-c", owner]))
    assert not psutil.pid_exists(daemon)
