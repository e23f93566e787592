"""Groups a reply's parts into blocks: a run of reasoning, a run of text, or one tool call."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from cake_runtime.api.bodies import parse_object
from cake_runtime.api.errors import ApiError
from cake_runtime.api.text.parsers.parts import OutputPart

BlockKind = Literal["reasoning", "text", "call"]

_KINDS: dict[str, BlockKind] = {
    "reasoning_content": "reasoning",
    "content": "text",
    "name": "call",
    "arguments": "call",
}


@dataclass
class OutputBlock:
    kind: BlockKind
    index: int
    name: str = ""
    """The function of a call. The block's text is then its arguments."""
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> dict[str, Any]:
        """For protocols that need an object. A broken call is kept, so that its tool refuses it."""
        try:
            return parse_object(self.text.strip().encode() or b"{}")
        except ApiError:
            return {"invalid_arguments": self.text}


class BlockEvent(NamedTuple):
    step: Literal["start", "delta", "stop"]
    block: OutputBlock
    text: str = ""


class BlockSplitter:
    def __init__(self) -> None:
        self.blocks: list[OutputBlock] = []
        self._open: OutputBlock | None = None

    def push(self, parts: Sequence[OutputPart]) -> Iterator[BlockEvent]:
        for part_kind, text in joined(parts):
            kind, is_name = _KINDS[part_kind], part_kind == "name"
            if is_name or not self._open or self._open.kind != kind:
                yield from self.close()
                self._open = OutputBlock(kind, len(self.blocks), text if is_name else "")
                self.blocks.append(self._open)
                yield BlockEvent("start", self._open)
            if not is_name:
                self._open.pieces.append(text)
                yield BlockEvent("delta", self._open, text)

    def close(self) -> Iterator[BlockEvent]:
        if block := self._open:
            self._open = None
            yield BlockEvent("stop", block)


def joined(parts: Sequence[OutputPart]) -> Iterator[OutputPart]:
    """Joins each run of text. Adding its pieces one by one would take quadratic time."""
    for kind, run in groupby(parts, attrgetter("kind")):
        texts = [part.text for part in run]
        for text in texts if kind == "name" else ["".join(texts)]:
            yield OutputPart(kind, text)
