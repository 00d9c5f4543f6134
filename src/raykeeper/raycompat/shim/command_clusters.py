"""Under `run`, has the keeper record each node that the command starts, and hides all other Rays from it.

Ray still starts the nodes itself, in the command's own Python and environment. `run/command_nodes.py` is the
other end. If that does not answer, Ray does what it would have done without us.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import inspect
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

VARIABLE = "RAYKEEPER_RUN"  # The run's socket.
ON_DEMAND = "RAYKEEPER_ON_DEMAND"  # Set in the cluster that was started for whoever looked for one.
_RUN_MARKER = ".raykeeper-run"  # As in `raycompat/logs/layout.py`.
_PATIENCE = 30
_JOBS_IN_A_CLUSTER = 1 << 16
_RAYS_COMMANDS = "/ray/scripts/scripts.py"
_KEPT = (VARIABLE, "RAY_TMPDIR", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH")
_PORTS = ("gcs_server_port", "dashboard_port", "ray_client_server_port", "dashboard_agent_listen_port")
_MERGED = ("resources", "labels", "_system_config")
_STARTED_FIRST = (
    "`ray start --head` cannot be used here: `raykeeper run` has started the cluster, which `ray job submit` "
    "and ray.init() will find. Remove that line and give its options to `raykeeper run`. Or, to start Ray "
    "yourself on one host, use `raykeeper run --one-host` without --start-first."
)

_starting, _searching = threading.local(), threading.local()


def _ask(run: str, **request: object) -> Any:
    """The keeper's reply, or None."""
    with contextlib.suppress(OSError, ValueError, TypeError), socket.socket(socket.AF_UNIX) as keeper:
        keeper.settimeout(_PATIENCE)
        keeper.connect(run)
        keeper.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
        with keeper.makefile("rb") as reply:
            return json.loads(reply.readline())
    return None


def _caller() -> str:
    """The file of the code that called our caller."""
    return sys._getframe(2).f_code.co_filename


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _apply(params: Any, reply: Mapping[str, Any]) -> None:
    for name, value in reply["defaults"].items():
        if getattr(params, name, None) is None:
            setattr(params, name, value)
    for name, value in reply["overrides"].items():
        setattr(params, name, {**(getattr(params, name, None) or {}), **value} if name in _MERGED else value)


def _restore(ray: Any, variables: Mapping[str, str]) -> None:
    """A test may have cleared the environment. Ray keeps the first token it reads: make that ours."""
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    if loader := getattr(ray._raylet, "AuthenticationTokenLoader", None):
        loader.instance().reset_cache()


def _patch_node(ray: Any, run: str) -> None:
    node_type = ray._private.node.Node
    start, stop = node_type.__init__, node_type.kill_all_processes
    kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
    is_exiting = threading.Event()
    atexit.register(is_exiting.set)  # This runs before Ray's own handler, which was registered earlier.

    def learn(node: Any) -> None:
        os.environ.update(_ask(run, type="Join", session=node.get_session_dir_path()) or {})

    @functools.wraps(start)
    def init(node: Any, *args: object, **kwargs: object) -> None:
        call = inspect.signature(start).bind(node, *args, **kwargs)
        call.apply_defaults()
        given, by_command = call.arguments, _caller().endswith(_RAYS_COMMANDS)
        if given["connect_only"]:
            start(node, *args, **kwargs)
            if not given.get("default_worker"):
                learn(node)
            return
        if by_command and given["head"] and "RAYKEEPER_RUN_ADDRESS" in os.environ:
            raise SystemExit(f"raykeeper: {_STARTED_FIRST}")
        if VARIABLE not in os.environ:
            _restore(ray, kept)
        params = given["ray_params"]
        reply = _ask(
            run,
            type="Start",
            pid=os.getpid(),
            ends_with_its_starter=bool(given["spawn_reaper"]),
            by_command=by_command,
            address=None if given["head"] else params.gcs_address,
            temp_dir=params.temp_dir and os.fspath(params.temp_dir),
            system_config=list(params._system_config or ()),
            version=ray.__version__,
            ports={name: port for name in _PORTS if isinstance(port := getattr(params, name, None), int)},
            environ={name: value for name, value in os.environ.items() if name.isascii() and _matters(name)},
        )
        if reply is None:
            start(node, *args, **kwargs)
            return
        _apply(params, reply)
        if by_command:
            _restore(ray, {})  # If the keeper has moved its ports, it has a new token too.
        # The keeper ends the node instead of the kernel, once it has noted why and looked at Ray's state.
        given["spawn_reaper"] = False
        node._raykeeper = _starting.reply = reply
        try:
            with _environment(reply["environ"]):
                start(*call.args, **call.kwargs)
        finally:
            _starting.reply = None
        _ask(run, type="Started", node=reply["node"], session=node.get_session_dir_path())
        learn(node)

    @functools.wraps(stop)
    def kill_all_processes(node: Any, *args: object, **kwargs: object) -> None:
        reply = getattr(node, "_raykeeper", None)
        if reply and is_exiting.is_set() and _ask(run, type="Leave"):
            return  # The keeper stops it when this process has gone, so its end cannot pass for the cause.
        if reply:
            _ask(run, type="Stop", node=reply["node"])
        stop(node, *args, **kwargs)

    node_type.__init__, node_type.kill_all_processes = init, kill_all_processes


def _matters(variable: str) -> bool:
    return variable.startswith("RAY_") or variable in (
        "TMPDIR",
        "PYTHONPATH",
        "CUDA_VISIBLE_DEVICES",
        ON_DEMAND,
    )


def _patch_daemons(services: Any, run: str) -> None:
    """Each gets a session of its own, so Ray stays up while the command handles a signal to its group."""
    spawn = services.ConsolePopen.__init__

    def init(process: Any, *args: object, **kwargs: Any) -> None:
        reply, prepare = getattr(_starting, "reply", None), kwargs.get("preexec_fn")

        def detach() -> None:
            os.setsid()
            for signum in reply["ignored_signals"] if reply else ():
                signal.signal(signum, signal.SIG_IGN)
            if prepare:
                prepare()

        spawn(process, *args, **({**kwargs, "preexec_fn": detach} if reply else kwargs))
        if reply:
            _ask(run, type="Daemon", node=reply["node"], pid=process.pid)

    services.ConsolePopen.__init__ = init


def _patch_job_ids(ray: Any) -> None:
    """The ids of jobs and tasks repeat in every cluster. Within one run they must not."""
    state, worker = ray._private.state, ray._private.worker
    count = state.next_job_id

    def next_job_id() -> object:
        job = count()
        with contextlib.suppress(Exception):
            with open(os.path.join(worker._global_node.get_session_dir_path(), _RUN_MARKER)) as marker:
                earlier_clusters = int(marker.read(100).split()[1])
            return ray.JobID.from_int(job.int() + earlier_clusters * _JOBS_IN_A_CLUSTER)
        return job

    state.next_job_id = next_job_id


def _patch_process_search(psutil: Any, run: str) -> None:
    """Ray looks for a cluster to join, and for what to stop, among all of the user's processes.

    Its search for the nodes of a cluster whose address it has must still see them all.
    """
    every_pid, every_process = psutil.pids, psutil.process_iter
    has_told = threading.Event()

    def pids() -> list[int]:
        found: list[int] = every_pid()
        return [pid for pid in found if _is_of(run, pid)] if getattr(_searching, "is_on", False) else found

    @functools.wraps(every_process)
    def process_iter(*args: object, **kwargs: object) -> object:
        is_stopping = _caller().endswith(_RAYS_COMMANDS)  # Only `ray stop` searches there.
        if is_stopping and not has_told.is_set():
            has_told.set()
            _ask(run, type="Stop")
        found = every_process(*args, **kwargs)
        is_narrowed = is_stopping or getattr(_searching, "is_on", False)
        return (process for process in found if _is_of(run, process.pid)) if is_narrowed else found

    psutil.pids, psutil.process_iter = pids, process_iter


def _is_of(run: str, pid: int) -> bool:
    """By its environment, not by descent, since the command may have started it on another host."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as environ:
            return os.fsencode(f"{VARIABLE}={run}") in environ.read().split(b"\0")
    except OSError:
        return False


def _moved(address: Any, run: str) -> Any:
    """An address of this host, with the port that the command's own `ray start` was given instead."""
    with contextlib.suppress(Exception), open(f"{run}.ports") as file:
        before, host, port, after = re.split(r"([\w.-]+):(\d+)", address, maxsplit=1)
        moved = json.load(file)[port]
        with socket.socket() as probe:
            probe.bind((host, 0))  # It fails for another host's address.
        return f"{before}{host}:{moved}{after}"
    return address


def _has_a_fallback() -> bool:
    """Whether the caller is in a `try` or `with` that starts Ray, or expects this error, if it finds none."""
    rays_own = tuple(f"{folder}/" for folder in sys.modules["ray"].__path__)
    calls = []
    for frame in traceback.extract_stack():
        if frame.filename != __file__ and not frame.filename.startswith(rays_own):
            with contextlib.suppress(OSError), open(frame.filename, "rb") as source:
                calls.append((source.read(), frame.lineno or 0))
    return has_a_fallback(calls)


def has_a_fallback(calls: list[tuple[bytes, int]]) -> bool:
    """`calls` are the source and the line of each frame. A handler may start Ray through any helper."""
    import ast

    trees = {}
    for source, _ in calls:
        with contextlib.suppress(SyntaxError, ValueError):
            trees[source] = ast.parse(source)
    inits = sum(ast.dump(tree).count("Name(id='ray', ctx=Load()), attr='init'") for tree in trees.values())
    for source, line in calls:
        for node in ast.walk(trees[source]) if source in trees else ():
            if isinstance(node, (ast.Try, ast.With)) and node.lineno <= line <= (
                node.body[-1].end_lineno or 0
            ):
                is_try = isinstance(node, ast.Try)
                said = "".join(map(ast.dump, node.handlers if isinstance(node, ast.Try) else node.items))
                catches_it = re.search(r"id='(?:(?:Base)?Exception|OSError)'|ExceptHandler\(body", said)
                if (
                    "id='ConnectionError'" in said
                    or (is_try and "attr='init'" in said)
                    or (catches_it and inits > 1)
                ):
                    return True
    return False


def _patch_discovery(services: Any, run: str) -> None:
    """Starts a cluster for whoever looks for one, as `ray status` does, and finds none."""

    def finding_a_cluster(find: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(find)
        def find_or_start(addr: str | None, *args: object, **kwargs: object) -> object:
            try:
                return find(_moved(addr, run), *args, **kwargs)
            except ConnectionError:
                if addr not in (None, "auto") or _has_a_fallback() or not _start_on_demand(services, run):
                    raise
            return find(addr, *args, **kwargs)

        return find_or_start

    search = services.find_gcs_addresses

    def find_gcs_addresses() -> object:
        """The command's own cluster, once it has one, is the one that it means."""
        _searching.is_on = True
        try:
            found = search()
        finally:
            _searching.is_on = False
        if len(found) > 1 and ON_DEMAND not in os.environ:
            with contextlib.suppress(OSError), open(f"{run}.address") as address:
                return found - {address.read()}
        return found

    vars(find_gcs_addresses).update(vars(search))
    services.find_gcs_addresses = find_gcs_addresses
    for name in ("canonicalize_bootstrap_address", "canonicalize_bootstrap_address_or_die"):
        setattr(services, name, finding_a_cluster(getattr(services, name)))


def _patch_client(builders: Any, run: str) -> None:
    choose = builders._get_builder_from_address
    builders._get_builder_from_address = lambda address: choose(_moved(address, run))


def _patch_address_file(run: str) -> None:
    """Keeps it in the private directory. In a temp dir that the command has chosen, it may be another's."""
    root = os.path.dirname(os.path.dirname(run))
    find = sys.modules["ray._private.utils"].get_ray_address_file

    def get_ray_address_file(temp_dir: str | None) -> str:
        path: str = find(temp_dir)
        if path.startswith(f"{root}/") or not os.path.exists(run):
            return path
        return f"{run}.address-{zlib.crc32(os.fsencode(os.path.realpath(path)))}"

    for module in filter(None, map(sys.modules.get, ("ray._common.utils", "ray._private.utils"))):
        vars(module)["get_ray_address_file"] = get_ray_address_file


def _start_on_demand(services: Any, run: str) -> bool:
    """Whether there is a cluster to find now."""
    if not os.path.exists(run):
        return False
    with open(f"{run}.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if services.find_gcs_addresses():
            return True
        reply = _ask(run, type="Demand", pid=os.getpid())
        if reply is None:
            return False
        # Not a pipe: the daemons inherit it.
        with open(f"{run}.output", "w+", errors="replace") as output:
            status = subprocess.call(
                [sys.executable, "-m", "ray.scripts.scripts", *reply["arguments"]],
                env={**os.environ, **reply["environ"]},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            if status != 0:
                output.seek(0)
                raise ConnectionError(
                    f"No Ray was running, and raykeeper could not start one:\n{output.read()}"
                )
        # With the file in place, a plain `ray.init()` would join it instead of starting its own.
        os.replace(reply["address_file"], f"{run}.address")
    return True


def patch(ray: Any) -> None:
    if run := os.environ.get(VARIABLE):
        services = ray._private.services
        _patch_process_search(services.psutil, run)
        _patch_daemons(services, run)
        _patch_node(ray, run)
        _patch_job_ids(ray)
        _patch_discovery(services, run)
        _patch_address_file(run)
        ray._raykeeper_moved = functools.partial(_moved, run=run)
        _patch_client(ray.client_builder, run)
