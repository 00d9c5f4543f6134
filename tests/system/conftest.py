"""Fixtures for tests that need several machines."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from tests.testbed import docker_sandbox
from tests.testbed.machines import Network
from tests.testbed.tools import Unavailable


@pytest.fixture
def network(tmp_path: Path) -> Iterator[Network]:
    """An empty network. Machines added to it lose power when the test ends."""
    with Network(tmp_path / "network") as network:
        yield network


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        for value in (getattr(item, "funcargs", None) or {}).values():
            if isinstance(value, Network):
                report.sections.append(("Spawned on the machines", value.report()))
    return report


@pytest.fixture
def memory_cgroup():
    with docker_sandbox.child_cgroup() as name:
        limits = [
            path
            for file in ("memory.limit_in_bytes", "memory.max")
            for path in Path("/sys/fs/cgroup").glob(f"**/{name}/{file}")
        ]
        if not limits:
            raise Unavailable("this host's memory cgroup cannot be divided")
        limits[0].write_text(str(150 << 20))
        yield limits[0].parent
