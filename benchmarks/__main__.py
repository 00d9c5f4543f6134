"""python -m benchmarks [NAME...]"""

import argparse
import os
import platform
import tempfile
from pathlib import Path

from benchmarks import (
    bundle,
    collector,
    cost,
    failover,
    grep,
    machines,
    merging_logs,
    pages,
    reading,
    redaction,
    scale,
    serving,
    size,
    stacks,
    standing,
    state,
    supervisor,
    usage,
)
from tests.testbed.isolation import enter_private_network, use_private_environment
from tests.testbed.tools import Unavailable

BENCHMARKS = {
    "cpu": collector.cpu,
    "memory": collector.memory,
    "idle": collector.idle,
    "files": standing.files,
    "workers": standing.workers,
    "year": standing.year,
    "stdout": collector.stdout,
    "objects": collector.objects,
    "size": size.stored,
    "cost": cost.per_node_day,
    "reading": reading.latency,
    "merge": merging_logs.speed,
    "lookup": scale.lookup,
    "growth": scale.growth,
    "outcomes": state.outcomes,
    "grep": grep.speed,
    "why": reading.verdict,
    "stacks": stacks.many_workers,
    "sampling": stacks.sampling,
    "grouping": stacks.grouping,
    "usage": usage.samples,
    "redaction": redaction.speed,
    "pages": pages.latency,
    "downloads": serving.downloads,
    "api": serving.many_tasks,
    "gateway": serving.gateway,
    "state": state.reading,
    "tasks": state.recording,
    "exports": state.export_files,
    "lag": state.lag,
    "run": machines.run_overhead,
    "doctor": machines.doctor,
    "bundle": bundle.of_many_pods,
    "slurm": machines.slurm_ready,
    "loss": machines.power_loss,
    "recovery": supervisor.recovery,
    "lost": supervisor.lost_machine,
    "footprint": supervisor.footprint,
    "throughput": supervisor.throughput,
    "faults": failover.faults,
    "large": failover.large_state,
    "waiting": failover.cost_of_waiting,
    "calm": failover.busy_but_calm,
    "forwarding": failover.throughput,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; all by default"
    )
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    enter_private_network()
    print(f"{os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}")
    for name in names:
        with tempfile.TemporaryDirectory(prefix="raykeeper-bench-") as scratch:
            use_private_environment(Path(scratch))
            os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed raykeeper has its bytecode.
            try:
                for what, result in BENCHMARKS[name](Path(scratch)):
                    print(f"{name:10} {what:58} {result}", flush=True)
            except Unavailable as lack:
                print(f"{name:8} not measured: {lack}")


main()
