"""The --metrics-port server: /metrics for Prometheus, and /healthz and /readyz for probes."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from raykeeper.collect.settings import CollectorProgress
from raykeeper.errors import RaykeeperError
from raykeeper.node.stall_watch import StallWatch
from raykeeper.node.state_files import NodeStatus
from raykeeper.node.status.reporter import HEALTHS, WORKING

_STALLED_AFTER = 60.0


@dataclass(frozen=True)
class MetricsSnapshot:
    """The figures behind one request to the metrics port."""

    cluster: str
    progress: CollectorProgress
    node: NodeStatus | None = None  # None under `collect`.
    stalls: StallWatch | None = None  # None if nothing looks for them.

    def is_alive(self, now: float) -> bool:
        return now - (self.node.updated if self.node else self.progress.time) < _STALLED_AFTER

    def is_ready(self, now: float) -> bool:
        """A node is ready without its archive: recording never takes Ray out of service."""
        return self.is_alive(now) and (
            self.node.health in WORKING if self.node else not self.progress.trouble
        )


class _Families(Collector):
    def __init__(self, snapshot: Callable[[], MetricsSnapshot]) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot()
        progress, node = snapshot.progress, snapshot.node
        labels = {"cluster": snapshot.cluster, **({"role": node.role} if node else {})}

        def gauge(name: str, meaning: str, value: float) -> Metric:
            family = GaugeMetricFamily(f"raykeeper_{name}", meaning, labels=list(labels))
            family.add_metric(list(labels.values()), value)
            return family

        yield gauge("archive_up", "Whether the archive takes writes.", not progress.trouble)
        yield gauge("archive_lag_seconds", "Age of the oldest output that may not be stored.", progress.lag)
        yield gauge("archive_backlog_bytes", "Bytes seen and not yet stored.", progress.backlog)
        yield gauge("archive_gaps", "Gaps recorded in the sessions followed.", progress.gaps)
        yield gauge("sessions", "Ray sessions being recorded.", progress.sessions)
        if snapshot.stalls:
            since = snapshot.stalls.stuck_since
            stuck = max(0.0, time.time() - since) if since else 0.0
            yield gauge("stall_seconds", "How long a job has been stuck, or 0 if none is.", stuck)
        if node is None:
            return
        yield gauge("node_up", "Whether the node can run work.", node.health in WORKING)
        health = GaugeMetricFamily(
            "raykeeper_node_health", "1 for the node's health.", labels=[*labels, "health"]
        )
        for name in HEALTHS:
            health.add_metric([*labels.values(), name], name == node.health)
        yield health
        restarts = CounterMetricFamily(
            "raykeeper_restarts", "Of the node or its dashboard.", labels=list(labels)
        )
        restarts.add_metric(list(labels.values()), node.restart_count)
        yield restarts


def serve_metrics(host: str, port: int, snapshot: Callable[[], MetricsSnapshot]) -> None:
    """Serve in the background. The replies hold numbers and the cluster's name, and no log text."""
    registry = CollectorRegistry()
    registry.register(_Families(snapshot))

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._reply(200, generate_latest(registry), CONTENT_TYPE_LATEST)
            elif path in ("/healthz", "/readyz"):
                check = MetricsSnapshot.is_alive if path == "/healthz" else MetricsSnapshot.is_ready
                self._reply(*((200, b"ok\n") if check(snapshot(), time.time()) else (503, b"not ok\n")))
            else:
                self._reply(404, b"Try /metrics, /healthz or /readyz.\n")

        def _reply(self, status: int, body: bytes, kind: str = "text/plain") -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, request: object, client_address: object) -> None:
            pass  # A client that hangs up is no news.

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise RaykeeperError(
            f"Cannot serve metrics on {host}:{port}: {error.strerror}. Choose another --metrics-port."
        ) from None
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
