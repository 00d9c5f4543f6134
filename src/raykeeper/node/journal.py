"""What was seen of a node, and decided. It is written beside Ray's logs, and so archived with them."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from raykeeper.node.status.webhook import Webhook
from raykeeper.raycompat.logs.layout import EVENTS_LOG, LOGS, RAY_START_LOG

NOTIFIED = (
    *("death", "verdict", "stall", "low-memory", "low-disk", "restarted", "drained", "gave-up"),
    *("promoted", "deposed", "job-lost"),
)
_MOST_UNWRITTEN = 1000


class Journal:
    """A node's log of events, one JSON object a line.

    Lines wait in memory while there is no session yet, or no room on its disk.
    Each is also said to the user, unless `only_say` is given and lacks its event.
    """

    def __init__(
        self,
        about: Mapping[str, str],
        say: Callable[[str], None],
        webhook: Webhook | None = None,
        *,
        only_say: Collection[str] | None = None,
    ) -> None:
        self.session_dir: Path | None = None
        self._about = {**about, "host": socket.gethostname()}
        self._say = say
        self._only_say = only_say
        self._writing = threading.Lock()
        self._webhook = webhook
        self._unwritten: deque[tuple[str, bytes]] = deque(maxlen=_MOST_UNWRITTEN)

    def note(self, event: str, reason: str, *, aloud: bool = True, **details: object) -> None:
        record = {"time": time.time(), "event": event, **self._about, "reason": reason, **details}
        self._unwritten.append(
            (EVENTS_LOG.format(host=self._about["host"]), json.dumps(record).encode() + b"\n")
        )
        self.write()
        if self._webhook and event in NOTIFIED:
            subject = f"Ray {self._about['role']} on {self._about['host']}, cluster {self._about['cluster']}"
            self._webhook.post({**record, "text": f"{subject}: {reason}"})
        if aloud and (self._only_say is None or event in self._only_say):
            self._say(reason)

    def keep_output(self, output: bytes) -> None:
        self._unwritten.append((RAY_START_LOG, output))
        self.write()

    def write(self) -> None:
        with self._writing, contextlib.suppress(OSError):
            while self._unwritten and self.session_dir:
                name, data = self._unwritten[0]
                # Anyone may write to Ray's log directory, and so plant a link or a FIFO there.
                flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
                descriptor = os.open(self.session_dir / LOGS / name, flags, 0o644)
                try:
                    written = os.write(descriptor, data)
                finally:
                    os.close(descriptor)
                self._unwritten.popleft()
                if written < len(data):
                    self._unwritten.appendleft((name, data[written:]))
                    return
