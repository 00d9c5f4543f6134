"""`start --peers` under faults, under load, and beside bare Ray."""

import os
import random
import statistics
from pathlib import Path

from benchmarks.measuring import Figures
from benchmarks.supervisor import THROUGHPUT
from tests.testbed import rays
from tests.testbed.machines import Network
from tests.testbed.peers import Outcome, Peers, draw_faults

_FAULTS = 50
_BUSY_SECONDS = 600


def faults(scratch: Path) -> Figures:
    """It raises if a promise is broken."""
    seed = int(os.environ.get("FAULT_SEED", "1"))
    dice, outcomes = random.Random(seed), []
    with Network(scratch / "network") as network:
        cluster = Peers(network)
        try:
            cluster.start_all()
            cluster.start_workload()
            for fault, hits_head in draw_faults(seed, _FAULTS):
                victim = dice.choice([one for one in cluster.peers if (one in cluster.heads()) == hits_head])
                outcomes.append(outcome := cluster.suffer(fault, victim, dice))
                yield (
                    f"{len(outcomes)}. {fault}, {'the head' if hits_head else 'another peer'}",
                    _told(outcome),
                )
        except BaseException:
            print(network.report())
            raise
    yield "acknowledged writes lost", f"{sum(one.lost for one in outcomes)}, with {cluster.written} kept"


def _told(outcome: Outcome) -> str:
    news = ", ".join(f"{what} {seconds:.1f}" for what, seconds in outcome.seconds.items())
    return f"pause {outcome.pause:.1f} s; to a new {news} s; {outcome.lost} writes lost"


def busy_but_calm(scratch: Path) -> Figures:
    one = f"setsid timeout {_BUSY_SECONDS} sh -c 'while :; do :; done'"
    spin = f"for n in $(seq $(nproc)); do {one} & done; wait"
    with Network(scratch / "network") as network:
        cluster = Peers(network)
        cluster.start_all()
        cluster.start_workload()
        for spinners in [machine.spawn("sh", "-c", spin) for machine in cluster.supervisors]:
            spinners.wait(2 * _BUSY_SECONDS)
        said = "".join(supervisor.stderr for supervisor in cluster.supervisors.values())
    changes = said.count("Starting the head") - 1, said.count("Restarting")
    yield "10 minutes with every machine spinning on every core", "{} failovers, {} restarts".format(*changes)


def throughput(scratch: Path) -> Figures:
    """The same four one-CPU nodes, and the driver on the fourth."""
    rates: dict[str, list[float]] = {"bare": [], "peers": []}
    for turn in range(2):
        for how, found in rates.items():
            with Network(scratch / f"{how}-{turn}") as network:
                cluster = Peers(network)
                if how == "peers":
                    cluster.start_all()
                else:
                    head, *others = cluster.peers
                    rays.start_head(head, dashboard=True)
                    for machine in (*others, cluster.worker):
                        rays.start_worker(machine, head)
                for _ in range(3):
                    found.append(float(cluster.worker.run("python", "-c", THROUGHPUT).stdout.split()[-1]))
    bare, ours = map(statistics.median, rates.values())
    yield (
        "no-op tasks a second on four bare nodes",
        f"{bare:.0f} ({min(rates['bare']):.0f} to {max(rates['bare']):.0f})",
    )
    yield "under --peers", f"{ours:.0f}, {ours / bare:.2f}x"
