"""Python tracebacks, including those that Ray nests inside its own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from raykeeper.diagnose.passage import Passage, shorten

_EXCEPTION = re.compile(
    r"(?P<type>(?:[A-Za-z_]\w{0,80}\.){0,10}(?:[A-Z]\w{0,80})?"
    r"(?:Error|Exception|Exit|Interrupt|Timeout|StopIteration))"
    r"(?:\((?P<inner>[\w.]{1,200})\))?(?::(?P<message>.{0,2000})|\s{0,200}$)"
)
_ANY_EXCEPTION = re.compile(r"(?P<type>[A-Za-z_][\w.]{0,200})(?::(?P<message>.{0,2000})|\s{0,200}$)")
# As Python writes it, or as a notebook does.
_FRAME = re.compile(
    r'(?P<indent>\s{0,200})(?:File(?: "?|")|Cell )(?P<file>[^"]{1,500}?)'
    r'(?:"?, ?line ?|:)(?P<line>\d{1,9})(?![\w/\\])'
)
_REMOTE = re.compile(r"ray::(?P<name>[\w.<>]{1,200})\(\)")
_RAYS_OWN = re.compile(r"(?:-packages|^python|/ray/python)/ray/")
_MOST_LINES_OF_A_FRAME = 6
_CHAINED = ("During handling of the above", "The above exception was the direct cause")


class Raised(NamedTuple):
    line: int  # Its position in the passage.
    type: str
    message: str
    where: str  # The innermost frame that is not Ray's, as FILE:LINE.
    by_ray: bool  # It is one of Ray's types, or Ray's own code raised it.
    remote: str  # The task or actor method, if it was raised in one.
    in_rays_file: str  # The innermost frame's file within Ray's package, if it is there.
    follows_rays: bool  # It was raised while one of Ray's errors was being handled.

    def __str__(self) -> str:
        return shorten(f"{self.type}: {self.message}" if self.message else self.type, 160)


@lru_cache(maxsize=1)  # Several rules ask about each passage in turn.
def exceptions_in(passage: Passage) -> Sequence[Raised]:
    found: list[Raised] = []
    where = remote = rays_file = ""
    in_frames = follows_rays = False
    margin = 0
    for index, line in enumerate(passage.lines):
        if frame := _frame_at(passage, index):
            in_frames, path = True, frame["file"].replace("\\", "/")
            rays_file = path[package.end() :] if (package := _RAYS_OWN.search(path)) else ""
            where = where if rays_file else f"{frame['file']}:{frame['line']}"
            margin = max(0, len(frame["indent"]) - 2)
            continue
        if found and line.text.lstrip().startswith(_CHAINED):
            follows_rays = found[-1].follows_rays or found[-1].type.startswith("ray.exceptions.")
        if call := _REMOTE.search(line.text, 0, 1000):
            remote = call["name"]
        # Among frames, a line that is indented past the traceback's margin is source code.
        text = line.text[:margin].lstrip() + line.text[margin:] if in_frames else line.text.lstrip()
        match = _EXCEPTION.match(text)
        if match is None and in_frames and (match := _ANY_EXCEPTION.match(text)):
            match = match if match["type"].rpartition(".")[2][:1].isupper() else None
        if match:
            kind = match["type"]
            by_ray = bool(rays_file) or kind.startswith(("ray.", "Ray", "grpc."))
            message = (match["message"] or "").strip()
            found.append(Raised(index, kind, message, where, by_ray, remote, rays_file, follows_rays))
            where, rays_file, in_frames, follows_rays = "", "", False, False
    return found


def _frame_at(passage: Passage, index: int) -> re.Match[str] | None:
    """A frame's long path is what wrapping breaks most often."""
    text = passage.lines[index].text
    frame = _FRAME.match(text)
    if text.strip() == "File" or text.lstrip().startswith('File "'):
        for line in passage.lines[index + 1 : index + _MOST_LINES_OF_A_FRAME]:
            text += line.text
            frame = frame or _FRAME.match(text)
    return frame


def final_traceback(passage: Passage) -> Passage | None:
    """The traceback that ends a program's own output, with those that it is chained to."""
    lines = passage.lines
    starts = [
        index for index, line in enumerate(lines) if line.text.startswith("Traceback (most recent call")
    ]
    if not starts:
        return None
    start = starts.pop()
    while starts and any(line.text.startswith(_CHAINED) for line in lines[max(0, start - 3) : start]):
        start = starts.pop()
    # One that Ray's error quotes in its message is not the outermost.
    while starts and any(line.text.startswith("ray.exceptions.") for line in lines[starts[-1] : start][-40:]):
        start = starts.pop()
    return Passage(passage.source, lines[start:])
