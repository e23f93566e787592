import math

import pytest

from cake_planner.errors import CakeError
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.text.tokenizer import GenerationConfig
from cake_runtime.batch import SamplingParams
from tests.runtime.api.recording import record_chunks
from tests.runtime.api.scripted_fake import serve_script
from tests.runtime.fakes import FakeTokenizer, expected_text


async def test_a_request_overrides_a_flag_which_overrides_the_generation_config(rig):
    tokenizer = FakeTokenizer()
    tokenizer.defaults = GenerationConfig(do_sample=False, top_p=0.8, top_k=5, repetition_penalty=3)
    flags = RequestDefaults(temperature=0.5, top_k=0, repeat_penalty=1.5, repeat_last_n=2, seed=7)
    await rig.serve({"a": "0-11"}, tokenizer=tokenizer, defaults=flags)
    chunks = record_chunks(rig.runners["a"])
    await rig.ask("abc", 1)
    await rig.ask("abc", 1, seed=0, extra_body={"top_k": 9, "repetition_penalty": 2})
    await rig.ask("abc", 1, temperature=0, extra_body={"repetition_penalty": 1})
    defaulted, explicit, plain = chunks
    assert defaulted.sampling == SamplingParams(0.5, 0.8, 0, seed=7)
    assert explicit.sampling == SamplingParams(0.5, 0.8, 9, seed=0)
    for chunk, penalty in (defaulted, 1.5), (explicit, 2):
        assert chunk.steering.repetition_penalty == penalty
        assert list(chunk.steering.penalised([ord("d")])) == list(b"cd")
    assert plain.sampling is plain.steering is None


async def test_an_empty_window_turns_the_penalty_off(rig):
    await rig.serve({"a": "0-11"}, defaults=RequestDefaults(repeat_penalty=1.5, repeat_last_n=0))
    chunks = record_chunks(rig.runners["a"])
    await rig.ask("abc", 1)
    assert chunks[0].steering is None


async def test_the_sample_length_is_a_default_and_not_a_cap(rig):
    await rig.serve({"a": "0-11"}, defaults=RequestDefaults(sample_len=3))
    assert await rig.text("Hi", None) == expected_text("Hi", 3)
    assert await rig.text("Hi", 5) == expected_text("Hi", 5)
    assert await rig.text("Hi", None, max_completion_tokens=5) == expected_text("Hi", 5)
    completion = await (await rig.http.post("/v1/completions", json={"prompt": "Hi"})).json()
    assert completion["choices"][0]["text"] == expected_text("Hi", 3)


async def test_the_system_prompt_goes_into_chats_that_have_none(rig, monkeypatch):
    sent = await serve_script(
        rig, monkeypatch, "Yes", defaults=RequestDefaults(system_prompt="Ours")
    )
    for role in ("user", "system", "developer"):
        messages = [{"role": role, "content": "Theirs"}]
        await rig.client.chat.completions.create(model="any", messages=messages)
    assert sent == [[("system", "Ours"), ("user", "Theirs")], *[[("system", "Theirs")]] * 2]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", math.nan),
        ("temperature", 2.1),
        ("top_p", 1.5),
        ("top_k", -1),
        ("repeat_penalty", 0),
        ("repeat_last_n", -1),
        ("seed", 2**64),
        ("sample_len", 0),
        ("system_prompt", "\udcff"),
    ],
)
def test_a_bad_value_names_its_flag(name, value):
    with pytest.raises(CakeError, match=f"--{name.replace('_', '-')} is"):
        RequestDefaults(**{name: value})
