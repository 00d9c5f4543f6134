"""One read-only look at what Ray has on this host."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from raykeeper.cleanup import places
from raykeeper.cleanup.leftovers import in_use
from raykeeper.cleanup.leftovers.decisions import judge
from raykeeper.cleanup.leftovers.model import (
    AddressAnswer,
    HostObservations,
    HostSurvey,
    ObservedAddress,
    ObservedPrivateDir,
    ObservedSession,
    SupervisedNode,
)
from raykeeper.cleanup.leftovers.process_scan import ProcessScan
from raykeeper.host.files import NotRegularError, open_regular
from raykeeper.host.owner import PRIVATE_PREFIX, OwnerState, fate_of, read_owner
from raykeeper.host.processes import is_running
from raykeeper.host.tcp_probe import Deadline, probe_all
from raykeeper.raycompat.logs.layout import SESSION_NAME
from raykeeper.raycompat.process.lifecycle import ADDRESS_FILE, temp_dir_in

_LONGEST_ADDRESS = 300
_PRIVATE_NAME_LENGTH = len(PRIVATE_PREFIX) + 8


def survey(
    temp_dirs: Iterable[Path] = (),
    *,
    environ: Mapping[str, str] = os.environ,
    supervised: Sequence[SupervisedNode] = (),
    patience: float = 1.0,
) -> HostSurvey:
    """Look in Ray's usual places, in `temp_dirs`, and wherever this user's Ray processes work.

    An address that stays silent for `patience` seconds does not answer. Paths in the result hold no links.
    """
    scan = ProcessScan()
    members = scan.members(supervised)
    roots = [Path(root) for root in (environ.get("RAY_TMPDIR"), environ.get("TMPDIR"), "/tmp") if root]
    named = list(temp_dirs)
    used = [member.session.parent for member in members if member.uid == os.geteuid()]
    search = _Search(scan)
    for parent in [*roots, Path("/var/tmp"), *named]:
        search.for_private_dirs(parent)
    for temp_dir in [*map(temp_dir_in, roots), *named, *used]:
        search.temp_dir(temp_dir)
    answers = ask_each((found.address for found in search.addresses if not found.trouble), patience)
    return judge(
        HostObservations(
            uid=os.geteuid(),
            now=time.time(),
            members=tuple(members),
            starters=tuple(scan.starters(members, supervised)),
            supervised=tuple(scan.locate(node) for node in supervised),
            sessions=tuple(search.sessions),
            private_dirs=tuple(search.private_dirs.values()),
            addresses=tuple(replace(a, answer=answers.get(a.address, a.answer)) for a in search.addresses),
            ancestors=scan.ancestors,
            problems=tuple(dict.fromkeys(search.problems)),
        )
    )


class _Search:
    def __init__(self, scan: ProcessScan) -> None:
        self.sessions: list[ObservedSession] = []
        self.private_dirs: dict[Path, ObservedPrivateDir] = {}
        self.addresses: list[ObservedAddress] = []
        self.problems: list[str] = []
        self._scan = scan
        self._temp_dirs: set[Path] = set()

    def for_private_dirs(self, parent: Path) -> None:
        with self._noting_trouble(parent):
            parent = places.resolve(parent)
            with places.opened(parent) as folder:
                names = sorted(os.listdir(folder))
            for path in [parent, *(parent / name for name in names if _is_private_name(name))]:
                self._private_dir(path)

    def temp_dir(self, path: Path) -> None:
        with self._noting_trouble(path):
            path = places.resolve(path)
            self._private_dir(path.parent)
            self._resolved_temp_dir(path)

    def _resolved_temp_dir(self, path: Path) -> None:
        if path in self._temp_dirs:
            return
        self._temp_dirs.add(path)
        with places.opened(path) as folder:
            for name in sorted(os.listdir(folder)):
                with self._noting_trouble(path / name):
                    if SESSION_NAME.fullmatch(name) and _is_directory(name, folder):
                        self.sessions.append(self._session(path / name, folder))
                    elif name == ADDRESS_FILE and path.parent not in self.private_dirs:
                        self.addresses.append(self._address_file(path / name, folder))

    def _private_dir(self, path: Path) -> None:
        if not _is_private_name(path.name) or path in self.private_dirs:
            return
        with self._noting_trouble(path):
            status = path.lstat()
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
                return
            with places.opened(path) as folder:
                owner = read_owner(folder)
                self.private_dirs[path] = ObservedPrivateDir(
                    places.describe(path, folder),
                    owner,
                    fate_of(owner) if owner else OwnerState.OUT_OF_SIGHT,
                    places.is_on_shared_disk(folder),
                    self._scan.holders_of(path),
                    owner.front if owner and owner.front and is_running(owner.front) else None,
                )
            known = len(self.problems)
            with self._noting_trouble(temp_dir_in(path)):
                self._resolved_temp_dir(temp_dir_in(path))
            self.private_dirs[path] = replace(
                self.private_dirs[path], trouble=" ".join(self.problems[known:])
            )

    def _session(self, path: Path, parent: int) -> ObservedSession:
        place = places.place_of(path, parent)
        if place.uid != os.geteuid():
            return ObservedSession(place, trouble="it is another user's")
        try:
            with places.reopened(place) as folder:
                is_shared = places.is_on_shared_disk(folder)
                return ObservedSession(
                    place,
                    is_shared,
                    is_held=not is_shared and in_use.is_held(folder),
                    has_run=in_use.has_had_a_raylet(folder),
                    modified=in_use.last_change(folder),
                    holders=self._scan.holders_of(path),
                )
        except NotADirectoryError:
            return ObservedSession(place, trouble="a link or a file stands where Ray keeps a directory")
        except OSError as error:
            self._note_unexamined(in_use.culprit(error, path), error)
            return ObservedSession(place, trouble=str(error.strerror))

    def _address_file(self, path: Path, parent: int) -> ObservedAddress:
        place = places.place_of(path, parent)
        try:
            with open(open_regular(path.name, parent), "rb") as file:
                places.require_same(place, places.describe(path, file.fileno()))
                address = file.read(_LONGEST_ADDRESS).decode(errors="replace").strip()
        except OSError as error:
            if place.uid == os.geteuid():
                self._note_unexamined(path, error)
            return ObservedAddress(place, "", trouble=str(error.strerror))
        return ObservedAddress(place, address, on_shared_disk=places.is_on_shared_disk(parent))

    def _note_unexamined(self, path: Path, error: OSError) -> None:
        """What has just gone or changed, or is none of Ray's files, is no problem."""
        if not isinstance(error, FileNotFoundError | places.ReplacedError | NotRegularError):
            self.problems.append(f"Could not examine {path}: {error.strerror}.")

    @contextlib.contextmanager
    def _noting_trouble(self, path: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            self.problems.append(f"Could not look in {path}: {error.strerror}.")


def _is_private_name(name: str) -> bool:
    return name.startswith(PRIVATE_PREFIX) and len(name) == _PRIVATE_NAME_LENGTH


def _is_directory(name: str, parent: int) -> bool:
    return stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)


def split_address(address: str) -> tuple[str, int] | None:
    host, _, port = address.rpartition(":")
    is_port = port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536
    return (host.strip("[]"), int(port)) if is_port and host.isprintable() and host.strip("[]") else None


def ask_each(addresses: Iterable[str], patience: float) -> dict[str, AddressAnswer]:
    targets = {address: split_address(address) for address in addresses}
    answers = probe_all(filter(None, targets.values()), Deadline.after(patience))
    return {address: answers[target] if target else "malformed" for address, target in targets.items()}


def spellings_of(address: str) -> frozenset[str]:
    """Ray names a cluster by an IP address. A user may give a host name, or localhost for this host."""
    import psutil

    host, port = split_address(address) or ("", 0)
    hosts = {host}
    with contextlib.suppress(OSError, UnicodeError):
        hosts |= {str(found[4][0]) for found in socket.getaddrinfo(host, port)}
    if any(one.startswith("127.") or one == "::1" for one in hosts):
        hosts |= {own.address for each in psutil.net_if_addrs().values() for own in each}
    return frozenset(f"[{one}]:{port}" if ":" in one else f"{one}:{port}" for one in hosts)
