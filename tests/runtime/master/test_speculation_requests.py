"""Requests with grammars, scores and limits under speculation, before simulated stages."""

import asyncio
import zlib
from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st

from cake_runtime.api.text.grammars.grammar_client import RemoteMatcher
from cake_runtime.api.text.grammars.grammar_messages import Advance
from cake_runtime.batch import allows
from cake_runtime.master.logits_state import LogitsSettings, LogitsState
from cake_runtime.master.scheduler import Request
from tests.runtime.fakes import expected_scores, first_allowed, next_token
from tests.runtime.master.simulation import Cluster, simulate
from tests.runtime.master.test_speculation import OPENING, clusters, drafts

END = ord("c")


def mask_after(reply):
    """It sometimes forbids one of the model's three letters."""
    return (((1 << 128) - 1) ^ 1 << ord("a") + zlib.crc32(bytes(reply)) % 12).to_bytes(16, "little")


class GrammarProcess:
    """It answers in order, each mask takes `seconds`, and it looks at most `reach` ahead."""

    def __init__(self, seconds, reach):
        self.matcher = RemoteMatcher(0, mask_after([]), self._take)
        self._seconds, self._reach, self._reply, self._idle_at = seconds, reach, [], 0

    def _take(self, query):
        if isinstance(query, Advance):
            self._reply.append(query.token)
            if query.wants_mask:
                self._answer([mask_after(self._reply)])
            return
        reply, masks = list(self._reply), []
        for guess in query.guesses[: self._reach]:
            if not allows(mask_after(reply), guess):
                break
            reply.append(guess)
            masks.append(mask_after(reply))
        self._answer(masks[query.known :])

    def _answer(self, masks):
        loop = asyncio.get_running_loop()
        self._idle_at = max(self._idle_at, loop.time()) + self._seconds * len(masks) + 1e-5
        loop.call_at(self._idle_at, self.matcher.resolve, masks, "")


async def check_reply(cluster, delay, prompt, count, grammar, least, scores, group):
    await asyncio.sleep(delay)
    tokens, ends = OPENING[:prompt], {END} if least else ()
    matcher = grammar and GrammarProcess(*grammar).matcher
    wanted = LogitsSettings(
        top_logprobs=1 if scores else None,
        prompt_logprobs=scores,
        min_tokens=least,
        end_tokens=ends,
    )
    state = LogitsState(tokens, wanted, matcher)
    request = Request(list(tokens), prompt + count, None, ends, state, group=group)
    if matcher:
        matcher.on_mask = partial(cluster.engine.mask_ready, request)
    with cluster.engine.generate(request) as arrivals:
        async for _ in arrivals:
            pass
    while len(reply := tokens[prompt:]) < count and not (reply and reply[-1] in ends):
        mask, barred = mask_after(reply) if grammar else b"", ends if len(reply) < least else ()
        tokens.append(first_allowed(next_token(tokens), mask, barred))
    assert request.tokens == tokens
    assert state.prompt_scores + state.scores == (expected_scores(tokens, 1) if scores else [])


requests = st.tuples(
    st.floats(0, 2),
    st.sampled_from([1, 17, 48, 290]),
    st.sampled_from([1, 2, 30, 90]),
    st.none() | st.tuples(st.sampled_from([1e-4, 0.03]), st.sampled_from([0, 2, 64])),
    st.sampled_from([0, 25]),
    st.booleans(),
    st.sampled_from([None, "choices"]),
)


@settings(max_examples=60)
@given(
    clusters,
    drafts,
    st.sampled_from([0, 64]),
    st.lists(requests, min_size=1, max_size=5),
    st.lists(st.floats(0, 3), max_size=2),
)
def test_any_request_gets_the_reply_that_it_would_get_alone(options, draft, short, asked, breaks):
    async def play():
        cluster = Cluster(**options, short_context=short)
        cluster.load_draft(**draft)
        for seconds in breaks:
            asyncio.get_running_loop().call_later(seconds, cluster.fail_over)
        async with asyncio.timeout(1000):
            await asyncio.gather(*(check_reply(cluster, *request) for request in asked))
        cluster.assert_all_blocks_free()

    simulate(play())
