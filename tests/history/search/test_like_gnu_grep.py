"""Seeded searches of recorded logs, each compared with GNU grep on the exported files."""

import random

import pytest

import raykeeper
from raykeeper.archive.fanout import LocalFanOut
from raykeeper.archive.records import MAX_FRAME
from raykeeper.archive.stores.location import open_store
from raykeeper.history.search import matcher, pipeline
from tests.doubles.recording import Clock, SteppedRecorder
from tests.doubles.sessions import NODE, Session

LONG = [pytest.mark.system, pytest.mark.long]
WORDS = [
    b"ab",
    b"aSk",
    b"abc",
    b"Ab",
    b"b",
    b"error",
    b"ERROR",
    b"x_1",
    b"42",
    b"a.b",
    b"(b)",
    b"{",
    b"*",
    b"^$",
]
ODD = [b"\x00", b"\xff\xfe", b"\xc3\xa9", b"\xe3", b"\x1b[31m", b"\r", b"\t", b"-", b"\\", b"]"]
ATOMS = [
    *"ab.",
    "error",
    "ab",
    " ",
    "42",
    "x_1",
    "[ab]",
    "sK",
    "[Aa]",
    "[^a ]",
    "[a-c]",
    "[[:digit:]]",
    "[[:upper:]]",
    "[]-]",
]
ATOMS += [r"\w", r"\W", r"\s", r"\S", r"\.", r"\*", "é", "[^[:print:]]"]


def text(chance, lines):
    def word():
        return chance.choice(ODD if chance.random() < 0.15 else WORDS) + chance.choice([b" ", b" ", b""])

    return b"".join(b"".join(word() for _ in range(chance.randrange(6))) + b"\n" for _ in range(lines))


def pattern(chance, mark, depth=0):
    def piece():
        if depth < 2 and chance.random() < 0.15:
            atom = f"{mark}({pattern(chance, mark, depth + 1)}{mark})"
        else:
            atom = chance.choice(ATOMS)
        repeats = ["*", f"{mark}+", f"{mark}?", f"{mark}{{2{mark}}}", f"{mark}{{1,2{mark}}}"]
        return atom + (chance.choice(repeats) if atom != "é" and chance.random() < 0.25 else "")

    def branch():
        start, end = (chance.choice([edge, r"\b", *[""] * 8]) if not depth else "" for edge in "^$")
        return start + "".join(piece() for _ in range(chance.randint(1, 3))) + end

    return f"{mark}|".join(branch() for _ in range(chance.choice([1, 1, 2])))


def arguments(chance):
    syntax = chance.choice(["", "", "-E", "-E", "-F"])
    words = [syntax] if syntax else []
    for _ in range(chance.choice([1, 1, 1, 2])):
        fixed = chance.choice([*WORDS, b""]).decode()
        words += ["-e", fixed if syntax == "-F" else pattern(chance, "" if syntax else "\\")]
    odds = {"-i": 0.3, "-w": 0.2, "-x": 0.05, "-v": 0.2, "-n": 0.6, "-b": 0.3, "-o": 0.2, "-h": 0.1}
    odds |= {"-c": 0.1, "-l": 0.05, "-q": 0.03}
    words += [flag for flag, odd in odds.items() if chance.random() < odd]
    if "-w" in words and "-o" in words:
        # GNU grep 3.8 misses the b in `echo 'xxxx a b(cd' | grep -Ewo 'a|b|b\(c'`. See `test_corners`.
        words.remove("-w")
    return words + [f"-{flag}{chance.choice([0, 1, 2, 7, 40])}" for flag in "ABCm" if chance.random() < 0.2]


class Recorded:
    def __init__(self, root):
        self.archive, self._root = root / "archive", root
        self.session = Session(root / "ray").start_node()
        self._clock = Clock()
        self.restart()

    def restart(self):
        self.recorder = SteppedRecorder(open_store(self.archive), self.session, self._clock)

    def export(self):
        self.recorder.stop()
        selection = raykeeper.open_archive(self.archive).find()
        (logs,) = raykeeper.export(selection, self._root / "export").log_dirs
        (self._root / NODE[:12]).symlink_to(logs)
        self.names = [f"{NODE[:12]}/{path}" for log in selection.files() for path in log.paths]

    def compare(self, ours, gnu, words):
        expected, got = gnu(self._root, *words, *self.names), ours(self.archive, *words)
        same = got.stdout_bytes == expected.stdout
        differences = zip(got.stdout_bytes.split(b"\n"), expected.stdout.split(b"\n"), strict=False)
        first = next(((a[:200], b[:200]) for a, b in differences if a != b), None)
        assert same, f"{words}: {first}"
        assert got.exit_code == expected.returncode, (words, got.stderr)
        return bool(expected.stdout)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=LONG) for seed in range(2, 40))])
def test_logs_that_trickled_in_and_rotated(tmp_path, ours, gnu, monkeypatch, seed):
    chance, recorded = random.Random(seed), Recorded(tmp_path)
    if seed % 2:
        monkeypatch.setattr(pipeline, "MOST_IN_MEMORY", 0)
        monkeypatch.setattr(LocalFanOut, "batch_size", 1)
        # Probe for every pattern that has text in it, however common.
        monkeypatch.setattr(matcher, "_WHOLE_PATTERN_BYTE", 1e9)
        monkeypatch.setattr(matcher, "_WORTH_PROBING", 1)
    recorded.session.append("empty.log", b"")
    for _ in range(24):
        for name in chance.sample(["a.log", "b.out", "sub/c.log"], 2):
            written = text(chance, chance.choice([1, 2, 5, 20, 20, 400]))
            recorded.session.append(name, written[: chance.choice([None, chance.randrange(len(written))])])
        recorded.recorder.step()
        if chance.random() < 0.15:
            recorded.session.rotate("b.out")
        if chance.random() < 0.1:
            recorded.recorder.kill()
            recorded.restart()
    recorded.export()

    printed = [recorded.compare(ours, gnu, arguments(chance)) for _ in range(40)]

    assert sum(printed) > 20


def test_frame_boundaries_and_lines_longer_than_a_frame(tmp_path, ours, gnu):
    chance, recorded = random.Random(7), Recorded(tmp_path)
    filler = b"".join(b"%d just filler, %s\n" % (n, b"and more " * 50) for n in range(9000))
    first = (text(chance, 50) + filler)[: MAX_FRAME - 4] + b" Needle 1\n" + text(chance, 50)
    long_line = b"start " + b"y" * (2 * MAX_FRAME) + b" needle 22 end\n"
    recorded.session.append("big.log", first + long_line + filler[:100_000] + b"last needle 3")
    recorded.session.append("exact.log", filler[: MAX_FRAME - 1] + b"\nneedle 4\n")
    recorded.export()

    for words in (
        ["-nb", "-C2", "Needle"],
        ["-inw", "-B1", "needle"],
        ["-Ebo", "(needle|error) [0-9]+"],
        ["-c", "^start y* needle.*end$"],
        ["-vn", "filler"],
        ["-m2", "-A3", "-ni", "NEEDLE"],
    ):
        assert recorded.compare(ours, gnu, words)


def test_corners(tmp_path, ours, gnu):
    recorded = Recorded(tmp_path)
    recorded.session.append(
        "a.log", text(random.Random(3), 300) + b"abab a{1 a+b *a a|b ab_ ab abc) Aa aa b^\n"
    )
    recorded.export()
    basic = [
        r"\(ab\)\1",
        r"\<ab\>",
        r"b\>",
        "*a",
        "^*",
        r"\(*a\)",
        "a+b",
        "a|b",
        "b^$",
        r"a\{,2\}b",
        "",
        r"\Bb",
    ]
    extended = ["a{1", "abc)", "a|ab|abc", "(|a)b", "a**b", r"(a)\1", "[a\\]", "[[.a.]-c]", "[[=a=]]", "()"]
    broken = ["[a", r"\(a", r"a\)", "a\\", r"a\{1", r"a\{2,1\}", r"\1", "[:space:]", "[[:nope:]]", "[z-a]"]

    for words in [["-e", one] for one in basic] + [["-Ee", one] for one in extended]:
        assert recorded.compare(ours, gnu, ["-n", *words]), words
        recorded.compare(ours, gnu, ["-oib", *words])
    for words in (["-wob", "ab"], ["-Ewob", "ab|abc"], ["-L", "error"], ["-cv", "a\nb"], ["-c", r"\<ab\>"]):
        assert recorded.compare(ours, gnu, words)
    for one in broken:
        assert not recorded.compare(ours, gnu, [one])
        assert "is not valid" in ours(recorded.archive, one).stderr
