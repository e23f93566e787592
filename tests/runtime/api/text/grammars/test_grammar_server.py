"""Costly schemas against a real server, a real tokenizer and the real grammar processes."""

import asyncio
import json

import openai
import psutil
import pytest

from cake_runtime.api.text.grammars import grammar_client
from tests.runtime.api.costly import COSTLY_PATTERN, formatted, ref_chain
from tests.runtime.api.scripted_model import serve_scripted_model
from tests.runtime.rig import until

# The template lists only the tools' names, so that their schemas stay out of the small context.
TEMPLATE = (
    "{% for tool in tools or [] %}<tool_call> arguments {{ tool.function.name }}{% endfor %}"
    "{{ messages[0].content }}"
)
WORDS = {"type": "string"}
CHAIN = ref_chain(1000)


def servers():
    children = psutil.Process().children()
    running = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return {child for child in running if "grammar_server" in " ".join(child.cmdline())}


@pytest.fixture
def serve(rig, smollm, tmp_path):
    """Returns the model's runner and the grammar server's process."""

    async def start():
        earlier = servers()
        runner = await serve_scripted_model(rig, smollm, tmp_path, TEMPLATE, [])
        await expect_words(rig, runner)
        (server,) = servers() - earlier
        await until(lambda: not server.children())
        return runner, server

    return start


async def expect_words(rig, runner):
    runner.set_script('"some words"')
    assert await rig.text("Hi", 20, **formatted(WORDS)) == '"some words"'


async def open_stream(rig, runner, server, schema=WORDS):
    """Returns a stream that has begun, and its grammar's process."""
    earlier = set(server.children())
    runner.set_script(json.dumps("a" * 20_000))
    stream = await rig.ask("Hi", 4000, stream=True, **formatted(schema))
    while not (await anext(stream)).choices[0].delta.content:
        pass
    (process,) = set(server.children()) - earlier
    return stream, process


async def test_a_schema_that_crashes_llguidance_gets_400(rig, serve):
    runner, _ = await serve()
    tool = {"type": "function", "function": {"name": "f", "parameters": CHAIN}}
    strict = tool | {"function": tool["function"] | {"strict": True}}
    for options in formatted(CHAIN), {"tools": [strict]}:
        with pytest.raises(openai.BadRequestError, match="nested too deeply") as refusal:
            await rig.ask("Hi", 1, **options)
        assert refusal.value.param in options
    # With `minItems`, llguidance gets the whole chain, and its crash takes the process with it.
    tool["function"]["parameters"] = CHAIN | {
        "properties": {"first": {"$ref": "#/$defs/0", "minItems": 0}}
    }
    runner.set_script('<tool_call>{"name": "f", "arguments": {}}</tool_call>')
    reply = await rig.ask("Hi", 40, tools=[tool], tool_choice="required")
    assert reply.choices[0].finish_reason == "tool_calls"
    await expect_words(rig, runner)


async def test_a_stalled_grammar_holds_up_no_other_and_goes_on_afterwards(rig, serve):
    runner, server = await serve()
    runner.delay = 0.005
    stream, process = await open_stream(rig, runner, server)
    process.suspend()
    (request,) = rig.engine.scheduler.running
    await until(lambda: request.awaits_mask)
    length = len(request.tokens)
    assert (await rig.ask("Hi", 10, **formatted(WORDS))).usage.completion_tokens == 10
    assert len(request.tokens) <= length + 1
    process.resume()
    await until(lambda: len(request.tokens) > length + 5)
    await stream.close()
    await until(lambda: not server.children())


async def test_a_grammar_process_that_dies_fails_its_reply_alone(rig, serve):
    runner, server = await serve()
    stream, process = await open_stream(rig, runner, server)
    process.kill()
    with pytest.raises(openai.APIError, match="a schema cannot be enforced"):
        _ = [chunk async for chunk in stream]
    await until(rig.all_blocks_free)
    await expect_words(rig, runner)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("MAX_GRAMMAR_MEMORY_BYTES", "needs over 24 MiB"),
        ("MAX_HELD_GRAMMAR_MEMORY_BYTES", "need over 24 MiB.*this one needs the most"),
    ],
)
async def test_the_real_memory_of_a_small_costly_pattern_counts(
    rig, serve, monkeypatch, limit, cause
):
    monkeypatch.setattr(grammar_client, limit, 24 << 20)
    runner, server = await serve()
    ordinary, process = await open_stream(rig, runner, server)
    process.suspend()
    with pytest.raises(openai.APIError, match=cause):
        await rig.text("Hi", 2000, **formatted(COSTLY_PATTERN))
    assert server.children() == [process]
    await ordinary.close()


async def test_a_grammar_that_keeps_a_core_busy_loses_priority(rig, serve):
    runner, server = await serve()
    stream, process = await open_stream(rig, runner, server, COSTLY_PATTERN)
    await until(lambda: process.nice() >= 10)
    await stream.close()


async def test_compiling_has_a_deadline(rig, serve, monkeypatch):
    runner, server = await serve()
    with monkeypatch.context() as hurried:
        hurried.setattr(grammar_client, "GRAMMAR_SECONDS", 0.1)
        server.suspend()
        with pytest.raises(openai.BadRequestError, match=r"took over 0\.1 s"):
            await rig.ask("Hi", 1, **formatted(WORDS))
        server.resume()
    await expect_words(rig, runner)
    await until(lambda: not server.children())


async def test_a_grammar_server_that_was_killed_is_started_again(rig, serve):
    runner, server = await serve()
    server.kill()
    await until(lambda: server.status() == psutil.STATUS_ZOMBIE)
    await expect_words(rig, runner)


async def test_requests_with_grammars_share_their_batches(rig, serve, monkeypatch):
    monkeypatch.setattr("cake_runtime.master.engine.MASK_WAIT_SECONDS", 60)
    monkeypatch.setattr("cake_runtime.master.speculation.SpeculationPolicy.spare_rows", 0)
    runner, _ = await serve()
    sizes, execute = [], runner.execute

    def counting(layers, batch, hidden):
        sizes.append(len(batch.chunks))
        return execute(layers, batch, hidden)

    runner.execute = counting
    runner.set_script(json.dumps("word " * 50))
    async with asyncio.timeout(30):
        await rig.ask("Hi", 20, n=4, **formatted(WORDS))
    assert sizes == [1, *[4] * 19, 3]


async def test_a_bug_in_a_grammar_process_is_logged_without_the_schema(
    rig, serve, tmp_path, monkeypatch, capfd
):
    (tmp_path / "bug").mkdir()
    (tmp_path / "bug" / "sitecustomize.py").write_text(
        "from cake_runtime.api.text.grammars import grammar\n"
        "real = grammar.to_lark\n"
        "grammar.to_lark = lambda given, *rest: (\n"
        "    {}[given.schema['title']] if 'title' in given.schema else real(given, *rest)\n"
        ")\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "bug"), prepend=":")
    await serve()
    with pytest.raises(openai.InternalServerError, match="see the server's log"):
        await rig.ask("Hi", 1, **formatted({"title": "confidential"}))
    log = capfd.readouterr().err
    assert "KeyError" in log and "confidential" not in log
