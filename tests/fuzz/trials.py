"""Runs commands in this process, as if on a terminal, and keeps one example of each kind of fault."""

import contextlib
import io
import re
import shutil
import signal
import sys
import traceback
from unittest import mock

from raykeeper.cli.main import raykeeper

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_ENDLESS = 20  # Seconds of CPU, for input that takes milliseconds.


class Endless(BaseException):
    pass


class _Terminal(io.BytesIO):
    def isatty(self):
        return True


def _give_up(*_):
    raise Endless


class Trials:
    def __init__(self, scratch):
        self.case = ""
        self.statuses = set()
        self._scratch = scratch
        self._faults = {}

    def run(self, *argv):
        """Gives what it printed."""
        argv = list(map(str, argv))
        screen = io.TextIOWrapper(_Terminal(), "utf-8", write_through=True)
        talk = io.TextIOWrapper(_Terminal(), "utf-8", "backslashreplace", write_through=True)
        with self.watching(argv), contextlib.redirect_stdout(screen), contextlib.redirect_stderr(talk):
            try:
                # `bundle` would otherwise end the tests, and keep their SIGTERM.
                with mock.patch("os._exit", sys.exit), mock.patch("signal.signal"):
                    raykeeper(argv, prog_name="raykeeper")
            except SystemExit as end:
                self.statuses.add(end.code)
        shown = (screen.buffer.getvalue() + talk.buffer.getvalue()).decode(errors="replace")
        if control := _CONTROL.search(_COLOUR.sub("", shown)):
            before = control.string[max(0, control.start() - 80) : control.end()]
            self.fault(f"{argv[0]} drives the terminal", f"{argv!r:.300}: {before!r}")
        return shown

    @contextlib.contextmanager
    def watching(self, what):
        previous = signal.signal(signal.SIGPROF, _give_up)
        signal.setitimer(signal.ITIMER_PROF, _ENDLESS)
        try:
            yield
        except (Exception, Endless) as error:
            frames = [f for f in traceback.extract_tb(error.__traceback__) if "/raykeeper/" in f.filename]
            places = [f"{f.filename.rpartition('/raykeeper/')[2]}:{f.lineno}" for f in frames[-3:]]
            self.fault(f"{type(error).__name__} at {places[-1:]}", f"{error!s:.150} {places} {what!r:.150}")
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, previous)

    def fault(self, kind, example):
        self._faults.setdefault(kind, f"{kind}, in round {self.case}: {example}")

    def read(self, archive, chance=None, count=4):
        """Try the commands that read an archive: some, by chance, or all."""
        exported = self._scratch / "deep/down/exported"
        shutil.rmtree(self._scratch / "deep", ignore_errors=True)
        kinds = ("runs", "nodes", "jobs", "actors", "tasks", "workers", "files", "gaps")
        commands = [
            *(["ls", kind, *flag] for kind in kinds for flag in ([], ["--json"])),
            *(["why", *more] for more in ([], ["--json"], ["train"], ["c3c3c3c3"])),
            ["logs", "train", "--tail", "3"],
            ["logs", "10.0.0.1:100"],
            ["logs", "--file", "*"],
            ["logs", "--file", "*", "--merge"],
            ["grep", "-n", "."],
            ["grep", "--since", "9y", "--json", "e"],
            ["export", "last", exported],
            ["verify"],
            ["prune", "--older-than", "1s", "--keep-failed-for", "1d"],
            ["bundle", "last", "--no-host", "-o", self._scratch / "bundle.tar.gz"],
        ]
        chosen = chance.sample(commands, count) if chance else commands
        shown = "".join(self.run(*command, "--archive", archive) for command in chosen)
        for path in (self._scratch / "deep").rglob("*"):
            if not (path.is_relative_to(exported) or exported.is_relative_to(path)):
                self.fault("export writes outside its folder", path)
        return shown

    def check(self):
        assert not self._faults, "\n" + "\n".join(self._faults.values())
