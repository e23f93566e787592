"""Published models that are too large for CI, served in three stages and held to transformers."""

import gc
import json

import openai
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.runtime.cli.test_commands import free_address, running, wait_for
from tests.runtime.tiny import greedy

MODELS = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"
REPLY_TOKENS = 16
CHAT = [
    {"role": "system", "content": "Be brief. /no_think"},
    {"role": "user", "content": "Name the three largest cities of France."},
]
WEATHER = {
    "name": "get_weather",
    "description": "Returns the weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request):
    return snapshot_download(request.param, allow_patterns=["*.json", "*.jinja", "model*"])


@pytest.fixture(scope="module")
def reference(folder):
    """Returns transformers' greedy reply in float32, and the log-probability of each token."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    reply, logits = greedy(model, prompt, REPLY_TOKENS)
    del model
    gc.collect()
    logprobs = logits.log_softmax(1).max(1).values
    return tokenizer.decode(reply, skip_special_tokens=True), logprobs.tolist()


@pytest.fixture(scope="module")
def client(folder, reference):
    """Starts after the reference, so that the two copies are never in memory together."""
    address = free_address()
    options = "--stages=3", "--cpu", "--dtype=float32", "--context=1024", "--api", address
    with running("serve", folder, *options) as cake:
        wait_for(f"http://{address}/ready", cake)
        yield openai.OpenAI(base_url=f"http://{address}/v1", api_key="none")


def test_three_stages_give_transformers_text_and_logprobs(client, reference):
    text, logprobs = reference
    (choice,) = client.chat.completions.create(
        model="any", messages=CHAT, temperature=0, max_tokens=REPLY_TOKENS, logprobs=True
    ).choices
    assert choice.message.content == text
    found = [token.logprob for token in choice.logprobs.content]
    assert len(found) >= len(logprobs) - 1  # The API leaves out the token that ends a reply.
    assert found == pytest.approx(logprobs[: len(found)], abs=1e-3)


def test_a_required_tool_call_reaches_the_openai_client(client):
    (choice,) = client.chat.completions.create(
        model="any",
        messages=[CHAT[0], {"role": "user", "content": "What is the weather in Oslo?"}],
        tools=[{"type": "function", "function": WEATHER}],
        tool_choice="required",
        temperature=0,
        max_tokens=64,
    ).choices
    call = choice.message.tool_calls[0].function
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
