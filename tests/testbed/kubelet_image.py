"""The image of a test cluster's pods: nearly empty, with this host's Python, Ray and checkout mounted in.

So it needs no registry, loads at once, and runs the code under test. Like Ray's own it has the user `ray`.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import sys
import tarfile
from pathlib import Path
from typing import Any

from tests.testbed.docker_image import GID, HOME, UID
from tests.testbed.tools import PROJECT, require_tool

IMAGE = "localhost/ray:2.61.0-py311"
PAUSE_IMAGE = "localhost/pause:1"

_TOP_LEVEL = ["/bin", "/sbin", "/lib", "/lib64"]
_ENVIRONMENT = [
    f"PATH={Path(sys.executable).parent}:/usr/bin:/bin",
    f"HOME={HOME}",
    "LANG=C.UTF-8",
    "RAY_USAGE_STATS_ENABLED=0",
    "AWS_EC2_METADATA_DISABLED=true",
]
_SLEEP = ["/busybox", "sleep", "2147483647"]
# As a shared process namespace's PID 1, it must reap orphans and end on SIGTERM.
_PAUSE = ["/busybox", "sh", "-c", "trap exit TERM; /busybox sleep 2147483647 & wait"]


def runtime_spec(default: dict[str, Any]) -> dict[str, Any]:
    """What every container starts from: the runtime's default, and the host's programs, read-only."""
    folders = {
        "/usr",
        "/etc/alternatives",
        "/etc/ssl/certs",
        sys.base_prefix,
        sys.prefix,
        str(PROJECT / "src"),
    }
    folders.update(folder for folder in _TOP_LEVEL if not os.path.islink(folder))
    binds = [
        {"destination": folder, "source": folder, "type": "bind", "options": ["rbind", "ro"]}
        for folder in sorted(filter(os.path.isdir, folders))
    ]
    process = {key: value for key, value in default["process"].items() if key != "rlimits"}
    mounts = [mount for mount in default["mounts"] if mount["destination"] != "/run"]
    return {**default, "process": process, "mounts": [*mounts, *binds]}


def write_images(tarball: Path, more_names: list[str]) -> None:
    """Both images, as `docker save` would write them."""
    layer = _layer()
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    ray = {"User": str(UID), "Env": _ENVIRONMENT, "WorkingDir": str(HOME), "Cmd": _SLEEP}
    images = {"ray.json": ([IMAGE, *more_names], ray), "pause.json": ([PAUSE_IMAGE], {"Cmd": _PAUSE})}
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    with tarfile.open(tarball, "w") as tar:
        _add(tar, "layer.tar", layer)
        for name, (_, config) in images.items():
            image = {"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs}
            _add(tar, name, json.dumps(image).encode())
        manifest = [
            {"Config": name, "RepoTags": tags, "Layers": ["layer.tar"]} for name, (tags, _) in images.items()
        ]
        _add(tar, "manifest.json", json.dumps(manifest).encode())


def _layer() -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        _add(tar, "busybox", Path(require_tool("busybox")).read_bytes(), mode=0o755)
        _add(tar, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
        _add(tar, str(HOME).lstrip("/"), type=tarfile.DIRTYPE, mode=0o755, uid=UID, gid=GID)
        _add(tar, "etc/passwd", f"root:x:0:0::/root:/bin/sh\nray:x:{UID}:{GID}::{HOME}:/bin/bash\n".encode())
        _add(tar, "etc/group", f"root:x:0:\nusers:x:{GID}:\n".encode())
        for link in filter(os.path.islink, _TOP_LEVEL):
            _add(tar, link.lstrip("/"), type=tarfile.SYMTYPE, linkname=os.readlink(link))
    return buffer.getvalue()


def _add(tar: tarfile.TarFile, name: str, content: bytes = b"", **attributes: object) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    for key, value in attributes.items():
        setattr(entry, key, value)
    tar.addfile(entry, io.BytesIO(content))
