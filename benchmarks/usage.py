"""What a day of samples takes in the archive, and how soon its charts open."""

import random
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import RAYKEEPER, Figures, cost_of
from benchmarks.pages import timed
from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.collect.usage.consumers import rounded
from raykeeper.collect.usage.sampler import PACE
from raykeeper.records.witness import CHANNEL, SAMPLES, Consumer, GpuSample, GpuUser, HostSample
from tests.doubles.recording import Clock, SteppedRecorder
from tests.doubles.sessions import SESSION, Session

_DAY, _NODES, _GIB = 86400, 100, 1 << 30
_EXTRA = 600  # The most samples out of turn that a day allows.


def samples(scratch: Path) -> Figures:
    for gpus in (0, 8):
        store = DirectoryStore(scratch / f"one-{gpus}")
        _record(store, Session(scratch / f"ray-{gpus}").start_node(), _day(gpus), flush_every=1)
        size = sum(entry.size for entry in store.entries(""))
        yield f"a busy day of a node with {gpus} GPUs, stored", f"{size / 1e6:.2f} MB"
        store, day = DirectoryStore(scratch / f"many-{gpus}"), list(_day(gpus))
        for node in range(_NODES):
            session = Session(scratch / f"ray-{gpus}-{node}").start_node(
                f"{node + 1:056x}", host=f"node{node}"
            )
            _record(store, session, day, flush_every=200)
        yield "the run's page with 100 such nodes", timed(store, f"/runs/c/{SESSION}")
        yield "the charts of all 100", timed(store, f"/runs/c/{SESSION}?show=usage")
        cost = cost_of(RAYKEEPER, "usage", "--archive", store.location)
        yield "`usage` of all 100", f"{cost.wall:.1f} s, {cost.peak_mib:.0f} MiB"


def _record(store: DirectoryStore, session: Session, day, flush_every: int) -> None:
    recorder = SteppedRecorder(store, session, Clock()).catch_up()
    for number, sample in enumerate(day):
        recorder.recorder.notes.append(CHANNEL, SAMPLES, sample, can_wait=True)
        if number % flush_every == 0:
            recorder.step(PACE)
    recorder.stop()


def _day(gpus: int) -> Iterator[HostSample]:
    """Every number that can change does so each time."""
    chance, count = random.Random(1), int(_DAY / PACE) + _EXTRA

    def size(gib: float) -> int:
        return rounded(int(gib * _GIB * chance.uniform(0.9, 1.1)))

    def cores() -> float:
        return round(chance.uniform(0, 8), 2)

    for number in range(count):
        yield HostSample(
            time=round(time.time() - _DAY + number * _DAY / count, 1),
            **{name: size(90) for name in ("memory_used", "own_memory", "disk_used", "disk_free")},
            **{name: size(0.1) for name in ("store_used", "spilled", "received", "sent")},
            memory_limit=128 * _GIB,
            store_size=30 * _GIB,
            cpus=64,
            cpu=cores(),
            own_cpu=cores(),
            largest=tuple((4000 + pid, size(9)) for pid in range(4)),
            consumers=tuple(Consumer(f"Actor{n}", 8, 4000 + n, size(9), cores()) for n in range(6)),
            gpus=tuple(
                GpuSample(
                    n,
                    chance.randrange(101),
                    size(60),
                    80 * _GIB,
                    "",
                    (GpuUser(4000 + n, "Trainer", size(60)),),
                )
                for n in range(gpus)
            ),
        )
