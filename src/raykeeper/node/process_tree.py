"""One life of a Ray node: the processes that `ray start` leaves, whoever supervises them now."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import signal
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from raykeeper.cleanup import inventory, places, removal
from raykeeper.host import processes
from raykeeper.host.processes import Process
from raykeeper.node.gateway_process import GATEWAY, GatewaySpec
from raykeeper.node.holder import NodeHolder
from raykeeper.node.plan import NodePlan
from raykeeper.node.state_files import NodeRecord
from raykeeper.raycompat.export_switch import start_environment
from raykeeper.raycompat.process import daemons
from raykeeper.raycompat.process.environment import stack_variables


def release_address(holder: NodeHolder) -> None:
    """Remove the address file of the holder's last node, once no node is to take its place."""
    if raylet := holder.record.last_raylet:
        daemons.remove_address_file(raylet)
        holder.update(last_raylet=None)


class NodeProcesses:
    """One life of a node. All that it knows is in the holder's record, from which a successor can go on."""

    def __init__(self, holder: NodeHolder, record: NodeRecord) -> None:
        self.record = record
        self._holder = holder
        self.folder = holder.folder
        self._offspring: dict[str, set[Process]] = defaultdict(set)  # Of each part that is restarted alone.

    @classmethod
    def start(cls, holder: NodeHolder, plan: NodePlan, gateway: GatewaySpec | None) -> NodeProcesses:
        for path in (holder.output, holder.announced):
            path.unlink(missing_ok=True)
        node = cls(holder, NodeRecord(pid_space=processes.pid_space(), started=time.time()))
        starting = dataclasses.replace(
            plan,
            environment=start_environment(plan.options, plan.environment, plan.ray)
            | stack_variables(plan.environment),
        )
        node._spawn([*plan.argv, *(gateway.ray_options if gateway else ())], starting)
        if gateway:
            node._save(replace(node.record, gateway=gateway, asides={GATEWAY: gateway.argv}))
            with contextlib.suppress(OSError):
                node.start_part(GATEWAY, plan)
        return node

    @property
    def is_here(self) -> bool:
        """False after a reboot or in a new container, where its pids are someone else's."""
        return self.record.pid_space == processes.pid_space()

    def exits(self) -> Mapping[int, int]:
        return self._holder.exits(self.record)

    def start_status(self) -> int | None:
        return self._holder.start_status(self.record)

    def family(self) -> list[Process]:
        return self._holder.family(self.record)

    def session_dir(self, plan: NodePlan) -> Path | None:
        """Even if its daemons died before they were seen."""
        known = self.record.session_dir
        return Path(known) if known else self._holder.find_session(self.record, plan)

    def learn_parts(self) -> None:
        """The oldest process of each kind is the part. A user's actor can only share its title."""
        record, family = self.record, self.family()
        parts = dict(record.parts)
        for process in sorted(family, key=lambda process: process.started):
            arguments = processes.arguments_of(process.pid)
            part = GATEWAY if tuple(arguments) == record.asides.get(GATEWAY) else daemons.part_of(arguments)
            if part is None or parts.setdefault(part, process) != process:
                continue
            if part in (daemons.GCS, daemons.RAYLET):
                record = replace(record, session_dir=daemons.session_dir_of(arguments))
            if part == daemons.RAYLET and not (record.raylet and record.raylet.node_id):
                record = replace(record, raylet=daemons.describe_raylet(process.pid, arguments))
            if part == daemons.DASHBOARD:
                record = replace(record, asides={**record.asides, part: tuple(arguments)})
                self._offspring[part] |= set(processes.descendants_in(family, process.pid))
        self._save(replace(record, parts=parts))

    def note_up(self) -> None:
        self._save(replace(self.record, was_up=True))

    def kill_part(self, part: str) -> None:
        self.learn_parts()
        parts = dict(self.record.parts)
        doomed = [*self._offspring.pop(part, ()), *filter(None, [parts.pop(part, None)])]
        for process in doomed:
            processes.send(process, signal.SIGKILL)
        processes.wait_for_exit(doomed, 2)
        self._save(replace(self.record, parts=parts))

    def start_part(self, part: str, plan: NodePlan) -> None:
        """Ray has no command for this, but its dashboard needs only the arguments that it had before."""
        self._spawn(self.record.asides[part], plan)

    def stop(self, *, gracefully: bool) -> list[Process]:
        """End its processes and remove its leftovers. Give the processes that would not die.

        Its address file stays: without one, a plain `ray.init()` here would start a Ray of its own.
        """
        record = self.record
        survivors = self._holder.kill(record, math.inf if gracefully else 0)
        if record.raylet:
            daemons.remove_leftovers(record.raylet)
            _remove_spilled_elsewhere(record.raylet)
            last = self._holder.record.last_raylet
            if last and Path(last.session_dir).parent != Path(record.raylet.session_dir).parent:
                release_address(self._holder)
        self._holder.update(node=None, last_raylet=record.raylet or self._holder.record.last_raylet)
        return survivors

    def _spawn(self, argv: Sequence[str], plan: NodePlan) -> None:
        def remember(anchor: Process) -> None:
            first, later = self.record.anchors[:1], self.record.anchors[1:]
            self.record = replace(self.record, anchors=(*first, *filter(processes.is_running, later), anchor))
            self._holder.update(node=self.record)

        self._holder.spawn(argv, plan, remember)

    def _save(self, record: NodeRecord) -> None:
        if record != self.record:
            self.record = record
            self._holder.update(node=record)


def _remove_spilled_elsewhere(raylet: daemons.Raylet) -> None:
    """Remove what this node spilled outside its session. Other nodes of the session may still be alive."""
    with contextlib.suppress(OSError):
        for spilled in inventory.of_spill_dirs(places.find(Path(raylet.session_dir))):
            if raylet.node_id and spilled.place.path.name.endswith(raylet.node_id):
                removal.remove(spilled, [inventory.FileKind.SCRATCH])
