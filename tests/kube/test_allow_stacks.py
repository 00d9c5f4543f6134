"""`inject --allow-stacks`."""

import subprocess
import sys

import pytest

from tests.kube.test_inject import SAMPLE, cluster, collector, injected, load, mounts, pods, run

PATH = {"name": "PYTHONPATH", "value": "/app"}


def test_nothing_is_granted_unasked():
    text = injected(SAMPLE, "--share-processes")
    assert [word for word in ("SYS_PTRACE", "PYTHONPATH", "sitecustomize") if word in text] == []


def test_twice_is_the_same_as_once():
    once = injected(SAMPLE, "--allow-stacks")
    assert injected(once, "--allow-stacks") == injected(once) == once
    assert {pod["shareProcessNamespace"] for pod in pods(once)} == {True}


@pytest.mark.parametrize("hidden", ["", "print('the image has one too')"])
def test_the_mounted_file_runs_first_and_then_steps_aside(tmp_path, hidden):
    text = injected(cluster({"env": [PATH]}), "--allow-stacks")
    template = load(text)[0]["spec"]["headGroupSpec"]["template"]
    (ray,), ((annotation, source),) = (
        template["spec"]["containers"],
        template["metadata"]["annotations"].items(),
    )
    folder, own = ray["env"][0]["value"].split(":")
    (volume,) = (one for one in template["spec"]["volumes"] if one["name"] == mounts(ray)[folder])
    (file,) = volume["downwardAPI"]["items"]
    assert (own, file["fieldRef"]["fieldPath"]) == ("/app", f"metadata.annotations['{annotation}']")
    for name, code in (("ours", source), ("app", hidden)):
        (tmp_path / name).mkdir()
        if code:
            (tmp_path / name / file["path"]).write_text(code)

    argv = [sys.executable, "-c", "import sys; print('ctypes' in sys.modules, '/ours' in str(sys.path))"]
    done = subprocess.run(
        argv, env={"PYTHONPATH": f"{tmp_path}/ours:{tmp_path}/app"}, capture_output=True, text=True
    )

    assert (done.stdout, done.stderr) == ("the image has one too\n" * bool(hidden) + "True False\n", "")


def test_a_python_path_that_cannot_be_seen_is_warned_of_or_refused():
    assert "hides any from its image" in run(cluster(), "--allow-stacks").stderr
    mapped = {"name": "PYTHONPATH", "valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}
    refused = run(cluster({"env": [mapped]}), "--allow-stacks")
    assert (refused.exit_code != 0, "instead of `valueFrom`" in refused.stderr) == (True, True)


@pytest.mark.parametrize(
    ("ray", "pod", "added"),
    [
        ({}, {}, None),
        ({"privileged": True}, {}, ["SYS_PTRACE"]),
        ({"capabilities": {"add": ["IPC_LOCK"]}, "runAsUser": 0}, {"runAsUser": 1000}, ["SYS_PTRACE"]),
        ({"capabilities": {"add": ["IPC_LOCK"]}}, {"runAsUser": 1000}, None),
        ({"capabilities": {"add": ["NET_BIND_SERVICE"]}}, {"runAsNonRoot": True}, None),
    ],
)
def test_a_capability_is_added_only_where_it_is_needed_and_has_an_effect(ray, pod, added):
    head, _ = pods(injected(cluster({"securityContext": ray}, {"securityContext": pod}), "--allow-stacks"))
    assert collector(head)["securityContext"].get("capabilities", {}).get("add") == added
