"""The entry point: finds the command, and turns errors into messages and exit statuses."""

from __future__ import annotations

import errno
import importlib
import os
import signal
import sys

import click

from raykeeper.cli.terminal import plain, say
from raykeeper.errors import RaykeeperError
from raykeeper.version import VERSION

# Command name to module, in the order that --help shows. Each module defines `command`.
COMMANDS = {
    "run": "run",
    "start": "start",
    "collect": "collect",
    "status": "status",
    "switchover": "switchover",
    "stop": "stop",
    "ls": "ls",
    "logs": "logs",
    "grep": "grep",
    "why": "why",
    "doctor": "doctor",
    "bundle": "bundle",
    "export": "export",
    "serve": "serve",
    "clean": "clean",
    "import": "import_",
    "verify": "verify",
    "compact": "compact",
    "prune": "prune",
    "inject": "inject",
    "hook": "hook",
}


def _explain(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        where = error.filename or "the output, or a temporary file"
        return f"Cannot write {where}: {error.strerror}. Free some space, or choose another disk."
    return f"{error.filename or 'A system call failed'}: {error.strerror or error}"


class LazyCommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"raykeeper.cli.{COMMANDS[cmd_name]}").command
        return command

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except RaykeeperError as error:
            say(str(error))
            ctx.exit(error.exit_status)
        except BrokenPipeError:
            # The reader has all that it wants. Keep the flush at exit from failing again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:
            say(_explain(error))
            ctx.exit(1)
        except click.ClickException as error:
            if plain(message := error.format_message()) == message:
                raise
            say(message)  # It quotes a file's name, perhaps one that a glob supplied.
            ctx.exit(error.exit_code)
        except MemoryError:
            say(
                "Out of memory. Give a smaller input or a narrower REF, or raise this process's memory limit."
            )
            ctx.exit(1)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)


@click.group(cls=LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, message="raykeeper %(version)s")
def raykeeper() -> None:
    """The flight recorder and watchman for Ray clusters.

    \b
    Example:
      raykeeper run -- python train.py
      raykeeper logs
    """


def main() -> None:
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115  It is None when closed.
    try:
        raykeeper(prog_name="raykeeper")
    except OSError as error:  # From --help or --version, which come before any command.
        say(_explain(error))
        sys.exit(1)
