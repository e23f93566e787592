"""The memory that log-probabilities take, from the last stage to the client's socket."""

import asyncio
import json
import tracemalloc

import openai
import pytest

from cake_planner.model.checkpoint import Checkpoint
from cake_runtime.api.generation import logprobs_budget
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.batch import StepResult, TokenLogprobs
from tests.runtime.fakes import FakeRunner
from tests.runtime.rig import until

TOP = [(token, -token / 7) for token in range(100, 120)]
ASKED = {"logprobs": True, "top_logprobs": 20}


class Scoring(FakeRunner):
    def execute(self, layers, batch, hidden):
        rows = sum(chunk.samples for chunk in batch.chunks)
        return StepResult([97] * rows, dict.fromkeys(range(rows), TokenLogprobs(-0.5, TOP)))


@pytest.fixture
async def scoring(rig, smollm):
    tokenizer = Tokenizer(smollm, Checkpoint({"vocab_size": 49152}, {}))
    tokenizer.prompt = lambda *_: [1]  # The fake model has only 128 tokens.
    await rig.start_worker("a", Scoring("a"))
    await rig.serve({"a": "0-11"}, tokenizer=tokenizer)
    await rig.ask("Hi", 1, **ASKED)


async def test_a_long_reply_takes_less_memory_than_its_json(rig, scoring, tmp_path):
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 16, "max_tokens": 400, **ASKED}
    saved = tmp_path / "reply.json"
    tracemalloc.start()
    try:
        with saved.open("wb") as file:
            async with rig.http.post("/v1/chat/completions", json=body) as response:
                async for piece in response.content.iter_any():
                    file.write(piece)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < saved.stat().st_size
    choices = json.loads(saved.read_bytes())["choices"]
    assert [len(choice["logprobs"]["content"]) for choice in choices] == [400] * 16
    alternatives = choices[-1]["logprobs"]["content"][-1]["top_logprobs"]
    assert [entry["logprob"] for entry in alternatives] == [logprob for _, logprob in TOP]


async def test_past_the_budget_only_the_largest_request_fails(rig, scoring, monkeypatch):
    monkeypatch.setattr(
        "cake_runtime.api.generation.logprobs_budget.MAX_HELD_LOGPROBS_BYTES", 1 << 20
    )
    modest = await rig.ask("Hi", 900, stream=True, **ASKED)
    with pytest.raises(openai.InternalServerError, match="lower n, top_logprobs or max_tokens"):
        await rig.ask("Hi", 900, n=16, **ASKED)
    assert [chunk async for chunk in modest][-1].choices[0].finish_reason == "length"
    await until(rig.all_blocks_free)
    assert (await rig.ask("Hi", 2000, **ASKED)).usage.completion_tokens == 2000


async def test_a_finished_reply_that_nobody_reads_is_cut_off_to_make_room(monkeypatch):
    monkeypatch.setattr(logprobs_budget, "EVICTION_SECONDS", 0)
    budget = logprobs_budget.LogprobsBudget()

    async def unread():
        assert budget.open_account()(logprobs_budget.MAX_HELD_LOGPROBS_BYTES) == ""
        await asyncio.Future()

    holder = asyncio.create_task(unread())
    await asyncio.sleep(0)
    assert budget.open_account()(1) == ""
    await until(holder.cancelled)
