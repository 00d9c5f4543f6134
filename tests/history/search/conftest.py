import os
import shutil
import subprocess

import pytest
from click.testing import CliRunner

from raykeeper.cli.main import raykeeper
from tests.testbed.tools import Unavailable


@pytest.fixture
def ours():
    """Runs the command in this process, since the differential tests make hundreds of calls."""

    def run(archive, *arguments):
        return CliRunner().invoke(
            raykeeper, ["grep", "--archive", str(archive), *arguments], catch_exceptions=False
        )

    return run


@pytest.fixture(scope="session")
def gnu():
    if not shutil.which("grep") or b"GNU" not in subprocess.run(["grep", "-V"], capture_output=True).stdout:
        raise Unavailable("GNU grep is not installed")

    def run(directory, *arguments):
        environment = {"LC_ALL": "C", "PATH": os.environ["PATH"]}
        return subprocess.run(
            ["grep", "-aH", *arguments], cwd=directory, env=environment, capture_output=True
        )

    return run
