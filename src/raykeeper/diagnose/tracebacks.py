"""Python tracebacks, including those that Ray nests inside its own."""

from __future__ import annotations

import re
from typing import NamedTuple

from raykeeper.diagnose.passage import Passage, shorten

_EXCEPTION = re.compile(
    r"(?P<type>(?:[A-Za-z_]\w{0,80}\.){0,10}(?:[A-Z]\w{0,80})?"
    r"(?:Error|Exception|Exit|Interrupt|Timeout|StopIteration))"
    r"(?:\((?P<inner>[\w.]{1,200})\))?(?::(?P<message>.{0,2000})|\s{0,200}$)"
)
_ANY_EXCEPTION = re.compile(r"(?P<type>[A-Za-z_][\w.]{0,200})(?::(?P<message>.{0,2000})|\s{0,200}$)")
_FRAME = re.compile(r'(?P<indent>\s{0,200})File "(?P<file>[^"]{1,500})", line (?P<line>\d{1,9})')
_REMOTE = re.compile(r"ray::(?P<name>[\w.<>]{1,200})\(\)")
_RAYS_OWN = re.compile(r"(?:-packages|^python)/ray/")
_CHAINED = ("During handling of the above", "The above exception was the direct cause")


class Raised(NamedTuple):
    line: int  # Its position in the passage.
    type: str
    message: str
    where: str  # The innermost frame that is not Ray's, as FILE:LINE.
    by_ray: bool  # It is one of Ray's types, or Ray's own code raised it.
    remote: str  # The task or actor method, if it was raised in one.

    def __str__(self) -> str:
        return shorten(f"{self.type}: {self.message}" if self.message else self.type, 160)


def exceptions_in(passage: Passage) -> list[Raised]:
    found = []
    where = remote = ""
    innermost_is_rays = in_frames = False
    margin = 0
    for index, line in enumerate(passage.lines):
        if frame := _FRAME.match(line.text):
            innermost_is_rays, in_frames = bool(_RAYS_OWN.search(frame["file"])), True
            where = where if innermost_is_rays else f"{frame['file']}:{frame['line']}"
            margin = max(0, len(frame["indent"]) - 2)
            continue
        if call := _REMOTE.search(line.text, 0, 1000):
            remote = call["name"]
        # Among frames, a line that is indented past the traceback's margin is source code.
        text = line.text[:margin].lstrip() + line.text[margin:] if in_frames else line.text.lstrip()
        match = _EXCEPTION.match(text)
        if match is None and in_frames and (match := _ANY_EXCEPTION.match(text)):
            match = match if match["type"].rpartition(".")[2][:1].isupper() else None
        if match:
            kind = match["type"]
            by_ray = innermost_is_rays or kind.startswith(("ray.", "Ray", "grpc."))
            found.append(Raised(index, kind, (match["message"] or "").strip(), where, by_ray, remote))
            where, innermost_is_rays, in_frames = "", False, False
    return found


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
