"""The ports of a Ray node: which it needs, which the user has named, and how to name the rest."""

from __future__ import annotations

from collections.abc import Mapping

from raykeeper.raycompat.process.options import FOR_THE_HEAD, StartOptions

# Services whose default port is fixed, or is guessed by Ray without holding it. The node manager
# and the object manager are not here because they let the kernel choose.
PORT_OPTIONS = (
    "--port",
    "--dashboard-port",
    "--ray-client-server-port",
    "--dashboard-agent-listen-port",
    "--dashboard-agent-grpc-port",
    "--runtime-env-agent-port",
    "--metrics-export-port",
)
PORT_VARIABLES = ("AUTOSCALER_METRIC_PORT", "DASHBOARD_METRIC_PORT")
_WORKER_PORT_OPTIONS = ("--min-worker-port", "--max-worker-port", "--worker-port-list")
_DEFAULT_WORKER_PORTS = (10002, 19999)
_LAST_PORT = 65535
DEFAULT_GCS_PORT = 6379
_HEAD_PORTS = {
    "--port": DEFAULT_GCS_PORT,
    "--dashboard-port": 8265,
    "--ray-client-server-port": 10001,
    "AUTOSCALER_METRIC_PORT": 44217,
    "DASHBOARD_METRIC_PORT": 44227,
}
_NODE_PORTS = {"--dashboard-agent-listen-port": 52365}
DEFAULT_PORTS = (*_HEAD_PORTS.values(), *_NODE_PORTS.values())


def ports_to_choose(options: StartOptions, environ: Mapping[str, str]) -> list[str]:
    """The options and environment variables for which the user has named no port."""
    given = options.given()
    if "--address" in given:
        return [name for name in PORT_OPTIONS if name not in given and name not in FOR_THE_HEAD]
    return [
        *(name for name in PORT_OPTIONS if name not in given),
        *(name for name in PORT_VARIABLES if not environ.get(name)),
    ]


def ports_spoken_for(options: StartOptions, environ: Mapping[str, str]) -> set[int]:
    """The ports that the user has given to Ray, which refuses to start if two services share one."""
    given = options.given()
    values = [value for name, value in given.items() if name.endswith(("-port", "-port-list"))]
    values += [environ.get(name, "") for name in PORT_VARIABLES]
    ports = {int(port) for value in values for port in value.split(",") if port.strip().isdecimal()}
    if "--min-worker-port" in given or "--max-worker-port" in given:
        low = given.get("--min-worker-port", str(_DEFAULT_WORKER_PORTS[0]))
        high = given.get("--max-worker-port", str(_DEFAULT_WORKER_PORTS[1]))
        if low.isdecimal() and high.isdecimal():
            ports.update(range(int(low), min(int(high), _LAST_PORT) + 1))
    return ports


def start_arguments(options: StartOptions, temp_dir: str, ports: Mapping[str, int]) -> list[str]:
    """The arguments of `ray` that start a head, unless there is an address to join."""
    ours = [f"{name}={port}" for name, port in ports.items() if name in PORT_OPTIONS]
    if options.given().keys().isdisjoint(_WORKER_PORT_OPTIONS):
        # Zero lets the kernel choose. By default every cluster on the host draws from one range.
        ours += ["--min-worker-port=0", "--max-worker-port=0"]
    role = [] if "--address" in options.given() else ["--head"]
    return ["start", *role, f"--temp-dir={temp_dir}", *ours, *options.words]


def dashboard_endpoint(options: StartOptions) -> tuple[str, int] | None:
    """Where a head's dashboard is to listen, if it is to have one on a port that is known beforehand."""
    given = options.given()
    port = given.get("--dashboard-port", str(_HEAD_PORTS["--dashboard-port"]))
    is_off = given.get("--include-dashboard", "").lower() in ("false", "f", "0", "no", "n", "off")
    if "--head" not in given or is_off or not port.isdecimal() or not 0 < int(port) <= _LAST_PORT:
        return None
    host = given.get("--dashboard-host", "localhost")
    return "127.0.0.1" if host == "localhost" else host, int(port)


def fixed_ports(options: StartOptions, environ: Mapping[str, str]) -> dict[str, int]:
    """The ports that a node will insist on, by the option or variable that moves each."""
    given = {**environ, **options.given()}
    defaults = _NODE_PORTS if "--address" in given else _HEAD_PORTS | _NODE_PORTS
    ports = {name: given.get(name) or str(port) for name, port in defaults.items()}
    return {name: int(port) for name, port in ports.items() if port.isdecimal() and int(port)}
