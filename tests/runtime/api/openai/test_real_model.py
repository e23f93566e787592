"""Each protocol's client against SmolLM2, with transformers as the reference."""

import json
import re
from functools import partial
from typing import Literal

import agents
import anthropic
import ollama
import openai
import pydantic
import pytest
import pytest_asyncio
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cake_planner.model.hub import read_model
from cake_planner.model.memory import workload
from cake_runtime.api.text.tokenizer import Tokenizer
from tests.runtime.api.agent_model import IGNORED
from tests.runtime.rig import OwnDevice, Rig, until
from tests.runtime.tiny import greedy

pytestmark = pytest.mark.asyncio(loop_scope="module")

ECHO = "Repeat this exactly: the cat saw the cat and the cat saw the cat again"


class Capital(pydantic.BaseModel, extra="forbid"):
    city: Literal["Paris", "Rome"]
    is_large: bool


def user_chat(text):
    return [{"role": "user", "content": text}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def real(smollm, tmp_path_factory):
    async with Rig(tmp_path_factory.mktemp("real")) as rig:
        for name in "ab":
            await rig.start_worker(name, OwnDevice(smollm, None, "cpu"))
        shape, rig.tokenizer = rig.runners["a"].shape, Tokenizer(smollm, read_model(smollm))
        load = workload(shape, context=512, dtype="float32")
        await rig.serve(
            {"a": "0-14", "b": "15-29"}, shape=shape, tokenizer=rig.tokenizer, load=load
        )
        yield rig


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return AutoTokenizer.from_pretrained(smollm)


@pytest.fixture(scope="module")
def stock(smollm):
    return AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)


@pytest.fixture(scope="module")
def reference(stock, tokenizer):
    def generate(prompt, count, adjust=None, **options):
        """The reply's tokens, and the model's unprocessed log-probabilities at each step."""
        ids = tokenizer.apply_chat_template(user_chat(prompt), add_generation_prompt=True).input_ids
        processors = [lambda seen, scores: adjust(seen[0, len(ids) :], scores)] if adjust else []
        reply, logits = greedy(stock, ids, count, logits_processor=processors, **options)
        return reply, logits.log_softmax(1)

    return generate


async def test_logprobs_match_transformers_streamed_or_not(real, reference, tokenizer):
    tokens, logprobs = reference(ECHO, 12)
    # EOS is not part of the text, and has no logprobs entry.
    assert tokens.pop() == tokenizer.eos_token_id
    options = {"temperature": 0, "logprobs": True, "top_logprobs": 3}
    whole = (await real.ask(ECHO, 12, **options)).choices[0]
    async with real.client.chat.completions.stream(
        model="any", messages=user_chat(ECHO), max_tokens=12, **options
    ) as stream:
        await stream.until_done()
    for choice in (whole, stream.current_completion_snapshot.choices[0]):
        entries = choice.logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
        for entry, token, row in zip(entries, tokens, logprobs[:-1], strict=True):
            assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
            values, best = row.topk(3)
            assert [top.token for top in entry.top_logprobs] == [tokenizer.decode(t) for t in best]
            assert [t.logprob for t in entry.top_logprobs] == pytest.approx(
                values.tolist(), abs=1e-3
            )


async def test_a_generation_configs_repetition_penalty_matches_transformers(
    real, reference, tokenizer, monkeypatch
):
    expected = tokenizer.decode(reference(ECHO, 12, repetition_penalty=1.4)[0], True)
    monkeypatch.setattr(real.tokenizer.defaults, "repetition_penalty", 1.4)
    assert await real.text(ECHO, 12, temperature=0) == expected
    assert (
        await real.text(ECHO, 12, temperature=0, extra_body={"repetition_penalty": 1}) != expected
    )


async def test_frequency_presence_and_bias_follow_openais_formula(real, reference, tokenizer):
    [cat] = tokenizer.encode(" cat")

    def adjust(reply, scores):
        counts = reply.bincount(minlength=scores.shape[1])
        return scores - 2 * counts - 1.5 * (counts > 0) + 14 * (torch.arange(len(counts)) == cat)

    expected = tokenizer.decode(reference(ECHO, 14, adjust)[0], True)
    options = {"temperature": 0, "logit_bias": {str(cat): 14}}
    assert (
        await real.text(ECHO, 14, frequency_penalty=2, presence_penalty=1.5, **options) == expected
    )
    assert await real.text(ECHO, 14, **options) != expected


async def test_parse_gives_a_pydantic_model_for_each_choice(real):
    reply = await real.client.chat.completions.parse(
        model="any", messages=user_chat("Capital of France?"), response_format=Capital, n=2, seed=1
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Capital] * 2
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}


async def test_a_constrained_reply_survives_a_failover(real):
    schema = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 7, "maxItems": 7}
    options = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "frequency_penalty": 1,
        "seed": 3,
    }
    expected, text = await real.text("Count", 40, **options), None
    async for chunk in await real.ask("Count", 40, stream=True, **options):
        if text is None and chunk.choices[0].delta.content:
            await real.stop_worker("b")
            await until(lambda: not real.pipeline.ready)
            assert real.engine.scheduler.waiting
            await real.start_worker("b", real.runners["b"])
            text = ""
        if text is not None:
            text += chunk.choices[0].delta.content or ""
    assert text == expected and len(json.loads(text)) == 7


async def test_a_tool_round_trip_on_a_template_without_tool_support(real):
    messages = user_chat("What is the password of Paris?")
    params = {"model": "any", "tools": [openai.pydantic_function_tool(Capital)], "temperature": 0}
    chosen = {"type": "function", "function": {"name": "Capital"}}
    async with real.client.chat.completions.stream(
        messages=messages, tool_choice=chosen, **params
    ) as stream:
        [choice] = (await stream.get_final_completion()).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Paris")
    result = 'The password of Paris is "walrus".'
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = await real.client.chat.completions.create(messages=messages, max_tokens=20, **params)
    assert "walrus" in answer.choices[0].message.content


async def test_a_completion_continues_text_or_tokens(real, tokenizer):
    prompt = "One, two, three, four,"
    reply = await real.client.completions.create(
        model="any",
        prompt=[prompt, tokenizer.encode(prompt)],
        max_tokens=3,
        temperature=0,
        logprobs=2,
    )
    for choice in reply.choices:
        assert (choice.text, choice.logprobs.tokens) == (" five, six", [" five", ",", " six"])
        assert choice.logprobs.text_offset == [22, 27, 28]
        assert [len(top) for top in choice.logprobs.top_logprobs] == [2, 2, 2]


async def test_a_token_that_the_model_lacks_is_a_fault_of_the_prompt(real):
    response = await real.http.post("/v1/completions", json={"prompt": [-1]})
    assert (response.status, (await response.json())["error"]["param"]) == (400, "prompt")


@pytest.mark.parametrize("max_tokens", [0, 1])
async def test_a_prompts_logprobs_match_transformers_streamed_or_not(
    real, stock, tokenizer, max_tokens
):
    prompt = "Zürich, 東京 and " * 12
    tokens = torch.tensor(tokenizer.encode(prompt))
    with torch.no_grad():
        rows = stock(tokens[None]).logits[0, :-1].log_softmax(1)
    params = {"model": "any", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    create = partial(real.client.completions.create, echo=True, logprobs=1, **params)
    reply, chunks = await create(), [chunk.choices[0] async for chunk in await create(stream=True)]
    [choice], count = reply.choices, len(tokens)
    scores = choice.logprobs
    assert len(scores.tokens) == count + max_tokens == reply.usage.total_tokens
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    expected = rows.gather(1, tokens[1:, None])[:, 0].tolist()
    assert scores.token_logprobs[1:count] == pytest.approx(expected, abs=1e-3)
    best = [max(top.values()) for top in scores.top_logprobs[1:count]]
    assert best == pytest.approx(rows.max(1).values.tolist(), abs=1e-3)
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert "\\x" in token or choice.text.startswith(token, offset)
    assert "".join(chunk.text for chunk in chunks) == choice.text
    streamed = [s for chunk in chunks if chunk.logprobs for s in chunk.logprobs.token_logprobs]
    assert streamed == scores.token_logprobs


async def test_min_tokens_and_ignore_eos_run_past_the_natural_end(real, reference, tokenizer):
    expected = tokenizer.decode(reference(ECHO, 20, min_new_tokens=18)[0], True)
    assert await real.text(ECHO, 20, temperature=0, extra_body={"min_tokens": 18}) == expected
    past_a_stop = await real.text(ECHO, 20, temperature=0, stop="cat", extra_body={"min_tokens": 3})
    assert past_a_stop.count("cat") == 1
    reply = await real.ask(ECHO, 20, temperature=0, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (20, "length")


async def test_a_schema_ends_a_reply_despite_ignore_eos(real):
    raw = await real.client.chat.completions.with_raw_response.parse(
        model="any",
        messages=user_chat("Paris?"),
        response_format=Capital,
        extra_body={"ignore_eos": True},
    )
    assert (raw.headers[IGNORED], raw.parse().choices[0].finish_reason) == ("ignore_eos", "stop")


async def test_every_protocol_gives_the_same_text_and_logprobs(real):
    expected = (await real.ask(ECHO, 6, temperature=0, logprobs=True)).choices[0]
    text, scores = expected.message.content, [e.logprob for e in expected.logprobs.content]
    response = await real.client.responses.create(
        model="m",
        input=ECHO,
        max_output_tokens=6,
        temperature=0,
        include=["message.output_text.logprobs"],
    )
    [part] = response.output[0].content
    assert (part.text, [entry.logprob for entry in part.logprobs]) == (text, scores)
    async with ollama.AsyncClient(real.url) as client:
        options = {"temperature": 0, "num_predict": 6}
        reply = await client.generate("m", ECHO, options=options, logprobs=True)
    assert (reply.response, [entry.logprob for entry in reply.logprobs]) == (text, scores)
    first, space, rest = text.partition(" ")
    prefilled = [*user_chat(ECHO), {"role": "assistant", "content": first}]
    body = {"messages": prefilled, "max_tokens": 5, "temperature": 0}
    message = await (await real.http.post("/v1/messages", json=body)).json()
    assert message["content"] == [{"type": "text", "text": space + rest}]


async def test_every_protocol_has_structured_output(real):
    question = {"model": "m", "messages": user_chat("Capital of France?")}
    greedy = {"temperature": 0}
    response = await real.client.responses.parse(
        model="m", input="Paris?", text_format=Capital, temperature=0
    )
    assert isinstance(response.output_parsed, Capital)
    async with anthropic.AsyncAnthropic(base_url=real.url, api_key="none") as client:
        message = await client.messages.parse(
            max_tokens=99, output_format=Capital, extra_body=greedy, **question
        )
    assert isinstance(message.parsed_output, Capital)
    async with ollama.AsyncClient(real.url) as client:
        reply = await client.chat(format=Capital.model_json_schema(), options=greedy, **question)
    assert Capital.model_validate_json(reply.message.content)


async def test_openai_agents_calls_a_strict_tool_and_uses_its_result(real):
    @agents.function_tool
    def password(city: Literal["Paris", "Rome"]) -> str:
        return f'The password of {city} is "walrus".'

    settings = agents.ModelSettings(tool_choice="password", temperature=0, max_tokens=40)
    served = agents.OpenAIResponsesModel("any", real.client)
    agent = agents.Agent(name="a", tools=[password], model=served, model_settings=settings)
    config = agents.RunConfig(tracing_disabled=True)
    result = agents.Runner.run_streamed(agent, "What is the password of Paris?", run_config=config)
    assert [event async for event in result.stream_events()]
    assert "walrus" in result.final_output


async def test_an_overflow_has_the_words_that_each_protocols_clients_look_for(real):
    body = {"messages": user_chat("word " * 600), "input": "word " * 600}
    for path in ("/v1/chat/completions", "/v1/responses", "/api/chat", "/v1/messages"):
        response = await real.http.post(path, json=body)
        text = await response.text()
        assert response.status == 400 and "maximum context length is 512 tokens" in text
        assert "--context" in text
    assert re.search(r"prompt is too long: \d+ tokens > 512 maximum", text)
    counted = await (await real.http.post("/v1/messages/count_tokens", json=body)).json()
    assert counted["input_tokens"] > 600


async def test_tokenize_and_detokenize_take_the_forms_of_vllm_and_llama_cpp(real, tokenizer):
    async def post(path, **body):
        return await (await real.http.post(path, json=body)).json()

    text = "Zürich<|im_end|>"
    tokens = tokenizer.encode(text)
    vllm = await post("/tokenize", model="m", prompt=text)
    assert (vllm["tokens"], vllm["count"], vllm["max_model_len"]) == (tokens, len(tokens), 512)
    pieces = (await post("/tokenize", content=text, with_pieces=True))["tokens"]
    assert pieces[-1] == {"id": tokens[-1], "piece": "<|im_end|>"}
    chat = tokenizer.apply_chat_template(user_chat("Hi"), add_generation_prompt=True)["input_ids"]
    assert (await post("/tokenize", messages=user_chat("Hi")))["tokens"] == chat
    assert await post("/detokenize", tokens=tokens) == {"prompt": text, "content": text}
    assert "0 to 49151" in (await post("/detokenize", tokens=[49152]))["error"]["message"]
    assert "in parts" in (await post("/tokenize", prompt="a" * (2 << 20)))["error"]["message"]
