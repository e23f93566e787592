"""Concurrent conversations with one system prompt, and how often a turn hits the prefix cache."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import pairwise
from random import Random
from statistics import fmean
from typing import NamedTuple

import aiohttp

from benchmarks.server import REAL_TEXT
from cake_planner.batching import BLOCK_TOKENS

CONVERSATIONS, TURNS = 8, 6

Route = Callable[[int, int], str]
"""Gives the origin that takes a conversation's turn."""

_SYSTEM_WORDS, _USER_WORDS = 80, 32
"""A user's message fills at least two blocks, so an earlier turn's cache is never enough."""
_LONGEST_PAUSE_SECONDS = 2.0
"""Without random pauses, the turns would keep their order, and round robin its replicas."""


class Turn(NamedTuple):
    prompt_tokens: int
    cached_tokens: int


def hits(turns: Sequence[Turn]) -> list[bool]:
    """For each later turn, whether the cache had all the whole blocks of the previous prompt."""
    return [
        turn.cached_tokens >= before.prompt_tokens // BLOCK_TOKENS * BLOCK_TOKENS
        for before, turn in pairwise(turns)
    ]


async def hit_percent(route: Route, seed: str) -> float:
    """Each seed has its own texts, so no run finds those of another in the cache."""
    system = {"role": "system", "content": _text(Random(seed), _SYSTEM_WORDS)}

    async def converse(http: aiohttp.ClientSession, number: int) -> list[Turn]:
        random, messages, turns = Random(f"{seed}/{number}"), [system], []
        for turn in range(TURNS):
            await asyncio.sleep(random.uniform(0, _LONGEST_PAUSE_SECONDS))
            messages.append({"role": "user", "content": _text(random, _USER_WORDS)})
            body = {"messages": messages, "max_tokens": random.randint(8, 32), "temperature": 0}
            async with http.post(f"{route(number, turn)}/v1/chat/completions", json=body) as answer:
                reply = await answer.json()
            messages.append(reply["choices"][0]["message"])
            usage = reply["usage"]
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            turns.append(Turn(usage["prompt_tokens"], cached))
        return turns

    async with aiohttp.ClientSession(raise_for_status=True) as http:
        conversations = await asyncio.gather(*(converse(http, n) for n in range(CONVERSATIONS)))
    return 100 * fmean(hit for turns in conversations for hit in hits(turns))


def _text(random: Random, words: int) -> str:
    start = random.randrange(len(REAL_TEXT) // 2)
    return " ".join(REAL_TEXT[start:].split(maxsplit=words)[:words])
