"""A night of twenty runs on real Ray, with mixed ends."""

from __future__ import annotations

import json
import os
import signal
import subprocess
from typing import NamedTuple

from tests.run.runs import NO_DASHBOARD, RAYKEEPER, Runs, read_line
from tests.testbed.waiting import wait_until

SECRETS = ("hf_" + "aB3dE5fG7h" * 3 + "wxyz", "correct-horse-9", "k8Xq2mZp7Lw4Rv9Tn3Bc")
_INIT = "import ray; ray.init(num_cpus=4, object_store_memory=10**8, include_dashboard=False)\n"
_FILES = {
    "good.py": _INIT + "print('the answer is', ray.get(ray.remote(lambda: 42).remote()))",
    "bad.py": _INIT + "ray.get(ray.remote(lambda: 1 / 0).remote())",
    "usage.py": "import argparse; argparse.ArgumentParser().parse_args()",
    "needs.py": "import tokenizers_x",
    "fit.py": _INIT + "import sys, tinymath\n@ray.remote\ndef fit(): print('\\033[32mloss\\033[0m is low')\n"
    "ray.get(fit.remote()); print(tinymath.solve(int(sys.argv[1])))",
    "waits.py": _INIT
    + "print('waiting'); ray.get(ray.remote(lambda: __import__('time').sleep(999)).remote())",
    "crash.py": _INIT.replace("=False", "=True")
    + """
import ctypes, os
@ray.remote(max_restarts=1, max_task_retries=1)
class Cache:
    def get(self):
        if not ray.get_runtime_context().was_current_actor_reconstructed: os._exit(1)
        print("cache is back")
cache = Cache.options(name="features").remote()
ray.get(cache.get.remote())
@ray.remote(max_retries=0)
def decode(): print("decoding", flush=True); ctypes.string_at(0)
ray.get(decode.remote())
""",
    "ranks.py": _INIT
    + """
from ray.train import ScalingConfig, get_context
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.train.collective import barrier
def loop():
    rank = get_context().get_world_rank()
    print("hello from", rank)
    barrier()
    if rank == 1: raise ValueError("bad batch")
    barrier()
DataParallelTrainer(loop, scaling_config=ScalingConfig(num_workers=2)).fit()
""",
    "sweep.py": _INIT
    + """
from ray import tune
def objective(config):
    print("trying", config["lr"])
    if config["lr"] > 1: raise FloatingPointError("loss is NaN")
    tune.report({"loss": 1})
tune.Tuner(objective, param_space={"lr": tune.grid_search([0.1, 5])}).fit()
""",
    "app.py": _INIT
    + """
from ray import serve
@serve.deployment(max_constructor_retry_count=1)
class Ranker:
    def __init__(self): print("loading"); open("/models/weights.pt")
serve.run(Ranker.bind())
""",
}
_SUBMITS = """
from ray.job_submission import JobSubmissionClient
import os, sys, time
from ray.dashboard.utils import ray_address_to_api_server_url
client = JobSubmissionClient(ray_address_to_api_server_url(os.environ["RAY_ADDRESS"]))
jobs = {"ok": "echo fine", "broken": "python needs.py", "long": "sleep 999",
        "slow": "echo begun; while [ ! -e go ]; do sleep 0.2; done; seq 1000"}
for name, line in jobs.items():
    client.submit_job(submission_id=name, entrypoint=f"cd {os.getcwd()}; {line}")
while [client.get_job_status(name) for name in jobs] != ["SUCCEEDED", "FAILED", "RUNNING", "RUNNING"]:
    time.sleep(0.2)
print("submitted", flush=True)
sys.stdin.readline()
client.stop_job("long")
while not all(client.get_job_status(name).is_terminal() for name in jobs): time.sleep(0.2)
"""


class End(NamedTuple):
    """What a run's outcome and cause should be, and its jobs' outcomes, oldest first."""

    outcome: str
    cause: str | None = None
    jobs: tuple[str, ...] = ()


_FAILED = ("failed",)
COMMANDS = {
    "noop": ("true", End("succeeded")),
    "exit-3": ("sh -c 'exit 3'", End("failed", "unknown")),
    "usage": ("python usage.py --what", End("failed", "bad-usage")),
    "needs-a": ("python needs.py", End("failed", "import-error")),
    "needs-b": ("python needs.py", End("failed", "import-error")),
    "needs-c": ("python needs.py", End("failed", "import-error")),
    "killed": ("sh -c 'kill $$'", End("interrupted", "interrupted")),
    "both": (
        "bash -c 'python bad.py; python good.py'",
        End("failed", "user-exception", ("failed", "succeeded")),
    ),
    "crash": ("python crash.py", End("failed", "native-crash", _FAILED)),
    "ranks": ("python ranks.py", End("failed", "user-exception", _FAILED)),
    "sweep": ("python sweep.py", End("succeeded", None, ("succeeded",))),
    "app": ("python app.py", End("failed", "actor-init-error", _FAILED)),
}
# By cluster, oldest first.
ENDS = {
    **{name: [end] for name, (_, end) in COMMANDS.items()},
    "fit": [End("succeeded", None, ("succeeded",)), End("failed", "user-exception", _FAILED)],
    "ctrl-c": [End("interrupted", "interrupted", ("interrupted",))],
    # Ray keeps no output of a script that is started from a shell.
    "collected": [End("succeeded", None, ("succeeded",)), End("failed", "unknown", _FAILED)],
    "imported": [End("unknown", None, ("unknown",))],
    "submits": [End("failed", "import-error", ("succeeded", "failed", "interrupted", "succeeded"))],
    "bundled": [End("failed", "import-error", ("succeeded", "failed", "unknown", "unknown"))],
}


def record_commands(runs: Runs, libraries: str) -> None:
    """All but the last two of ENDS. `libraries` has what Train, Tune and Serve need."""
    for name, text in _FILES.items():
        runs.write(name, text)
    runs.environ |= {"PYTHONPATH": f"{runs.home}/site-packages:{libraries}", "HOME": str(runs.home)}
    for name, (line, _) in COMMANDS.items():
        runs.spawn(
            ["sh", "-c", f'exec "$@" {line}', "sh", *RAYKEEPER, "run", "--cluster", name, "--"]
        ).communicate()
    _fit_twice(runs)
    waiting = runs.start("--cluster", "ctrl-c", "--", "python", "waits.py", stderr=subprocess.DEVNULL)
    read_line(waiting)
    os.killpg(waiting.pid, signal.SIGINT)
    waiting.communicate()
    collector = runs.spawn([*RAYKEEPER, "collect", "--cluster", "collected"])
    for script in ("good.py", "bad.py"):
        runs.spawn(["python", script]).communicate()
    wait_until(lambda: _states(runs, "collected") == ["ended"] * 2, 60, "both sessions to be sealed")
    collector.terminate()
    collector.communicate()
    runs.raykeeper("import", str(min(runs.temp_parent.glob("ray/session_2*"))), "--cluster", "imported")


def start_submitting(runs: Runs) -> subprocess.Popen[bytes]:
    """The job `slow` ends once the file `go` exists, and the run once its input does."""
    small = NO_DASHBOARD[:-1]
    cluster = runs.start(
        "--start-first", "--cluster", "submits", *small, "--", *runs.python(_SUBMITS), stderr=None
    )
    assert read_line(cluster) == b"submitted\n"

    def outcomes() -> list[str]:
        return sorted(job["outcome"] for job in json.loads(runs.raykeeper("ls", "jobs", "submits", "--json")))

    wait_until(lambda: outcomes() == ["failed", "running", "running", "succeeded"], 60, "the jobs' record")
    runs.raykeeper("bundle", "submits", "--output", str(runs.home / "live.tar.gz"))
    runs.raykeeper("import", str(runs.home / "live.tar.gz"), "--cluster", "bundled")
    return cluster


def _fit_twice(runs: Runs) -> None:
    """Overnight a package is upgraded, an argument and a setting change, and a file is edited."""
    git = ("git", "-c", "user.name=a", "-c", "user.email=a@example.org")
    for words in (("init",), ("add", "fit.py", "good.py"), ("commit", "-m", "first")):
        runs.spawn([*git, *words]).communicate()
    secrets = (f"--hf={SECRETS[0]}", "--password", SECRETS[1], SECRETS[2])
    for version, body, size in (("1.0", "return size", "8"), ("2.0", "raise TypeError('too large')", "64")):
        runs.write("site-packages/tinymath.py", f"def solve(size): {body}")
        (package := runs.home / f"site-packages/tinymath-{version}.dist-info").mkdir()
        runs.environ |= {"OMP_NUM_THREADS": size, "MY_API_KEY": SECRETS[2], "NCCL_TOKEN": SECRETS[1]}
        runs.run("--cluster", "fit", "--", "python", "fit.py", size, *secrets)
        package.rmdir()
        runs.write("good.py", f"{_FILES['good.py']}\n# Edited.")
    for name in ("OMP_NUM_THREADS", "MY_API_KEY", "NCCL_TOKEN"):
        del runs.environ[name]


def _states(runs: Runs, cluster: str) -> list[str]:
    return [run["state"] for run in json.loads(runs.raykeeper("ls", "--json")) if run["cluster"] == cluster]
