"""The files here are not named test_*, so only `make versions`, which names them, runs them."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.versions.user import User


@pytest.fixture
def user(request, tmp_path):
    assert (request.param.bin / "raykeeper").exists(), "`make versions` installs it"
    # pytest's own directories are too long for Ray's sockets.
    with (
        tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as temp_parent,
        contextlib.closing(User(request.param, tmp_path.resolve(), Path(temp_parent))) as user,
    ):
        yield user
