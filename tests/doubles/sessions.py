"""Log directories that look like Ray's."""

import os
from pathlib import Path

SESSION = "session_2026-01-02_03-04-05_678901_42"
NODE, OTHER_NODE = "a1" * 28, "b2" * 28
WORKER, OTHER_WORKER = "c3" * 28, "d4" * 28
_STAMP = "[2026-01-02 03:04:05,678 I {pid} {pid}]"


class Session:
    def __init__(self, temp_dir, name=SESSION):
        self.temp_dir = Path(temp_dir)
        self.logs = self.temp_dir / name / "logs"
        self.logs.mkdir(parents=True, exist_ok=True)

    def append(self, name, data):
        path = self.logs / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(data.encode() if isinstance(data, str) else data)
        return path

    def rotate(self, name, backups=5):
        for rank in range(backups, 0, -1):
            older = self.logs / (f"{name}.{rank - 1}" if rank > 1 else name)
            if older.exists():
                older.replace(self.logs / f"{name}.{rank}")
        self.append(name, b"")

    def move_to_old(self, name):
        (self.logs / "old").mkdir(exist_ok=True)
        (self.logs / name).replace(self.logs / "old" / name)

    def start_node(self, node=NODE, ip="10.0.0.1", *, life="", head=False, pid=10, host="box"):
        stamp = _STAMP.format(pid=pid)
        self.append(
            f"raylet{life}.out",
            f"{stamp} (raylet) main.cc:1: Setting node ID node_id={node}\n"
            f"{stamp} (raylet) main.cc:2: fallback /tmp/ray/{self.logs.parent.name}, and so on\n"
            f"{stamp} (raylet) node_manager.cc:3: Raylet of id, {node} started. "
            f"node_manager address: {ip}:0 object_manager address: {ip}:1 hostname: {host}\n",
        )
        if head:
            self.append(f"gcs_server{life}.out", f"{stamp} Ray cluster metadata ray_version=2.61.0 x\n")
        return self

    def start_worker(self, worker=WORKER, node=NODE, ip="10.0.0.1", pid=100, job="02000000", says=""):
        """Give the name of its standard output. Like a prestarted worker's, the name has no job in it."""
        self.append(
            f"python-core-worker-{worker}_{pid}.log",
            f"{_STAMP.format(pid=pid)} Initializing worker at address: {ip}:1234 "
            f"worker_id={worker} node_id={node}\n",
        )
        name = f"worker-{worker}-ffffffff-{pid}.out"
        self.append(name, f":job_id:{job}\n{says}")
        return name


def tree(root):
    """Each regular file under a folder, with its bytes."""
    return {
        os.path.relpath(path, root): path.read_bytes()
        for path in Path(root).rglob("*")
        if path.is_file() and not path.is_symlink()
    }
