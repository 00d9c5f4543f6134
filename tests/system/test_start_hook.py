"""Real Ray starts the collector: as a pod's command does on Domino, and as `ray up` does."""

import json
import signal

from tests.testbed import rays
from tests.testbed.machines import HOME
from tests.testbed.waiting import wait_until

_DRIVER = """
import ray
ray.init()
@ray.remote(resources={"demo-ray-worker-0": 1})
def speak():
    print("said by a task", flush=True)
    return ray.get_runtime_context().get_worker_id()
answer(ray.get(speak.remote()))
"""


def test_ray_starts_the_collector_and_an_ending_container_loses_nothing(network):
    head, worker = network.add("head"), network.add("demo-ray-worker-0")
    hook = head.run("raykeeper", "hook").stdout
    for machine in (head, worker):
        machine.path(f"{HOME}/raykeeper_hook.py").write_text(hook)
    network.env |= {
        "PYTHONPATH": HOME,
        "RAY_START_HOOK": "raykeeper_hook.start",
        "RAYKEEPER_ARCHIVE": str(network.shared / "archive"),
    }
    head.run("ray", "start", *rays.head_options(head), env={"RAYKEEPER_CLUSTER": "demo"})
    # As PID 1, whose end kills the rest. With no flush due, only the drain can save the task's words.
    container = worker.spawn(
        *("unshare", "--pid", "--fork", "--mount-proc", "ray", "start", "--block"),
        *rays.worker_options(worker, head),
        env={"KUBERNETES_SERVICE_HOST": "127.0.0.1", "RAYKEEPER_FLUSH_INTERVAL": "3600"},
        root=True,
    )
    speaker = rays.ask(head, _DRIVER)

    (ray_start,) = [process for process in worker.processes() if process.parent == container.pid]
    worker.kill(ray_start.pid, signal.SIGTERM)
    container.wait()
    head.run("ray", "stop", "--force")

    def read(*words):
        return head.run("raykeeper", *words, root=True).stdout

    def nodes():
        return {
            (node["cluster"], node["host"], node["state"])
            for node in json.loads(read("ls", "nodes", "--json"))
        }

    assert "Stored and sealed" in container.stderr
    assert "said by a task" in read("logs", speaker)
    ended = {("demo", machine.name, "ended") for machine in (head, worker)}
    wait_until(lambda: nodes() == ended, what="the head's collector to survive `ray stop`, and to seal")
