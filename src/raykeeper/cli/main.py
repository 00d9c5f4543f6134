"""The entry point: finds the command, and turns errors into messages and exit statuses."""

from __future__ import annotations

import difflib
import gc
import importlib
import keyword
import os
import signal
import sys

import click

from raykeeper.cli.output.terminal import finish_output, say, say_why
from raykeeper.errors import RaykeeperError
from raykeeper.host.escapes import one_line, plain
from raykeeper.version import VERSION

# As --help shows them. Each has a module that defines `command`.
GROUPS = {
    "Run Ray and record it": ("run", "start", "collect", "status", "switchover", "stop"),
    "Read what was recorded": ("ls", "logs", "grep", "export", "serve"),
    "Explain": ("why", "stacks", "usage", "diff", "doctor", "bundle"),
    "Tend": ("clean", "import", "verify", "compact", "prune", "inject", "hook"),
}
COMMANDS = tuple(name for names in GROUPS.values() for name in names)
GC_THRESHOLD = 50_000


def _load(name: str) -> click.Command:
    module = importlib.import_module(f"raykeeper.cli.{name}{'_' if keyword.iskeyword(name) else ''}")
    command: click.Command = module.command
    return command


class LazyCommands(click.Group):
    """The group of commands. It imports a command's module only when that is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return _load(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(width), _load(name).get_short_help_str(99)) for name in names]
                )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args[:1] == ["help"] and not ctx.resilient_parsing:
            args = [*args[1:2], "--help"]
        named = next((word for word in args if word in COMMANDS), None)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if named is None:
                raise
            ctx.fail(f"Options follow the command: raykeeper {named} {one_line(error.option_name)} ...")

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            near = difflib.get_close_matches(args[0].lower(), COMMANDS, n=1, cutoff=0.7)
            ctx.fail(f"No such command {args[0]!r}." + (f" Did you mean {near[0]!r}?" if near else ""))
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except RaykeeperError as error:
            say(str(error))
            ctx.exit(error.exit_status)
        except BrokenPipeError:
            finish_output()  # The reader has all that it wants.
        except OSError as error:
            say_why(error)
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
    Examples:
      raykeeper run -- python train.py
      raykeeper why
      raykeeper logs --help
    """


def main() -> None:
    # Opening a large run makes a million objects that stay, and the default would keep going through them.
    if not {"collect", "start", "run"}.intersection(sys.argv[1:2]):
        gc.set_threshold(GC_THRESHOLD)
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115  It is None when closed.
    try:
        raykeeper(prog_name="raykeeper")
    except OSError as error:  # From --help or --version, which come before any command.
        say_why(error)
        sys.exit(1)
    finally:
        gc.freeze()  # Or Python goes through them all once more as it exits.
        # A command that chose its own status keeps it.
        unwritten = finish_output()
        if unwritten and not isinstance(unwritten, BrokenPipeError):
            say_why(unwritten)
