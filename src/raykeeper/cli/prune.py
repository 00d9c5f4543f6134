"""`raykeeper prune`: expires runs by age, count or size, or removes one job."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import IO, TYPE_CHECKING

import click

from raykeeper.cli.options.common import archive_option, json_option, within_option
from raykeeper.cli.options.quantities import DURATION, SIZE
from raykeeper.cli.options.upkeep import expiry
from raykeeper.cli.output.reports import print_json, print_table, time_text
from raykeeper.cli.output.terminal import ProgressLine, say
from raykeeper.wording import counted, size_text

if TYPE_CHECKING:
    from raykeeper.archive.expiry import SiteExpiry
    from raykeeper.upkeep.prune import PrunePlan
    from raykeeper.upkeep.retention import RetentionDecision

_REASONS = {
    "age": "older than --older-than",
    "count": "beyond --keep-last",
    "size": "over --max-size",
    "live": "it is live",
    "silent": "its Ray may still be running; see --silent-for",
    "newest": "within --keep-last",
    "failed": "it failed, and is within --keep-failed-for",
}


@click.command("prune", short_help="Expire runs by age, count or size, or remove a job.")
@click.option("--older-than", type=DURATION, help="Expire runs that ended longer ago, such as 30d.")
@click.option(
    "--keep-last",
    metavar="N",
    type=click.IntRange(0),
    help="Always keep each cluster's newest N runs. With no other limit, expire all the rest.",
)
@click.option("--max-size", type=SIZE, help="Expire the oldest runs until the rest fit, such as 500GB.")
@click.option("--keep-failed-for", type=DURATION, help="Always keep a failed run for so long after its end.")
@click.option(
    "--silent-for",
    type=DURATION,
    default="1d",
    show_default=True,
    help="Keep a run with no recorded end until it has been silent for so long.",
)
@click.option(
    "--expire-live",
    type=DURATION,
    callback=expiry,
    help="Also expire what live runs recorded longer ago. They go on, and their newer part stays.",
)
@click.option(
    "--cluster", metavar="NAME", help="Only this cluster's runs. --max-size then counts only those."
)
@click.option("--job", metavar="ID", help="Remove only this job, as when it has printed a secret.")
@click.option(
    "--secret-from",
    "secret_file",
    metavar="FILE",
    type=click.File("rb"),
    help="With --job, also blank each line of FILE wherever the run has it. - is standard input.",
)
@within_option
@click.option("-y", "--yes", is_flag=True, help="Delete. Without it, only show the plan.")
@archive_option
@json_option
def command(
    older_than: float | None,
    keep_last: int | None,
    max_size: float | None,
    keep_failed_for: float | None,
    silent_for: float,
    expire_live: float | None,
    cluster: str | None,
    job: str | None,
    secret_file: IO[bytes] | None,
    within: str | None,
    yes: bool,
    archive: str | None,
    as_json: bool,
) -> None:
    """Delete whole runs from the archive, for good. A live run loses nothing without --expire-live or --job.

    \b
    Examples:
      raykeeper prune --older-than 30d --keep-failed-for 90d
      raykeeper prune --max-size 500GB --keep-last 3 --yes
      raykeeper prune --expire-live 30d --yes
      raykeeper prune --job raysubmit_7JqXwK2pLmN4vB8c --yes
    """
    from raykeeper.archive.keys import check_cluster_name
    from raykeeper.cli.prune_job import prune_job
    from raykeeper.history.archive import open_archive
    from raykeeper.upkeep.prune import carry_out, plan_pruning
    from raykeeper.upkeep.retention import RetentionPolicy

    if job is not None:
        if {older_than, keep_last, max_size, keep_failed_for, expire_live} != {None}:
            raise click.UsageError(
                "--job removes one job and nothing else. Give the limits in another command."
            )
        prune_job(open_archive(archive), job, within or cluster, secret_file, yes=yes, as_json=as_json)
        return
    if secret_file is not None:
        raise click.UsageError("--secret-from goes with --job. Name the job that printed it.")
    if within is not None:
        raise click.UsageError("--in goes with --job. To prune one cluster's runs, give --cluster.")
    limit = None if max_size is None else int(max_size)
    policy = RetentionPolicy(older_than, keep_last, limit, keep_failed_for, silent_for, expire_live)
    store = open_archive(archive).store
    plan = plan_pruning(store, policy, None if cluster is None else check_cluster_name(cluster))
    fates = []
    with ProgressLine() as progress:
        for fate in carry_out(store, plan) if yes else plan.fates:
            fates.append(fate)
            progress.show(f"Pruning run {len(fates)} of {len(plan.fates)}.")
    parts = [(key, max(one.until for one in its), _size(its)) for key, its in plan.parts.items()]
    if as_json:
        unfinished = ["/".join(key) for key in plan.unfinished]
        live = [{"id": key.run, "cluster": key.cluster, "until": at, "size": size} for key, at, size in parts]
        print_json({"done": yes, "runs": list(map(_as_json, fates)), "unfinished": unfinished, "live": live})
    elif fates or parts:
        rows = [
            (
                "expire",
                *key,
                "-",
                size_text(size),
                f"recorded by {time_text(at)}" if at else "nodes that had expired",
            )
            for key, at, size in parts
        ]
        print_table(("ACTION", "CLUSTER", "RUN", "ENDED", "STORED", "WHY"), [*map(_as_row, fates), *rows])
    say(_outcome(plan, fates, done=yes))


def _size(parts: Iterable[SiteExpiry]) -> int:
    return sum(entry.size for part in parts for entry in part.objects)


def _action(fate: RetentionDecision) -> str:
    return "prune" if fate.expires else "keep"


def _as_json(fate: RetentionDecision) -> dict[str, object]:
    run = fate.run
    facts = {"id": run.key.run, "cluster": run.key.cluster, "ended": run.ended, "size": run.size}
    return {**facts, "failed": run.has_failed, "action": _action(fate), "reason": fate.reason}


def _as_row(fate: RetentionDecision) -> tuple[str, ...]:
    run = fate.run
    return _action(fate), *run.key, time_text(run.ended), size_text(run.size), _REASONS[fate.reason]


def _outcome(plan: PrunePlan, fates: Sequence[RetentionDecision], *, done: bool) -> str:
    expired = [fate.run for fate in fates if fate.expires]
    freed = sum(run.size for run in expired)
    verb = "Pruned" if done else "Would prune"
    words = [f"{verb} {len(expired)} of {counted(plan.runs, 'run')} ({size_text(freed)})."]
    if plan.policy.expire_live is not None and not plan.parts:
        words.append("No live run has a part that can expire yet.")
    elif plan.policy.expire_live is not None:
        size = size_text(sum(map(_size, plan.parts.values())))
        words.append(
            f"{'Expired' if done else 'Would expire'} {size} of {counted(len(plan.parts), 'live run')}."
        )
    if plan.unfinished:
        finish = "Finished" if done else "Would finish"
        words.append(f"{finish} deleting {counted(len(plan.unfinished), 'run')} pruned earlier.")
    if plan.size is not None and plan.size - freed > (plan.policy.max_size or 0):
        words.append(f"What must be kept takes {size_text(plan.size - freed)}, which is over --max-size.")
    if not done and (expired or plan.unfinished or plan.parts):
        words.append("Nothing has been deleted. Add --yes to do it.")
    return " ".join(words)
