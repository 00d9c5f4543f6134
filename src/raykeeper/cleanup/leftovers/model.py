"""What a survey saw, and what it concludes. Each reason is a sentence, and may quote untrusted text."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from raykeeper.cleanup.places import PinnedPath
from raykeeper.host.owner import DirectoryOwner, OwnerState
from raykeeper.host.processes import Process
from raykeeper.host.tcp_probe import Answer

AddressAnswer = Answer | Literal["malformed"]


@dataclass(frozen=True)
class SessionProcess:
    """A process of a Ray session, or a descendant of one."""

    process: Process
    uid: int
    session: Path
    daemon: str = ""  # The program, for a GCS or a raylet.
    address: str = ""
    is_head: bool = False
    slurm_job: str = ""
    is_proven: bool = True  # False where only its command line could be read.
    is_anchored: bool = False  # It is a daemon that `raykeeper start` started.


@dataclass(frozen=True)
class StartingProcess:
    """A `ray start` that has not finished, or a supervisor that is about to run one."""

    process: Process
    uid: int
    temp_dir: Path
    since: float
    is_supervisor: bool = False


@dataclass(frozen=True)
class SupervisedNode:
    """A node of `raykeeper start`. Only a caller that may import `node` can know of it."""

    name: str
    supervisor: Process | None
    processes: tuple[Process, ...] = ()
    session: Path | None = None
    address: str = ""
    slurm_job: str = ""


@dataclass(frozen=True)
class ObservedSession:
    """A session dir, and the signs of its being in use."""

    place: PinnedPath
    on_shared_disk: bool = False
    is_held: bool = False  # The kernel says that its daemons' logs or its sockets are in use, by anyone.
    has_run: bool = True  # A raylet has come up in it.
    modified: float = 0.0
    holders: tuple[Process, ...] = ()  # Of those that we can see, with something in it open.
    trouble: str = ""  # Why it could not be examined.


@dataclass(frozen=True)
class ObservedPrivateDir:
    """A private directory of `raykeeper run`, and what became of its owner."""

    place: PinnedPath
    owner: DirectoryOwner | None
    fate: OwnerState = OwnerState.OUT_OF_SIGHT
    on_shared_disk: bool = False
    holders: tuple[Process, ...] = ()
    front: Process | None = None  # What takes the owner's signals, if that is another process.
    trouble: str = ""  # Why not all of it could be examined.


@dataclass(frozen=True)
class ObservedAddress:
    """An address file, and how its address answered."""

    place: PinnedPath
    address: str
    answer: AddressAnswer = "untried"
    on_shared_disk: bool = False
    trouble: str = ""  # Why it could not be read.


@dataclass(frozen=True)
class HostObservations:
    """Everything that one look at this host saw."""

    uid: int  # Who looked.
    now: float
    members: tuple[SessionProcess, ...] = ()
    starters: tuple[StartingProcess, ...] = ()
    supervised: tuple[SupervisedNode, ...] = ()
    sessions: tuple[ObservedSession, ...] = ()
    private_dirs: tuple[ObservedPrivateDir, ...] = ()
    addresses: tuple[ObservedAddress, ...] = ()
    ancestors: frozenset[Process] = frozenset()  # This process, and all that it descends from.
    problems: tuple[str, ...] = ()


class Usage(enum.Enum):
    """Whether a directory or an address file is still in use."""

    IN_USE = "in use"
    STALE = "stale"  # Of an address file.
    ABANDONED = "abandoned"  # Of a directory.
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class LiveCluster:
    """What one user, in one Slurm job or none, runs of a cluster on this host."""

    address: str  # Empty until it is known.
    uid: int
    slurm_job: str
    session: Path | None  # None for a supervisor that has no node at present.
    processes: tuple[Process, ...]
    is_starting: bool = False
    is_proven: bool = True  # False where only command lines could be read, as for another user's.
    contains_us: bool = False
    is_anchored: bool = False  # `raykeeper start` started it, whether or not its record was found.
    supervised_as: str = ""  # Its name in `raykeeper status`.
    run_by: Process | None = None  # The `raykeeper run` that it belongs to.

    @property
    def temp_dir(self) -> Path | None:
        return self.session and self.session.parent


@dataclass(frozen=True)
class AddressFile:
    """A file in which Ray left a cluster's address, and whether that is stale."""

    place: PinnedPath
    address: str
    state: Usage
    reason: str
    used_by: tuple[LiveCluster, ...] = ()  # Empty if it is in use only because its address answers.


@dataclass(frozen=True)
class OrphanProcess:
    """A process of a dead cluster."""

    process: Process
    uid: int
    slurm_job: str
    session: Path
    reason: str


@dataclass(frozen=True)
class RayDirectory:
    """A session dir, or a private directory of `raykeeper run` with the sessions in it."""

    place: PinnedPath
    state: Usage
    reason: str
    sessions: tuple[PinnedPath, ...] = ()
    slurm_job: str = ""
    owner: DirectoryOwner | None = None
    used_by: tuple[LiveCluster, ...] = ()


@dataclass(frozen=True)
class HostSurvey:
    """The clusters, processes, directories and address files of Ray on this host."""

    uid: int
    address_files: tuple[AddressFile, ...] = ()
    clusters: tuple[LiveCluster, ...] = ()
    orphans: tuple[OrphanProcess, ...] = ()
    directories: tuple[RayDirectory, ...] = ()
    problems: tuple[str, ...] = ()  # Places that could not be examined.

    @property
    def temp_dirs(self) -> set[Path]:
        seen = [one.place for one in self.directories] + [one.place for one in self.address_files]
        return {place.path.parent for place in seen}
