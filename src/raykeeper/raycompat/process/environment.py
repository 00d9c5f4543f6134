"""The environment variables that keep a private cluster and its driver apart from any other Ray."""

from __future__ import annotations

import itertools
import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from raykeeper.host.owner import PRIVATE_PREFIX
from raykeeper.raycompat.logs.stderr_logging import logs_to_stderr, with_log_files
from raykeeper.raycompat.process.ports import PORT_VARIABLES

SHIM_DIR = str(Path(__file__).parent.with_name("shim"))
_WITH_SHIM = f"PYTHONPATH={shlex.quote(SHIM_DIR)}${{PYTHONPATH:+:$PYTHONPATH}}"

# Each of these leads to another cluster, or overrides our token file.
_FOREIGN = (
    *("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_AUTH_TOKEN"),
    *("RAYKEEPER_RUN", "RAYKEEPER_RUN_ADDRESS"),
)
_STACK_READER = "RAYKEEPER_STACK_READER"
# Ray, a shell or raykeeper sets these anew for each run or job.
_OF_THE_MOMENT = re.compile(
    r"RAYKEEPER_(?:RUN|STACK_READER|JOB)\w*|BASH_FUNC_ray%%|_|SHLVL|OLDPWD|PWD"
    r"|RAY_(?:ADDRESS|JOB_\w+|RAYLET_\w+|NODE_ID|TMPDIR|AUTH_TOKEN_PATH|\w+_PORT)"
)
_PROXIES = ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy")


def usage_stats_enabled_in_config(environ: Mapping[str, str]) -> bool:
    """Whether the user has run `ray enable-usage-stats`."""
    path = environ.get("RAY_USAGE_STATS_CONFIG_PATH") or os.path.expanduser("~/.ray/config.json")
    try:
        config = json.loads(Path(path).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(config, dict) and config.get("usage_stats") is True


def private_environment(
    environ: Mapping[str, str], *, root: Path, token_file: Path, usage_stats: bool
) -> dict[str, str]:
    """What Ray and its driver have in common. Ray's default temp dir becomes `temp_dir_in(root)`."""
    private = {name: value for name, value in with_log_files(environ).items() if name not in _FOREIGN}
    if logs_to_stderr(environ):
        private.setdefault("RAY_LOG_TO_DRIVER", "0")  # Or the workers' output would be printed twice.
    private["RAY_TMPDIR"] = str(root)
    private[_STACK_READER] = str(os.getpid())
    private["RAY_USAGE_STATS_ENABLED"] = environ.get("RAY_USAGE_STATS_ENABLED") or str(int(usage_stats))
    if environ.get("RAY_AUTH_MODE", "").lower() != "disabled":
        private["RAY_AUTH_MODE"] = "token"
        private["RAY_AUTH_TOKEN_PATH"] = str(token_file)
    return private


def past_proxies(environ: Mapping[str, str], hosts: Iterable[str]) -> dict[str, str]:
    """Keep the user's proxy for the outside world, and away from these hosts and loopback."""
    if not any(environ.get(name) or environ.get(name.upper()) for name in _PROXIES):
        return dict(environ)
    changed = {}
    # gRPC prefers its own variable, and programs differ over the case of the other.
    for name in ("no_proxy", "NO_PROXY", *(["no_grpc_proxy"] if "no_grpc_proxy" in environ else [])):
        theirs = environ.get(name) or environ.get(name.swapcase(), "")
        names = (*theirs.split(","), "localhost", "127.0.0.1", *hosts)
        changed[name] = theirs if theirs == "*" else ",".join(dict.fromkeys(filter(None, names)))
    return {**environ, **changed}


def head_environment(private: Mapping[str, str], ports: Mapping[str, int]) -> dict[str, str]:
    return {**private, **{name: str(port) for name, port in ports.items() if name in PORT_VARIABLES}}


def path_with_shim(environ: Mapping[str, str]) -> str:
    """The PYTHONPATH with which Python loads the shim."""
    path = environ.get("PYTHONPATH", "")
    if SHIM_DIR in path.split(os.pathsep) or os.pathsep in SHIM_DIR:
        return path
    return os.pathsep.join(filter(None, (SHIM_DIR, path)))  # An empty entry is the working directory.


def users_own(environ: Mapping[str, str]) -> dict[str, str]:
    """Without what would make two runs of one program look different."""
    own = {name: value for name, value in environ.items() if not _OF_THE_MOMENT.fullmatch(name)}
    for name in own.keys() & {"PATH", "PYTHONPATH"}:
        own[name] = os.pathsep.join(one for one in own[name].split(os.pathsep) if not one.endswith("/shim"))
    return {name: value for name, value in own.items() if value or name != "PYTHONPATH"}


def stack_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """What lets a collector read the stacks of a node's workers under Yama.

    A node of `start` outlives its collector, so there all of the user's processes may, as without Yama.
    """
    return {"PYTHONPATH": path_with_shim(environ), _STACK_READER: environ.get(_STACK_READER, "-1")}


def loads_the_shim(python_command: Sequence[str], environ: Mapping[str, str]) -> bool:
    """Whether a Python that was started so has a run's patches. It is asked, which takes it a moment."""
    options = itertools.takewhile(lambda word: word.startswith("-") and word != "-m", python_command[1:])
    probe = [python_command[0], *options, "-c", "import sys; print(sys.meta_path)"]
    said = subprocess.run(probe, env=environ, stdin=subprocess.DEVNULL, capture_output=True).stdout
    return "RAYKEEPER_RUN" in environ and b"PatchRayOnImport" in said


def command_environment(
    private: Mapping[str, str], *, socket: Path, wrappers: Path, needs_shim: bool
) -> dict[str, str]:
    """For the command of a run. `wrappers` is the directory that holds `ray_wrapper`, named `ray`.

    The wrapper puts the shim back for a script that sets its own PYTHONPATH. So does a function, for a bash
    script that has also activated an environment. That changes what `command -v ray` prints, so it is
    there only if `needs_shim`: if `ray start` or `ray stop` would otherwise do the wrong thing.
    """
    function = {"BASH_FUNC_ray%%": f'() {{ {_WITH_SHIM} command ray "$@"; }}'}
    return {
        # Output that waits in a buffer is lost with the machine.
        "PYTHONUNBUFFERED": "1",
        **private,
        "RAYKEEPER_RUN": str(socket),
        "PYTHONPATH": path_with_shim(private),
        "PATH": os.pathsep.join((str(wrappers), *os.get_exec_path(private))),
        **(function if needs_shim else {}),
    }


def ray_wrapper() -> str:
    """A script that runs the real `ray` with the shim. It passes over all wrappers, since runs nest."""
    return f"""#!/bin/sh
set -f; IFS=:; rest=
for entry in $PATH; do case $entry in */{PRIVATE_PREFIX}*/shim) ;; *) rest=$rest${{rest:+:}}$entry; esac; done
ray=$(PATH=$rest; command -v ray) || {{ echo "ray: command not found" >&2; exit 127; }}
{_WITH_SHIM} exec "$ray" "$@"
"""


def joining_variables(address: str, options_given: Iterable[str]) -> dict[str, str]:
    """What leads a command to a cluster that was started first."""
    given = " ".join(options_given)
    return {"RAY_ADDRESS": address, "RAYKEEPER_RUN_ADDRESS": address, "RAYKEEPER_RUN_OPTIONS": given}
