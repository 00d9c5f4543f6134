"""Unpacks a tar or zip file into a private folder. Only regular files are made, so none can lead out."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import lzma
import os
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO, NamedTuple, cast

import zstandard

from raykeeper.errors import RaykeeperError
from raykeeper.raycompat.layout import is_session_name

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
MAX_ENTRIES = 1_000_000
MAX_RATIO, RATIO_APPLIES_FROM = 500, 1 << 30
_MAX_HEADER = 1 << 20
_MAX_DEPTH = 64
_CHUNK = 1 << 20
_BROKEN = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    zstandard.ZstdError,
    EOFError,
    ValueError,
    RuntimeError,  # Includes zip's encrypted entries and unknown methods.
)


class _Member(NamedTuple):
    name: str
    size: int
    modified: float
    content: IO[bytes] | None  # None for a hard link.
    link: str = ""


class _SmallHeaders(tarfile.TarInfo):
    """tarfile reads an extended header whole, however large it claims to be."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        extended = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)
        if self.type in (*extended, tarfile.SOLARIS_XHDTYPE) and self.size > _MAX_HEADER:
            raise tarfile.ReadError("a header is impossibly large")
        return cast(tarfile.TarInfo, super()._proc_member(archive))  # type: ignore[misc]


def unpack(source: Path, target: Path, shown_as: str) -> list[str]:
    """Give a line for each entry that was refused."""
    limit = max(RATIO_APPLIES_FROM, MAX_RATIO * source.stat().st_size)
    room = shutil.disk_usage(target).free * 0.9
    refused, total = [], 0
    try:
        for count, member in enumerate(_members(source), 1):
            total += member.size
            if count > MAX_ENTRIES or total > limit:
                raise RaykeeperError(
                    f"{shown_as} is past the limits: {MAX_ENTRIES:,} files, and {MAX_RATIO} times its own "
                    "size once unpacked. If you trust it, unpack it yourself and import the directory."
                )
            if total > room:
                raise RaykeeperError(
                    f"{shown_as} does not fit in {target.parent}. Set TMPDIR to a larger disk."
                )
            if problem := _write(member, target):
                refused.append(f"{shown_as}: left out {member.name!r}: {problem}.")
    except (*_BROKEN, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise RaykeeperError(f"Cannot unpack {shown_as}: {error.strerror}.") from None
        raise RaykeeperError(
            f"{shown_as} is not a whole tar or zip file ({error}), and nothing was taken from it. "
            "Copy it again, or unpack what you can and import the directory."
        ) from None
    return refused


def safe_parts(name: str) -> list[str] | None:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    return parts if parts and ".." not in parts and "\0" not in name and len(parts) <= _MAX_DEPTH else None


def _write(member: _Member, target: Path) -> str | None:
    parts, linked = safe_parts(member.name), safe_parts(member.link)
    if parts is None or (member.content is None and linked is None):
        return "its name leads outside, or too deep"
    is_litter = parts[0] == "__MACOSX" or parts[-1].startswith("._")
    if is_litter or any(is_session_name(a) and b == "runtime_resources" for a, b in pairwise(parts)):
        return None
    if member.content is None and linked == parts:  # How tar stores a file that it was given twice.
        return None
    path = target.joinpath(*parts)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if member.content is None:
            os.link(target.joinpath(*linked or ()), path)
            return None
        file = path.open("wb")
    except OSError as error:
        return error.strerror
    with file:
        shutil.copyfileobj(member.content, file, _CHUNK)
    with contextlib.suppress(OverflowError, ValueError):
        os.utime(path, (member.modified, member.modified))
    return None


def _members(source: Path) -> Iterator[_Member]:
    with source.open("rb") as file:
        magic = file.read(6)
        file.seek(0)
        if magic.startswith(b"PK"):
            yield from _zip_members(file)
        else:
            yield from _tar_members(_decompressed(file, magic))


def _decompressed(file: IO[bytes], magic: bytes) -> IO[bytes]:
    # Not left to tarfile, which stops reading before the checksum.
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=file))
    if magic.startswith(b"BZh"):
        return bz2.BZ2File(file)
    if magic.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(file)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    return file


def _tar_members(stream: IO[bytes]) -> Iterator[_Member]:
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_SmallHeaders) as archive:
        while member := archive.next():
            if member.isreg():
                yield _Member(member.name, member.size, member.mtime, archive.extractfile(member))
            elif member.islnk():
                yield _Member(member.name, 0, member.mtime, None, member.linkname)
            archive.members.clear()  # type: ignore[attr-defined]
        # tarfile takes a broken or missing header for the end. The real end is followed by zeros only.
        rest = archive.fileobj.read(_CHUNK) if archive.fileobj else b""
        if not rest or rest.strip(b"\0"):
            raise tarfile.ReadError("it breaks off before its end")


def _zip_members(file: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            name = entry.filename.replace("\\", "/")
            if not name.endswith("/") and not stat.S_ISLNK(entry.external_attr >> 16):
                with archive.open(entry) as content:
                    yield _Member(name, entry.file_size, time.mktime((*entry.date_time, 0, 0, -1)), content)
