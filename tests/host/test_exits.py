"""The statuses of real processes that are reaped at once, read without a pidfd."""

import mmap
import os
import shlex
import signal
import subprocess
import sys
import threading
import time

import pytest

from raykeeper.host import exits
from raykeeper.host.processes import is_running, observe, send
from tests.testbed.old_kernel import OLD_KERNEL
from tests.testbed.reaping_parent import REAPING_PARENT, is_awaiting_an_exit
from tests.testbed.waiting import wait_until


class Child:
    def __init__(self, parent):
        self.parent = parent
        self.process = observe(int(parent.stdout.readline()))

    def watch(self):
        before = set(threading.enumerate())
        watch = exits.watch_exit(self.process)
        (self.thread,) = set(threading.enumerate()) - before
        return watch

    def run(self, code):
        wait_until(lambda: is_awaiting_an_exit(self.thread), what="the watch to sleep")
        self.parent.stdin.write(code.encode() + b"\n")


@pytest.fixture
def child():
    with subprocess.Popen(REAPING_PARENT, stdin=-1, stdout=-1, bufsize=0, start_new_session=True) as parent:
        try:
            yield Child(parent)
        finally:
            os.killpg(parent.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("os._exit(3)", 3),
        ("os._exit(0)", 0),
        ("libc.exit(4)", 4),
        ("in_a_thread(libc._exit, 5)", 5),
        ("in_a_thread(libc._exit, 0)", 0),
        ("os.abort()", -signal.SIGABRT),
        ("in_a_thread(ctypes.string_at, 0)", -signal.SIGSEGV),
        ("os.system(f'kill -9 {os.getpid()}')", -signal.SIGKILL),
    ],
)
def test_a_watch_reads_the_status_of_a_process_that_leaves_no_zombie(child, code, status):
    watch, began = child.watch(), time.time()
    child.run(code)
    child.thread.join(60)

    assert watch.death.status == status
    assert began < watch.death.time < time.time()


def test_an_exec_is_no_death(child):
    watch = child.watch()
    child.run(f"os.execv(sys.executable, {[*REAPING_PARENT, 'child']})")
    assert int(child.parent.stdout.readline()) == child.process.pid
    assert watch.death is None

    child.run("os._exit(3)")
    child.thread.join(60)
    assert watch.death.status == 3


def test_a_watch_outlasts_many_execs_in_a_row(child):
    """Ray's workers exec twice as they start, and a kernel may refuse a wait that begins during one."""
    again = f'[ $1 = 0 ] && exec {shlex.join([*REAPING_PARENT, "child"])}; exec sh -c "$0" "$0" $(($1 - 1))'
    watch = child.watch()
    child.run(f"os.execvp('sh', {['sh', '-c', again, again, '500']})")
    assert int(child.parent.stdout.readline()) == child.process.pid
    assert child.thread.is_alive()

    child.run("os._exit(3)")
    child.thread.join(60)
    assert watch.death.status == 3


def test_a_main_thread_that_ends_alone_is_no_death(child):
    watch = child.watch()
    child.run("in_a_thread(libc.pause); libc.pthread_exit(0)")
    child.thread.join(60)

    assert (child.thread.is_alive(), watch.death, is_running(child.process)) == (False, None, True)


def test_a_watch_goes_on_after_its_longest_wait(child, monkeypatch):
    deadlines, wait = [], exits._wait_and_read

    def first_runs_out(pid, stat, deadline):
        deadlines.append(deadline)
        monkeypatch.undo()
        return wait(pid, stat, deadline)

    monkeypatch.setattr(exits, "_LONGEST_WAIT", 0)
    monkeypatch.setattr(exits, "_wait_and_read", first_runs_out)
    watch = child.watch()
    wait_until(lambda: deadlines, what="the first wait")
    child.run("os._exit(3)")
    child.thread.join(60)

    assert watch.death.status == 3


def test_a_process_has_one_watch_however_often_it_is_asked_for(child):
    assert child.watch() is exits.watch_exit(child.process)


def test_a_process_that_has_gone_gets_no_status(child):
    send(child.process, signal.SIGKILL)
    wait_until(lambda: observe(child.process.pid) is None, what="the child to go")
    watch = exits.watch_exit(child.process)
    for thread in threading.enumerate():
        if thread.name == f"exit-watch-{child.process.pid}":
            thread.join(60)

    assert (watch.death, exits.exit_status(child.process, None)) == (None, None)


@pytest.mark.parametrize("can_chain", {False, exits._CAN_CHAIN})
def test_native_calls_are_made_in_turn(can_chain, monkeypatch):
    monkeypatch.setattr(exits, "_CAN_CHAIN", can_chain)
    with mmap.mmap(-1, 4) as memory:
        start = exits.address_of(memory)
        exits.call_in_turn(("memset", (start, ord("a"), 4)), ("memset", (start, ord("b"), 2)))

        assert memory[:] == b"bbaa"


def test_a_pidfd_needs_the_kernel_and_not_pythons_function():
    code = (
        "import os; vars(os).pop('pidfd_open', None)\n"
        "from raykeeper.host import exits, processes\n"
        "print(exits.open_pidfd(processes.observe(os.getpid())) is not None)"
    )
    said = [subprocess.check_output([*kernel, sys.executable, "-c", code]) for kernel in ((), OLD_KERNEL)]

    assert said == [b"True\n", b"False\n"]
