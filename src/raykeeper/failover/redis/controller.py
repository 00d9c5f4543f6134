"""Acts on `decisions`: keeps this machine's Redis, Sentinel and forwarder as they should be."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import redis

from raykeeper.failover.election import decisions
from raykeeper.failover.election.decisions import HeadMandate, RedisStep
from raykeeper.failover.election.peer_monitor import BEAT, HANDOVER, PeerMonitor, fields, redis_of
from raykeeper.failover.election.peer_state import PeersView
from raykeeper.failover.peers import load_peering
from raykeeper.failover.plan import PeerPlan
from raykeeper.failover.redis import configs
from raykeeper.failover.redis.daemons import FORWARDER, REDIS, SENTINEL, RedisDaemons
from raykeeper.host.files import write_atomically
from raykeeper.host.python_call import python_call
from raykeeper.node.health.probes import answers
from raykeeper.node.journal import Journal
from raykeeper.node.slots import Slot

_TICK = 0.25
_BEAT_EVERY, _TRIM_EVERY = 1.0, 5.0
# A new primary's count must pass whatever the old one added before it noticed.
_NEW_PRIMARYS_LEAD = 100
_SAY_AFTER = 3.0
_PING = b"PING\r\n"  # A refusal is an answer too, so this needs no password.

_REWRITE_SLACK = 64 << 20


class RedisController:
    """Keeps this machine's Redis in the role that the election gives it.

    `mandate` and `view` may be read from any thread.
    """

    def __init__(self, plan: PeerPlan, slot: Slot, head_slot: Slot | None, journal: Journal) -> None:
        self._plan = plan
        self._peering = peering = plan.peering
        self._journal = journal
        questions = {
            REDIS: partial(answers, (peering.ip, peering.redis_port), _PING),
            SENTINEL: partial(answers, (peering.ip, peering.sentinel_port), _PING),
            FORWARDER: partial(answers, peering.probe_socket, b""),
        }
        self._daemons = RedisDaemons(slot, plan.worker.environment, questions)
        if load_peering(slot.folder) != peering:
            for name in (FORWARDER, SENTINEL, REDIS):  # Any that run have other settings.
                self._daemons.kill(name)
            peering.save(slot.folder)
        folders = [str(one.folder) for one in (slot, head_slot) if one]
        self._forwarder = [*python_call("raykeeper.failover.proxy.forwarder"), *folders]
        self._monitor = PeerMonitor(peering)
        self._redis = redis_of(peering, peering.ip)
        self._beaten_at = self._acted_at = self._trimmed_at = 0.0
        self._beaten_in: int | None = None
        self._pending: tuple[str, float] = ("", 0.0)
        self._said = ""
        self.view = self._monitor.view()
        self.mandate = HeadMandate("keep", "Looking for the other peers.")

    def turn(self, wake: Callable[[], None]) -> None:
        """`wake` is called when the mandate has changed."""
        self._monitor.changed.wait(_TICK)
        self._monitor.changed.clear()
        view = self.view = self._monitor.view()
        for name, reason in self._daemons.faults():
            self._journal.note("helper-died", f"{reason} Restarting it.", part=name)
        with contextlib.suppress(OSError, redis.RedisError):  # The next look shows what came of it.
            self._start_daemons(view)
            if self._peering.is_peer:
                self._tend_store(view)
                self._trim_state_dir(view)
        if self._peering.is_peer:
            before, self.mandate = self.mandate, decisions.mandate(view, self._peering.ip)
            if before.verdict != self.mandate.verdict:
                wake()

    def stop(self) -> None:
        self._daemons.stop()

    def _start_daemons(self, view: PeersView) -> None:
        daemons, peering, folder = self._daemons, self._peering, self._plan.state_dir
        if daemons.is_due(FORWARDER):
            daemons.start(FORWARDER, self._forwarder)
        if not peering.is_peer:
            return
        if daemons.is_due(REDIS):
            remove_drafts(folder)
            write_atomically(
                folder / "redis.conf", configs.redis_config(peering, folder).encode(), durable=True
            )
            daemons.start(REDIS, [self._plan.server, str(folder / "redis.conf")])
        own = view.sentinels.get(peering.ip)
        if own and own.is_tilted and self._may_act():
            self._journal.note("peers", "Sentinel was frozen, and would not vote for 30 s. Restarting it.")
            daemons.kill(SENTINEL)
        asked = all(peer.sentinel != "unasked" for peer in view.peers.values())
        if daemons.is_due(SENTINEL) and asked and peering.ip in view.redises:
            path = folder / "sentinel.conf"
            earlier = path.read_text(errors="replace") if path.exists() else ""
            if election := decisions.first_election(view, configs.election_in(earlier)):
                write_atomically(
                    path, configs.sentinel_config(peering, folder, election, earlier).encode(), durable=True
                )
                daemons.start(SENTINEL, [self._plan.server, str(path), "--sentinel"])
                self._monitor.be_alert()

    def _tend_store(self, view: PeersView) -> None:
        me, now = self._peering.ip, time.monotonic()
        step = decisions.store_step(view, me)
        if step.action not in ("none", "wait") and self._may_act():
            self._redis.together(*self._commands_for(step))
            self._monitor.be_alert()
            self._say(step.reason, aloud=step.action != "relink")
        elected = view.elected
        is_headless = elected is None or view.minority_for > 0
        self._say_if_it_lasts(
            decisions.why_no_head(view, me) if is_headless else step.reason if step.action == "wait" else ""
        )
        if elected and decisions.may_write(view, me) and now - self._beaten_at >= _BEAT_EVERY:
            if self._beaten_in == elected.epoch:
                self._redis.call("INCR", BEAT)
            else:
                # An earlier request that this peer step down must not outlast its next election.
                self._redis.together(("INCRBY", BEAT, _NEW_PRIMARYS_LEAD), ("DEL", HANDOVER))
            self._beaten_at, self._beaten_in = now, elected.epoch

    def _trim_state_dir(self, view: PeersView) -> None:
        own, now = view.redises.get(self._peering.ip), time.monotonic()
        if own is None or (own.follows and not own.is_linked) or now - self._trimmed_at < _TRIM_EVERY:
            return
        self._trimmed_at = now
        remove_snapshot(self._plan.state_dir)
        if is_rewrite_due(fields(self._redis.call("INFO"))):
            self._redis.call("BGREWRITEAOF")

    def _commands_for(self, step: RedisStep) -> list[tuple[str | int, ...]]:
        alone, follow = ("REPLICAOF", "NO", "ONE"), ("REPLICAOF", step.primary, self._peering.redis_port)
        # Sentinel does not log in again on a connection that was refused.
        admit = [("ACL", "SETUSER", configs.PEER, "on"), ("CLIENT", "KILL", "USER", "default")]
        commands: dict[str, list[tuple[str | int, ...]]] = {
            "lead": [alone, *admit],
            "follow": [follow],
            "open": [*admit],
            "close": [("ACL", "SETUSER", configs.PEER, "off"), ("CLIENT", "KILL", "USER", configs.PEER)],
            "relink": [alone, follow],
        }
        return commands[step.action]

    def _may_act(self) -> bool:
        """At most once a tick, so that the last command shows in the view before the next is given."""
        now = time.monotonic()
        if now - self._acted_at < _TICK:
            return False
        self._acted_at = now
        return True

    def _say_if_it_lasts(self, reason: str) -> None:
        if reason != self._pending[0]:
            self._pending = reason, time.monotonic()
        elif reason and time.monotonic() - self._pending[1] >= _SAY_AFTER:
            self._say(reason)

    def _say(self, reason: str, *, aloud: bool = True) -> None:
        if reason and reason != self._said:
            self._said = reason
            self._journal.note("peers", reason, aloud=aloud)


def is_rewrite_due(info: Mapping[str, str]) -> bool:
    """From Redis's INFO. Redis itself rewrites its log when that grows, but not when the state shrinks."""
    if "1" in (info.get("aof_rewrite_in_progress"), info.get("aof_rewrite_scheduled")):
        return False
    return int(info.get("aof_current_size", 0)) > 2 * int(info.get("used_memory_dataset", 0)) + _REWRITE_SLACK


def remove_snapshot(folder: Path) -> None:
    """A replica keeps the copy that it was sent, and never reads it again: it starts from its log."""
    with contextlib.suppress(OSError):
        (folder / "dump.rdb").unlink()


def remove_drafts(folder: Path) -> None:
    """A Redis that is killed during a copy or a rewrite leaves one. Call this only while none runs."""
    for path in (*folder.glob("temp-*.rdb"), *folder.glob("temp-rewriteaof-*.aof")):
        with contextlib.suppress(OSError):
            path.unlink()
