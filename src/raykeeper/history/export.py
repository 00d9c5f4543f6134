"""Writes Ray's own tree back: DIR/<node>/session_*/logs/..."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from raykeeper.archive.stores.permissions import explain_denial
from raykeeper.errors import DamageError, RaykeeperError
from raykeeper.history.flight_dumps import flight_dumps, pickle_of
from raykeeper.history.model import Gap
from raykeeper.history.selection import Selection
from raykeeper.raycompat.logs.layout import LOGS

_DUMPS = "flight_recorder"


@dataclass(frozen=True)
class Exported:
    """What an export wrote, and what it could not."""

    log_dirs: tuple[Path, ...]
    files: int
    size: int
    gaps: tuple[Gap, ...]
    damage: tuple[str, ...]


def export(
    selection: Selection,
    directory: str | os.PathLike[str],
    pattern: str | None = None,
    *,
    progress: Callable[[int, int], None] = lambda written, total: None,
) -> Exported:
    """Write all that is intact. A directory that several nodes shared goes once, under the first of them."""
    root = Path(directory)
    logs = selection.files(pattern)
    damage = selection.damage()
    log_dirs: dict[Path, None] = {}
    files = size = 0
    total = sum(log.size for log in logs)

    def reported(chunks: Iterable[bytes], written: int) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            progress(written := written + len(chunk), total)

    for log in logs:
        folder = [selection.id if selection.kind == "node" else log.place, log.run, LOGS]
        for generation, path in zip(log.generations, log.paths, strict=True):
            if generation.size and not generation.kept:
                continue  # An empty file would pass for a log in which nothing was printed.
            parts = [*folder, *path.split("/")]
            if _leads_outside(parts):
                damage.append(f"{'/'.join(parts)!r} was not written: its name leads outside {root}.")
                continue
            try:
                _write(root, parts, reported(log.reader.read(generation), size), generation.age_order[0])
            except DamageError as error:
                damage.append(str(error))
            except (FileExistsError, IsADirectoryError):
                damage.append(f"{root.joinpath(*parts)} was not written: a file and a folder have one name.")
                continue
            log_dirs[root.joinpath(*folder)] = None
            files, size = files + 1, size + root.joinpath(*parts).stat().st_size
    for source in (
        selection.directories() if pattern is None and selection.kind in ("run", "node", "pod") else ()
    ):
        for dump in {dump.name: dump for dump in flight_dumps(source)}.values():
            place = selection.id if selection.kind == "node" else source.name
            if not _leads_outside(parts := [place, source.key.run, _DUMPS, dump.name]):
                try:
                    _write(root, parts, [pickle := pickle_of(dump)], dump.time)
                    files, size = files + 1, size + len(pickle)
                except (DamageError, FileExistsError, IsADirectoryError) as error:
                    damage.append(str(error))
    gaps = selection.gaps(None if pattern is None else logs)
    return Exported(tuple(log_dirs), files, size, tuple(gaps), tuple(damage))


def _leads_outside(parts: Sequence[str]) -> bool:
    return any(part in ("", ".", "..") or "/" in part or "\0" in part for part in parts)


def _write(root: Path, parts: Sequence[str], chunks: Iterable[bytes], modified: float) -> None:
    path = root.joinpath(*parts)
    try:
        root.mkdir(parents=True, exist_ok=True)
        for depth in range(1, len(parts)):
            folder = root.joinpath(*parts[:depth])
            if folder.is_symlink():
                raise RaykeeperError(
                    f"{folder} is a link, and could lead anywhere. Export to an empty folder."
                )
            folder.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        with path.open("xb") as file:
            file.writelines(chunks)
        with contextlib.suppress(OverflowError):
            os.utime(path, (modified, modified))
    except (FileExistsError, IsADirectoryError):
        raise
    except PermissionError:
        raise RaykeeperError(
            explain_denial("write to", path.parent.absolute(), "DIR", root.absolute())
        ) from None
    except OSError as error:
        raise RaykeeperError(f"Cannot write {path}: {error.strerror}. The export is incomplete.") from None
