"""Formats a token's log-probabilities as the entry that most protocols share. No I/O."""

from collections.abc import Callable
from typing import Any

from cake_runtime.batch import TokenLogprobs

TokenBytes = Callable[[int], bytes]


def logprobs_entry(token: int, score: TokenLogprobs, token_bytes: TokenBytes) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = token_bytes(token)
        return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}

    return entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]}


def token_text(token: bytes) -> str:
    return token.decode(errors="backslashreplace")
