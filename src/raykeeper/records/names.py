"""The names that Ray's state lacks: which process had a rank, and which ran a trial of Tune's."""

from __future__ import annotations

import msgspec

CHANNEL, RANKS, TRIALS = "names", "ranks", "trials"
# Files of a session that lie outside its logs. They are read as logs are.
ARTIFACT_CHANNEL = "artifacts"


class RankRecord(msgspec.Struct, frozen=True):
    """A process of this node that was found in one of PyTorch's process groups."""

    time: float
    pid: int
    rank: int


class TrialRecord(msgspec.Struct, frozen=True):
    """A process, on any node, that ran a trial."""

    time: float
    folder: str  # The trial's own, whose name holds its id.
    ip: str
    pid: int
    id: str = ""
