"""Masks secrets in records before they are stored. Every pattern is linear in its input."""

from __future__ import annotations

import json
import re
from typing import Any

MASK = "[secret]"
_WORDS = r"(?:secret|passw(?:or)?d|passphrase|token(?!s|iz)|credential|authorization|[_-]key(?![a-z])|apikey)"
_SECRET_NAME = re.compile(_WORDS, re.IGNORECASE)
_QUOTED = r"""\\"[^"\n]{0,4096}?\\"|"[^"\n]{0,4096}"|'[^'\n]{0,4096}'"""
_VALUE = rf"""(?:{_QUOTED}|(?:Bearer |Basic )?[^\s"',;&]+)"""
# Each keeps its first group and hides the rest.
_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"""(env_?vars\\?["']?\s?[:=]\s?\{)[^}]+""",
        r"(://)[^\s/@]{1,1024}(?=@)",
        r"([?&](?:sig|signature|x-amz-signature|x-goog-signature)=)[^\s&\"']+",
        rf"""({_WORDS}[\w-]{{0,40}}(?:=|\\?["']\s?:\s?)){_VALUE}""",
        rf"(--[\w-]{{0,40}}{_WORDS} +)(?!-){_VALUE}",
        r"(\bBearer )[\w.~+/=-]{8,}",
    )
]
# Any variable may hold a secret, whatever its name. These explain failures and never do.
_HARMLESS_VARIABLE = re.compile(r"\w+_(?:NUM_THREADS|VISIBLE_DEVICES)|PYTHON(?:PATH|UNBUFFERED)|PATH")
_SHORTEST_LEARNED, _MOST_LEARNED = 8, 256


class Masker:
    """Remembers the secrets that it meets by name, since error messages repeat them without it."""

    def __init__(self) -> None:
        self._learned: tuple[str, ...] = ()  # Replaced whole, so that threads can share a masker.

    def text(self, text: str) -> str:
        for secret in self._learned:
            text = text.replace(secret, MASK)
        for pattern in _IN_TEXT:
            text = pattern.sub(rf"\1{MASK}", text)
        return text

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
        if isinstance(value, str) and value and _SECRET_NAME.search(key):
            return self._variable(key, value)
        return self.value(value)

    def _variable(self, name: str, value: str) -> str:
        if _HARMLESS_VARIABLE.fullmatch(name):
            return self.text(value)
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_LEARNED and value not in self._learned:
            self._learned = (value, *self._learned[: _MOST_LEARNED - 1])
        return MASK


def _is_not_environment(key: str) -> bool:
    return "env" not in key.lower()
