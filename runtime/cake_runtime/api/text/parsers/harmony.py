"""Reads gpt-oss's replies: a series of messages, each with a channel and perhaps a recipient."""

import re

from cake_runtime.api.text.dialects import CHANNEL, CONSTRAIN, END, MESSAGE, START
from cake_runtime.api.text.parsers.parts import PartCollector
from cake_runtime.api.text.scanner import Emit, Scanner, Step

_BOUNDARIES = (END, START, CHANNEL, "<|call|>", "<|return|>")
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(analysis|commentary|final)?")
_RECIPIENT = re.compile(r"to=([^\s<]+)")
_WORD = re.compile(r"[^\s<]*")


def read_messages(scanner: Scanner, parts: PartCollector, unfinished: Emit | None) -> Step[None]:
    """`unfinished` takes the rest of a message that the prompt has begun."""
    if unfinished:
        yield from scanner.until(_BOUNDARIES, unfinished)
    while (yield from scanner.peek()):
        header = yield from _header(scanner)
        if header:
            parts.markup()
        channel, recipient = _CHANNEL_NAME.search(header), _RECIPIENT.search(header)
        emit = parts.reasoning if channel and channel[1] == "analysis" else parts.content
        if recipient and recipient[1] != "assistant" and parts.call(recipient[1]):
            yield from scanner.space()
            emit = parts.arguments
        yield from scanner.until(_BOUNDARIES, emit)


def _header(scanner: Scanner) -> Step[str]:
    """Consumes the end of a message and the header of the next, whose fields come in any order."""
    start = scanner.mark()
    while True:
        field = scanner.mark()
        yield from scanner.space()
        if (yield from scanner.skip(MESSAGE)):
            return scanner.since(start)
        marker = yield from scanner.skip(*_BOUNDARIES, CONSTRAIN, "to=")
        if marker in ("to=", CONSTRAIN):
            yield from scanner.space()
            yield from scanner.run(_WORD)
        elif marker in (START, CHANNEL):
            yield from scanner.space()
            yield from scanner.skip("assistant", "analysis", "commentary", "final")
        elif not marker:
            # Any other word is a content type if the header goes on, and else starts the message.
            word = field > start and (yield from scanner.run(_WORD))
            yield from scanner.space()
            if not (word and (yield from scanner.ahead(MESSAGE, CHANNEL, CONSTRAIN, "to="))):
                scanner.rewind(field)
                return scanner.since(start)
