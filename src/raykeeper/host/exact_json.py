"""JSON that keeps the surrogates which stand for bytes that are not UTF-8, as in a path or an argument.

msgspec refuses them both ways, and the standard library is slow, so each does its share.
"""

from __future__ import annotations

import json
import re
from typing import Any, TypeVar

import msgspec

_Record = TypeVar("_Record")

_SURROGATE = re.compile(rb"\\ud[89a-f]")


def encode(record: object) -> bytes:
    try:
        return msgspec.json.encode(record)
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(record)).encode()


def decode(data: bytes, kind: type[_Record] | Any) -> _Record:
    """Raises `msgspec.DecodeError`, whatever is wrong with the data."""
    try:
        if _SURROGATE.search(data):
            return msgspec.convert(json.loads(data), kind)
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise msgspec.DecodeError(str(error)) from None
