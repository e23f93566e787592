import asyncio
import os
import pty
import signal
import sys
from contextlib import nullcontext
from subprocess import PIPE

import psutil
import pytest
import typer
from typer.testing import CliRunner

from cake_planner.errors import CakeError
from cake_planner.schema.routing_table import BackendEntry, ModelEntry, RoutingTable
from cake_runtime.batch import SamplingParams
from cake_runtime.cli.chat import Conversation, chat, printable
from cake_runtime.cli.client import ChatClient
from tests.runtime.api.recording import record_chunks
from tests.runtime.api.scripted_fake import serve_script
from tests.runtime.gateway.fleet import Fleet
from tests.runtime.rig import until


def start(*arguments, stdin=PIPE, **variables):
    command = [sys.executable, "-m", "cake_runtime", "chat", *arguments]
    return asyncio.create_subprocess_exec(
        *command,
        stdin=stdin,
        stdout=PIPE,
        stderr=PIPE,
        env=os.environ | variables,
        # A shell's background job ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


async def piped(data, *arguments, **variables):
    process = await start(*arguments, **variables)
    output, errors = await process.communicate(data)
    return process.returncode, output.decode(), errors.decode()


@pytest.fixture
def terminal():
    keyboard, device = pty.openpty()
    yield lambda keys: os.write(keyboard, keys), device
    os.close(keyboard)
    os.close(device)


async def test_piped_input_gets_one_reply_without_escapes(rig, monkeypatch):
    script = "<think>\x1b[2J</think>a\x1b]0;title\x07\tb\r\n"
    sent = await serve_script(rig, monkeypatch, script, api_key="sésame")
    options = ["--server", f"{rig.url}/v1/", "--system", "Be brief."]
    result = await piped(b"\xef\xbb\xbfone\r\ntwo\r\n", *options, CAKE_API_KEY="sésame")
    assert result == (0, "a\\x1b]0;title\\x07\tb\n\n", "\\x1b[2J\n\n")
    assert sent == [[("system", "Be brief."), ("user", "one\ntwo")]]


async def test_only_a_truncated_reply_gets_the_token_limit_note(rig, monkeypatch, capsys):
    await serve_script(rig, monkeypatch, "Hello")
    for limit, shown in (3, ("Hel\n", "(cut off at the token limit)\n")), (9, ("Hello\n", "")):
        conversation = Conversation(ChatClient(rig.url, None), None, {"max_tokens": limit})
        await asyncio.to_thread(conversation.ask, "Hi")
        assert capsys.readouterr() == shown


async def invoke(*arguments):
    app = typer.Typer()
    app.command()(chat)
    return await asyncio.to_thread(CliRunner().invoke, app, arguments, "Hi")


async def test_cake_compatible_flags_reach_the_model(rig, monkeypatch):
    sent = await serve_script(rig, monkeypatch, "Hello")
    chunks, started = record_chunks(rig.runners["a"]), []

    def private_server(arguments):
        started.extend(arguments)
        return nullcontext(ChatClient(rig.url, None))

    monkeypatch.setattr("cake_runtime.cli.chat.private_server", private_server)
    result = await invoke(
        *("M", "--system-prompt=S", "-n3", "--temperature=0.5", "--top-p=0.9", "--top-k=7"),
        *("--repeat-penalty=1.5", "--seed=4", "--repeat-last-n=0", "--cpu", "--dtype=f16"),
    )
    assert result.stdout == "Hel\n" and sent == [[("system", "S"), ("user", "Hi")]]
    assert chunks[0].sampling == SamplingParams(0.5, 0.9, 7, seed=4)
    assert chunks[0].steering.repetition_penalty == 1.5
    assert started == ["--cpu", "--repeat-last-n=0", "--dtype=f16", "M"]
    for flag in ("--cpu", "--device=1", "--dtype=f16", "--repeat-last-n=8", "--top-p=2"):
        refusal = (await invoke("--server", rig.url, flag)).exception
        assert isinstance(refusal, CakeError) and flag.partition("=")[0] in str(refusal)


async def test_a_gateways_model_is_named_and_waited_for(rig, monkeypatch, tmp_path):
    monkeypatch.setattr("cake_runtime.cli.client.SILENCE_SECONDS", 1.0)
    await serve_script(rig, monkeypatch, "Hello")
    other = ModelEntry("other", ("alias",), asleep=True)
    async with Fleet(tmp_path) as fleet:
        gateway = await fleet.gateway(table=RoutingTable((other,)))
        check, route = ChatClient(gateway.url, None).check, gateway.gateway.registry.update
        await asyncio.to_thread(check)
        route(RoutingTable((other, ModelEntry("org/m", asleep=True))))
        await asyncio.to_thread(check, "org/m")
        advice = "with --model: other, org/m, alias"
        for name in None, "org/misspelt?":
            with pytest.raises(CakeError, match=advice):
                await asyncio.to_thread(check, name)
        assert advice in str((await invoke("--server", gateway.url)).exception)
        assert gateway.model("org/m").idle_seconds is None

        asking = asyncio.create_task(invoke("--server", gateway.url, "--model", "org/m"))
        await until(lambda: gateway.model("org/m").waiting)
        await asyncio.sleep(1.2)  # Longer than a server may be silent within a reply.
        route(RoutingTable((other, ModelEntry("org/m", backends=(BackendEntry(rig.url),)))))
        assert (await asking).stdout == "Hello\n"


def test_printable_escapes_every_control_character():
    shown = printable("".join(map(chr, range(0xA0))) + "é")
    assert shown.replace("\n", "").replace("\t", "").isprintable() and shown.endswith("\\x9fé")


async def test_ctrl_c_stops_a_reply_and_the_conversation_goes_on(rig, monkeypatch, terminal):
    script = "".join(f"{number} " for number in range(900))
    sent = await serve_script(rig, monkeypatch, script, delay=0.05)
    press, device = terminal
    process = await start("--server", rig.url, stdin=device)
    for keys in (b"one\n", b"two\n", b"/new\nthree\n"):
        press(keys)
        await process.stdout.readuntil(b"0 1 2")
        process.send_signal(signal.SIGINT)
        await process.stderr.readuntil(b"stopped")
        await until(rig.all_blocks_free, 10)
    press(b"\x04")
    assert await process.wait() == 0
    (_, one), (_, cut), (_, two) = sent[1]
    assert (one, two) == ("one", "two") and cut.startswith("0 1 2") and script.startswith(cut)
    assert sent[2] == [("user", "three")]


async def test_errors_name_their_cause(rig):
    await rig.serve({"a": "0-11"}, api_key="sesame")

    def ask(url, key, **request):
        messages = [{"role": "user", "content": "Hi"}]
        return list(ChatClient(url, key).complete({"messages": messages, **request}))

    for url, key, request, words in [
        (rig.url, None, {}, "CAKE_API_KEY"),
        (rig.url, "sesame", {"max_tokens": 0}, "max_tokens"),
        ("ftp://127.0.0.1", None, {}, "not a URL"),
        ("127.0.0.1:port", None, {}, "not a URL"),
    ]:
        with pytest.raises(CakeError, match=words):
            await asyncio.to_thread(ask, url, key, **request)
    await rig.stop_master()
    code, output, errors = await piped(b"Hi", "--server", rig.url)
    assert (code, output) == (1, "") and errors.startswith(f"error: no answer from {rig.url}")


async def test_a_local_model_answers_and_its_server_exits_when_the_chat_is_killed(smollm, terminal):
    press, device = terminal
    process = await start(smollm, "--temperature=0", "--", "--context=128", stdin=device)
    try:
        press(b"What is the capital of France?\n")
        await process.stdout.readuntil(b"Paris")
        children = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
    await process.communicate()

    def alive(child):
        return child.is_running() and child.status() != psutil.STATUS_ZOMBIE

    assert len(children) >= 2  # The server, its stage, and perhaps its grammar server already.
    await until(lambda: not any(map(alive, children)))
