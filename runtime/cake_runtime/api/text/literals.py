"""Reads a value in JSON, Python's or Gemma 4's notation, and writes it as JSON while it arrives.

Valid JSON passes unchanged. What is valid in no notation passes too, for the client to reject.
"""

import json
import re
from collections.abc import Sequence

import msgspec

from cake_runtime.api.text.dialects import RAW_QUOTE
from cake_runtime.api.text.scanner import Emit, Scanner, Step, finish

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
BARE_KEY = re.compile(r"""[^\s"'<`{}\[\](),:=]*""")
_QUOTES = (RAW_QUOTE, '"""', "'''", '"', "'")


def read_value(scanner: Scanner, emit: Emit, stops: Sequence[str] = ()) -> Step[bool]:
    """Returns whether the value is whole. Outside a string, any of `stops` cuts it short.

    Parentheses around the whole value hold keyword arguments, which become an object.
    """
    depth = 0
    yield from scanner.space()
    while True:
        space = yield from scanner.space()
        character = yield from scanner.peek()
        if not character or (yield from scanner.ahead(*stops)):
            return False
        emit(space)
        if quote := (yield from scanner.skip(*_QUOTES)):
            if not (yield from _read_string(scanner, quote, emit)):
                return False
        elif character in "{[(":
            emit(scanner.take(1).replace("(", "[" if depth else "{"))
            depth += 1
        elif character in "}])":
            if not depth:
                return False
            depth -= 1
            emit(scanner.take(1).replace(")", "]" if depth else "}"))
        elif word := (yield from scanner.run(BARE_KEY)):
            is_key = depth and (yield from _before_colon(scanner))
            emit(as_string(word) if is_key else PYTHON_CONSTANTS.get(word, word))
        else:
            emit(scanner.take(1).replace("=", ": "))
        if not depth:
            return True


def _before_colon(scanner: Scanner) -> Step[bool]:
    start = scanner.mark()
    yield from scanner.space()
    found = yield from scanner.ahead(":", "=")
    scanner.rewind(start)
    return bool(found)


def _read_string(scanner: Scanner, quote: str, emit: Emit) -> Step[bool]:
    markers = (quote,) if quote == RAW_QUOTE else (quote, "\\")
    emit('"')
    while marker := (yield from scanner.until(markers, lambda text: emit(escaped(text)))):
        scanner.take(len(marker))
        if marker == quote:
            emit('"')
            return True
        yield from scanner.peek()
        character = scanner.take(1)
        emit("'" if character == "'" else f"\\{character}")
    return False


def escaped(text: str) -> str:
    """The text as it is written inside a JSON string."""
    return as_string(text)[1:-1]


def as_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def string_in(text: str) -> str | None:
    """The value of a JSON string, or None if the text is anything else."""
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return None


def to_json(text: str) -> str | None:
    """Converts a text that is exactly one value, and returns None for any other."""
    scanner, pieces = Scanner(text.strip(), ended=True), list[str]()
    whole = finish(read_value(scanner, pieces.append)) and not finish(scanner.peek())
    return converted if whole and is_json(converted := "".join(pieces)) else None
