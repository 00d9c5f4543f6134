"""Finding the server and the credentials as kubectl does, and saying so plainly when that fails."""

import json
import os
import socket
import subprocess

import pytest

from raykeeper.errors import RaykeeperError
from raykeeper.kube.client import connect
from raykeeper.kube.resources import PODS
from tests.doubles.fixtures import RAYKEEPER


def kubeconfig(path, name, server="https://127.0.0.1:1", user=None, cluster=None):
    content = {
        "current-context": name,
        "clusters": [{"name": name, "cluster": {"server": server, **(cluster or {})}}],
        "users": [{"name": name, "user": user or {"token": "secret-token"}}],
        "contexts": [
            {"name": name, "context": {"cluster": name, "user": name, "namespace": f"{name}-space"}}
        ],
    }
    path.write_text(json.dumps(content))
    return path


def plugin(script):
    return {
        "exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}
    }


def test_the_first_file_chooses_the_context_and_options_beat_it(tmp_path, monkeypatch):
    files = [tmp_path / "absent", kubeconfig(tmp_path / "a", "a"), kubeconfig(tmp_path / "b", "b")]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, files)))

    assert connect().namespace == "a-space"
    assert connect(context="b").namespace == "b-space"
    assert connect(files[2], namespace="mine").namespace == "mine"
    with pytest.raises(RaykeeperError, match=r"no context c\. Choose with --context: a, b"):
        connect(context="c")


@pytest.mark.parametrize(
    "content",
    [b"token: [secret-token", b"- secret-token", b"\xff\xfe\x00", b"{}", b"contexts: null", b"# nothing\n"],
)
def test_a_broken_file_is_named_and_never_quoted(tmp_path, content):
    (path := tmp_path / "config").write_bytes(content)

    with pytest.raises(RaykeeperError, match=str(path)) as caught:
        connect(path)

    assert "secret-token" not in str(caught.value)


def test_a_plugin_that_fails_is_quoted(tmp_path):
    with pytest.raises(RaykeeperError, match=r"plugin failed.*session expired"):
        connect(kubeconfig(tmp_path / "a", "a", user=plugin("echo session expired >&2; exit 1")))


def test_a_plugin_signs_in_once(kube_api, tmp_path):
    namespace = kube_api.namespace()
    answer = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
    answer["status"] = {"token": kube_api.token(namespace, "list pods")}
    user = plugin(f"echo ran >>{tmp_path}/runs; echo '{json.dumps(answer)}'")
    authority = {"certificate-authority": os.path.relpath(kube_api.authority, tmp_path)}
    client = connect(kubeconfig(tmp_path / "a", "a", kube_api.server, user, authority), namespace=namespace)

    assert [client.list(PODS) for _ in range(3)] == [[], [], []]
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_doctor_could_not_do_it_if_the_server_is_down(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{closed.getsockname()[1]}"
        argv = [*RAYKEEPER, "doctor", "--kubeconfig", kubeconfig(tmp_path / "a", "a", server)]
        done = subprocess.run(argv, capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (1, "")
    assert f"The API server {server} cannot be reached: Connection refused." in done.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--kubernetes", "--cluster", "a"], "use --ray-cluster"), (["--workspace", "a"], "needs --kubernetes")],
)
def test_doctor_ignores_no_option(options, words):
    done = subprocess.run([*RAYKEEPER, "doctor", *options], capture_output=True, text=True)

    assert (done.returncode, words in done.stderr) == (2, True)
