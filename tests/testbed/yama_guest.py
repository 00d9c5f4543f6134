"""Runs as root in a guest whose kernel has Yama, and prints what ordinary users can read of each other."""

import contextlib
import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

from raykeeper.host.stacks import StackError, ptrace_scope, read_threads
from raykeeper.raycompat.process.environment import SHIM_DIR

USER, OTHER_USER = 7301, 7302
_WORKER = """
import os, sys, threading, time
if sys.argv[1] != "again":
    import ray
if sys.argv[1] == "exec":
    os.execve(sys.executable, [sys.executable, __file__, "again"], {})

def on_a_lock(): threading.Event().wait()
def with_a_timeout(): threading.Event().wait(3600)
def asleep(): time.sleep(3600)

for work in (on_a_lock, with_a_timeout, asleep):
    threading.Thread(target=work, daemon=True).start()
print(flush=True)
sys.stdin.read()
"""


def as_user(uid, work, *arguments):
    """In a child, since Yama lets a process read its own descendants in any case."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setgroups([])
            os.setgid(uid)
            os.setuid(uid)
            os.write(writing, json.dumps(work(*arguments)).encode())
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return json.loads(answer)


def read(pid):
    """Whether each thread is on a lock, by its function."""
    try:
        threads = read_threads(pid)
    except StackError as error:
        return str(error)
    return {next(name for file, _, name in one.frames if file == "/tmp/w.py"): one.on_lock for one in threads}


@contextlib.contextmanager
def worker(reader, how="stay"):
    env = {"PYTHONPATH": SHIM_DIR} | ({"RAYKEEPER_STACK_READER": str(reader)} if reader else {})
    argv = [sys.executable, "/tmp/w.py", how]
    with subprocess.Popen(argv, stdin=-1, stdout=-1, env=env, user=USER, group=USER, extra_groups=[]) as one:
        one.stdout.readline()
        deadline = time.monotonic() + 60
        while not _has_settled(one.pid) and time.monotonic() < deadline:
            os.sched_yield()
        yield one.pid


def _has_settled(pid):
    def look():
        threads = Path(f"/proc/{pid}/task").iterdir()
        return [(thread / name).read_text() for thread in threads for name in ("syscall", "schedstat")]

    return "running\n" not in (first := look()) and first == look()


def main():
    Path("/tmp/ray.py").touch()
    Path("/tmp/w.py").write_text(_WORKER)
    seen = {"scope": ptrace_scope()}
    with worker(None) as pid:
        seen["no grant"] = as_user(USER, read, pid)
        with worker(pid) as other:
            seen["a grant to another process"] = as_user(USER, read, other)
    for name, reader, how in (
        ("an ancestor", os.getpid(), "stay"),
        ("anyone", -1, "stay"),
        ("an ancestor, then exec", os.getpid(), "exec"),
    ):
        with worker(reader, how) as pid:
            seen[name] = as_user(USER, read, pid)
            seen[f"{name}, as another user"] = as_user(OTHER_USER, read, pid)
    print("SEEN", json.dumps(seen))


if __name__ == "__main__":
    main()
