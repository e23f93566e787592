"""What a protocol's writer is told of a reply, whether the model runs here or behind a gateway."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from cake_runtime.api.text.parsers.parts import OutputPart
from cake_runtime.batch import TokenLogprobs

UNSCORED = TokenLogprobs(math.nan, ())
"""The score of a prompt's first token, which nothing predicts."""


class ReplyUpdate(NamedTuple):
    choice: int
    parts: list[OutputPart]
    scores: list[tuple[int, TokenLogprobs]]
    finish_reason: str | None = None
    """Set only on the last update, which carries nothing else."""


class ResumableUpdate(ReplyUpdate):
    """An update after which another master could go on with the reply."""

    new_tokens: Sequence[int] = ()
    """The tokens that it would need, beyond those of the earlier such updates."""


class ReplyState(Protocol):
    choice: int
    prompt_tokens: int
    reply_tokens: int
    reasoning_tokens: int
    finish: str | None

    @property
    def cached_tokens(self) -> int: ...

    @property
    def stop_string(self) -> str | None: ...


def usage(replies: Sequence[ReplyState], per_prompt: int) -> dict[str, Any]:
    """The `usage` object of a response. A prompt counts once, however many choices it has."""
    first_choices = replies[::per_prompt]
    prompt = sum(reply.prompt_tokens for reply in first_choices)
    completion = sum(reply.reply_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in first_choices)},
        "completion_tokens_details": {"reasoning_tokens": sum(r.reasoning_tokens for r in replies)},
    }
