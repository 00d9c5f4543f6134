"""The user's command: where its program is, and what to call its cluster."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from raykeeper.errors import RaykeeperError

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
SHELLS = ("sh", "bash", "dash", "zsh")
_RUNNERS = ("uv", "poetry", "pdm", "pipenv", "pixi")


class CommandNotFoundError(RaykeeperError):
    """There is no program of that name."""

    exit_status = 127


class CommandNotExecutableError(RaykeeperError):
    """The program is there, and cannot be run."""

    exit_status = 126


@dataclass(frozen=True)
class Command:
    """The user's command, with the program that its first word leads to."""

    program: Path
    argv: tuple[str, ...]


def find_command(argv: Sequence[str]) -> Command:
    """Look the program up as a shell would, and fail with a shell's exit statuses."""
    name = argv[0]
    found = shutil.which(name)
    if found is not None:
        return Command(Path(found).absolute(), tuple(argv))
    if os.path.isdir(name) and os.sep in name:
        raise CommandNotExecutableError(f"Cannot run {name}: it is a directory. Name a program.")
    if unusable := shutil.which(name, mode=os.F_OK):
        raise CommandNotExecutableError(
            f"Cannot run {unusable}: it is not executable. Put its interpreter before it, or use `chmod +x`."
        )
    if os.sep in name:
        raise CommandNotFoundError(f"Cannot run {name}: there is no such file. Check the path.")
    advice = f"Write ./{name}, or put its interpreter before it" if os.path.isfile(name) else "Check the name"
    raise CommandNotFoundError(f"Cannot run {name}: it is not on PATH. {advice}.")


def program_name(argv: Sequence[str]) -> str:
    """The script or module that a command runs, else its program. Never an argument, which may be secret."""
    program, arguments = PurePath(argv[0]).name, list(argv[1:])
    if _PYTHON.fullmatch(program):
        return _python_target(arguments) or program
    if program == "env":
        arguments = arguments[next((i for i, word in enumerate(arguments) if "=" not in word), 0) :]
    elif program in _RUNNERS and arguments[:1] == ["run"]:
        arguments = arguments[1:]
    elif program not in SHELLS:
        return program
    # Past an option that we do not know, a word could be its value.
    if arguments and not arguments[0].startswith(("-", "+")) and "=" not in arguments[0]:
        return program_name(arguments)
    return program


def name_for_cluster(argv: Sequence[str]) -> str:
    return re.sub(r"(?<=.)\.(py|sh)$", "", program_name(argv))


def _python_target(arguments: Sequence[str]) -> str | None:
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            return PurePath(word).name
        if word == "-":
            return None
        if word == "--check-hash-based-pycs":
            next(words, None)
        elif option := re.fullmatch(r"-[A-Za-z]*?([cmWX])(.*)", word, re.DOTALL):
            value = option[2] or next(words, None)
            if option[1] in "cm":
                return value if option[1] == "m" else None
    return None
