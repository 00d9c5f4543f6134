"""Whether stacks can be taken, on a host and in a pod, and what would allow more."""

import os
import subprocess

import pytest

from raykeeper.doctor.host import stack_access
from raykeeper.doctor.kubernetes.container_probe import COMMAND, parse_answer
from raykeeper.doctor.kubernetes.facts import ContainerFacts
from raykeeper.host import stacks
from raykeeper.host.stacks import DENIED
from raykeeper.kube.inject.stack_access import CONSENT_MOUNT
from raykeeper.kube.resources import name_of
from tests.doctor.test_kubernetes_checks import REFUSED, check_of
from tests.doctor.test_kubernetes_collector import scene_with
from tests.doubles.kube_scene import main

AGREES = {"env": [{"name": "PYTHONPATH", "value": f"{CONSENT_MOUNT}:/app"}]}
TRACER = {"runAsUser": 0, "capabilities": {"add": ["SYS_PTRACE"]}}
LOCKER = {"securityContext": {"runAsUser": 0, "capabilities": {"add": ["IPC_LOCK"]}}}


@pytest.mark.parametrize(
    ("scope", "unasked", "agreed", "status", "words"),
    [
        (0, "", "", "pass", "any Ray of this user"),
        (0, DENIED, DENIED, "warn", "security profile"),
        (1, DENIED, "", "pass", "that `collect` only watches"),
        (2, DENIED, DENIED, "warn", "ptrace_scope=1"),
        (2, "", "", "pass", "may trace any process"),
        (3, DENIED, DENIED, "warn", "Boot with a lower"),
        (0, "py-spy failed: odd Python", "py-spy failed: odd Python", "warn", "odd Python"),
    ],
)
def test_what_a_host_allows(scope, unasked, agreed, status, words):
    check = stack_access.check_access(scope, unasked, agreed, in_pod=False)
    assert (check.status, words in check.as_line()) == (status, True), check


@pytest.mark.skipif(stacks.ptrace_scope() > 1, reason="Yama forbids it here")
def test_this_host_is_really_tried(monkeypatch):
    assert stack_access.examine({})[0].status == "pass"
    monkeypatch.setattr(stacks, "py_spy", lambda: None)
    assert stack_access.examine({})[0].fix == "Run `pip install py-spy`."


@pytest.mark.parametrize(("in_pod", "words"), [(False, "`raykeeper run`"), (True, "inject --allow-stacks")])
def test_a_denied_read_says_what_would_allow_it(tmp_path, monkeypatch, in_pod, words):
    (spy := tmp_path / "py-spy").write_text("#!/bin/sh\necho 'Permission Denied: Try sudo' >&2\n")
    spy.chmod(0o755)
    monkeypatch.setattr(stacks, "py_spy", lambda: str(spy))
    monkeypatch.setattr(stacks, "ptrace_scope", lambda: 1)
    monkeypatch.setattr(stacks, "is_in_pod", lambda _: in_pod)

    with pytest.raises(stacks.StackError, match=f"^{DENIED}.*{words}"):
        stacks.read_threads(os.getpid())


@pytest.mark.parametrize(
    ("shares", "ray", "collector", "scope", "status", "words"),
    [
        (False, {}, {}, 0, "warn", "cannot see Ray's processes"),
        (True, {}, {}, 0, "pass", "take stacks"),
        (True, {}, {}, 1, "warn", "--allow-stacks"),
        (True, AGREES, {}, 1, "pass", "take stacks"),
        (True, AGREES, {}, 2, "warn", "ptrace_scope=1` on the node"),
        (True, AGREES, {}, None, "unknown", "Ask for the permission"),
        (True, {}, {"runAsUser": 7}, 0, "warn", "another user"),
        (True, {}, TRACER | {"runAsUser": 1000}, 1, "warn", "ptrace_scope 1"),
        (True, {}, TRACER, 2, "pass", "take stacks"),
        (True, {}, TRACER, 3, "warn", "Boot with a lower"),
        (True, LOCKER, {"runAsUser": 0}, 0, "warn", "lacks Ray's privileges"),
        (True, LOCKER, TRACER, 0, "pass", "take stacks"),
    ],
)
def test_what_a_pod_allows(shares, ray, collector, scope, status, words):
    scene = scene_with(securityContext=collector)
    scene.head["spec"]["shareProcessNamespace"] = shares
    main(scene.head).update(ray)
    inside = REFUSED if scope is None else ContainerFacts("3.11.2", uid=1000, ptrace_scope=scope)

    check = check_of(scene, "k8s-stacks", insides={name_of(scene.head): inside})

    assert (check.status, words in check.as_line()) == (status, True), check


def test_a_container_tells_its_user_and_its_node_s_yama():
    inside = parse_answer(subprocess.run(COMMAND, capture_output=True).stdout)
    assert (inside.uid, inside.ptrace_scope) == (os.getuid(), stacks.ptrace_scope())
