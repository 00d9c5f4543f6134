"""All that the manual shows and a program can be written against, a line for each thing.

`python -m tests.promises.surface` adds what is new to surface.txt. A released line is never removed.
"""

import dataclasses
import inspect
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import click

import raykeeper
from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.cli.ls import COLUMNS, KINDS
from raykeeper.cli.main import COMMANDS
from raykeeper.cli.main import raykeeper as group
from raykeeper.failover.status import FailoverStatus, PeerStatus
from raykeeper.node.state_files import ArchiveStatus, NodeStatus, Restart
from raykeeper.raycompat.state.schemas import SCHEMAS
from raykeeper.records import witness
from raykeeper.records.state import STATE_CHANNEL, StateRecord
from raykeeper.server.access import AccessPolicy
from raykeeper.server.async_archive import AsyncArchive
from raykeeper.server.standalone import create_app
from tests.doubles.fixtures import RAYKEEPER
from tests.doubles.recording import Clock, SteppedRecorder
from tests.doubles.sessions import SESSION, Session
from tests.promises.sample import SAMPLES, copy_of
from tests.samples.folders import LIBRARY_LOGS
from tests.testbed.isolation import enter_private_network, use_private_environment

DOCS = Path(__file__).parents[2] / "docs"
PROMISED = Path(__file__).with_name("surface.txt")
# What is inside these is data, or depends on the machine.
_MAPS = {
    "facts",
    "series",
    "throttled",
    "outcomes",
    "labels",
    "redactions",
    "required_resources",
    "resources_total",
    "omissions",
    "versions",
}


def surface(scratch):
    return {*_commands(), *_python(), *_routes(), *filter(_is_shown, _json(scratch))}


def _commands():
    for name in COMMANDS:
        yield f"command {name}"
        for one in group.get_command(None, name).params:
            if isinstance(one, click.Option) and not one.hidden:
                value = "" if one.is_flag else " VALUE"
                yield from (f"flag {name} {flag}{value}" for flag in (*one.opts, *one.secondary_opts))
                if one.envvar:
                    yield f"variable {name} {one.envvar}"


def _code_in(text):
    return re.findall(r"`([^`\n]+)`", text)


def _words_in(text):
    return set(re.findall(r"\w+", " ".join(_code_in(text))))


def _python():
    """A name or a member is public if the page names it, and a parameter if it is in a call there."""
    page = (DOCS / "python.md").read_text()
    named = _words_in(page.partition("\n## JSON")[0])
    for name in named.intersection(raykeeper.__all__):
        yield f"python {name}"
        thing = getattr(raykeeper, name)
        if inspect.isfunction(thing):
            yield from _parameters(name, thing, page)
        elif inspect.isclass(thing):
            own = {member for member in vars(thing) if not member.startswith("_")} & named
            if dataclasses.is_dataclass(thing):
                # The page says that records have the keys of the JSON.
                own |= {field.name for field in dataclasses.fields(thing)} & _words_in(page)
            for member in own:
                yield f"python {name}.{member}"
                if inspect.isfunction(method := getattr(thing, member, None)):
                    yield from _parameters(f"{name}.{member}", method, page)


def _parameters(name, function, page):
    calls = re.findall(rf"\b{function.__name__}\((.*)\)", "\n".join(_code_in(page)))
    shown = re.findall(r"\w+", " ".join(calls))
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        place = position if one.kind is one.POSITIONAL_OR_KEYWORD else one.kind.description.replace(" ", "-")
        if one.name in shown:
            yield f"python {name}({one.name}) {place}{'' if one.default is one.empty else ' optional'}"


def _routes():
    """On the page, capitals stand for a part of the path, and `...` for the rest of it."""
    paths = [code.partition("?")[0] for code in _code_in((DOCS / "serve.md").read_text()) if code[0] == "/"]
    paths += [f"/runs/CLUSTER/RUN/ray{path}" for path in paths if path.startswith("/api/")]
    shown = "|".join(re.sub("[A-Z]+", r"{\\w+}", path).replace("...", ".*") for path in paths)
    for one in create_app(AsyncArchive(), AccessPolicy(None, frozenset())).router.routes():
        if one.method == "GET" and re.fullmatch(shown, one.resource.canonical):
            yield f"route GET {one.resource.canonical}"


def _is_shown(line):
    """Whether the command's row in the table of JSON has each key on this path."""
    command, _, path = line.removeprefix("json ").rpartition(" ")
    table, _, findings = (DOCS / "python.md").read_text().partition("\n## JSON")[2].partition("\n### ")
    (row,) = re.findall(rf"(?m)^\| [^|]*`{command}`[^|]*\|(.*)", table)
    keys = re.findall(r"\w+", path)
    if "every key of Ray's API" in row:
        return len(keys) == 1
    return set(keys) <= _words_in(row + findings if command == "why" else row)


def _json(scratch):
    archive = f"--archive={copy_of(SAMPLES / 'format-1', scratch / 'archive')}"
    session = Session(scratch / "ray", f"{SESSION}0").start_node()
    damaged = copy_of(SAMPLES / "format-1", scratch / "damaged")
    min((damaged / "runs/c" / SESSION).rglob("*.zst")).unlink()
    with_state = f"--archive={_record_more_kinds(scratch)}"
    asked = {f"ls {kind}": [SESSION, archive] for kind in (*KINDS, "jobs", *COLUMNS)}
    asked |= {f"ls {k.replace('_', '-')}": [SESSION, with_state] for k, one in SCHEMAS.items() if one.library}
    asked |= {
        "ls actors": [SESSION, with_state],
        "ls placement-groups": [SESSION, with_state],
        "why": [SESSION, archive],
        "usage": [SESSION, with_state],
        "grep": ["line", SESSION, archive],
        "export": [SESSION, scratch / "tree", archive],
        "verify": [f"--archive={damaged}"],
        "prune": ["--keep-last=0", archive],
        "compact": [archive],
        "import": [session.logs, archive],
        "bundle": [SESSION, "-o", scratch / "bundle.tar.gz", archive],
        "doctor": [f"--temp-dir={scratch / 'unused'}", archive],
        "status": [],
        "clean": [f"--temp-dir={session.logs.parents[1]}", archive],
    }
    for name, arguments in asked.items():
        argv = [*RAYKEEPER, *name.split(), *map(str, arguments), "--json"]
        done = subprocess.run(argv, capture_output=True, text=True)
        assert done.stdout, f"{name}: {done.stderr}"
        yield from (f"json {name} {path}" for path in _paths(json.loads(done.stdout)))
    yield from _json_of_records()


def _record_more_kinds(scratch):
    """The sample has none of these."""
    store = DirectoryStore(scratch / "with-state")
    session = Session(scratch / "head").start_node(head=True)
    shutil.copytree(LIBRARY_LOGS, session.logs, dirs_exist_ok=True)
    recorder = SteppedRecorder(store, session, Clock()).catch_up()
    sample = witness.HostSample(1.0, 1, consumers=(witness.Consumer("Cache", 1, 1, 1, 0.0),))
    recorder.recorder.notes.append(witness.CHANNEL, witness.SAMPLES, sample)
    for kind in ("actors", "placement_groups"):
        recorder.recorder.notes.append(STATE_CHANNEL, kind, StateRecord(1.0, {SCHEMAS[kind].id: "ab" * 16}))
    recorder.stop()
    return store.location


def _json_of_records():
    """What is printed only on a host with a cluster."""
    for start, record in {"": FailoverStatus, ".peers[]": PeerStatus}.items():
        yield from (f"json status .failover{start}.{field.name}" for field in dataclasses.fields(record))
    for start, record in {"": NodeStatus, ".archive": ArchiveStatus, ".restarts[]": Restart}.items():
        yield from (f"json status .nodes[]{start}.{field}" for field in record.__struct_encode_fields__)


def _paths(value, start=""):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{start}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{start}.{key}"
            yield from () if key in _MAPS else _paths(item, f"{start}.{key}")


if __name__ == "__main__":
    enter_private_network()
    with tempfile.TemporaryDirectory() as folder:
        use_private_environment(Path(folder))
        lines = surface(Path(folder)) | set(PROMISED.read_text().splitlines())
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(lines)))
