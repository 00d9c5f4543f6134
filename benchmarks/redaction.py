"""How fast secrets are removed, and whether any input makes the time grow faster than the text."""

import itertools
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from benchmarks import corpus
from benchmarks.measuring import Figures
from raykeeper.redact.redactor import Redactor
from tests.redact.spellings import SECRET, TELLING

_KEY = "-----{} PRIVATE " + "KEY-----"
_OPENINGS = [
    *("", "password=", "--password=", "password: |", "password='", "password=[", "token ", "cookie: "),
    *("env_vars:", "env_vars:{", "://a:", "sk-", "eyJ", 'value":"', _KEY.format("BEGIN"), _KEY.format("END")),
]
_FILLERS = [*"\\\n a1~'\"[(,:@%", "\n ", "a.", "\\n", "\x1b[0m", "'a',", "a:1,"]


def _seconds(work: Callable[[bytes], object], data: bytes, times: int = 3) -> float:
    def once() -> float:
        started = time.process_time()
        work(data)
        return time.process_time() - started

    return min(once() for _ in range(times))


def _redact(data: bytes) -> bytes:
    return b"".join(Redactor().stream([data]))


def speed(_: Path) -> Figures:
    plain = corpus.text(0, 16 << 20)
    for what, data in {
        "Ray's kind of logs": plain,
        "those with colour on every line": plain.replace(b"\n", b"\x1b[0m\n"),
        "those with a secret on every line": plain[: 4 << 20].replace(b"\n", f" token={SECRET}\n".encode()),
    }.items():
        ours, gzip = _seconds(_redact, data), _seconds(zlib.compress, data)
        yield what, f"{len(data) / ours / 1e6:.0f} MB/s, {ours / gzip:.1f}x the time of gzip"

    # Each spelling is also cut off where its secret would begin, so that nothing ever closes.
    units = {*_OPENINGS[1:], *TELLING, *(line.partition(SECRET)[0] for line in TELLING)}
    units.add(f" {'x' * 200} key: |\n")
    cases = [*itertools.product(_OPENINGS, _FILLERS), *(("", unit) for unit in sorted(units))]

    def hostile(case: tuple[str, str], size: int) -> bytes:
        return (case[0] + case[1] * (size // len(case[1]))).encode()

    slowest = sorted(cases, key=lambda case: _seconds(_redact, hostile(case, 32_000), 1))[-8:]
    pairs = [[_seconds(_redact, hostile(case, size)) for size in (100_000, 800_000)] for case in slowest]
    yield f"the slowest of {len(cases)} hostile inputs", f"{0.8 / max(large for _, large in pairs):.2f} MB/s"
    yield "the time for 8 times as much of the 8 slowest, at worst", f"{max(b / a for a, b in pairs):.1f}x"
