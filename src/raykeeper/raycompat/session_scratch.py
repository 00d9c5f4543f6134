"""What Ray keeps in a session dir beside its logs, and has no use for once the session has ended."""

import re

from raykeeper.raycompat.layout import SOCKETS, SPILLED_PREFIX

_SCRATCH = re.compile(
    rf"{SOCKETS}|{SPILLED_PREFIX}\w*|runtime_resources|metrics|\w+_port_[0-9a-f]{{40,56}}"
    r"|(?:ports_by_node|node_ip_address)\.json(?:\.lock)?"
)


def is_scratch(name: str) -> bool:
    return _SCRATCH.fullmatch(name) is not None
