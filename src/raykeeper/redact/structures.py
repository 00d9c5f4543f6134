"""Redacts decoded JSON by where a value stands, above all in Kubernetes objects."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Sequence
from typing import Any

from ruamel.yaml import YAML

from raykeeper.redact.names import Secrecy, holds_secret, is_harmless_variable, is_placeholder, secrecy

MAX_DEPTH = 100
MAX_DOCUMENT = 256 * 1024
_LAST_APPLIED = ("last-applied-configuration", "last-applied", "kapp.k14s.io/original")
_ENVIRONMENTS = frozenset(["env", "envs", "envvars", "environ", "environment", "extraenv", "containerenv"])
_COMMANDS = frozenset(["command", "args", "argv", "cmdline", "cmd"])
_YAML_DOCUMENTS = frozenset(["runtimeenvyaml", "serveconfigv2"])
# Under a secret's name, these only say where the secret is kept.
_POINTERS = frozenset(
    ["valuefrom", "secretkeyref", "secretref", "secretname", "name", "mountpath", "path", "items", "optional"]
)
_VOLUME_SOURCES = frozenset(["secret", "secrets", "serviceaccounttoken"])
# Programs whose password flag is a letter.
_SHORT_FLAGS = {"redis-cli": "-a", "sshpass": "-p", "login": "-p", "curl": "-u"}


class StructureRedactor:
    """Redacts one decoded value. `hide` is given the rule, the name and the value, and returns the mask."""

    def __init__(self, text: Callable[[str], str], hide: Callable[[str, str, str], str]) -> None:
        self._text = text
        self._hide = hide

    def _command(self, argv: Sequence[str]) -> list[str]:
        short = {flag for word in argv if (flag := _SHORT_FLAGS.get(word.rpartition("/")[2]))}
        result = []
        for before, word in zip(["", *argv], argv, strict=False):
            name, equals, value = word.partition("=")
            follows_flag = before.startswith("-") or before in ("requirepass", "masterauth")
            if before in short and not is_placeholder(word):
                result.append(self._hide("named value", "password", word))
            elif (
                follows_flag
                and "=" not in before
                and not word.startswith("--")
                and _is_word(before)
                and holds_secret(before, word)
            ):
                result.append(self._hide("named value", before, word))
            elif equals and _is_word(name) and holds_secret(name, value) and not _is_script(name, value):
                result.append(f"{self._text(name)}={self._hide('named value', name, value)}")
            else:
                result.append(self._text(word))
        return result

    def value(self, value: Any, depth: int = 0, under: str = "") -> Any:
        """`under` is the name of the secret that this value is, or is a part of."""
        if depth > MAX_DEPTH:
            return self._hide("unreadable", "", "")
        if isinstance(value, dict):
            return self._mapping(value, depth + 1, under)
        if isinstance(value, list | tuple):
            return [self.value(item, depth + 1, under) for item in value]
        if value is None or isinstance(value, bool):
            return value
        is_number = isinstance(value, int | float)
        if (
            under
            and holds_secret(under, str(value))
            and (not is_number or secrecy(under) is Secrecy.PASSWORD)
        ):
            return self._hide("named value", under, str(value))
        return value if is_number else self._string(str(value), depth)

    def _mapping(self, mapping: dict[Any, Any], depth: int, under: str) -> dict[Any, Any]:
        result = {}
        for key, value in mapping.items():
            name = str(key)
            if name in ("managedFields", "managed_fields"):  # Bookkeeping, whose keys can quote values.
                continue
            if mapping.get("kind") == "Secret" and name in ("data", "stringData"):
                masked = self._hide("named value", "", "")
            elif name == "value" and isinstance(label := mapping.get("name"), str) and _tells(label):
                masked = self.value(value, depth, label)
            else:
                masked = self._field(name, value, depth, under)
            result[self._text(key) if isinstance(key, str) else key] = masked
        return result

    def _field(self, key: str, value: Any, depth: int, under: str) -> Any:
        plain = key.replace("_", "").lower()
        if key.endswith(_LAST_APPLIED) and isinstance(value, str):
            return self._hide("last-applied annotation", "", value)
        if plain in _ENVIRONMENTS and isinstance(value, dict):
            return {name: self._variable(str(name), item) for name, item in value.items()}
        if plain in _ENVIRONMENTS | {"httpheaders"} and isinstance(value, list):
            return [self._entry(item, depth) for item in value]
        if plain in _COMMANDS and isinstance(value, list) and all(isinstance(word, str) for word in value):
            return self._command(value)
        if plain in _YAML_DOCUMENTS and isinstance(value, str):
            return self._yaml(value, depth)
        if plain in _POINTERS or (plain in _VOLUME_SOURCES and _points_elsewhere(value)):
            return self.value(value, depth)
        if _tells(key) or (isinstance(value, str) and secrecy(key) is Secrecy.MAYBE and key != "key"):
            return self.value(value, depth, key)
        return self.value(
            value, depth, under if secrecy(under) is Secrecy.PASSWORD or plain == "value" else ""
        )

    def _entry(self, item: Any, depth: int) -> Any:
        if isinstance(item, str) and "=" in item:
            name, _, value = item.partition("=")
            return f"{name}={self._variable(name, value)}"
        if not isinstance(item, dict):
            return self.value(item, depth)
        name = str(item.get("name", ""))
        return {
            key: self._variable(name, part) if key == "value" else self.value(part, depth + 1)
            for key, part in item.items()
        }

    def _variable(self, name: str, value: Any) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if is_harmless_variable(name, str(value)):
            return self._text(value) if isinstance(value, str) else value
        return self._hide("environment value", name, str(value))

    def _string(self, text: str, depth: int) -> str:
        if text.startswith(('{"', '[{"', "{\n")) and len(text) <= MAX_DOCUMENT:
            try:
                document = json.loads(text)
            except (ValueError, RecursionError):
                return self._text(text)
            masked = self.value(document, depth + 1)
            if masked != document:
                return json.dumps(masked, ensure_ascii=False)
        return self._text(text)

    def _yaml(self, text: str, depth: int) -> str:
        """Written anew, without comments and anchors: either can carry a secret past its name."""
        yaml = YAML(typ="safe", pure=True)
        try:
            document = yaml.load(text) if len(text) <= MAX_DOCUMENT else ...
            readable = document is not ... and _is_small(document)
        except Exception:  # Besides its own errors, the parser lets out whatever a constructor raises.
            readable = False
        if not readable:
            return self._hide("unreadable", "", text)
        if document is None:
            return ""
        yaml.default_flow_style, yaml.width = False, MAX_DOCUMENT
        yaml.representer.sort_base_mapping_type_on_output = False
        written = io.StringIO()
        yaml.dump(self.value(document, depth + 1), written)
        return written.getvalue()


def _tells(name: str) -> bool:
    return secrecy(name) not in (Secrecy.NONE, Secrecy.MAYBE)


def _is_word(text: str) -> bool:
    return not any(map(str.isspace, text))


def _is_script(name: str, value: str) -> bool:
    """`TOKEN=x python job.py --lr 1` is a script for a shell, and the rest of it is worth keeping."""
    return not name.startswith("-") and any(mark in value for mark in (" --", " && ", "; ", "\n", " python"))


def _points_elsewhere(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, dict) and {"secretName", "name", "path"} & item.keys() for item in items)


def _is_small(document: Any) -> bool:
    """Aliases let a few lines stand for billions of values."""
    pending, size = [document], 0
    while pending and size <= 4 * MAX_DOCUMENT:
        item = pending.pop()
        size += 8 + (len(item) if isinstance(item, str | bytes | dict | list | tuple) else 0)
        if isinstance(item, dict | list | tuple):
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    return not pending
