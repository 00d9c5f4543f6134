from __future__ import annotations

import os
import socket

import pytest

from raykeeper.errors import RaykeeperError
from raykeeper.host.ports import PortClaim, candidates, taken_by_others


def all_but(port: int) -> set[int]:
    return set(range(65536)) - {port}


def test_a_port_is_chosen_only_when_neither_claimed_nor_bound() -> None:
    claim = PortClaim(1)
    (port,) = claim.ports
    with pytest.raises(RaykeeperError, match="free TCP ports"):
        PortClaim(1, avoid=all_but(port))

    claim.release()
    with socket.create_server(("127.0.0.1", port)), pytest.raises(RaykeeperError, match="free TCP ports"):
        PortClaim(1, avoid=all_but(port))

    again = PortClaim(1, avoid=all_but(port))
    again.release()
    assert again.ports == (port,)


def test_ephemeral_ports_come_last_and_avoided_ones_never() -> None:
    ephemeral = range(25000, 61000)
    order = list(candidates(ephemeral, avoid={20001, 40000}))
    assert sorted(order) == [port for port in range(1024, 65536) if port not in (20001, 40000)]
    assert order == sorted(order, key=lambda port: port in ephemeral)


def test_a_listener_is_foreign_unless_one_of_our_pids_holds_it() -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert taken_by_others([port], our_pids=[]) == [port]
        assert taken_by_others([port], our_pids=[os.getpid()]) == []
    assert taken_by_others([port], our_pids=[]) == []
