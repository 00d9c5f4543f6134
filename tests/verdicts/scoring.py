"""Asks `raykeeper why --json` about recordings, and holds its answers against the truth."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.verdicts.truths import Truth, read_truths

Finding = dict[str, Any]


@dataclass(frozen=True)
class Miss:
    """A wrong answer. It is `certain` if the finding that misleads says so."""

    reason: str
    certain: bool = False


def judge(truth: Truth, findings: list[Finding]) -> Miss | None:
    if truth.end == "failed":
        return _judge_failure(truth, findings)
    stalls = [f for f in findings if f["cause"] in ("hang", "unschedulable")]
    if truth.end == "stuck or slow":
        return _judge_failure(truth, stalls)
    if truth.end == "stuck":
        is_timid = findings and findings[0]["certainty"] == "possible"
        return _miss(_wanted(truth), findings[0]) if is_timid else _judge_failure(truth, findings)
    if truth.end == "slow":
        wrong, wanted = [f for f in stalls if f["certainty"] != "possible"], "no more than a possible hang"
    elif truth.end == "clean":
        wrong, wanted = findings, "no finding"
    elif truth.end == "survived":
        wrong, wanted = [f for f in findings if f["outcome"] != "recovered"], "only recovered findings"
    else:
        wrong = [f for f in findings if _blames(f) and not _may_be_fatal(truth, f)]
        wanted = f"{_wanted(truth)}, unknown or no fatal finding" if truth.causes else "no fatal finding"
    return _miss(wanted, wrong[0]) if wrong else None


def _judge_failure(truth: Truth, findings: list[Finding]) -> Miss | None:
    if not findings:
        return Miss(f"wanted {_wanted(truth)}, got no finding")
    if findings[0]["outcome"] == "recovered" or not _is_true(truth, findings[0]):
        return _miss(_wanted(truth), findings[0])
    return None


def _wanted(truth: Truth) -> str:
    return " or ".join(truth.causes) + (f" at {truth.line}" if truth.line else "")


def _is_true(truth: Truth, finding: Finding) -> bool:
    return finding["cause"] in truth.causes and (
        not truth.line or _names_line(finding["summary"], truth.line)
    )


def _may_be_fatal(truth: Truth, finding: Finding) -> bool:
    return _is_true(truth, finding) or (bool(truth.causes) and finding["cause"] == "unknown")


def _blames(finding: Finding) -> bool:
    """A script's own Ray ends with the script, so that end is wrong even with its outcome left open."""
    if finding["cause"] == "node-stopped":
        return finding["outcome"] != "recovered"
    return finding["outcome"] == "fatal"


def _names_line(summary: str, line: str) -> bool:
    file, number = line.rsplit(":", 1)
    return re.search(rf'(?<![\w-]){re.escape(file)}(:|"?,? line ){number}\b', summary) is not None


def _miss(wanted: str, finding: Finding) -> Miss:
    got = f"{finding['cause']} ({finding['certainty']}, {finding['outcome']}): {finding['summary'][:200]!r}"
    return Miss(f"wanted {wanted}, got {got}", finding["certainty"] == "certain")


def ask(recording: Path, truth: Truth) -> Miss | None:
    job = [truth.job] if truth.job else []
    command = [sys.executable, "-m", "raykeeper", "why", *job, "--json"]
    answer = subprocess.run(
        [*command, "--archive", recording / truth.archive], stdin=subprocess.DEVNULL, capture_output=True
    )
    if answer.returncode != 0:
        return Miss(
            f"`why` ended with {answer.returncode}: {answer.stderr.decode(errors='replace')[-200:]!r}"
        )
    return judge(truth, json.loads(answer.stdout)["findings"])


def report(recordings: Iterable[Path]) -> None:
    """Print a line for each void program and each miss, and then the score."""
    cases = [(recording, truth) for recording in recordings for truth in read_truths(recording)]
    scored = [(recording, truth) for recording, truth in cases if not truth.void]
    for recording, truth in cases:
        if truth.void:
            print(f"void {recording.name}/{truth.name} [{truth.about}]: {truth.void}")
    misses = []
    with ThreadPoolExecutor(2) as pool:
        for (recording, truth), miss in zip(scored, pool.map(lambda case: ask(*case), scored), strict=True):
            if miss:
                misses.append(miss)
                print(f"miss {recording.name}/{truth.name} [{truth.about}]: {miss.reason}", flush=True)
    right, certain = len(scored) - len(misses), sum(miss.certain for miss in misses)
    print(f"{right} of {len(scored)} right, {certain} certain and wrong, {len(cases) - len(scored)} void")
