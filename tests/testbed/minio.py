"""A real MinIO with one bucket, on loopback or on a test machine."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import urllib.request
from pathlib import Path

from tests.testbed.machines import HOME, Network
from tests.testbed.processes import Process
from tests.testbed.tools import require_tool
from tests.testbed.waiting import wait_until

BUCKET = "archives"
_ACCESS_KEY = "testkey"
_SECRET_KEY = "testsecret123"
_SERVER_ENV = {
    "MINIO_ROOT_USER": _ACCESS_KEY,
    "MINIO_ROOT_PASSWORD": _SECRET_KEY,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CALLHOME_ENABLE": "off",
}
_FETCH = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=5)"


class Minio:
    """What both kinds share. Objects survive `stop` and `start`, and so does the address."""

    def __init__(self, program: str, address: str, data: Path) -> None:
        self._command = [program, "server", "--quiet", "--address", address, str(data)]
        self._bucket = data / BUCKET  # MinIO takes a directory that it finds there for a bucket
        self._health_url = f"http://{address}/minio/health/cluster"
        #: What a client needs in its environment.
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{address}",
            "AWS_ACCESS_KEY_ID": _ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
        }

    def url(self, prefix: str) -> str:
        return f"s3://{BUCKET}/{prefix}"


class LoopbackMinio(Minio):
    """For clients in the test process and its children."""

    def __init__(self, directory: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        super().__init__(require_tool("minio"), address, directory / "data")
        self._directory = directory
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Call this from the main thread: the server dies with the thread that started it."""
        if self._process:
            return
        self._bucket.mkdir(parents=True, exist_ok=True)
        with self._output.open("ab") as output:
            self._process = subprocess.Popen(
                [require_tool("setpriv"), "--pdeathsig", "KILL", *self._command],
                env={**_SERVER_ENV, "HOME": str(self._directory)},
                stdout=output,
                stderr=output,
            )
        wait_until(self._is_ready, 60, "MinIO to answer")

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    @property
    def _output(self) -> Path:
        return self._directory / "output"

    def _is_ready(self) -> bool:
        if self._process.poll() is not None:
            raise RuntimeError(f"MinIO ended as it started:\n{self._output.read_text()}")
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                self._health_url, timeout=5
            ):
                return True
        except OSError:
            return False


class MachineMinio(Minio):
    """For clients on test machines. It has a `machine` of its own, which can fail like any other."""

    def __init__(self, network: Network, name: str = "store") -> None:
        program = os.path.realpath(require_tool("minio"))
        self.machine = network.add(name, expose=[program])
        super().__init__(program, f"{self.machine.ip}:9000", Path(HOME, "minio"))
        self._process: Process | None = None

    def start(self) -> None:
        if self._process and self._process.poll() is None:
            return
        self.machine.run("mkdir", "-p", self._bucket)
        self._process = self.machine.spawn(*self._command, env=_SERVER_ENV)
        wait_until(self._is_ready, 60, "MinIO to answer")

    def stop(self) -> None:
        if self._process:
            self._process.send_signal(signal.SIGKILL)
            self._process.wait()

    def _is_ready(self) -> bool:
        if self._process.poll() is not None:
            raise RuntimeError(f"MinIO ended as it started:\n{self._process.tail()}")
        return self.machine.run("python", "-c", _FETCH, self._health_url, check=False).returncode == 0
