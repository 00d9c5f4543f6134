"""Why a node ended. Each rule rules out those after it. No I/O."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from raykeeper.diagnose.ends.exits import (
    capital,
    deepened,
    finding,
    how_it_ended,
    killed_for_memory,
    witness_quote,
)
from raykeeper.diagnose.ends.pod_ends import with_pods_end
from raykeeper.diagnose.evidence.model import NodeEvidence, Statement
from raykeeper.diagnose.model import Certainty, Finding, Quote
from raykeeper.diagnose.rules.head import GCS_GONE
from raykeeper.diagnose.rules.node import AGENT_FAILED, RAYLET_GONE, TOLD_TO_STOP, WRONGLY_DEAD
from raykeeper.diagnose.text.matcher import matches_in
from raykeeper.diagnose.text.passage import Passage, shorten
from raykeeper.diagnose.text.signs import look_for
from raykeeper.raycompat.logs import failures
from raykeeper.raycompat.logs.layout import STOPPED_BY_COMMAND
from raykeeper.raycompat.logs.line_stamps import time_of
from raykeeper.raycompat.process.daemons import AGENTS, GCS, RAYLET
from raykeeper.records.witness import ProcessExit

# These are faults only if they cost some work.
ORDINARY_ENDS = ("node-stopped", "idle-scale-down")
CLOCK_SKEW = 30.0
# The journal's events for a stop on request, and the command behind each.
_STOPPERS = {
    "stop-requested": "`raykeeper stop`",
    "launcher-stopped": "`ray down` or `ray stop`",
    STOPPED_BY_COMMAND: "The command",
}
DRAINS = {"preemption": "for a preemption", "idle-scale-down": "as idle"}
_WAYS_TO_GO = ("node-stopped", "node-lost", "raylet-died", "agent-failure", "heartbeat-lag")
_AT_ONCE = 0.5
_CAUSE_OF_PART = {GCS: "gcs-died", RAYLET: "raylet-died", **dict.fromkeys(AGENTS, "agent-failure")}
_WAIT_LONGER = (
    "Check that machine's network and load. To ride out short outages, raise `--failover-after` on every "
    "peer. Ray's health check settings have no say in this."
)
_RESTORE_THE_MAJORITY = (
    "Start the peers that did not answer, if they were down. If they were up, check this machine's network."
)
_ASK_SLURM = (
    "`sacct -j JOB` shows how the step ended, and `sinfo -R` a node that is down. "
    "`max_retries` and `max_restarts` let work survive it."
)
_LISTED_AS_DEAD = re.compile(r"(\w{1,40}) \[exit code=(-?\d{1,3})(?!\d)")
_FATAL = r"check failed|\*\*\* sig(?:segv|abrt|bus|ill|fpe) received"


def _quote(pattern: str, *passages: Passage) -> Quote | None:
    return next((hit.quotes[0] for passage in passages if (hit := look_for(pattern, passage))), None)


def _verdict(node: NodeEvidence) -> Quote | None:
    return node.gcs_verdict.quote if node.gcs_verdict else None


def _verdict_text(node: NodeEvidence) -> Passage:
    return Passage.of("", node.gcs_verdict.text if node.gcs_verdict else "")


def _journalled(node: NodeEvidence, said: Statement, cause: str, summary: str, fix: str = "") -> Finding:
    found = finding(cause, "certain", node.name, summary, said.quote)
    return replace(found, time=said.time, fix=fix or found.fix)


def _last_words(node: NodeEvidence, part: str) -> list[Passage]:
    logs = {GCS: [node.gcs_log], RAYLET: [node.raylet_log, node.raylet_stderr]}.get(part, [node.agent_log])
    return [log.last(25) for log in logs]


def _daemon_died(
    node: NodeEvidence, part: str, exit: ProcessExit | None, said: Statement | None = None
) -> Finding:
    subject = f"the {part} of {node.name}"
    if exit and (oom := killed_for_memory(exit, node.id, subject)):
        return replace(oom, time=exit.time, pid=exit.pid, part=part)
    ending = how_it_ended(exit.status) if exit and exit.status is not None else "died"
    summary = f"On {node.name}: {said.text}" if said else f"The {part} of {node.name} {ending}."
    quotes = (
        said.quote if said else None,
        witness_quote(exit, node.id) if exit else None,
        _quote(_FATAL, *_last_words(node, part)),
    )
    found = finding(_CAUSE_OF_PART[part], "certain", subject, summary, *quotes)
    if exit is None or exit.status != -signal.SIGKILL:
        found = deepened(found, *_last_words(node, part), exit=exit)
    elif exit.host_ooms == 0 or exit.cgroup_ooms == 0:
        found = replace(
            found,
            ruled_out=("the kernel's OOM killer, whose counter did not move",),
            fix="Find the sender: a person, a clean-up script, or a user-space OOM daemon such as earlyoom. "
            "`raykeeper start` restarts a node whose daemon has died.",
        )
    time = exit.time if exit else (said.time if said else None)
    return replace(found, time=time, pid=exit.pid if exit else None, part=part)


def _drained(found: Finding, node: NodeEvidence) -> Finding | None:
    """However a drained node then went: by itself, with its agents, or with its machine."""
    verdict = _verdict_text(node)
    told = [passage for passage in (verdict, node.raylet_log) if "drain_" in passage.flat]
    for passage in told if found.cause in _WAYS_TO_GO else ():
        for match in (match for match in matches_in(passage) if match.cause.id in DRAINS):
            line = passage.lines[passage.index_at(match.hit.position)].text
            if match.cause.id != "preemption" and failures.DRAIN_REQUEST in line:
                continue  # A raylet refuses to go as idle if it has got work meanwhile.
            summary = f"{capital(node.name)} was drained {DRAINS[match.cause.id]}."
            if reason := failures.drain_message(line):
                summary += f" The reason given: {shorten(reason, 200)}"
            quotes = (_verdict(node),) if passage is verdict else (*match.hit.quotes, *found.evidence)
            drained = finding(match.cause.id, "likely", node.name, summary, *quotes)
            return replace(drained, time=None if found.cause == "node-lost" and node.exits else found.time)
    return None


def _was_stopped(node: NodeEvidence) -> Finding | None:
    entries = {said.kind: said for said in node.journal}
    request = next((kind for kind in _STOPPERS if kind in entries), "stopping")
    stopping = entries.get(request)
    told = _quote(TOLD_TO_STOP, node.raylet_log)
    if not (told or stopping or look_for("received sigterm", _verdict_text(node))):
        return None
    by = _STOPPERS.get(request, "SIGTERM")
    quotes = (stopping.quote if stopping else None, told, _verdict(node))
    found = finding("node-stopped", "certain", node.name, f"{by} stopped {node.name}.", *quotes)
    return replace(found, time=stopping.time if stopping else None)


def was_asked_to_stop(node: NodeEvidence) -> bool:
    return any(said.kind in (*_STOPPERS, "handed-over") for said in node.journal)


def _head_cannot_reach_its_gcs(node: NodeEvidence) -> Finding | None:
    gone = _quote(GCS_GONE, node.raylet_log, node.agent_log) if node.is_head else None
    if gone is None:
        return None
    if told := _quote("received sigterm", node.gcs_log.last(10)):
        summary = "The GCS was stopped by SIGTERM."
        return replace(
            finding("gcs-died", "likely", f"the GCS of {node.name}", summary, told, gone), part=GCS
        )
    summary = f"The GCS of {node.name} stopped answering even its own machine. Its log just ends."
    found = finding(
        "gcs-died", "likely", f"the GCS of {node.name}", summary, _quote(_FATAL, node.gcs_log), gone
    )
    found = replace(
        found, ruled_out=("the network",), to_settle="`dmesg -T` on the head would show an OOM kill."
    )
    return replace(deepened(found, *_last_words(node, GCS)), time=node.gcs_last_write, part=GCS)


def supervisor_saw_it(node: NodeEvidence) -> Finding | None:
    """The supervisor kills what is left, so after its word the other exits mean nothing."""
    for said in node.journal:
        if said.kind == "marked-dead":
            return _lost_touch(node)
        if said.kind == STOPPED_BY_COMMAND:
            return _was_stopped(node)
        if said.kind == "handed-over":
            return _journalled(node, said, "node-stopped", f"The head was moved from {node.name} on purpose.")
        if said.kind == "deposed" and failures.NO_MAJORITY in said.text:
            summary = f"The head, {node.name}, stopped because it could reach too few of the other peers."
            return _journalled(node, said, "node-lost", summary, _RESTORE_THE_MAJORITY)
        if said.kind == "deposed":
            summary = f"The other peers lost touch with the head, {node.name}, or with its Redis."
            return _journalled(node, said, "node-lost", summary, _WAIT_LONGER)
        if said.kind == "head-replaced":
            summary = f"The head restarted as a new cluster, which {node.name} had to join anew."
            return _journalled(node, said, "gcs-unreachable", summary)
        if said.kind in ("died", "frozen", "hung") and said.part in _CAUSE_OF_PART:
            if said.part != GCS and (earlier := _head_cannot_reach_its_gcs(node) or _lost_touch(node)):
                return earlier
            if said.kind == "died" and said.part != GCS and _quote(TOLD_TO_STOP, node.raylet_log):
                return _was_stopped(node)
            exit = next((one for one in node.exits if one.part == said.part and said.kind == "died"), None)
            return _daemon_died(node, said.part, exit, said)
    return None


def ray_start_saw_it(node: NodeEvidence) -> Finding | None:
    """`ray start --block` lists the daemons that it finds dead, and then kills the others."""
    dead = {
        match[1]: (int(match[2]), node.exit_log.quote(index))
        for index, line in enumerate(node.exit_log.lines)
        if (match := _LISTED_AS_DEAD.search(line.shown))
    }
    # A raylet can die of the GCS's death or of an agent's, and `ray stop --force` begins with it.
    if not dead or "raylet" in dead:
        return None
    name = "gcs_server" if "gcs_server" in dead else next(iter(dead))
    status, quote = dead[name]
    if name != "gcs_server":
        summary = f"The {name} of {node.name} {how_it_ended(status)}, so `ray start --block` ended the node."
        fix = f"Read the end of that node's {name}.log. `raykeeper start` does not end a node for this."
        return replace(finding("raylet-died", "certain", node.name, summary, quote), fix=fix)
    if exit := next((one for one in node.exits if one.part == GCS), None):
        return _daemon_died(node, GCS, replace_fields(exit, status=status))
    summary = f"The GCS of {node.name} {how_it_ended(status)}."
    found = finding("gcs-died", "certain", f"the GCS of {node.name}", summary, quote)
    found = found if status == -signal.SIGKILL else deepened(found, *_last_words(node, GCS))
    # `ray start` looks once a second, and an idle GCS logs once a minute.
    looks = [time - 1 for line in node.exit_log.lines if (time := time_of(line.shown, node.utc_offset))]
    return replace(found, time=max(filter(None, (node.gcs_last_write, *looks)), default=None), part=GCS)


def _killed_together(*exits: ProcessExit) -> bool:
    times = [one.time for one in exits]
    by_hand = all(one.status == -signal.SIGKILL and not killed_for_memory(one, None, "") for one in exits)
    return by_hand and max(times) - min(times) < _AT_ONCE


def witness_saw_it(node: NodeEvidence) -> Finding | None:
    first = min(node.exits, key=lambda one: (one.time, one.status != -signal.SIGKILL), default=None)
    gcs = next((one for one in node.exits if one.part == GCS), None)
    raylet = next((one for one in node.exits if one.part == RAYLET), None)
    if first is None:
        return None
    # `ray start --block` kills the GCS within a second of finding its raylet dead.
    alone = _quote(r"raylet \[exit code", node.exit_log) and not _quote(
        r"gcs_server \[exit code", node.exit_log
    )
    if gcs and raylet and _killed_together(gcs, raylet):
        if alone:
            return _daemon_died(node, RAYLET, raylet)
        summary = f"All of Ray on {node.name} was killed at once, as by `ray stop --force`."
        quotes = (witness_quote(one, node.id) for one in (gcs, raylet))
        return replace(finding("node-stopped", "likely", node.name, summary, *quotes), time=first.time)
    if first is gcs and gcs.status not in (0, -signal.SIGTERM):
        return _daemon_died(node, GCS, gcs)
    if _was_stopped(node) or _lost_touch(node) or _head_cannot_reach_its_gcs(node):
        return None
    if raylet and not _quote(AGENT_FAILED, node.raylet_log):
        return None if raylet.status in (0, None) else _daemon_died(node, RAYLET, raylet)
    agents = [one for one in node.exits if one.part in AGENTS and one.status not in (0, None)]
    return _daemon_died(node, agents[0].part, agents[0]) if agents and raylet else None


def _lost_touch(node: NodeEvidence) -> Finding | None:
    if dead := _quote(WRONGLY_DEAD, node.raylet_log) or next(
        (s.quote for s in node.journal if s.kind == "marked-dead"), None
    ):
        if node.gcs_verdict and failures.STRUCK_OFF in node.gcs_verdict.text:
            summary = (
                f"The machine of {node.name} was cut off or frozen, so the other peers elected a new head "
                "and marked the node dead."
            )
            found = finding("heartbeat-lag", "likely", node.name, summary, _verdict(node), dead)
            return replace(found, fix=_WAIT_LONGER)
        summary = f"The GCS marked {node.name} dead while it was still running."
        return finding("heartbeat-lag", "likely", node.name, summary, _verdict(node), dead)
    if not node.is_head and (gone := _quote(f"{GCS_GONE}|wrongclusterid", node.raylet_log, node.agent_log)):
        return finding(
            "gcs-unreachable", "likely", node.name, f"The GCS could not be reached from {node.name}.", gone
        )
    return None


def agent_failed(node: NodeEvidence) -> Finding | None:
    blame = _quote(AGENT_FAILED, node.raylet_log)
    if blame is None and not look_for(AGENT_FAILED, _verdict_text(node)):
        return None
    summary = f"An agent of {node.name} died, and its raylet exited with it."
    found = finding("agent-failure", "likely", f"an agent of {node.name}", summary, blame, _verdict(node))
    found = replace(found, to_settle="The end of the agent's own log, and `dmesg -T` on that node.")
    return replace(deepened(found, *_last_words(node, AGENTS[0])), part=AGENTS[0])


def raylet_died(node: NodeEvidence) -> Finding | None:
    noticed = _quote(RAYLET_GONE, node.agent_log)
    crash = _quote(_FATAL, node.raylet_log.last(25), node.raylet_stderr)
    if not (noticed or crash):
        return None
    summary = f"The raylet of {node.name} {'crashed' if crash else 'died silently'}. Its machine stayed up."
    found = finding("raylet-died", "likely", f"the raylet of {node.name}", summary, crash, noticed)
    return replace(deepened(found, *_last_words(node, RAYLET)) if crash else found, part=RAYLET)


def went_silent(node: NodeEvidence) -> Finding | None:
    rebooted = next((said for said in node.journal if said.kind == "host-restarted"), None)
    verdict = node.gcs_verdict
    if not (verdict or rebooted or node.silent):
        return None
    if verdict and verdict.time and node.last_write > verdict.time + CLOCK_SKEW and not rebooted:
        summary = f"The GCS marked {node.name} dead, yet its logs go on."
        return finding("heartbeat-lag", "possible", node.name, summary, verdict.quote)
    collector = (
        Quote(f"{node.id}/collector", None, "Its collector stopped without a seal.") if node.silent else None
    )
    summary = f"Nothing more was heard from {node.name}: its machine died or was cut off."
    certainty: Certainty = "likely" if node.recorded else "possible"
    found = finding(
        "node-lost",
        certainty,
        node.name,
        summary,
        _verdict(node),
        collector,
        rebooted.quote if rebooted else None,
    )
    if not node.recorded:
        return found
    if node.in_slurm and not rebooted:
        summary = (
            f"Nothing more was heard from {node.name}: its job step was killed, or its machine was lost."
        )
        found = replace(found, summary=summary, fix=_ASK_SLURM)
    return replace(
        found,
        time=node.last_write,
        ruled_out=("a SIGTERM or a dead agent, which its raylet would have logged",),
        to_settle="The machine's console or the platform's events, to tell a power loss from a network cut.",
    )


RULES: Sequence[Callable[[NodeEvidence], Finding | None]] = (
    ray_start_saw_it,
    supervisor_saw_it,
    witness_saw_it,
    _head_cannot_reach_its_gcs,
    _lost_touch,
    _was_stopped,
    agent_failed,
    raylet_died,
    went_silent,
)


def _logs(node: NodeEvidence) -> set[str]:
    return {log.source for log in (node.raylet_log, node.raylet_stderr, node.agent_log, node.gcs_log)}


def explain_node(node: NodeEvidence) -> Finding | None:
    own = next(filter(None, (rule(node) for rule in RULES)), None)
    found = with_pods_end(own and (_drained(own, node) or own), node)
    if found is None:
        return None
    stamps = [time_of(quote.text, node.utc_offset) for quote in found.evidence if quote.source in _logs(node)]
    signs = [
        *stamps,
        *(one.time for one in node.exits[:1]),
        node.gcs_verdict.time if node.gcs_verdict else None,
    ]
    log = "gcs_server*" if found.part == GCS else "*_agent*" if found.part in AGENTS else "raylet*"
    return replace(
        found,
        level="node",
        node=node.id,
        time=found.time or min(filter(None, signs), default=node.last_write or None),
        more=f"raykeeper logs {node.id[:12]} --file '{log}' --tail 50" if node.recorded else None,
    )
