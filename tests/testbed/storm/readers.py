"""The reading commands, each checked against what was written."""

from __future__ import annotations

import json
import random
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from tests.doubles.sessions import tree
from tests.testbed.storm.nodes import LOGS, NEEDLE, OPENING, Node, Run

RAYKEEPER = str(Path(sys.executable).with_name("raykeeper"))
_STORE_FAILED = b"Check that the store is up"
_PATIENCE = 600


def succeeded(result: subprocess.CompletedProcess[bytes], *excuses: bytes) -> bool:
    """A command may give up on a failing store. It may not crash, or blame the archive."""
    told = f"{result.args[1:]} exited with {result.returncode}:\n{result.stderr.decode()[-3000:]}"
    assert not re.search(rb"Traceback|damaged|cannot be read", result.stderr), told
    excused = result.returncode != 3 and any(text in result.stderr for text in (_STORE_FAILED, *excuses))
    assert result.returncode == 0 or excused, f"{told}\n{result.stdout.decode()[-2000:]}"
    return result.returncode == 0


class Readers:
    """Each check says whether its command got through, and raises if it told an untruth."""

    def __init__(self, env: Mapping[str, str], live: Sequence[Run]) -> None:
        self._env = env
        self._live = live
        # The most that any reader has had of each generation. No later reader may get less.
        self._reached: dict[tuple[Node, str, int], int] = {}
        self._lock = threading.Lock()

    def ask(self, *words: object) -> subprocess.CompletedProcess[bytes]:
        argv = [RAYKEEPER, *map(str, words)]
        return subprocess.run(argv, env=self._env, capture_output=True, timeout=_PATIENCE)

    def export(self, chance: random.Random) -> bool:
        run, before = chance.choice(self._live), self._reached.copy()
        result, trees = self.exported(run)
        if whole := succeeded(result):
            assert trees.keys() == {node.id for node in run.nodes}, f"export of {run.name} lacks nodes"
        for node in run.nodes:
            for name in LOGS:
                parts = [data for path, data in trees.get(node.id, {}).items() if path.startswith(name)]
                self._compare(node, name, parts, before if whole else {})
        return whole

    def export_ended(self, run: Run) -> bool:
        """`prune` may take it at any moment, but a reader must not pass off a part for the whole."""
        result, trees = self.exported(run)
        if whole := succeeded(result, b"pruned", b"matches", b"Nothing in"):
            assert trees == sources_of(run), f"export of {run.name} differs, and said: {result.stderr}"
        return whole

    def logs(self, chance: random.Random) -> bool:
        run, name, before = chance.choice(self._live), chance.choice(LOGS), self._reached.copy()
        node = chance.choice(run.nodes)
        result = self.ask("logs", node.id, "--file", name)
        whole = succeeded(result)
        parts = list(filter(None, re.split(b"(?=%s)" % OPENING, result.stdout)))
        numbers = self._compare(node, name, parts, before if whole else {})
        assert numbers == sorted(numbers), f"{name} of {node.id} is out of order: {numbers}"
        return whole

    def ls(self, chance: random.Random) -> bool:
        run = chance.choice(self._live)
        of_nodes = chance.random() < 0.5
        result = self.ask("ls", *(["nodes", run.name] if of_nodes else []), "--json")
        if whole := succeeded(result):
            wanted = {node.id for node in run.nodes} if of_nodes else {one.name for one in self._live}
            lacking = wanted - {row["id"] for row in json.loads(result.stdout)}
            assert not lacking, f"{result.args[1:]} lacks {lacking}"
        return whole

    def verify(self, chance: random.Random) -> bool:
        scope = chance.choice([[], ["--quick"], [chance.choice(self._live).name]])
        return succeeded(self.ask("verify", *scope))

    def grep(self, chance: random.Random) -> bool:
        run, before = chance.choice(self._live), self._reached.copy()
        result = self.ask("grep", "-F", NEEDLE.decode(), run.name)
        whole = succeeded(result)
        hits = [line[line.rfind(b"line ") :] for line in result.stdout.splitlines()]
        assert len(hits) == len(set(hits)), f"grep of {run.name} repeats lines"
        invented = set(hits).difference(*(node.needles() for node in run.nodes))
        assert not invented, f"grep of {run.name} invented {list(invented)[:3]}"
        known = {
            line
            for (node, name, number), size in before.items()
            if node in run.nodes
            for line in bytes(node.generations[name][number][:size]).splitlines()
            if NEEDLE in line
        }
        assert not whole or known <= set(hits), f"grep of {run.name} missed {list(known - set(hits))[:3]}"
        return whole

    def exported(self, run: Run) -> tuple[subprocess.CompletedProcess[bytes], dict[str, dict[str, bytes]]]:
        with tempfile.TemporaryDirectory() as target:
            result = self.ask("export", run.name, target)
            return result, {node.name: tree(node / run.name / "logs") for node in Path(target).iterdir()}

    def _compare(
        self, node: Node, name: str, parts: Sequence[bytes], before: Mapping[tuple[Node, str, int], int]
    ) -> list[int]:
        """Each part must be the start of a generation. Gives their numbers."""
        where = f"{name} of {node.id} in {node.session.logs}"
        sizes: dict[int, int] = {}
        for part in filter(None, parts):
            opening = re.match(rb"%s(\d+) ==\n" % OPENING, part)
            assert opening, f"{where} begins with {part[:80]}"
            number = int(opening[1])
            assert number not in sizes, f"{where} has generation {number} twice"
            assert bytes(node.generations[name][number]).startswith(part), f"{where}: wrong bytes in {number}"
            sizes[number] = len(part)
        with self._lock:
            for number in range(len(node.generations[name])):
                key, size = (node, name, number), sizes.get(number, 0)
                assert size >= before.get(key, 0), f"{where}: {size} bytes of {number}, after {before[key]}"
                self._reached[key] = max(size, self._reached.get(key, 0))
        return list(sizes)


def sources_of(run: Run) -> dict[str, dict[str, bytes]]:
    return {node.id: tree(node.session.logs) for node in run.nodes}
