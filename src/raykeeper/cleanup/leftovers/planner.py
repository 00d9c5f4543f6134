"""Makes the plan of `clean`: checks the request, asks Slurm, and looks into each directory that is to go."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from dataclasses import replace

from raykeeper.cleanup import inventory
from raykeeper.cleanup.inventory import FileKind, KeptFile
from raykeeper.cleanup.leftovers.archiver import SessionArchiver
from raykeeper.cleanup.leftovers.model import HostSurvey, LiveCluster, RayDirectory
from raykeeper.cleanup.leftovers.plan import CleanAction, CleanRequest, CleanStep, decide, jobs_to_ask_about
from raykeeper.cleanup.leftovers.survey import spellings_of, split_address
from raykeeper.errors import RaykeeperError, UsageError, error_text
from raykeeper.host.escapes import one_line
from raykeeper.raycompat.logs.layout import LOGS

_SQUEUE_PATIENCE = 10
# A job that is pending again was requeued, so what it left is from a life that has ended.
_OVER = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
    | {"PENDING", "PREEMPTED", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT", "TIMEOUT"}
)


def make_request(address: str | None, stop_all: bool, slurm_job: str | None) -> CleanRequest:
    # An empty value is a variable that was not set. Taken as absent, it would widen the scope.
    if slurm_job is not None and not (slurm_job.isascii() and slurm_job.isdigit()):
        raise UsageError(f"--slurm-job takes a number, as in $SLURM_JOB_ID, not {slurm_job!r}.")
    if address is not None and (split_address(address) is None or "/" in address):
        raise UsageError(
            f"--cluster-address takes HOST:PORT, as `raykeeper clean` shows it, not {address!r}."
        )
    if address and stop_all:
        raise UsageError("--cluster-address stops one cluster, and --all every one. Give only one of them.")
    return CleanRequest(
        addresses=spellings_of(address) if address else frozenset(),
        stop_all=stop_all,
        only_job=slurm_job or "",
        own_job=os.environ.get("SLURM_JOB_ID", ""),
    )


def require_match(address: str, found: HostSurvey, request: CleanRequest) -> None:
    if not any(map(request.names, found.clusters)):
        live = ", ".join(dict.fromkeys(cluster.address for cluster in found.clusters if cluster.address))
        others = f"Live here: {one_line(live)}." if live else "Leave out --cluster-address to clean up."
        raise RaykeeperError(f"No cluster at {address} runs on this host, so nothing was changed. {others}")


def refusals(plan: Sequence[CleanStep], request: CleanRequest) -> list[CleanStep]:
    """The reasons, if a cluster was named by its address and none of it is to be stopped."""
    named = [s for s in plan if isinstance(s.target, LiveCluster) and s.target.address in request.addresses]
    return named if all(step.action is CleanAction.KEEP for step in named) else []


def make_plan(found: HostSurvey, request: CleanRequest, archiver: SessionArchiver) -> list[CleanStep]:
    """It changes nothing."""
    jobs = {job: is_job_running(job) for job in jobs_to_ask_about(found, request)}
    return with_contents(decide(found, replace(request, running_jobs=jobs)), archiver)


def with_contents(plan: Sequence[CleanStep], archiver: SessionArchiver) -> list[CleanStep]:
    return [
        _examine(step, step.target, archiver)
        if step.action is CleanAction.REMOVE and isinstance(step.target, RayDirectory)
        else step
        for step in plan
    ]


def _examine(step: CleanStep, directory: RayDirectory, archiver: SessionArchiver) -> CleanStep:
    try:
        sessions = [inventory.of_session(session) for session in directory.sessions]
        outside = [found for session in directory.sessions for found in inventory.of_spill_dirs(session)]
        private = [inventory.of_private_dir(directory.place)] if directory.owner else []
    except FileNotFoundError:
        return step  # Its owner, or another `clean`, has been quicker.
    except OSError as error:
        return replace(step, action=CleanAction.KEEP, reason=f"It could not be examined: {error.strerror}.")
    left = [one for found in (*private, *sessions) for one in found.left()]
    logs = ""
    for session in (found for found in sessions if found.has(FileKind.LOG)):
        try:
            if reason := archiver.foresee(session, directory):
                left.insert(0, KeptFile(session.place.path / LOGS, reason))
            else:
                logs = logs or " Its logs go only once they are archived and verified."
        except (RaykeeperError, OSError) as error:
            logs = f" Its logs go only if the archive can be used. {error_text(error)}"
    spilled = [found for found in outside if found.has(FileKind.SCRATCH)]
    has_scratch = any(found.has(FileKind.SCRATCH) for found in (*private, *sessions, *spilled))
    has_labels = any(found.has(FileKind.LABEL) and not found.has(FileKind.LOG) for found in sessions)
    if left and not (logs or has_scratch or has_labels or directory.used_by):
        return CleanStep(
            CleanAction.KEEP, directory, "Nothing is left in it that `clean` removes.", tuple(left)
        )
    scratch = " Ray's scratch goes unarchived." if has_scratch else ""
    scratch += "".join(f" So do the spilled objects in {found.place.path}." for found in spilled)
    return CleanStep(CleanAction.REMOVE, directory, step.reason + logs + scratch, tuple(left))


def is_job_running(job: str) -> bool | None:
    """None if Slurm could not be asked."""
    if not (job.isascii() and job.isdigit()):
        return None
    try:
        asked = subprocess.run(
            ["squeue", "--noheader", "--all", "--states=all", f"--jobs={job}", "--format=%T"],
            # A user's own defaults for squeue could hide the job.
            env={name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SQUEUE_PATIENCE,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return read_squeue(asked.returncode, asked.stdout, asked.stderr)


def read_squeue(status: int, output: str, errors: str) -> bool | None:
    if status != 0:
        # Slurm forgets a job some minutes after its end.
        return False if "Invalid job id specified" in errors else None
    states = set(output.split())
    # With nothing listed, the job exists and is hidden from this user.
    return not states <= _OVER if states else None
