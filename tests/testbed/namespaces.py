"""Anonymous namespaces, each held by a process that ends when its pipe from the test closes."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from tests.testbed.tools import PROJECT, require_tool


class _Holder:
    def __init__(self, *arguments: str) -> None:
        self._process = subprocess.Popen(
            [require_tool("unshare"), "--net", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=PROJECT,
            start_new_session=True,  # Ctrl-C is for the test, which then tears down in order
        )
        self._lock = threading.Lock()
        self.pid = self._process.pid

    def ip(self, *commands: str) -> None:
        """Run `ip` commands in this network namespace."""
        enter = [require_tool("nsenter"), f"--net=/proc/{self.pid}/ns/net"]
        script = "".join(f"{command}\n" for command in commands)
        subprocess.run([*enter, require_tool("ip"), "-batch", "-"], input=script, text=True, check=True)

    def _exchange(self, line: str) -> str:
        with self._lock:
            print(line, file=self._process.stdin, flush=True)
            reply = self._process.stdout.readline()
        if not reply:
            raise RuntimeError(f"the holder of a namespace has ended: {self._process.args}")
        return reply


class Switch(_Holder):
    """A bridge in a network namespace of its own."""

    def __init__(self) -> None:
        super().__init__("cat")
        self._exchange("")  # Until `cat` answers, the process may still be in our own namespace.
        self.ip("link add bridge0 type bridge", "link set bridge0 up")

    def connect(self, port: str) -> None:
        self.ip(f"link set {port} master bridge0 up")

    def disconnect(self, port: str) -> None:
        """Drop the port's packets in silence: the far end keeps its carrier."""
        self.ip(f"link set {port} nomaster")

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class Boot(_Holder):
    """The namespaces of one machine from power-on to power-off, and the line to its PID 1."""

    def __init__(self) -> None:
        namespaces = ["--mount", "--pid", "--uts", "--ipc", "--mount-proc", "--fork", "--kill-child"]
        super().__init__(*namespaces, sys.executable, "-S", "-m", "tests.testbed.init")
        self.root = Path(f"/proc/{self.pid}/root")

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def call(self, method: str, **arguments: object) -> Any:
        """Call a method of `tests.testbed.init.Init`."""
        reply = json.loads(self._exchange(json.dumps([method, arguments])))
        if "error" in reply:
            raise OSError(*reply["error"])
        return reply["result"]

    def halt(self) -> None:
        """End PID 1, and return once the kernel has SIGKILLed and reaped everything else."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(json.dumps(["halt", {}]) + "\n", timeout=30)
        self._process.kill()
        self._process.wait()
