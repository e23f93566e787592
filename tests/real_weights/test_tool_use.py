"""Published models reason, call a tool in their own format with no grammar, and use its result."""

import json

import openai
import pytest
from huggingface_hub import snapshot_download

from tests.real_weights.test_larger_models import WEATHER
from tests.runtime.cli.test_commands import free_address, running, wait_for

# Each model's template variable for reasoning, and the token that opens its calls.
MODELS = {
    "HuggingFaceTB/SmolLM3-3B": ("enable_thinking", "<tool_call>"),
    "ibm-granite/granite-3.3-2b-instruct": ("thinking", "<|tool_call|>"),
}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def ask(model):
    folder = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model*"])
    address = free_address()
    with running(
        "serve", folder, "--cpu", "--dtype=bfloat16", "--context=2048", "--api", address
    ) as cake:
        wait_for(f"http://{address}/ready", cake)
        client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0)

        def ask(messages, think, **options):
            with client.chat.completions.stream(
                model="any",
                messages=messages,
                temperature=0,
                max_tokens=400,
                extra_body={"chat_template_kwargs": {MODELS[model][0]: think}},
                **options,
            ) as stream:
                return stream.until_done().current_completion_snapshot.choices[0]

        yield ask


def test_reasoning_is_kept_apart_from_the_answer(ask):
    reply = ask([{"role": "user", "content": "What is 2+3? Think very briefly."}], True)
    assert reply.finish_reason == "stop" and "5" in reply.message.content
    assert reply.message.reasoning_content
    for tag in "think>", "response>":
        assert tag not in reply.message.reasoning_content + reply.message.content


def test_a_call_in_the_models_own_format_and_its_result(ask, model):
    reply = ask([QUESTION], True, tools=TOOLS, logprobs=True)
    assert MODELS[model][1] in [entry.token for entry in reply.logprobs.content]
    [call] = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content or "") == ("tool_calls", "")
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Oslo"}

    function = {"name": call.function.name, "arguments": call.function.arguments}
    history = [
        QUESTION,
        {
            "role": "assistant",
            "tool_calls": [{"id": call.id, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "fog"}'},
    ]
    answer = ask(history, False, tools=TOOLS)
    assert answer.finish_reason == "stop" and "17" in answer.message.content


def test_a_strict_tool_does_not_change_the_call(ask):
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    [call] = ask([QUESTION], False, tools=strict).message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
