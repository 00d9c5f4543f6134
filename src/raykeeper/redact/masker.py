"""Masks Ray's records before they are stored: the rules for text, with each row's shape kept."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from typing import Any

from raykeeper.redact.names import HARMLESS_VARIABLE, MASK, Secrecy, secrecy
from raykeeper.redact.scanner import find, secrets_in
from raykeeper.redact.spans import hidden, merged

_SHORTEST_LEARNED, _MOST_LEARNED = 8, 256


class RecordMasker:
    """Masks the secrets in Ray's records.

    It remembers those that it meets by name, since error messages repeat them without it.

    It starts with those in `environ` and in this process's own, which Ray's processes usually share.
    """

    def __init__(self, environ: Mapping[str, str] | None = None) -> None:
        # Replaced whole, so that threads can share a masker.
        self._learned = _secrets_of(tuple(os.environ.items()))
        if environ:
            self._learned += _secrets_of(tuple(environ.items()))

    def text(self, text: str) -> str:
        for secret in self._learned:
            text = text.replace(secret, MASK)
        spans = find(text).spans
        return hidden(text, merged(spans), 0, len(text)) if spans else text

    def value(self, value: Any) -> Any:
        """A copy of decoded JSON, with its shape kept."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, dict):
            # Environments first: they teach what to look for in the rest.
            masked = {key: self._field(key, value[key]) for key in sorted(value, key=_is_not_environment)}
            return {key: masked[key] for key in value}
        return value

    def _field(self, key: str, value: Any) -> Any:
        name = key.replace("_", "").lower()
        if name == "envvars" and isinstance(value, dict):
            return {variable: self._variable(variable, str(text)) for variable, text in value.items()}
        if name == "serializedruntimeenv" and isinstance(value, str) and value:
            try:
                return json.dumps(self.value(json.loads(value)))
            except (ValueError, RecursionError):
                return json.dumps({"unreadable": MASK})
        if isinstance(value, str) and value and _names_a_secret(key):
            return self._variable(key, value)
        return self.value(value)

    def _variable(self, name: str, value: str) -> str:
        if HARMLESS_VARIABLE.fullmatch(name):
            return self.text(value)
        if _names_a_secret(name) and len(value) >= _SHORTEST_LEARNED and value not in self._learned:
            self._learned = (value, *self._learned[: _MOST_LEARNED - 1])
        return MASK


@functools.lru_cache(maxsize=2)
def _secrets_of(environment: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    return tuple(secret for secret in secrets_in(dict(environment)) if len(secret) >= _SHORTEST_LEARNED)


def _names_a_secret(name: str) -> bool:
    kind = secrecy(name)
    return name.lower().endswith(("_key", "-key")) if kind is Secrecy.MAYBE else kind is not Secrecy.NONE


def _is_not_environment(key: str) -> bool:
    return "env" not in key.lower()
