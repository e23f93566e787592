"""Requests with several choices (`n`), and /v1/completions."""

import asyncio

import openai
import pytest

from cake_runtime.api.generation import reply_builder
from tests.runtime.fakes import FakeTokenizer, expected_text
from tests.runtime.rig import until


async def test_each_choice_has_its_own_seed_and_the_prompt_counts_once(rig, monkeypatch):
    await rig.serve({"a": "0-11"})
    requests, add = [], rig.engine.scheduler.add
    monkeypatch.setattr(rig.engine.scheduler, "add", lambda r: requests.append(r) or add(r))
    reply = await rig.ask("hello", 9, n=3, seed=7)
    assert [(choice.index, choice.message.content) for choice in reply.choices] == [
        (index, expected_text("hello", 9)) for index in range(3)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 27)
    seeds = [request.sampling.seed for request in requests]
    assert seeds[0] == 7 and len(set(seeds)) == 3


async def test_the_prompts_of_a_batch_share_a_seed_only_if_it_is_given(rig, monkeypatch):
    await rig.serve({"a": "0-11"})
    seeds, add = [], rig.engine.scheduler.add
    monkeypatch.setattr(
        rig.engine.scheduler, "add", lambda r: seeds.append(r.sampling.seed) or add(r)
    )
    params = {"model": "any", "prompt": ["a", "a"], "n": 2, "max_tokens": 1}
    await rig.client.completions.create(seed=7, **params)
    assert seeds[:2] == seeds[2:] and seeds[0] == 7 != seeds[1]
    await rig.client.completions.create(**params)
    assert len(set(seeds[4:])) == 4


async def test_completions_of_several_prompts_stop_independently(rig):
    await rig.serve({"a": "0-11"})
    stop = expected_text("one", 12)[4:]
    params = {"model": "any", "prompt": ["one", list(b"two")], "n": 2, "echo": True}
    params |= {"max_tokens": 30, "stop": stop}
    first, second = "one" + expected_text("one", 4), "two" + expected_text("two", 30)
    expected = [(first, "stop")] * 2 + [(second, "length")] * 2
    whole = await rig.client.completions.create(**params)
    assert [(choice.text, choice.finish_reason) for choice in whole.choices] == expected
    assert (whole.object, whole.usage.prompt_tokens) == ("text_completion", 6)
    streamed = [("", None)] * 4
    async for chunk in await rig.client.completions.create(stream=True, **params):
        [choice] = chunk.choices
        streamed[choice.index] = streamed[choice.index][0] + choice.text, choice.finish_reason
    assert streamed == expected


async def test_a_disconnect_or_a_worker_error_ends_every_choice(rig):
    await rig.serve({"a": "0-11"}, delay=0.002)
    stream = await rig.ask("hello", None, n=3, stream=True)
    await until(lambda: len(rig.engine.scheduler.running) == 3)
    await stream.close()
    await until(lambda: rig.all_blocks_free() and not rig.engine.scheduler.in_flight, 5)
    stream = await rig.ask("hello", None, n=3, stream=True)
    rig.runners["a"].faults.append(MemoryError())
    with pytest.raises(openai.APIError, match="out of memory"):
        [chunk async for chunk in stream]
    await until(rig.all_blocks_free, 5)


async def test_every_choice_takes_a_place_in_the_queue(rig):
    await rig.serve({"a": "0-11"}, max_queue=2)
    assert len((await rig.ask("hello", 1, n=2)).choices) == 2
    with pytest.raises(openai.RateLimitError):
        await rig.ask("hello", 1, n=3)


async def test_parameters_out_of_range_are_refused(rig):
    await rig.serve({"a": "0-11"})
    for fields, param in [
        ({"n": 129}, "n"),
        ({"n": 65, "prompt": ["a", "b"]}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"logprobs": 21}, "logprobs"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ({"stop_token_ids": [128]}, "stop_token_ids"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"logit_bias": {"128": 1}}, "logit_bias"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias[...]"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": 2.5}, "presence_penalty"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
    ]:
        response = await rig.http.post("/v1/completions", json={"prompt": "a"} | fields)
        assert (response.status, (await response.json())["error"]["param"]) == (400, param)


async def test_a_suffix_fills_in_the_middle_up_to_the_models_own_end_token(rig):
    tokenizer, text = FakeTokenizer(), expected_text("after|before", 60)
    tokenizer.can_infill, tokenizer.infill_end_tokens = (
        True,
        {ord(end := max("abc", key=text.index))},
    )
    await rig.serve({"a": "0-11"}, tokenizer=tokenizer)
    params = {"model": "any", "prompt": "before", "max_tokens": 60}
    [choice] = (await rig.client.completions.create(suffix="after", **params)).choices
    assert (choice.text, choice.finish_reason) == (text.partition(end)[0], "stop")
    assert (await rig.client.completions.create(**params)).choices[0].finish_reason == "length"


async def test_other_work_runs_while_the_choices_are_built(rig, monkeypatch):
    await rig.serve({"a": "0-11"})
    order, request = [], reply_builder.Request

    def building(*args, **named):
        order.append("choice")
        asyncio.get_running_loop().call_soon(order.append, "other")
        return request(*args, **named)

    monkeypatch.setattr(reply_builder, "Request", building)
    await rig.ask("hello", 1, n=3)
    assert order == ["choice", "other"] * 3
