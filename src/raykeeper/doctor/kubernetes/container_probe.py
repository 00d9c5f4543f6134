"""Asks a running container for its versions, and whether its logs are being collected."""

from __future__ import annotations

import contextlib

import msgspec

from raykeeper.doctor.kubernetes.facts import ContainerFacts
from raykeeper.kube.client import KubeClient
from raykeeper.kube.resources import KubeError

_MOST_OUTPUT = 64 * 1024

# For any Python 3. Importing Ray would take seconds, and memory that the pod may not have.
_QUESTION = """
import sys
sys.path = [entry for entry in sys.path if entry]
import glob, json, os, platform
try:
    try:
        from importlib.metadata import version
        ray = version("ray")
    except ImportError:
        import pkg_resources
        ray = pkg_resources.get_distribution("ray").version
except Exception:
    ray = None
def collects(path):
    try:
        words = open(path, "rb").read().split(b"\\0")
    except OSError:
        return False
    return any(a.endswith(b"raykeeper") and b in (b"collect", b"start") for a, b in zip(words, words[1:]))
try:
    scope = int(open("/proc/sys/kernel/yama/ptrace_scope").read())
except (OSError, ValueError) as error:
    scope = 0 if isinstance(error, FileNotFoundError) else None
scheme, is_url, rest = os.environ.get("RAYKEEPER_ARCHIVE", "").partition("://")
print(json.dumps({
    "python": platform.python_version(),
    "ray": ray,
    "has_hook": "raykeeper" in os.environ.get("RAY_START_HOOK", ""),
    "is_collecting": any(map(collects, glob.glob("/proc/[0-9]*/cmdline"))),
    "archive": (rest if scheme == "file" else scheme + is_url) or None,
    "uid": os.getuid(),
    "ptrace_scope": scope,
}))
sys.exit(ray is None)
"""
# The Python that runs `ray` need not be the first on PATH.
_WITH_RAYS_PYTHON = """
read -r first 2>/dev/null <"$(command -v ray)"
for python in "${first#??}" python python3; do
    case $python in *python*) $python -B -c "$1" 2>/dev/null && break;; esac
done
"""
COMMAND = ("sh", "-c", _WITH_RAYS_PYTHON, "sh", _QUESTION)


def look_inside(client: KubeClient, pod: str, container: str) -> ContainerFacts:
    output = b""
    with contextlib.closing(iter(client.exec(pod, COMMAND, container))) as chunks:
        for chunk in chunks:
            if len(output := output + chunk) > _MOST_OUTPUT:
                break
    if (inside := parse_answer(output)) is None:
        raise KubeError("failed", f"No Python answered in {pod}.")
    return inside


def parse_answer(output: bytes) -> ContainerFacts | None:
    """That of the Python that has Ray, or else of the first. Other lines are a start-up script's."""
    answers = []
    for line in output.splitlines():
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            answers.append(msgspec.json.decode(line, type=ContainerFacts))
    return min(answers, key=lambda answer: answer.ray is None, default=None)
