"""A real MinIO with one bucket."""

from __future__ import annotations

import socket
import subprocess
import urllib.request
from pathlib import Path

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


class LoopbackMinio:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        self._process: subprocess.Popen[bytes] | None = None
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": _ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
        }

    def url(self, prefix: str) -> str:
        return f"s3://{BUCKET}/{prefix}"

    def start(self) -> None:
        if self._process:
            return
        data = self._directory / "data"
        (data / BUCKET).mkdir(parents=True, exist_ok=True)
        command = [require_tool("setpriv"), "--pdeathsig", "KILL", require_tool("minio"), "server", "--quiet"]
        with (self._directory / "output").open("ab") as output:
            self._process = subprocess.Popen(
                [*command, "--address", self._address, data],
                env={**_SERVER_ENV, "HOME": str(self._directory)},
                stdout=output,
                stderr=output,
            )
        wait_until(self._is_ready, 60, "MinIO")

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _is_ready(self) -> bool:
        try:
            with urllib.request.urlopen(f"http://{self._address}/minio/health/cluster", timeout=5):
                return True
        except OSError:
            return False
