"""What the user chose for the collector."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from raykeeper.archive.keys import check_cluster_name
from raykeeper.errors import UsageError

DEFAULT_CLAIM = "raykeeper-archive"
#: The group `users`, to which `ray` belongs in Ray's images. Kubernetes adds any other user to it.
DEFAULT_FS_GROUP = 100


@dataclass(frozen=True)
class InjectSettings:
    """The options of `inject`."""

    archive: str | None = None  # A bucket's URL, or a directory as the pod sees it.
    claim: str | None = None
    secret: str | None = None
    service_account: str | None = None
    env: tuple[tuple[str, str], ...] = ()
    image: str | None = None
    cluster: str | None = None
    temp_dir: str | None = None
    share_processes: bool = False
    allow_stacks: bool = False
    gang_scheduled: bool = False
    fs_group: int | Literal["auto"] | None = "auto"
    upkeep: tuple[str, ...] = ()  # As options of `collect`.
    trims: bool = False

    def __post_init__(self) -> None:
        if self.cluster is not None:
            check_cluster_name(self.cluster)
        if self.claim and self.is_bucket:
            raise UsageError(
                f"The archive is either on the claim {self.claim} or at {self.archive}. "
                "Leave out --claim, or --archive and $RAYKEEPER_ARCHIVE."
            )

    @property
    def is_bucket(self) -> bool:
        return "://" in (self.archive or "")

    @property
    def archive_claim(self) -> str | None:
        return self.claim or (None if self.archive else DEFAULT_CLAIM)
