"""What a check says."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "warn", "fail", "unknown"]
WORST_FIRST: tuple[Status, ...] = ("fail", "warn", "unknown", "pass")


@dataclass(frozen=True)
class Check:
    """The result of one check.

    `check` is the id of a cause wherever `why` has one. `summary` may hold untrusted text.
    """

    check: str
    status: Status
    summary: str
    fix: str | None = None

    @property
    def is_trouble(self) -> bool:
        return self.status in ("warn", "fail")

    def as_line(self) -> str:
        return " ".join(filter(None, (f"{self.check}:", self.summary, self.fix)))


def passed(check: str, summary: str) -> Check:
    return Check(check, "pass", summary)


def unknown(check: str, summary: str, fix: str | None = None) -> Check:
    return Check(check, "unknown", summary, fix)


def warning(check: str, summary: str, fix: str | None = None) -> Check:
    return Check(check, "warn", summary, fix or usual_fix(check))


def failure(check: str, summary: str, fix: str | None = None) -> Check:
    return Check(check, "fail", summary, fix or usual_fix(check))


def usual_fix(cause: str) -> str:
    """What `why` would advise."""
    from raykeeper.diagnose.rules import CAUSES  # A healthy start need not load the rules.

    return CAUSES[cause].fix


def _all_the_troubled(group: Sequence[Check]) -> Check:
    """What is said by all the troubled, or else by the worst."""
    group = sorted(group, key=lambda check: WORST_FIRST.index(check.status))
    return joined([check for check in group if check.is_trouble or check.status == group[0].status])


def joined(checks: Sequence[Check]) -> Check:
    """One check that says all that these say, under the id and the status of the first."""
    summary = " ".join(dict.fromkeys(check.summary for check in checks))
    fix = " ".join(dict.fromkeys(check.fix for check in checks if check.fix))
    return Check(checks[0].check, checks[0].status, summary, fix or None)


def one_for_each_id(
    checks: Iterable[Check], merge: Callable[[Sequence[Check]], Check] = _all_the_troubled
) -> list[Check]:
    groups: dict[str, list[Check]] = {}
    for check in checks:
        groups.setdefault(check.check, []).append(check)
    return [merge(group) for group in groups.values()]
