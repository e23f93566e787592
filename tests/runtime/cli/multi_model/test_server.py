"""`cake serve` with several models, or with --idle-seconds."""

import asyncio
import os
import re
import signal
import sys
import urllib.request
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import openai
import psutil
import pytest
from typer.testing import CliRunner

from cake_planner.errors import CakeError
from cake_runtime.__main__ import _commands
from cake_runtime.cli import parent
from cake_runtime.cli.master import MasterProcess
from cake_runtime.cli.multi_model import server
from cake_runtime.cli.multi_model.child import Listener, run_child
from tests.runtime.rig import until

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def models(tiny_checkpoint):
    return tiny_checkpoint("qwen3")[1], tiny_checkpoint("llama")[1]


def cake(*arguments, **variables):
    CliRunner().invoke(_commands(), arguments, env=variables, catch_exceptions=False)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a b --topology t", "--topology is for workers on other machines"),
        ("a --idle-seconds 5 --cluster-key k", r"--cluster-key \(CAKE_CLUSTER_KEY\) is for"),
        ("a b --min-workers 2", "--min-workers is for"),
        ("a b --served-name c", "--served-name is about one model"),
        ("a b --revision v2", "--revision is about one model"),
        ("a b --draft c", "--draft is about one model"),
        ("a b a", "a is given twice"),
        ("a b --ui-auth nobody", "USER:PASSWORD"),
        ("a --idle-seconds 0", "give more than 0"),
        ("a --idle-seconds nan", "give more than 0"),
        ("a --wait-seconds 5", "--wait-seconds is for models that are loaded on demand"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(line, words):
    with pytest.raises(CakeError, match=words):
        cake("serve", *line.split())


def test_a_mistake_about_a_model_names_it_at_the_start(models, tmp_path):
    first, _ = models
    for arguments, words in [
        ([first, f"{tmp_path}/misspelt"], "misspelt"),
        ([*models, "--context=99999999"], f"{first}: this model cannot take a context"),
        ([*models, "--concurrency=99999999"], f"{first}: this machine cannot load it"),
    ]:
        with pytest.raises(CakeError, match=words):
            cake("serve", "--port=0", "--cpu", *arguments)


@pytest.fixture
def started(monkeypatch):
    """Runs a command, and returns its gateway's settings and what its first child would run."""

    def run(*arguments):
        found = {}

        async def run_gateway(settings, control, *_):
            found["gateway"] = settings
            await next(iter(control.__self__._managed.values())).model.run(False, None)

        async def run_child(name, arguments, key, _):
            found.update(name=name, arguments=arguments, key=key)

        monkeypatch.setattr(server, "run_gateway", run_gateway)
        monkeypatch.setattr(server, "run_child", run_child)
        monkeypatch.setattr(MasterProcess, "serve", lambda self, _: found.update(child=self))
        cake("serve", "--port=0", "--cpu", *arguments)
        cake("serve", *found["arguments"])
        return found

    return run


def test_each_flag_reaches_the_children_or_the_gateway(started, models):
    flags = (
        "--no-prefix-cache",
        "--strict",
        "--dtype=f16",
        "-n7",
        "--system-prompt=-a b",
        "--top-p=0",
    )
    own = "--api-key=sesame", "--ui-auth=me:sesame", "--cors-origin=*", "--wait-seconds=3"
    found = started(*models, *flags, *own)
    child, gateway = found["child"], found["gateway"]
    assert (child.model, child.host.dtype, child.host.cpu) == (models[0], "float16", True)
    settings, defaults = child.settings, child.defaults
    assert (settings.prefix_cache, settings.strict, settings.fill_memory) == (False, True, False)
    assert (defaults.sample_len, defaults.system_prompt, defaults.top_p) == (7, "-a b", 0)
    assert (gateway.api_key, gateway.ui_auth) == ("sesame", "me:sesame")
    assert (gateway.cors_origins, gateway.wait_seconds) == (["*"], 3)
    assert found["key"] == gateway.backend_key not in (None, "sesame")
    assert "sesame" not in str(found["arguments"])
    assert started(*models, "--fill-memory")["child"].settings.fill_memory


def test_a_manifest_can_be_unloaded_when_idle_and_is_read_only_once(started, models):
    manifest = (
        "{apiVersion: cakecluster.io/v1alpha1, kind: CakeCluster, metadata: {name: m}, spec: {"
        f"model: {{volume: {{hostPath: {{path: {models[0]}}}}}}}, context: 64, "
        "placement: {minStages: 2, objective: throughput}}}"
    )
    pipe, writer = os.pipe()
    os.write(writer, manifest.encode())
    os.close(writer)
    found = started("-f", f"/dev/fd/{pipe}", "--idle-seconds=5", "--served-name=mine")
    os.close(pipe)
    assert found["child"].settings.context == 64
    assert found["child"].placement.objective == "throughput"
    assert (found["name"], found["key"], found["child"].placement.min_stages) == ("mine", None, 2)
    assert found["child"].settings.fill_memory is None


def test_a_manifests_draft_and_ranks_reach_the_child(started, models, tmp_path):
    spec = (
        f"model: {{volume: {{hostPath: {{path: /}}, subPath: {models[0][1:]}}}}}, "
        f"draft: {{subPath: {models[1][1:]}}}, placement: {{tensorParallel: 2}}"
    )
    (path := tmp_path / "m.yaml").write_text(
        "{apiVersion: cakecluster.io/v1alpha1, kind: CakeCluster, metadata: {name: m}, "
        f"spec: {{{spec}}}}}"
    )
    child = started("-f", str(path), "--idle-seconds=5")["child"]
    assert (child.settings.draft, child.host.tensor_parallel) == (models[1], 2)


def test_a_child_ends_if_it_deadlocks(monkeypatch):
    calls = []
    monkeypatch.setattr(parent, "exit_with_parent", lambda: None)
    monkeypatch.setattr(parent, "exit_on_deadlock", lambda: calls.append("guard"))
    monkeypatch.setattr(MasterProcess, "serve", lambda *_: calls.append("serve"))
    cake("serve", "a")
    cake("serve", "a", "--exit-with-parent")
    assert calls == ["serve", "guard", "serve"]


async def test_a_child_tells_a_lack_of_memory_from_other_failures(models, capsys):
    listener = Listener(lambda _: None, pytest.fail)
    too_large, invalid = await asyncio.gather(
        run_child("m", ["--cpu", "--concurrency=99999999", models[0]], None, listener),
        run_child("m", ["--context=0", models[0]], None, listener),
    )
    assert too_large.out_of_memory and "KV cache" in too_large.cause
    assert not invalid.out_of_memory and invalid.cause.startswith("this model cannot take")
    assert f"[m] error: {invalid.cause}" in capsys.readouterr().err


@asynccontextmanager
async def running(log, *arguments):
    with log.open("w") as file:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "cake_runtime", "serve", "--port=0", "--cpu", *arguments),
            stderr=file,
            env=os.environ | {"CAKE_API_KEY": "sesame"},
            start_new_session=True,
        )
    try:
        await until(lambda: "Ready at" in log.read_text() or process.returncode)
        url = re.search(r"Ready at (\S+): ", log.read_text())[1]
        async with openai.AsyncOpenAI(base_url=url, api_key="sesame", max_retries=0) as client:
            yield process, client
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        print(log.read_text())


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


async def text_of(stream):
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])


async def test_two_models_serve_through_a_crash_and_a_drain(models, tmp_path):
    first, second = models
    async with running(log := tmp_path / "log", *models, "--no-speculation") as (process, client):
        front = psutil.Process(process.pid)

        def stream(model, tokens=600):
            return client.chat.completions.create(
                model=model, messages=HI, max_tokens=tokens, stream=True, **ENDLESS
            )

        assert [model.id async for model in client.models.list()] == [first, second]
        with pytest.raises(openai.NotFoundError):
            await stream("third")
        expected = await text_of(await stream(second))
        assert not expected.startswith(await text_of(await stream(first, 20)))

        assert not any("--standby" in child.cmdline() for child in front.children())
        (child,) = [child for child in front.children() if second in child.cmdline()]
        (port,) = {c.laddr.port for c in child.net_connections() if c.status == "LISTEN"} - {
            c.laddr.port for worker in child.children() for c in worker.net_connections()
        }
        with pytest.raises(OSError, match="401") as refused:
            urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/models")
        refused.value.close()
        assert "sesame" not in child.environ().values()

        reply = await stream(second)
        begun = "".join([(await anext(reply)).choices[0].delta.content or "" for _ in range(3)])
        child.kill()
        assert begun + await text_of(reply) == expected
        await until(lambda: log.read_text().count(f"[{second}] Ready: ") == 2)

        assert "libtorch" not in Path(f"/proc/{front.pid}/maps").read_text()
        children, reply = front.children(recursive=True), await stream(second)
        os.killpg(front.pid, signal.SIGINT)  # As a terminal sends it.
        assert await text_of(reply) == expected
        assert await process.wait() == 0
        await until(lambda: not any(map(alive, children)))
    assert "Traceback" not in log.read_text() and log.read_text().count("Ready at") == 1


async def test_a_child_does_not_outlive_a_parent_that_is_killed(models, tmp_path):
    async with running(tmp_path / "log", models[0], "--idle-seconds=600") as (process, _):
        front = psutil.Process(process.pid)
        await until(lambda: any(child.children() for child in front.children()))
        children = front.children(recursive=True)
    await until(lambda: not any(map(alive, children)))
