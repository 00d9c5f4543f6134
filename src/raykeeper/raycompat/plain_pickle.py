"""Reads a pickle of dicts, lists, tuples, strings and numbers, and refuses any other.

Python's own unpickler is not safe even without `find_class`: nine bytes make it allocate gigabytes,
and a nested tuple as a key crashes it. Here each instruction makes at most one small object.
"""

from __future__ import annotations

import struct
from typing import Any

from raykeeper.errors import DamageError

MOST_INSTRUCTIONS = 4_000_000  # PyTorch writes about 120 for each collective.

_MARK, _STOP, _MEMOIZE, _LONG1, _BINFLOAT, _BININT = b"(.\x94\x8aGJ"
_EMPTY_DICT, _EMPTY_LIST, _APPEND, _APPENDS, _SETITEM, _SETITEMS, _TUPLE = b"}]aesut"
_GETS, _PUTS, _STRINGS, _UNSIGNED, _FRAMING = b"hj", b"qr", b"\x8cX", b"KM", b"\x80\x95"
_TUPLES = b")\x85\x86\x87"  # By their length.
_CONSTANTS = dict(zip(b"N\x88\x89", (None, True, False), strict=True))
# The bytes of the number that follows an instruction.
_WIDTHS = {
    **dict.fromkeys(b"hq\x8cK\x80\x8a", 1),
    **dict.fromkeys(b"M", 2),
    **dict.fromkeys(b"jrXJ", 4),
    **dict.fromkeys(b"\x95G", 8),
}


def load_plain(data: bytes) -> object:
    """Parts of the result may be shared or circular, so never print, compare or copy it whole."""
    try:
        return _load(data)
    except (IndexError, TypeError, AttributeError, ValueError, struct.error):
        raise DamageError("It is cut short, or is no pickle.") from None


def _load(data: bytes) -> object:
    stack: list[Any] = []
    marks: list[int] = []
    memo: list[object] = []
    at = 0
    for _ in range(MOST_INSTRUCTIONS):
        code, number = data[at], 0
        at += 1
        if width := _WIDTHS.get(code):
            number = data[at] if width == 1 else int.from_bytes(data[at : at + width], "little")
            at += width
        if code in _GETS:
            stack.append(memo[number])
        elif code == _MARK:
            marks.append(len(stack))
        elif code in _UNSIGNED:
            stack.append(number)
        elif code == _EMPTY_LIST:
            stack.append([])
        elif code in (_APPENDS, _APPEND):
            items = _take(stack, marks.pop() if code == _APPENDS else len(stack) - 1)
            stack[-1].extend(items)
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in _PUTS or code == _MEMOIZE:
            if code != _MEMOIZE and number != len(memo):
                raise ValueError
            memo.append(stack[-1])
        elif code == _EMPTY_DICT:
            stack.append({})
        elif code in (_SETITEMS, _SETITEM):
            items = _take(stack, marks.pop() if code == _SETITEMS else len(stack) - 2)
            # Any other key could be slow to hash, or made to collide. A long one is slow to compare.
            if not all(type(key) is str and len(key) < 1000 for key in items[::2]):
                raise DamageError("It has a key that is no short string.")
            stack[-1].update(zip(items[::2], items[1::2], strict=True))
        elif code in _STRINGS:
            stack.append(data[at : (at := at + number)].decode(errors="replace"))
        elif code == _LONG1:
            stack.append(int.from_bytes(data[at : (at := at + number)], "little", signed=True))
        elif code in (_BININT, _BINFLOAT):
            stack.append(struct.unpack("<i" if code == _BININT else ">d", data[at - (width or 0) : at])[0])
        elif code in _TUPLES or code == _TUPLE:
            start = marks.pop() if code == _TUPLE else len(stack) - _TUPLES.index(code)
            stack.append(tuple(_take(stack, start)))
        elif code == _STOP:
            return stack.pop()
        elif code not in _FRAMING:
            raise DamageError("It holds more than plain data.")
    raise DamageError("It holds too much.")


def _take(stack: list[Any], start: int) -> list[Any]:
    items = stack[start:]
    del stack[start:]
    return items
