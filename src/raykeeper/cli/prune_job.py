"""`raykeeper prune --job`: removes one job from its run."""

from __future__ import annotations

import json
import time
from typing import IO

from raykeeper.cli.output.reports import print_json, print_table
from raykeeper.cli.output.terminal import ProgressLine, say
from raykeeper.diagnose.briefs.cache import forget_all_here
from raykeeper.diagnose.text.passage import decode
from raykeeper.errors import UsageError
from raykeeper.history.archive import Archive, RemovedJobError
from raykeeper.host.escapes import one_line
from raykeeper.records.removed_jobs import SHORTEST_SECRET
from raykeeper.upkeep.job_removal import RemovalPlan, plan_removal, remove_job
from raykeeper.upkeep.job_signs import job_to_remove
from raykeeper.wording import counted, size_text

_MOST_SECRET_BYTES = 64 << 10
_ELSEWHERE = (
    "Ray's own copies stay, on its nodes' disks and in a live dashboard, and so do exports and bundles. "
    "Change any secret that it printed."
)


def prune_job(
    archive: Archive, ref: str, within: str | None, secret_file: IO[bytes] | None, *, yes: bool, as_json: bool
) -> None:
    secrets = _secrets_in(secret_file) if secret_file else []
    try:
        selection = archive.find(ref, within)
        run, job = selection.view.key, job_to_remove(selection, time.time())
        if ref.strip() not in (job.submission, *job.ids):  # `train` would otherwise remove `train-2`.
            raise UsageError(f"No job has the id {ref!r}. To remove {one_line(job.name)}, give its whole id.")
    except RemovedJobError as earlier:
        run, job = earlier.run, earlier.job
    plan = plan_removal(archive.store, run, job, secrets)
    if yes:
        with ProgressLine() as progress:
            progress.show(f"Removing job {one_line(job.name)}. In a live run, this can take a minute.")
            remove_job(archive.store, run, job, secrets)
        forget_all_here()
    if as_json:
        ids = {"cluster": run.cluster, "run": run.run, "jobs": job.ids, "submission": job.submission or None}
        counts = {"files": plan.files, "size": plan.size, "entries": plan.entries, "records": plan.records}
        print_json({"done": yes, **ids, **counts, "secrets": plan.secrets})
    elif rows := _rows(plan):
        print_table(("ACTION", "WHAT", "WHERE"), rows)
    say(one_line(_outcome(plan, done=yes)))
    if secrets and not plan.has_secret:
        say("No log or record of this run has a line of --secret-from. Unless it was removed, check it.")
    if yes and plan.objects and not secrets:
        say("To blank a secret also where nothing names the job, run this again with --secret-from FILE.")
    if plan.living:
        say(f"It has left {counted(plan.living, 'detached actor')}. What is printed there later is stored.")
    if plan.named:
        say(
            f"The secret is in the name of {counted(plan.named, 'live actor')}. "
            "Ray logs an actor's name when it ends, so run this again after that."
        )
    if plan.absent:
        hosts = one_line(", ".join(plan.absent[:5]))
        say(f"The collectors on {hosts} may not have stored all of it yet. Run this again once they have.")


def _secrets_in(file: IO[bytes]) -> list[bytes]:
    """Each line, as it is and as JSON spells it."""
    data = file.read(_MOST_SECRET_BYTES + 1)
    text = decode(data).removeprefix("\ufeff")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(data) > _MOST_SECRET_BYTES or not lines or min(map(len, lines)) < SHORTEST_SECRET:
        raise UsageError(
            f"--secret-from needs a secret of at least {SHORTEST_SECRET} characters on each line, "
            f"and at most {_MOST_SECRET_BYTES >> 10} KiB in all. A shorter one would blank much else."
        )
    escaped = (json.dumps(line, ensure_ascii=is_ascii)[1:-1] for line in lines for is_ascii in (True, False))
    return [one.encode() for one in dict.fromkeys([*lines, *escaped])]


def _rows(plan: RemovalPlan) -> list[tuple[str, str, str]]:
    own = "its own, and the whole output of `run`'s command" if plan.job.is_of_the_command else "its own"
    rows = [("delete", f"{counted(plan.files, 'log')} ({size_text(plan.size)})", own)] if plan.files else []
    rows += [
        ("blank", f"{count} {'entry' if count == 1 else 'entries'}", name)
        for name, count in sorted(plan.entries.items())
    ]
    rows += [
        ("blank", f"the secret, {counted(count, 'time')}", name)
        for name, count in sorted(plan.secrets.items())
    ]
    return rows + [("delete", counted(plan.records, "record"), "Ray's state")] * bool(plan.records)


def _outcome(plan: RemovalPlan, *, done: bool) -> str:
    job, run = plan.job.name, "/".join(plan.run)
    if not plan.objects:
        return f"Nothing of job {job} is left in {run}."
    if done:
        return f"Removed job {job} from {run}. {_ELSEWHERE}"
    return f"Would remove job {job} from {run}. Nothing has been deleted. Add --yes to do it."
