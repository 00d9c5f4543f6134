"""How checks speak of pods, quote the cluster's own words, and admit what they could not see."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from raykeeper.doctor.check import WORST_FIRST, Check, joined, unknown
from raykeeper.doctor.kubernetes.facts import NamespaceFacts
from raykeeper.host.escapes import uncoloured
from raykeeper.kube.resources import KubeError
from raykeeper.redact.redactor import Redactor

_LONGEST_QUOTE = 300
_MOST_NAMES = 3
_MOST_SENTENCES = 5


def quoted(text: object) -> str:
    """Untrusted text on one line. It is cut after masking, and between words, so no half secret is left."""
    line = " ".join(Redactor().text(uncoloured(str(text))).split())
    if len(line) > _LONGEST_QUOTE:
        line = line[:_LONGEST_QUOTE].rpartition(" ")[0] + " ..."
    return f'"{line}"'


def named(names: Iterable[str]) -> str:
    """As in "a, b, c and 197 more"."""
    every = list(dict.fromkeys(names))
    if len(every) > _MOST_NAMES + 1:
        every[_MOST_NAMES:] = [f"{len(every) - _MOST_NAMES} more"]
    return " and ".join(filter(None, [", ".join(every[:-1]), *every[-1:]]))


def remedy(error: KubeError | None) -> str | None:
    if error is None:
        return None
    if error.permission:
        return f"Ask for the permission to {error.permission}."
    return "Try again, or allow more time with `--timeout`." if error.kind == "unreachable" else None


def unseen(check: str, subject: str, error: KubeError) -> Check:
    return unknown(check, f"Could not check {subject}. {error}", remedy(error))


def unseen_pods(check: str, subject: str, facts: NamespaceFacts) -> list[Check]:
    return [unseen(check, subject, site.pods) for site in facts.sites if isinstance(site.pods, KubeError)]


def with_pod_names(alike: Mapping[Check, Sequence[str]]) -> Iterator[Check]:
    """Each check once, after the names of the pods that it holds for. A pass needs none."""
    for check, pods in alike.items():
        yield check if check.status == "pass" else replace(check, summary=f"{named(pods)}: {check.summary}")


def condensed(group: Sequence[Check]) -> Check:
    """One check of a readable length for those of one id. Only a pass is left unsaid beside worse."""
    kept = [check for check in group if check.status != "pass"] or group
    kept = sorted(dict.fromkeys(kept), key=lambda check: WORST_FIRST.index(check.status))
    shown, rest = joined(kept[:_MOST_SENTENCES]), len(kept) - _MOST_SENTENCES
    more = f" And {rest} more: `--ray-cluster` shows one cluster alone." if rest > 0 else ""
    return replace(shown, summary=shown.summary + more)
