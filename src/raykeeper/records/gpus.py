"""What befell a node's GPUs. Their use is in its samples, `records.witness.HostSample`."""

from __future__ import annotations

from typing import Literal, NamedTuple

import msgspec

from raykeeper.records.witness import GpuUser

CHANNEL, EVENTS = "gpus", "events"
FAULTS_TABLE = "gpu_faults"  # In a summary, so that a GPU's past is known with no run opened.
XID, ECC, LOST, REMAP_FAILED, HUNG = "xid", "ecc", "lost", "remap-failed", "hung"

# A consequence only follows from something else, such as a kill. Wear has broken nothing yet.
Blame = Literal["hardware", "code", "unknown", "consequence", "wear"]


class XidMeaning(NamedTuple):
    """What an Xid says, and what to do about it, after NVIDIA's catalogue."""

    blame: Blame
    words: str
    remedy: str = "Reset the GPU with `nvidia-smi -r`, and keep work off it until then."


_RESTART = "Restart the machine, and have the GPU checked if it happens again."
_LINK = XidMeaning("hardware", "an error of NVLink", "Reset the GPUs, and have their links checked.")
_FIRMWARE = XidMeaning("hardware", "a failure of the GPU's firmware or driver")
_XIDS = {
    13: XidMeaning("code", "an exception in a kernel"),
    31: XidMeaning("code", "an access to an invalid address"),
    32: XidMeaning("code", "a corrupt stream of commands"),
    43: XidMeaning("consequence", "a program's work was stopped"),
    45: XidMeaning("consequence", "a program's work was cleared away"),
    48: XidMeaning("hardware", "an uncorrectable error of memory"),
    63: XidMeaning("wear", "a row of memory was retired"),
    64: XidMeaning("hardware", "a bad row of memory could not be retired"),
    79: XidMeaning("hardware", "the GPU fell off the bus", _RESTART),
    92: XidMeaning("wear", "many corrected errors of memory"),
    94: XidMeaning("hardware", "a contained error of memory", "Run the job again. The GPU is still usable."),
    95: XidMeaning("hardware", "an uncontained error of memory"),
    140: XidMeaning("hardware", "an unrecovered error of memory"),
    **dict.fromkeys((74, 144, 149), _LINK),
    **dict.fromkeys((62, 109, 119, 120, 143), _FIRMWARE),
}
_OTHERS = {
    ECC: _XIDS[48],
    LOST: XidMeaning("hardware", "the driver lost the GPU", _RESTART),
    REMAP_FAILED: _XIDS[64],
    HUNG: XidMeaning("unknown", "the driver stopped answering", "See whether `nvidia-smi` hangs there."),
}
_UNKNOWN = XidMeaning("unknown", "a fault that raykeeper does not know", "Look it up in NVIDIA's catalogue.")


class GpuEvent(msgspec.Struct, frozen=True, omit_defaults=True):
    """A fault of one GPU, or of the driver if `index` is None, and who was on it."""

    time: float
    kind: str
    index: int | None = None
    uuid: str = ""
    model: str = ""
    xid: int | None = None
    users: tuple[GpuUser, ...] = ()

    @property
    def meaning(self) -> XidMeaning:
        return _OTHERS.get(self.kind, _UNKNOWN) if self.xid is None else _XIDS.get(self.xid, _UNKNOWN)

    @property
    def words(self) -> str:
        return self.meaning.words if self.xid is None else f"Xid {self.xid}, {self.meaning.words}"
