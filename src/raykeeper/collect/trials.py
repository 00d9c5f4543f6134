"""Records which process ran each of Tune's trials, and keeps the `error.txt` of those that failed."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from raykeeper.collect.record_buffer import RecordBuffer
from raykeeper.host.files import in_folder, open_regular
from raykeeper.raycompat import tune
from raykeeper.records.names import CHANNEL, TRIALS, TrialRecord

_INTERVAL = 2.0
_REST = 100  # Times as long as a look took, since there can be thousands of trials.
_LARGEST_ERROR, _LAST_RESULTS = 1 << 20, 64 << 10


class TrialWatch:
    """Looks at the trials that a session's drivers have staged. Call `step` often."""

    def __init__(self, session_dir: Path, notes: RecordBuffer) -> None:
        self._session_dir, self._notes = session_dir, notes
        self._sizes: dict[Path, int] = {}
        self._known: set[tuple[str, str, int]] = set()
        self._due = 0.0

    def step(self, *, is_last: bool = False) -> None:
        if (began := time.monotonic()) < self._due and not is_last:
            return
        with contextlib.suppress(OSError):
            for folder in self._session_dir.glob(tune.TRIAL_FOLDERS):
                for name in (tune.RESULTS, tune.ERROR):
                    with contextlib.suppress(OSError):
                        self._read(folder / name)
        self._due = time.monotonic() + max(_INTERVAL, _REST * (time.monotonic() - began))

    def _read(self, path: Path) -> None:
        if (size := path.lstat().st_size) == self._sizes.get(path, 0):
            return
        is_error, trial = path.name == tune.ERROR, path.parent.name
        if path.resolve() != self._session_dir.resolve() / path.relative_to(self._session_dir):
            return  # A link could lead a collector that is root to anyone's files.
        with in_folder(path.parent) as folder, open(open_regular(path.name, folder), "rb") as file:
            file.seek(0 if is_error else max(0, size - _LAST_RESULTS))
            data = file.read(_LARGEST_ERROR if is_error else _LAST_RESULTS)
        if is_error:
            if not self._notes.keep_file(tune.error_log(trial), data):
                return
            if size > _LARGEST_ERROR:
                self._notes.declare("dropped", f"Only the first MiB of {tune.error_log(trial)} was kept.")
        self._sizes[path] = size
        for ip, pid, id in tune.processes_in(data):
            if (trial, ip, pid) not in self._known:
                self._known.add((trial, ip, pid))
                self._notes.append(CHANNEL, TRIALS, TrialRecord(time.time(), trial, ip, pid, id))
