"""The messages between the master and the grammar processes, and their framing.

Both ends run the same code, so this format may change freely.
"""

import struct

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar

HEADER = struct.Struct("!I")
"""The length of the JSON that follows."""


class Vocabulary(msgspec.Struct):
    """The arguments of `GrammarCompiler`."""

    tokenizer: str
    added: dict[str, int]
    size: int
    end_tokens: list[int]


class ListTokens(msgspec.Struct, tag=True):
    """Asks for the bytes of every token."""


class TokenList(msgspec.Struct, tag=True):
    tokens: list[bytes]


class Compile(msgspec.Struct, tag=True):
    output_grammar: OutputGrammar
    choices: int
    replayed: dict[int, list[int]] = {}
    """By choice, the tokens that a resumed reply already has."""


class Compiled(msgspec.Struct, tag=True):
    mask: bytes
    """The mask of a reply's first token."""
    grammar_bytes: int
    resumed_masks: dict[int, bytes] = {}


class Advance(msgspec.Struct, tag=True):
    choice: int
    token: int
    wants_mask: bool = True
    """If not, the mask is known from a `LookAhead`, and there is no answer."""


class LookAhead(msgspec.Struct, tag=True):
    """Asks for the mask after each of `guesses[known:]`."""

    choice: int
    guesses: list[int]
    known: int


class Masks(msgspec.Struct, tag=True):
    """Answers an `Advance`, or a `LookAhead` as far as its guesses can be followed."""

    choice: int
    masks: list[bytes]
    """An empty one repeats the one before it, as most do inside a string."""
    error: str = ""


class Refusal(msgspec.Struct, tag=True):
    """The last message on a socket. It holds the arguments of an `ApiError`."""

    message: str
    code: str | None = None
    status: int = 400

    def error(self, param: str) -> ApiError:
        return ApiError(self.message, param, self.code, self.status)


Query = ListTokens | Compile | Advance | LookAhead
Answer = TokenList | Compiled | Masks | Refusal


def frame(message: Query | Answer) -> bytes:
    # MessagePack would refuse the integers beyond 64 bits that a schema may hold.
    body = msgspec.json.encode(message)
    return HEADER.pack(len(body)) + body
