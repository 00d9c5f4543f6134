"""The options of `ray start`, as far as we must understand them. The rest pass through unread."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raykeeper.errors import UsageError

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

# Ray refuses these on a worker, or they would mean nothing there. True if the option takes a value.
_FOR_THE_HEAD = {
    "--head": False,
    "--no-monitor": False,
    "--port": True,
    "--dashboard-port": True,
    "--dashboard-host": True,
    "--include-dashboard": True,
    "--ray-client-server-port": True,
    "--system-config": True,
    "--autoscaling-config": True,
    "--redis-shard-ports": True,
    "--node-name": True,
}

_WORKER_PORT_OPTIONS = ("--min-worker-port", "--max-worker-port", "--worker-port-list")
_DEFAULT_WORKER_PORTS = (10002, 19999)
_LAST_PORT = 65535

_NOT_FOR_A_PRIVATE_CLUSTER = {
    "--address": "it starts a cluster of its own. To record an existing one, use `raykeeper collect`",
    "--block": "the cluster lives exactly as long as the command. Leave the option out",
    "--no-redirect-output": "Ray would write no log files to record. Leave the option out",
}


@dataclass(frozen=True)
class StartOptions:
    """What the user wrote for `ray start`."""

    words: tuple[str, ...] = ()

    def given(self) -> dict[str, str]:
        """Each long option with its value, which is empty for a flag. As in Ray, the last one wins."""
        options = {}
        for word, following in zip(self.words, (*self.words[1:], ""), strict=False):
            if word.startswith("--"):
                name, equals, value = word.partition("=")
                options[name] = value if equals or following.startswith("--") else following
        return options


def private_head_options(words: Sequence[str]) -> StartOptions:
    """Accept the user's options for a cluster that serves one command, or say why not."""
    options = StartOptions(tuple(words))
    if words and not words[0].startswith("-"):
        raise UsageError(f"{words[0]!r} is not an option of `ray start`. The command goes after `--`.")
    for name in options.given():
        if name in _NOT_FOR_A_PRIVATE_CLUSTER:
            raise UsageError(f"`run` does not take {name}: {_NOT_FOR_A_PRIVATE_CLUSTER[name]}.")
    return options


def ports_to_choose(options: StartOptions, environ: Mapping[str, str]) -> list[str]:
    """The options and environment variables for which the user has named no port."""
    given = options.given()
    if "--address" in given:
        return [name for name in PORT_OPTIONS if name not in given and name not in _FOR_THE_HEAD]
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


def worker_words(head: StartOptions) -> tuple[str, ...]:
    """Those of a head's options that hold for its workers too."""
    kept, words = [], iter(head.words)
    for word in words:
        name, equals, _ = word.partition("=")
        if name not in _FOR_THE_HEAD:
            kept.append(word)
        elif _FOR_THE_HEAD[name] and not equals:
            next(words, None)
    return tuple(kept)


def start_arguments(options: StartOptions, temp_dir: str, ports: Mapping[str, int]) -> list[str]:
    """The arguments of `ray` that start a head, unless there is an address to join."""
    ours = [f"{name}={port}" for name, port in ports.items() if name in PORT_OPTIONS]
    if options.given().keys().isdisjoint(_WORKER_PORT_OPTIONS):
        # Zero lets the kernel choose. By default every cluster on the host draws from one range.
        ours += ["--min-worker-port=0", "--max-worker-port=0"]
    role = [] if "--address" in options.given() else ["--head"]
    return ["start", *role, f"--temp-dir={temp_dir}", *ours, *options.words]


DEFAULT_GCS_PORT = 6379
EMBEDDED_STORE_SINCE = (2, 57)
_HEAD_PORTS = {
    "--port": DEFAULT_GCS_PORT,
    "--dashboard-port": 8265,
    "--ray-client-server-port": 10001,
    "AUTOSCALER_METRIC_PORT": 44217,
    "DASHBOARD_METRIC_PORT": 44227,
}
_NODE_PORTS = {"--dashboard-agent-listen-port": 52365}


def supervised_options(words: Sequence[str]) -> StartOptions:
    """Ray's own --block is left out: it ends the node if only the dashboard dies, and outlives a raylet."""
    options = StartOptions(tuple(word for word in words if word != "--block"))
    given = options.given()
    if "--head" not in given and not given.get("--address"):
        raise UsageError("Say which node to start: --head, or --address HOST:PORT to join a head.")
    return options


def embedded_store_environment(state_dir: str) -> dict[str, str]:
    return {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": state_dir}


# Left alone, a driver whose task was on a lost machine waits five minutes longer than the GCS does.
PROMPT_KEEPALIVE = {"grpc_client_keepalive_time_ms": 15_000, "grpc_client_keepalive_timeout_ms": 50_000}


def with_system_config(
    options: StartOptions,
    defaults: Mapping[str, object],
    environ: Mapping[str, str],
    *,
    is_head: bool = False,
) -> StartOptions:
    """Add settings to a head's --system-config, which reaches every node and driver. The user's own win."""
    given = options.given()
    try:
        theirs = json.loads(given.get("--system-config", "{}"))
    except ValueError:
        return options  # Ray has its own words for that.
    if not (is_head or "--head" in given) or not isinstance(theirs, dict):
        return options
    ours = {name: value for name, value in defaults.items() if f"RAY_{name}" not in environ}
    return StartOptions((*options.words, f"--system-config={json.dumps(ours | theirs)}"))


def dashboard_endpoint(options: StartOptions) -> tuple[str, int] | None:
    """Where a head's dashboard is to listen, if it is to have one on a port that is known beforehand."""
    given = options.given()
    port = given.get("--dashboard-port", "8265")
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
