"""A cursor in text that is still arriving, for parsers that are written as generators.

A step yields until the text decides its result, so no result depends on how the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

_T = TypeVar("_T")
Step = Generator[None, None, _T]
"""A parsing step. It yields whenever it needs more text."""
Emit = Callable[[str], object]

MAX_HELD_CHARACTERS = 1024
"""The most whitespace that is held back in case a marker follows."""
_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self._text, self._at, self._ended = text, 0, ended
        self._taken: list[str] = []

    def feed(self, piece: str) -> None:
        self._text, self._at = self._text[self._at :] + piece, 0

    def end(self) -> None:
        """No step yields after this."""
        self._ended = True

    def mark(self) -> int:
        """The position, for `since` and `rewind`."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        text = self.since(mark)
        del self._taken[mark:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def take(self, length: int) -> str:
        if text := self._text[self._at : self._at + length]:
            self._taken.append(text)
            self._at += len(text)
        return text

    def peek(self) -> Step[str]:
        """The next character, or an empty string at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def ahead(self, *markers: str) -> Step[str]:
        """The first of the markers that comes next, or an empty string."""
        for marker in filter(None, markers):
            while self._may_become(marker):
                yield
            if self._text.startswith(marker, self._at):
                return marker
        return ""

    def skip(self, *markers: str) -> Step[str]:
        """Like `ahead`, but consumes the marker."""
        marker = yield from self.ahead(*markers)
        return self.take(len(marker))

    def skip_words(self, words: str) -> Step[bool]:
        """Consumes all the words, with any whitespace before each, or else nothing."""
        start = self.mark()
        for word in words.split():
            yield from self.space()
            if not (yield from self.skip(word)):
                self.rewind(start)
                return False
        return True

    def run(self, characters: re.Pattern[str], limit: int = MAX_HELD_CHARACTERS) -> Step[str]:
        """Consumes up to `limit` characters. The pattern is a character class with a star."""
        start = self.mark()
        while limit and (yield from self.peek()):
            found = characters.match(self._text, self._at, self._at + limit)
            if not found or not found[0]:
                break
            limit -= len(self.take(len(found[0])))
        return self.since(start)

    def space(self) -> Step[str]:
        return self.run(_SPACE)

    def until(self, markers: Sequence[str], emit: Emit) -> Step[str]:
        """Emits the text before the first marker, which it returns but does not consume."""
        initials = re.compile("|".join(re.escape(m[0]) for m in markers if m) or "(?!)")
        while (yield from self.peek()):
            found = initials.search(self._text, self._at)
            if length := (found.start() if found else len(self._text)) - self._at:
                emit(self.take(length))
            elif marker := (yield from self.ahead(*markers)):
                return marker
            else:
                emit(self.take(1))
        return ""

    def _may_become(self, marker: str) -> bool:
        short = len(self._text) - self._at < len(marker)
        return short and not self._ended and marker.startswith(self._text[self._at :])


def finish(step: Step[_T]) -> _T:
    """Runs the rest of a step whose scanner has ended."""
    try:
        next(step)
    except StopIteration as stop:
        result: _T = stop.value
        return result
    raise RuntimeError("a step waits for text after the end")
