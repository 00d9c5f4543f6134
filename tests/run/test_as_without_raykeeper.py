"""Streams, signals, the terminal and the exit status behave as they would without raykeeper."""

from __future__ import annotations

import fcntl
import os
import select
import shlex
import signal
import struct
import termios
from collections.abc import Iterator

import psutil
import pytest

from raykeeper.raycompat.logs.layout import COMMAND_ERR, COMMAND_OUT
from raykeeper.raycompat.process.environment import SHIM_DIR
from tests.run.runs import RAYKEEPER, Runs, read_line
from tests.testbed.waiting import wait_until

# A blocked signal is taken once each time that it is sent, and SIGUSR2 marks the end.
REPORTS_SIGNALS = """
    import os, signal, sys
    if "leave" in sys.argv:
        os.setpgid(0, 0)
    watched = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2]
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    print("ready")
    while (info := signal.sigwaitinfo(watched)).si_signo != signal.SIGUSR2:
        print(signal.Signals(info.si_signo).name, "relayed" if info.si_pid == os.getppid() else "direct")
"""


class Terminal:
    def __init__(self) -> None:
        self.master, self.slave = os.openpty()
        self._unread = b""

    def resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys: str) -> None:
        os.write(self.master, keys.encode())

    def expect(self, text: str) -> None:
        while text.encode() not in self._unread:
            assert select.select([self.master], [], [], 60)[0], f"no {text!r} in {self._unread!r}"
            self._unread += os.read(self.master, 4096)
        self._unread = self._unread.partition(text.encode())[2]


@pytest.fixture
def terminal() -> Iterator[Terminal]:
    terminal = Terminal()
    yield terminal
    os.close(terminal.master)
    os.close(terminal.slave)


def test_bytes_pass_unaltered_and_the_streams_stay_apart(quick: Runs) -> None:
    data = bytes(range(256)) * 8192
    extra, extra_end = os.pipe()
    script = f"cat; printf oops >&2; echo extra >/dev/fd/{extra_end}; exit 7"

    done = quick.run("--", "sh", "-c", script, stdin=data, pass_fds=[extra_end])

    os.close(extra_end)
    with open(extra) as pipe:
        assert pipe.read() == "extra\n"
    assert (done.returncode, done.stdout) == (7, data)
    assert done.stderr.startswith(b"oopsraykeeper: Read the logs with")
    assert (quick.archived(COMMAND_OUT), quick.archived(COMMAND_ERR)) == (data, b"oops")


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_death_by_a_signal_is_passed_on(quick: Runs, signum: int) -> None:
    assert quick.run("--", "sh", "-c", f"kill -{int(signum)} $$").returncode == -signum


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_ray_gets_the_shim_back_in_a_run_within_a_run(quick: Runs, shell: str) -> None:
    quick.write("bin/ray", '#!/bin/sh\necho "$PYTHONPATH" "$@"')
    script = "export PYTHONPATH=mine; ray 'a b'"

    done = quick.run("--", *RAYKEEPER, "run", "--", shell, "-c", script)

    assert done.stdout.decode().endswith(f"{SHIM_DIR}:mine a b\n")


def test_output_that_could_not_be_written_is_no_success(quick: Runs) -> None:
    with open("/dev/full", "wb") as full:
        done = quick.run("--", "echo", "result", stdout=full)

    assert (done.returncode, b"No space left" in done.stderr) == (1, True)
    assert quick.archived(COMMAND_OUT) == b"result\n"


def test_a_closed_pipe_ends_the_command(quick: Runs) -> None:
    front = quick.start("--", "yes")
    assert read_line(front) == b"y\n"
    assert front.stdout is not None

    front.stdout.close()

    assert front.wait() == -signal.SIGPIPE
    assert quick.leftovers() == []


def test_a_slow_reader_gets_everything_and_does_not_keep_ray_up(quick: Runs) -> None:
    # More than our pipe holds, but not more than it and the command's own.
    front = quick.start("--", "sh", "-c", "head -c 100000 /dev/zero; touch written")
    quick.wait_for_file("written")

    wait_until(lambda: not list(quick.temp_parent.iterdir()))

    assert quick.archived(COMMAND_OUT) == bytes(100000)
    assert front.communicate()[0] == bytes(100000)


def test_a_background_child_that_holds_the_pipes_is_ended(quick: Runs) -> None:
    done = quick.run("--", "sh", "-c", "trap '' TERM; setsid sleep 600 & echo started")

    assert (done.returncode, done.stdout) == (0, b"started\n")
    assert quick.leftovers() == []


@pytest.mark.parametrize("leaves_the_group", [False, True])
def test_each_signal_arrives_exactly_once(quick: Runs, leaves_the_group: bool) -> None:
    front = quick.start("--", *quick.python(REPORTS_SIGNALS), "leave" if leaves_the_group else "stay")
    assert read_line(front) == b"ready\n"

    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        os.kill(front.pid, signum)
        assert read_line(front).decode() == f"{signum.name} relayed\n"
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        os.killpg(front.pid, signum)
        assert read_line(front).decode() == f"{signum.name} {'relayed' if leaves_the_group else 'direct'}\n"
    front.send_signal(signal.SIGUSR2)

    assert front.communicate()[0] == b""
    assert front.returncode == 0


def test_a_signal_while_ray_starts_cancels_the_run_unless_it_is_ignored(quick: Runs) -> None:
    quick.environ["BEFORE_RAY_STARTS"] = "touch starting; sleep 600"
    front = quick.start(
        "--start-first", "--", "touch", "ran", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    )
    quick.wait_for_file("starting")

    front.send_signal(signal.SIGHUP)
    front.send_signal(signal.SIGTERM)

    assert front.wait() == -signal.SIGTERM
    assert not (quick.home / "ran").exists()
    assert quick.leftovers() == []


def test_the_command_is_an_ordinary_job_of_an_interactive_shell(quick: Runs, terminal: Terminal) -> None:
    job = """
        import os, signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGWINCH])
        print("ttys", [os.isatty(fd) for fd in range(3)], tuple(os.get_terminal_size(1)))
        print("got", sys.stdin.readline().strip().upper())
        while os.get_terminal_size(1) != (90, 30):
            signal.sigwait([signal.SIGWINCH])
        print("resized")
        print("got", open("/dev/tty").readline().strip().upper())
        print("interrupted by", signal.sigwaitinfo([signal.SIGINT]).si_pid)
        sys.exit(5)
    """
    terminal.resize(50, 132)
    quick.spawn(
        ["bash", "--norc", "--noediting", "-i"],
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal.slave),
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )

    terminal.type(shlex.join([*RAYKEEPER, "run", "--start-first", "--", *quick.python(job)]) + "\n")
    terminal.expect("ttys [True, True, True] (132, 50)\r\n")
    terminal.type("one\n")
    terminal.expect("got ONE")
    terminal.resize(30, 90)
    terminal.expect("resized")

    terminal.type("\x1a")
    terminal.expect("Stopped")
    (command,) = (process for process in quick.processes() if process.cmdline() == ["python", "job.py"])
    wait_until(lambda: command.status() == psutil.STATUS_STOPPED)
    assert psutil.Process(int((quick.home / "ray.pid").read_text())).status() != psutil.STATUS_STOPPED
    terminal.type("fg; echo status $?\n")
    wait_until(lambda: command.status() != psutil.STATUS_STOPPED)
    terminal.type("two\n")
    terminal.expect("got TWO")

    terminal.type("\x03")
    terminal.expect("status 5")
    assert quick.archived(COMMAND_OUT) == (
        b"ttys [True, True, True] (132, 50)\ngot ONE\nresized\ngot TWO\ninterrupted by 0\n"
    )


def test_a_slow_filter_behind_the_command_finishes(runs: Runs) -> None:
    filter_ = "while read line; do sleep 0.3; echo $line; done"
    done = runs.run("--", "bash", "-c", f"exec > >({filter_}); seq 6")
    assert done.stdout.split() == [b"1", b"2", b"3", b"4", b"5", b"6"]


@pytest.mark.parametrize("to_group", [True, False])
def test_a_trainer_below_a_shell_finishes_its_checkpoint(runs: Runs, to_group: bool) -> None:
    trainer = """
        import signal, sys
        def save(*_):
            signal.signal(signal.SIGTERM, lambda *_: sys.exit("told twice"))
            sys.stdin.readline()
            print("saved")
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        print("ready")
        signal.pause()
    """
    front = runs.start("--", "bash", "-c", f"{shlex.join(runs.python(trainer))}; echo never")
    assert read_line(front) == b"ready\n"

    os.kill(-front.pid if to_group else front.pid, signal.SIGTERM)

    assert b"Waiting up to 120 s" in front.stderr.readline()
    assert front.communicate(b"\n", 60)[0] == b"saved\n"
    assert front.returncode == -signal.SIGTERM


def test_the_locale_is_the_users_and_not_pythons(runs: Runs) -> None:
    runs.environ = {
        name: value for name, value in runs.environ.items() if not name.startswith(("LC_", "LANG"))
    }
    assert runs.run("--", "sh", "-c", "echo ${LC_CTYPE-unset}").stdout == b"unset\n"
