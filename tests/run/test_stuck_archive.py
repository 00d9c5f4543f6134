"""What `collect` says and leaves when it is stopped while its archive does not answer."""

import signal
import socket
from collections.abc import Iterator

import pytest

from tests.doubles.clouds import write
from tests.run.runs import Runs
from tests.testbed.waiting import wait_until

_COLLECT = """
import sys
from raykeeper.archive.stores import location
from raykeeper.cli import recorders
from raykeeper.cli.main import main
from raykeeper.collect import drain
location._CHECK_PATIENCE = recorders._SAME_SIGNAL_SECONDS = drain._SILENT = 0
recorders._QUIET_SECONDS = 0.1
sys.argv = ["raykeeper", "collect", "--temp-dir", "ray", "--archive", "s3://bucket/p"]
main()
"""


@pytest.fixture
def stuck(runs: Runs) -> Iterator[Runs]:
    write(runs.home / "ray/session_2026-01-02_03-04-05_000000_1/logs/raylet.out", "precious\n")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        runs.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        yield runs


def stop_twice(runs: Runs, signum: int, after: str | None = None) -> tuple[str, str]:
    """Gives the last two lines."""
    with open(runs.home / "said", "wb") as said:
        collect = runs.spawn(runs.python(_COLLECT), stderr=said)
    if after:
        runs.wait_for_file(after)
    for words in ("Recording Ray's logs", "Still saving"):
        wait_until(lambda words=words: words in (runs.home / "said").read_text(), 15, words)
        collect.send_signal(signum)
    assert collect.wait(10) == 1
    *_, cause, advice = (runs.home / "said").read_text().splitlines()
    return cause, advice


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_ends_the_wait_with_the_cause_and_the_advice(stuck: Runs, signum: int) -> None:
    stuck.environ.update(AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret")

    cause, advice = stop_twice(stuck, signum)

    assert "s3://bucket/p has not answered" in cause
    assert "raykeeper import" in advice


def test_a_login_that_hangs_is_named_and_ends_with_the_collector(stuck: Runs) -> None:
    helper = stuck.write("hang", "#!/bin/sh\nsleep 600 &\ntouch hanging\nwait\n")
    helper.chmod(0o755)
    config = stuck.write("config", f"[default]\ncredential_process = {helper}\n")
    stuck.environ["AWS_CONFIG_FILE"] = str(config)

    cause, _ = stop_twice(stuck, signal.SIGTERM, after="hanging")

    assert "No credentials have come from the AWS profile default" in cause
    wait_until(lambda: not stuck.processes(), 10, "the login's processes to end")
