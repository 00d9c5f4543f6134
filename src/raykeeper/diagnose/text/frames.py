"""A frame of a Python stack, and whose code it is in."""

from __future__ import annotations

import re
from typing import NamedTuple

from raykeeper.diagnose.text.passage import Passage
from raykeeper.raycompat.stacks import as_the_user_knows, owner_of

_MOST_LINES_OF_A_FRAME = 6
_MOST_LINES_OF_A_CRASH = 200
# As Python writes it, or as a notebook does.
_FRAME = re.compile(
    r'(?P<indent>\s{0,200})(?:File(?: "?|")|Cell )(?P<file>[^"]{1,500}?)'
    r'(?:"?, ?line ?|:)(?P<line>\d{1,9})(?![\w/\\])(?:(?P<comma>,?) in (?P<function>[\w.<>]{1,200}))?'
)
# As pytest writes it, or rich in its box.
_BARE_FRAME = re.compile(
    r"(?P<indent>)(?:│ )?(?P<file>[^\s\"]{1,500}\.(?:py|pyx|pxi)):(?P<line>\d{1,9})(?P<comma>:?)"
    r"(?: in (?P<function>[\w.<>]{1,200})| (?P<type>[A-Z][\w()]{0,200}))?[\s│]{0,200}$"
)


class StackFrame(NamedTuple):
    """One frame of a printed Python stack."""

    file: str
    line: str
    function: str
    library: str  # Empty if the code is the user's.
    within: str  # The file's path within that library.
    indent: int
    is_of_a_dump: bool  # faulthandler wrote it, innermost first.
    closes: str  # The type of the error above, where pytest gives its place after it.

    @property
    def place(self) -> str:
        return f"{as_the_user_knows(self.file)}:{self.line}"


def frame_at(passage: Passage, index: int) -> StackFrame | None:
    """A frame's long path is what wrapping breaks most often."""
    text = passage.lines[index].text
    found = _FRAME.match(text) or (_BARE_FRAME.match(text) if ".p" in text else None)
    if not found and (text.strip() == "File" or text.lstrip().startswith('File "')):
        for line in passage.lines[index + 1 : index + _MOST_LINES_OF_A_FRAME]:
            text += line.text
            found = found or _FRAME.match(text)
    if not found:
        return None
    is_bare = found.re is _BARE_FRAME
    function = found["function"] or ""
    return StackFrame(
        found["file"],
        found["line"],
        function,
        *owner_of(found["file"].replace("\\", "/")),
        len(found["indent"]),
        bool(function) and not found["comma"] and not is_bare,
        (is_bare and found["type"]) or "",
    )


def crashed_frame(passage: Passage, banner: int) -> tuple[int, StackFrame] | None:
    """In the stack that follows a crash's banner, the user's innermost frame, or else the innermost."""
    stack: list[tuple[int, StackFrame]] = []
    for index in range(banner, min(len(passage.lines), banner + _MOST_LINES_OF_A_CRASH)):
        line = passage.lines[index]
        if line.who != passage.lines[banner].who:
            continue
        if line.text.startswith("Current thread"):
            stack = []
        elif (frame := frame_at(passage, index)) and frame.is_of_a_dump:
            stack.append((index, frame))
    return next((one for one in stack if not one[1].library), stack[0] if stack else None)
