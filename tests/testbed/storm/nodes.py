"""Log directories that grow and rotate, and that remember every byte written to them."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.doubles.sessions import Session

#: Begins each generation of a log, so that a reader's output can be taken apart.
OPENING = b"== generation "
NEEDLE = b"needle"
LOGS = ("first.log", "second.log")
_LARGE_WRITE_LINES = 12_000  # Enough for a frame of its own.


class Node:
    """No two lines are alike, on any node. Rotation deletes nothing, so the directory is the whole truth."""

    def __init__(self, temp_dir: Path, run: str, chance: random.Random) -> None:
        self.id = chance.randbytes(28).hex()
        self.session = Session(temp_dir, run).start_node(self.id)
        self.generations: dict[str, list[bytearray]] = {name: [] for name in LOGS}
        self._chance = random.Random(chance.random())
        self._lines = 0
        for name in LOGS:
            self._open(name)
            self._write(name, self._line())

    def scribble(self) -> None:
        chance = self._chance
        name = chance.choice(LOGS)
        if chance.random() < 0.02:
            self.session.rotate(name, backups=len(self.generations[name]))
            self._open(name)
        count = _LARGE_WRITE_LINES if chance.random() < 0.001 else chance.randrange(1, 20)
        self._write(name, b"".join(self._line() for _ in range(count)))

    def needles(self) -> Iterator[bytes]:
        for generations in self.generations.values():
            for written in generations[:]:
                yield from (line for line in bytes(written).splitlines() if NEEDLE in line)

    def _open(self, name: str) -> None:
        self.generations[name].append(bytearray())
        self._write(name, b"%s%d ==\n" % (OPENING, len(self.generations[name]) - 1))

    def _line(self) -> bytes:
        self._lines += 1
        word = NEEDLE if self._lines % 50 == 1 else b"hay"
        return b"line %s %d %x %s\n" % (
            self.id[:12].encode(),
            self._lines,
            self._chance.getrandbits(96),
            word,
        )

    def _write(self, name: str, data: bytes) -> None:
        self.generations[name][-1] += data  # First, so that no reader is ever ahead of it.
        self.session.append(name, data)


@dataclass(frozen=True, eq=False)
class Run:
    cluster: str
    name: str
    nodes: tuple[Node, ...]


def make_run(directory: Path, cluster: str, number: int, nodes: int, chance: random.Random) -> Run:
    name = f"session_2026-01-02_03-04-05_{number:06d}_42"
    return Run(cluster, name, tuple(Node(directory / f"{number}-{n}", name, chance) for n in range(nodes)))
