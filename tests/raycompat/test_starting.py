"""The options and environment that we give `ray start`, and what we make of its output."""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from raykeeper.errors import UsageError
from raykeeper.raycompat.logs.failures import UNPLACEABLE
from raykeeper.raycompat.process.environment import (
    SHIM_DIR,
    command_environment,
    private_environment,
    usage_stats_enabled_in_config,
)
from raykeeper.raycompat.process.options import StartOptions, private_head_options
from raykeeper.raycompat.process.ports import ports_spoken_for, ports_to_choose, start_arguments
from raykeeper.raycompat.process.recognition import has_ray_start, ray_stop_arguments, temp_dir_of_start
from raykeeper.raycompat.process.start_errors import daemon_logs, start_error, start_warnings
from raykeeper.raycompat.shim.command_clusters import has_a_fallback


def options(line: str) -> StartOptions:
    return private_head_options(line.split())


@pytest.mark.parametrize("line", ["--address=auto", "--num-cpus 1 --block", "--no-redirect-output", "python"])
def test_options_that_make_no_sense_are_refused(line: str) -> None:
    with pytest.raises(UsageError):
        options(line)


def test_the_users_ports_win_and_are_not_chosen_again() -> None:
    given = options("--head --port 7000 --dashboard-port=7001 --min-worker-port 19998")
    environ = {"DASHBOARD_METRIC_PORT": "7002"}

    chosen = ports_to_choose(given, environ)

    assert {"--port", "--dashboard-port", "DASHBOARD_METRIC_PORT"}.isdisjoint(chosen)
    assert {"--metrics-export-port", "AUTOSCALER_METRIC_PORT"} <= set(chosen)
    assert ports_spoken_for(given, environ) == {7000, 7001, 7002, 19998, 19999}


@pytest.mark.parametrize(
    ("line", "rest"),
    [
        ("--num-cpus 2", "--min-worker-port=0 --max-worker-port=0 --num-cpus 2"),
        ("--worker-port-list 7000,7001", "--worker-port-list 7000,7001"),
    ],
)
def test_start_arguments(line: str, rest: str) -> None:
    arguments = start_arguments(options(line), "/t", {"--port": 20000, "AUTOSCALER_METRIC_PORT": 20001})
    assert " ".join(arguments) == f"start --head --temp-dir=/t --port=20000 {rest}"


@pytest.mark.parametrize(
    ("environ", "in_config", "name", "value"),
    [
        ({}, False, "RAY_USAGE_STATS_ENABLED", "0"),
        ({}, True, "RAY_USAGE_STATS_ENABLED", "1"),
        ({"RAY_USAGE_STATS_ENABLED": "1"}, False, "RAY_USAGE_STATS_ENABLED", "1"),
        ({"RAY_USAGE_STATS_ENABLED": "0"}, True, "RAY_USAGE_STATS_ENABLED", "0"),
        ({}, False, "RAY_AUTH_MODE", "token"),
        ({"RAY_AUTH_MODE": "disabled"}, False, "RAY_AUTH_MODE", "disabled"),
        ({"RAY_AUTH_TOKEN": "theirs"}, False, "RAY_AUTH_TOKEN", None),
        ({"RAY_AUTH_TOKEN_PATH": "/theirs"}, False, "RAY_AUTH_TOKEN_PATH", "/r/token"),
        ({}, False, "PYTHONPATH", SHIM_DIR),
        ({"PYTHONPATH": "/a:/b"}, False, "PYTHONPATH", f"{SHIM_DIR}:/a:/b"),
        ({"PYTHONUNBUFFERED": ""}, False, "PYTHONUNBUFFERED", ""),
    ],
)
def test_driver_environment(environ: dict[str, str], in_config: bool, name: str, value: str | None) -> None:
    private = private_environment(
        environ, root=Path("/r"), token_file=Path("/r/token"), usage_stats=in_config
    )
    driver = command_environment(
        private, socket=Path("/r/socket"), wrappers=Path("/r/shim"), needs_shim=False
    )
    assert driver.get(name) == value


@pytest.mark.parametrize(("text", "enabled"), [('{"usage_stats": true}', True), ("[]", False), ("{", False)])
def test_usage_stats_config(tmp_path: Path, text: str, enabled: bool) -> None:
    (tmp_path / "config").write_text(text)
    assert usage_stats_enabled_in_config({"RAY_USAGE_STATS_CONFIG_PATH": str(tmp_path / "config")}) is enabled


def test_the_error_is_the_last_exception_without_frames() -> None:
    output = """Traceback (most recent call last):
  File "a.py", line 1, in f
KeyError: 1

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "a.py", line 2, in g
    raise RuntimeError(
RuntimeError: Failed to start GCS.
 Last lines of its log
2026-01-01 10:00:00,000\tINFO scripts.py:1 -- \x1b[37mLocal node IP\x1b[39m: 127.0.0.1
"""
    assert start_error(output) == "RuntimeError: Failed to start GCS.\n Last lines of its log"
    assert start_error("No token.\nError: No token.\nagain\nagain\n") == "No token.\nagain\nagain"


def test_a_failed_check_is_shown_and_its_native_stack_is_not() -> None:
    retry = "[2026-01-01 10:00:00,292 E 7 7] (ray_init) redis_context.cc:806: Failed to connect to Redis.\n"
    output = (
        "[2026-01-01 10:00:00,281 W 7 7] network_util.cc:330: Failed to determine local IP\n"
        + retry * 40
        + "[2026-01-01 10:00:01,307 C 7 7] (ray_init) redis_store_client.cc:141:  "
        "An unexpected system state has occurred. You have likely discovered a bug in Ray. "
        "Check failed: Connect() Status not OK: RedisError\n"
        "*** StackTrace Information ***\n"
        + "/v/ray/_raylet.so(+0x179326a) [0x7f7d1c99326a] ray::operator<<()\n/v/bin/python() [0x5e4902]\n"
        * 20
        + "PC: @     0x7f0000000001  (unknown)  raise\n    @     0x7f0000000002  (unknown)  abort\n"
    )

    assert (
        start_error(output)
        == "Check failed: Connect() Status not OK: RedisError\nFailed to connect to Redis."
    )


def test_the_fatal_line_of_this_starts_raylet_comes_before_rays_time_out(tmp_path: Path) -> None:
    (tmp_path / "logs").mkdir()
    for name, modified, words in (
        ("raylet.out", 50, "long ago"),
        ("raylet.1.out", 150, "no agent"),
        ("raylet.1.err", 150, "no agent"),
    ):
        log = tmp_path / "logs" / name
        log.write_text(
            f"[2026-01-01 10:00:00,716 C 9 9] (raylet) node_manager.cc:3576:  Check failed: {words}\n"
        )
        os.utime(log, (modified, modified))
    os.mkfifo(tmp_path / "logs/gcs_server.out")

    error = start_error("Exception: The current node timed out.\n", daemon_logs(tmp_path, since=100))

    assert error == "Check failed: no agent\nException: The current node timed out."


def test_work_that_asks_for_nothing_is_not_unplaceable() -> None:
    line = "The lease with ID 1 cannot be scheduled right now. It requires {} for placement, however"

    assert not UNPLACEABLE.search(line.encode())
    assert UNPLACEABLE.search(line.replace("{}", "{GPU: 1}").encode())


def test_only_complaints_are_repeated_after_a_start() -> None:
    output = (
        "2026-01-01 10:00:00,000\tINFO scripts.py:1 -- Ray runtime started.\n"
        "2026-01-01 10:00:00,000\tERROR services.py:2 -- Failed to start the dashboard \n"
    )
    assert start_warnings(output) == ["Failed to start the dashboard"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("ray status || ray start --head", True),
        ('if ! ray status; then\n  "$VENV"/bin/ray start --head\nfi', True),
        ('echo "starting" && ray  start --head', True),
        ('"$RAY" start --head', True),
        ('subprocess.run(["ray", "start", "--head"])', True),
        ('os.system(f"ray start --head --port {port}")', True),
        ('print("ray start is needed first")', False),
        ("# ray start --head\nray status", False),
        ('ray status || { echo "Run ray start first"; exit 1; }', False),
        ("echo run ray start first", False),
        ("python xray start", False),
        ('ray_cli("start", "--head", "--num-cpus=1")', True),
        ("cli start --port=1 --head", True),
        ("while ray status >/dev/null; do sleep 1; done", True),
        ("while ! ray status >/dev/null; do sleep 1; done", False),
    ],
)
def test_a_script_that_starts_ray_itself(script: str, expected: bool) -> None:
    assert has_ray_start(script) is expected


@pytest.mark.parametrize(
    ("handler", "more", "expected"),
    [
        ("except ConnectionError: pass", "", True),
        ("except Exception: local()", "def local(): ray.init(num_cpus=1)", True),
        ("except: local()", "def local(): ray.init(num_cpus=1)", True),
        ("except Exception: log(); raise", "", False),
        ("except KeyError: local()", "def local(): ray.init(num_cpus=1)", False),
    ],
)
def test_a_program_that_starts_ray_if_it_finds_none(handler: str, more: str, expected: bool) -> None:
    source = f"def connect(): ray.init(address='auto')\ntry:\n    connect()\n{handler}\n{more}".encode()
    assert has_a_fallback([(source, 3), (source, 1)]) is expected
    on_one_line = source.replace(b"try:\n    ", b"try: ")
    assert has_a_fallback([(on_one_line, 2), (on_one_line, 1)]) is expected


@pytest.mark.parametrize(
    ("command", "again"),
    [
        ("/v/bin/python3 /v/bin/ray stop -f", "/v/bin/python3 -m ray.scripts.scripts stop -f"),
        ("python -I -m ray.scripts.scripts stop", "python -m ray.scripts.scripts stop"),
        ("python /v/bin/ray job stop raysubmit_1", None),
        ("timeout 20 /v/bin/ray stop", None),
        ("python train.py stop", None),
    ],
)
def test_the_process_of_a_ray_stop(command: str, again: str | None) -> None:
    assert ray_stop_arguments(command.split()) == (again and again.split())


def test_a_start_with_two_temp_dirs_works_in_the_last() -> None:
    arguments = ["ray", "start", "--temp-dir", "/first", "--head", "--temp-dir=/last"]
    assert temp_dir_of_start(arguments, {}) == Path("/last")
