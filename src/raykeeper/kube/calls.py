"""One call to the API server, a request or an exec: its time limit, and the words for each failure."""

from __future__ import annotations

import json
import re
import ssl
import time
from collections.abc import Generator
from typing import Any
from urllib.parse import unquote, urlsplit

from raykeeper.kube.credentials import KubeCredentials
from raykeeper.kube.resources import KubeError, Trouble, dig

_LONGEST_REASON = 400
_LIBRARY_PREFIX = re.compile(
    r"^(<[^>]*>|\w+\([^)]*\)): (Failed to establish a new connection: )?(\[Errno -?\d+\] )?"
)

# The first byte of each message names its channel.
_STDOUT, _STDERR, _OUTCOME = b"\x01", b"\x02", b"\x03"
_STDERR_KEPT = 16 * 1024


class ApiCall:
    """One call to the API server. Its time starts to run when it is first asked for."""

    def __init__(self, server: str, permission: str, seconds: float) -> None:
        self._server = re.sub(r"//[^/]*@", "//", server)
        self._permission = permission
        self._seconds = seconds
        self._ends: float | None = None

    def time_left(self) -> float:
        """Raises if there is none."""
        if self._ends is None:
            self._ends = time.monotonic() + self._seconds
        if (left := self._ends - time.monotonic()) <= 0:
            raise self.unreachable(TimeoutError())
        return left

    def unreachable(self, error: Exception) -> KubeError:
        if isinstance(error, TimeoutError) or "timed out" in str(error):
            reason = f"did not finish answering in {round(self._seconds, 1):g} s"
        else:
            reason = f"cannot be reached: {_LIBRARY_PREFIX.sub('', str(error))[:_LONGEST_REASON]}"
        return KubeError("unreachable", f"The API server {self._server} {reason.rstrip('.')}.")

    def rejected(self, status: int, body: bytes) -> KubeError:
        try:
            reason = str(json.loads(body)["message"])
        except (ValueError, KeyError, TypeError):
            reason = " ".join(body.decode(errors="replace").split()) or f"status {status}"
        if status == 401 or (status == 403 and 'User "system:anonymous"' in reason):
            return KubeError(
                "signed-out", f"The API server {self._server} did not accept the credentials. Sign in again."
            )
        if status == 403:
            # Admission rules answer 403 too, and no role would help against those.
            more = "" if " cannot " in reason else f" The server said: {reason[:_LONGEST_REASON]}"
            return KubeError("refused", f"You may not {self._permission}.{more}", self._permission)
        return self.failed(reason, "not-found" if status == 404 else "failed")

    def failed(self, reason: str, kind: Trouble = "failed") -> KubeError:
        return KubeError(kind, f"Could not {self._permission}: {reason[:_LONGEST_REASON].rstrip('.')}.")


class PodExecution:
    """A command that runs in a container.

    Yields the command's output, byte for byte. Then `status` is its exit status, `stderr` the end of that.
    A stream that breaks off raises KubeError, and so does a command that cannot be started.
    """

    def __init__(self, credentials: KubeCredentials, url: str, call: ApiCall) -> None:
        self.status: int | None = None
        self.stderr = b""
        self._credentials = credentials
        self._url = url
        self._call = call

    def __iter__(self) -> Generator[bytes, None, None]:
        import websocket

        settings = self._credentials.settings
        # The official client's own wrapper has no time limit on connecting, and keeps all output in memory.
        socket = websocket.WebSocket(sslopt=_tls_options(settings), skip_utf8_validation=True)
        try:
            socket.connect(  # type: ignore[no-untyped-call]
                "ws" + self._url.removeprefix("http"),
                header=self._credentials.headers(),
                subprotocols=["v4.channel.k8s.io"],
                timeout=self._call.time_left(),
                redirect_limit=0,
                **_proxy_options(settings),
            )
            while self.status is None:
                socket.settimeout(self._call.time_left())
                opcode, message = socket.recv_data()
                if opcode == websocket.ABNF.OPCODE_CLOSE:
                    raise self._call.failed("the connection closed before the command ended")
                channel, data = message[:1], bytes(message[1:])
                if channel == _STDOUT and data:
                    yield data
                elif channel == _STDERR:
                    self.stderr = (self.stderr + data)[-_STDERR_KEPT:]
                elif channel == _OUTCOME and data:
                    self.status = self._exit_status(data)
        except websocket.WebSocketBadStatusException as error:
            raise self._call.rejected(error.status_code, getattr(error, "resp_body", None) or b"") from None
        except (websocket.WebSocketException, OSError) as error:
            raise self._call.unreachable(error) from None
        finally:
            socket.shutdown()  # type: ignore[no-untyped-call]

    def _exit_status(self, data: bytes) -> int:
        try:
            outcome = json.loads(data)
            if dig(outcome, "status") == "Success":
                return 0
            for cause in dig(outcome, "details", "causes") or ():
                if dig(cause, "reason") == "ExitCode":
                    return int(cause["message"])
        except ValueError:
            raise self._call.failed(data.decode(errors="replace")) from None
        raise self._call.failed(str(dig(outcome, "message")))


def _tls_options(settings: Any) -> dict[str, object]:
    options = {
        "ca_certs": settings.ssl_ca_cert,
        "certfile": settings.cert_file,
        "keyfile": settings.key_file,
        "server_hostname": getattr(settings, "tls_server_name", None),
    }
    unchecked = {} if settings.verify_ssl else {"cert_reqs": ssl.CERT_NONE, "check_hostname": False}
    return {name: value for name, value in options.items() if value} | unchecked


def _proxy_options(settings: Any) -> dict[str, object]:
    if not settings.proxy:
        return {}
    proxy = urlsplit(settings.proxy)
    return {
        "proxy_type": proxy.scheme if proxy.scheme.startswith("socks") else "http",
        "http_proxy_host": proxy.hostname,
        "http_proxy_port": proxy.port or 80,
        "http_proxy_auth": proxy.username and (unquote(proxy.username), unquote(proxy.password or "")),
        "http_no_proxy": settings.no_proxy.split(",") if settings.no_proxy else None,
    }
