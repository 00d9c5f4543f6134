"""How soon `stacks` answers, and what taking stacks costs a job. All but `grouping` need root."""

import json
import statistics
import time
from pathlib import Path

import psutil

from benchmarks.measuring import RAYKEEPER, Figures, cost_of
from raykeeper.archive.stores.location import open_store
from raykeeper.records import stacks as records
from raykeeper.records.stacks import CodeFrame, ProcessSample, StackSnapshot, ThreadSample
from tests.doubles.archives import add_node, run_key
from tests.testbed import rays
from tests.testbed.machines import Network
from tests.testbed.supervised import SupervisedNode

_MACHINES, _WORKERS = 4, 200
_START_UP, _SPARE_MEMORY = 150, 3 << 30
_REQUESTS = 5
# One worker on each machine wakes every millisecond, and prints each time that it could not.
_MANY_WORKERS = """
import psutil, ray, sys, time
ray.init(address="auto", log_to_driver=False)
most, seconds, spare, shared, *machines = sys.argv[1:]

@ray.remote(num_cpus=0)
class Worker:
    def wait(self):
        time.sleep(3600)

    def tick(self, path):
        with open(path, "w", buffering=1) as pauses:
            while True:
                before = time.time()
                time.sleep(0.001)
                if (pause := time.time() - before) > 0.002:
                    print(before, pause, file=pauses)

workers, deadline = [], time.time() + int(seconds)
while len(workers) < int(most) and time.time() < deadline and psutil.virtual_memory().available > int(spare):
    workers += [Worker.options(resources={name: 1}).remote() for name in machines]
    ray.get([worker.__ray_ready__.remote() for worker in workers[-len(machines):]])
calls = [worker.tick.remote(f"{shared}/pauses-{name}") for worker, name in zip(workers, machines)]
calls += [worker.wait.remote() for worker in workers[len(machines):]]
print("ready", flush=True)
ray.get(calls)
"""
_HEALTHY_JOB = """
import ray, time
ray.init(address="auto", log_to_driver=False)

@ray.remote(num_cpus=0)
class Trainer:
    def step(self):
        sum(range(500_000))
        time.sleep(0.2)

trainers = [Trainer.remote() for _ in range(8)]
for step in range(10**9):
    ray.get([trainer.step.remote() for trainer in trainers])
    print("step", step, flush=True)
"""
_USAGE = """
import json, psutil, sys, time
seconds, *pids = map(int, sys.argv[1:])
collectors = list(map(psutil.Process, pids))
before = [sum(one.cpu_times()[:4]) for one in collectors]
time.sleep(seconds)
shares = [(sum(one.cpu_times()[:4]) - earlier) / seconds for one, earlier in zip(collectors, before)]
print(json.dumps([[share, one.memory_info().rss / 2**20] for share, one in zip(shares, collectors)]))
"""


def many_workers(scratch: Path) -> Figures:
    """With fewer workers, if they take too long to start or too much memory."""
    with Network(scratch / "network") as network:
        head, *others = machines = [network.add(f"node{number}") for number in range(_MACHINES)]
        first = SupervisedNode(head, *rays.head_options(head))
        first.wait_for()
        for node in [SupervisedNode(one, *rays.worker_options(one, head)) for one in others]:
            node.wait_for()
        limits = (_WORKERS, _START_UP, _SPARE_MEMORY, network.shared)
        driver = head.spawn("python", "-c", _MANY_WORKERS, *limits, *(one.name for one in machines))
        driver.wait_for_output("ready", timeout=2 * _START_UP)
        time.sleep(5)
        asking, quiet, counts, gaps = [], [], [], set()
        for _ in range(_REQUESTS):
            began = time.time()
            report = json.loads(
                head.run("raykeeper", "stacks", "--json", f"--archive={first.archive}").stdout
            )
            asking.append((began, ended := time.time()))
            names = [one["name"] for group in report["groups"] for one in group["workers"]]
            counts.append(sum(name.startswith("Worker") for name in names))
            gaps |= {gap["detail"] for gap in report["gaps"]}
            time.sleep(ended - began)
            quiet.append((ended, time.time()))
        lines = [line for file in network.shared.glob("pauses-*") for line in file.read_text().splitlines()]
    pauses = [tuple(map(float, line.split())) for line in lines]

    def longest(spans: list[tuple[float, float]]) -> str:
        each = [max((p for at, p in pauses if start <= at < end), default=0.002) for start, end in spans]
        return f"{max(each) * 1000:.0f} ms ({', '.join(f'{pause * 1000:.0f}' for pause in each)})"

    seconds = [end - start for start, end in asking]
    yield (
        f"stacks of {max(counts)} workers on {_MACHINES} machines",
        f"{statistics.median(seconds):.1f} s, at worst {max(seconds):.1f} s",
    )
    yield "workers in each answer", " ".join([", ".join(map(str, counts)), *gaps])
    yield "the longest pause of a worker meanwhile", longest(asking)
    yield "and in as long a time without", longest(quiet)


def sampling(scratch: Path) -> Figures:
    """Two collectors watch one node at once, and only one of them samples. py-spy's time is included."""
    with Network(scratch / "network") as network:
        machine = network.add("head")
        rays.start_head(machine)
        collectors = [
            machine.spawn("raykeeper", "collect", f"--archive=/tmp/archive-{number}", env=env)
            for number, env in enumerate(({}, {"RAYKEEPER_STALL_SECONDS": "0"}))
        ]

        def usage(seconds: int) -> str:
            done = machine.run("python", "-c", _USAGE, seconds, *(one.pid for one in collectors))
            (on, memory_on), (off, memory_off) = json.loads(done.stdout)
            return (
                f"{on:.2%} of a core against {off:.2%}, or {(on - off) / psutil.cpu_count():.2%} more of the "
                f"host; {memory_on:.0f} MiB against {memory_off:.0f}"
            )

        time.sleep(5)
        yield "a collector of an idle node, with sampling and without", usage(20)
        machine.spawn("python", "-c", _HEALTHY_JOB).wait_for_output("step 10", timeout=120)
        yield "the same beside a healthy job of 8 workers", usage(70)


def grouping(scratch: Path) -> Figures:
    for nodes, kinds in ((100, 3), (1250, 3), (100, 10_000)):
        archive, each = scratch / f"{nodes}-{kinds}", 10_000 // nodes
        for node in range(nodes):
            lines = [rank % kinds for rank in range(node * each, (node + 1) * each)]
            notes = [(records.CHANNEL, records.SNAPSHOTS, _snapshot(lines, node * each))]
            add_node(open_store(str(archive)), run_key(0), node, workers=each, notes=notes)
        costs = [cost_of(RAYKEEPER, "stacks", "--archive", archive) for _ in range(3)]
        yield (
            f"10,000 stacks of {kinds:,} kinds from {nodes:,} nodes, printed",
            f"{statistics.median(cost.wall for cost in costs):.2f} s, {costs[0].peak_mib:.0f} MiB",
        )


def _snapshot(lines: list[int], first_rank: int) -> StackSnapshot:
    """A worker for each line, 30 calls deep."""
    inner = [CodeFrame(f"/env/site-packages/torch/nn/module{n}.py", n, "forward") for n in range(20)]
    outer = [CodeFrame(f"/env/site-packages/ray/_private/worker{n}.py", n, "main_loop") for n in range(9)]
    indexes = {line: index for index, line in enumerate(dict.fromkeys(lines))}
    processes = tuple(
        ProcessSample(
            pid, False, "Trainer.fit", first_rank + pid, (ThreadSample(indexes[line], "", True, 70),)
        )
        for pid, line in enumerate(lines)
    )
    stacks = tuple((*inner, CodeFrame("/home/ada/train.py", line, "fit"), *outer) for line in indexes)
    return StackSnapshot(time.time(), records.STALL, processes, stacks)
