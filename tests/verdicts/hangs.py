"""Programs that hang, and slow ones that do not. They mostly wait, so many share one cluster."""

from __future__ import annotations

import random
import shutil
import sys
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tests.testbed.machines import HOME, Machine
from tests.testbed.waiting import wait_until
from tests.verdicts.faults import HERE
from tests.verdicts.recording import add_machine, users_network
from tests.verdicts.truths import Truth, write_truths

_HEAD = """\
import asyncio, concurrent.futures, multiprocessing, os, queue, socket, threading, time
import ray
ray.init()
def remote(code=None, **options):
    decorate = ray.remote(num_cpus=0, **options)
    return decorate(code) if code else decorate
def wait(refs):
    print("WAITING", ray.get_runtime_context().get_job_id())
    ray.get(refs)$waits
"""
_RANKS = """
    import torch, torch.distributed as dist
    @remote
    class Rank:
        def join(self, rank):
            dist.init_process_group("gloo", "file://$name.store", rank=rank, world_size=2)
        def train(self, rank):
            for step in range(10**6):
                $step
                dist.all_reduce(torch.ones(4))
    ranks = [Rank.remote() for _ in range(2)]
    ray.get([one.join.remote(rank) for rank, one in enumerate(ranks)])
    wait([one.train.remote(rank) for rank, one in enumerate(ranks)])
"""


class Wait(NamedTuple):
    """A program's text, and its true cause or None. Each `$fault` is drawn from `faults`."""

    text: str
    cause: str | None
    faults: Sequence[str] = ("",)
    is_sure: bool = True  # Otherwise it cannot be told from a slow one, and `possible` is right too.


WAITS = {
    "cycle": Wait(
        """
        @remote
        class Server:
            def pull(self, trainer):
                return ray.get(trainer.version.remote())  # here
        @remote
        class Trainer:
            def version(self): return 1
            def step(self, server, me): return ray.get(server.pull.remote(me))
        server, trainer = Server.remote(), Trainer.remote()
        wait(trainer.step.remote(server, trainer))
        """,
        "hang",
    ),
    "calls_itself": Wait(
        """
        @remote
        def helper(actor):
            return ray.get(actor.size.remote())  # here
        @remote
        class Buffer:
            def size(self): return 1
            def fill(self, me): return ray.get(helper.remote(me))
        buffer = Buffer.remote()
        wait(buffer.fill.remote(buffer))
        """,
        "hang",
    ),
    "peers_with_heartbeats": Wait(
        """
        @remote
        class Peer:
            def __init__(self): threading.Thread(target=self.beat, daemon=True).start()
            def beat(self):
                while True: print("alive"); time.sleep(5)
            def weights(self): return 1
            def sync(self, other):
                time.sleep(2)
                return ray.get(other.weights.remote())  # here
        a, b = Peer.remote(), Peer.remote()
        ray.get([a.weights.remote(), b.weights.remote()])
        wait([a.sync.remote(b), b.sync.remote(a)])
        """,
        "hang",
    ),
    "blocks_its_loop": Wait(
        """
        @remote
        def work(manager):
            return ray.get(manager.status.remote())  # here
        @remote
        class Manager:
            async def status(self): return 1
            async def launch(self, me): return ray.get(work.remote(me))
        manager = Manager.remote()
        wait(manager.launch.remote(manager))
        """,
        "hang",
    ),
    "empty_queue": Wait(
        """
        from ray.util.queue import Queue
        @remote
        def consume(items):
            items.get()  # here
        wait(consume.remote(Queue()))
        """,
        "hang",
    ),
    "straggler": Wait(
        """
        @remote
        def shard(number):
            lock = threading.Lock(); lock.acquire()
            if number == 2:
                $fault  # here
        wait([shard.remote(number) for number in range(3)])
        """,
        "hang",
        ("lock.acquire()", "queue.Queue().get()", "threading.Event().wait()"),
    ),
    "threaded_actor": Wait(
        """
        @remote(max_concurrency=2)
        class Loader:
            def next(self):
                concurrent.futures.Future().result()  # here
        loader = Loader.remote()
        wait(loader.next.remote())
        """,
        "hang",
    ),
    "dead_peer": Wait(
        """
        @remote
        def fetch():
            ours, theirs = socket.socketpair()
            ours.recv(1)  # here
        wait(fetch.remote())
        """,
        "hang",
        is_sure=False,
    ),
    "too_much": Wait(
        """
        @remote
        class Model:
            def infer(self): return 1
        $fault
        """,
        "unschedulable",
        (
            "wait(remote(num_gpus=1)(lambda: 1).remote())",
            "model = Model.options(num_gpus=2).remote(); wait(model.infer.remote())",
            'wait(ray.util.placement_group([{"CPU": 1}] * 80).ready())',
        ),
    ),
    "held": Wait(
        """
        @remote(resources={"held": 1})
        class Env:
            def ok(self): threading.Thread(target=time.sleep, args=(1e6,)).start()
        env = Env.remote(); ray.get(env.ok.remote())
        wait(remote(resources={"held": 1})(lambda: 1).remote())
        """,
        "unschedulable",
    ),
    "parent_holds": Wait(
        """
        @remote(resources={"parent_holds": 1})
        def child(): return 1
        @remote(resources={"parent_holds": 1})
        def parent():
            return ray.get(child.remote())  # here
        wait(parent.remote())
        """,
        "unschedulable",
    ),
    "full_group": Wait(
        """
        group = ray.util.placement_group([{"full_group": 1}])
        inside = dict(resources={"full_group": 1}, placement_group=group)
        @remote
        class Engine:
            def ok(self): return 1
        engines = [Engine.options(**inside).remote() for _ in range(2)]
        wait([engine.ok.remote() for engine in engines])
        """,
        "unschedulable",
    ),
    "rank_skips": Wait(
        _RANKS.replace("$step", "if rank == 1 and step == 2: $fault  # here"),
        "hang",
        ("queue.Queue().get()", "threading.Event().wait()"),
    ),
    "rank_differs": Wait(
        _RANKS.replace("$step", "if rank == 1 and step == 2: dist.barrier()  # here"), "hang"
    ),
    "slow_rank": Wait(_RANKS.replace("$step", "if rank == 1: time.sleep($fault)"), None, ("2", "1e6")),
    "long_call": Wait(
        """
        @remote
        def work():
            $fault
        wait(work.remote())
        """,
        None,
        ("time.sleep(1e6)", "while True: sum(range(10**5)); time.sleep(0.02)", "os.system('sleep 1000000')"),
    ),
    "download": Wait(
        """
        def send(to):
            while True: to.send(bytes(1000)); time.sleep(0.2)
        def receive():
            ours, theirs = socket.socketpair()
            threading.Thread(target=send, args=(theirs,)).start()
            ours.makefile("rb").read()
        @remote
        def download():
            $fault
        wait(download.remote())
        """,
        None,
        ("receive()", "concurrent.futures.ThreadPoolExecutor().submit(receive).result()"),
    ),
    "long_queue": Wait(
        """
        @remote(resources={"long_queue": 1})
        def step(): $fault
        wait([step.remote() for _ in range(500)])
        """,
        None,
        ("time.sleep(1)", "time.sleep(1e6)"),
    ),
    "consumer": Wait(
        """
        @remote(max_concurrency=2)
        class Mailbox:
            def __init__(self): self.letters = queue.Queue()
            def take(self): return self.letters.get()
            def feed(self):
                while True: time.sleep(1)
        mailbox = Mailbox.remote()
        wait([mailbox.take.remote(), mailbox.feed.remote()])
        """,
        None,
    ),
    "fed_slowly": Wait(
        """
        def prefetch():
            batches = queue.Queue()
            def feed():
                while True: time.sleep(2); batches.put(1)
            threading.Thread(target=feed).start()
            while batches.get(): pass
        @remote
        def train():
            $fault
        wait(train.remote())
        """,
        None,
        ("multiprocessing.Pool(1).map(time.sleep, [1] * 9999, 1)", "prefetch()"),
    ),
    "fed_by_the_driver": Wait(
        """
        from ray.util.queue import Queue
        @remote
        def consume(items):
            items.get()
        def fetch():
            while True: $fault
        threading.Thread(target=fetch).start()
        wait(consume.remote(Queue()))
        """,
        None,
        ("time.sleep(2)", "os.system('sleep 1000000')"),
    ),
    "idle": Wait(
        """
        @remote
        class Service:
            async def ok(self): return 1
        service = Service.remote(); wait(service.ok.remote())
        $fault
        """,
        None,
        ("time.sleep(1e6)", "threading.Event().wait()"),
    ),
}
NEED_TORCH = tuple(name for name, wait in WAITS.items() if "torch" in wait.text)


def write_program(name: str, dice: random.Random) -> tuple[str, Truth]:
    wait = WAITS[name]
    fault = dice.choice(wait.faults)
    text = textwrap.dedent(wait.text).replace("$fault", fault).replace("$name", f"{HOME}/{name}")
    text = "\n" * dice.randrange(5) + _HEAD.replace("$waits", "" if HERE in text else HERE) + text
    line = f"{name}.py:{len(text[: text.index(HERE)].splitlines())}"
    if wait.cause is None:
        return text, Truth(name=name, end="slow", about=fault)
    end = "stuck" if wait.is_sure else "stuck or slow"
    return text, Truth(name=name, end=end, causes=(wait.cause,), line=line, about=fault)


def start_programs(machine: Machine, names: Sequence[str], seed: int) -> list[Truth]:
    """Start a head with these programs on it, and return once each of them waits."""
    resources = ", ".join(f'"{name}": 1' for name in WAITS)
    size = ("--num-cpus=2", "--object-store-memory=200000000", f"--resources={{{resources}}}")
    machine.run("raykeeper", "start", "--head", "--detach", *size, timeout=120)
    dice, truths = random.Random(seed), []
    for name in names:
        text, truth = write_program(name, dice)
        machine.run("tee", f"{name}.py", stdin=text)
        driver = machine.spawn("python", "-u", f"{name}.py")
        wait_until(
            lambda one=driver: "WAITING" in one.stdout or one.poll() is not None, 120, f"{name} to wait"
        )
        assert "WAITING" in driver.stdout, driver.stderr
        truths.append(replace(truth, job=driver.stdout.split("WAITING ")[1][:8]))
    return truths


def record_hangs(directory: Path, seed: int, libraries: Path | None, venv: Path = Path(sys.prefix)) -> Path:
    """Give every program the 90 s in which a hang is to be named, and then cut the power."""
    recording = directory / "hangs"
    shutil.rmtree(recording, ignore_errors=True)
    has_torch = libraries is not None and (libraries / "torch").exists()
    with users_network(venv) as network:
        machine = add_machine(network, "gpu-1", libraries)
        truths = start_programs(
            machine, [name for name in WAITS if has_torch or name not in NEED_TORCH], seed
        )
        time.sleep(90)
        machine.power_off()
        shutil.copytree(machine.path(f"{HOME}/archive"), recording / "archive")
    write_truths(recording, truths)
    return recording
