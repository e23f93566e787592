"""Images from real clients, through real workers, against transformers."""

import asyncio
import copy
import json
import shutil
import threading
from pathlib import Path

import anthropic
import ollama
import openai
import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText

from cake_planner.schema.routing_table import BackendEntry, ModelEntry, RoutingTable
from cake_runtime.api.generation.ignored import IGNORED_HEADER
from cake_runtime.api.images import processor, reader
from cake_runtime.model.stage import Stage
from cake_runtime.worker.executor import StageExecutor
from tests.runtime.api.bodies_by_route import BODIES, PNG, places
from tests.runtime.api.images.pictures import (
    base64_of,
    file_of,
    noise,
    question,
    reference_inputs,
    reference_text,
    serve,
    text_of,
    url_of,
)
from tests.runtime.cli.test_commands import free_address, running, wait_for
from tests.runtime.gateway.fleet import Fleet
from tests.runtime.rig import OwnDevice, until

PICTURE, OTHER = noise(50, 30), noise(50, 30, seed=1)
AGENT = [
    question("Go"),
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look"}}]},
    question(PICTURE, role="tool") | {"tool_call_id": "a"},
]


@pytest.fixture
def qwen(vision_checkpoint):
    return vision_checkpoint("qwen3_vl")


@pytest.mark.parametrize("family", ["gemma3", "gemma4_unified", "mistral3", "qwen3_5"])
async def test_each_family_in_chunks_beside_text_and_from_the_prefix_cache(
    rig, vision_checkpoint, family
):
    model, folder = vision_checkpoint(family)
    lead, tail = "Some words first. " * 3, "What is the difference between them?"
    chats = [(lead, each, "and", noise(20, 60), tail) for each in (PICTURE, OTHER)] + [(lead,)]
    wanted = [reference_text(model, folder, parts, 8) for parts in chats]
    await serve(rig, folder)
    for _ in range(2):
        texts = await asyncio.gather(*(text_of(rig.client, [question(*parts)]) for parts in chats))
        assert texts == wanted
    assert rig.all_blocks_free()


def drawn(word, colour):
    image = Image.new("RGB", (256, 128), "white")
    ImageDraw.Draw(image).text((20, 20), word, colour, font_size=72)
    return image


async def test_smolvlm_in_two_stages_says_what_transformers_does(rig, tmp_path):
    patterns = ["*.json", "model.safetensors"]
    published = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=patterns)
    (folder := tmp_path / "model").mkdir()
    for file in Path(published).iterdir():
        (folder / file.name).symlink_to(file)
    # A tile takes a core several seconds, and the published size makes 5 to 17 of any picture.
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(settings | {"size": {"longest_edge": 512}}))
    ask = "What does the text say?"
    chats = [(drawn("CAKE", "red"), ask), (drawn("MILK", "blue"), ask), ("Say hello.",)]
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    wanted = [reference_text(model, folder, parts, 6) for parts in chats]
    assert "cake" in wanted[0].lower() and "milk" in wanted[1].lower()
    await serve(rig, folder, {"a": "0-14", "b": "15-29"})
    stage, chunks = rig.runners["a"]._stage, []
    forward = stage.forward
    stage.forward = lambda layers, new, *rest: chunks.extend(new) or forward(layers, new, *rest)
    texts = await asyncio.gather(*(text_of(rig.client, [question(*p)], 6) for p in chats))
    assert [text.strip() for text in texts] == [text.strip() for text in wanted]
    assert any(image.start < chunk.start for chunk in chunks for image in chunk.images)


async def test_every_protocol_gives_the_same_text_and_count(rig, qwen):
    await serve(rig, qwen[1])
    wanted = reference_text(*qwen, (PICTURE, "What?"), 8)
    assert wanted != reference_text(*qwen, (OTHER, "What?"), 8)
    count = reference_inputs(qwen[1], PICTURE, "What?")["input_ids"].shape[1]

    messages = [question(PICTURE, "What?")]
    assert await text_of(rig.client, messages) == wanted
    tokenized = await rig.http.post("/tokenize", json={"messages": messages})
    assert (await tokenized.json())["count"] == count

    image = {"type": "input_image", "image_url": url_of(PICTURE), "detail": "auto"}
    items = [{"role": "user", "content": [image, {"type": "input_text", "text": "What?"}]}]
    responses = rig.client.responses
    response = await responses.create(model="m", input=items, max_output_tokens=8, temperature=0)
    assert response.output_text == wanted
    assert (await responses.input_tokens.count(model="m", input=items)).input_tokens == count
    later = await responses.create(
        input="So?", previous_response_id=response.id, max_output_tokens=1
    )
    assert later.usage.input_tokens_details.cached_tokens >= count // 16 * 16

    source = {"type": "base64", "media_type": "image/png", "data": base64_of(PICTURE)}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    given = {"model": "m", "messages": [{"role": "user", "content": blocks}]}
    async with anthropic.AsyncAnthropic(base_url=rig.url, api_key="none") as client:
        message = await client.messages.create(**given, max_tokens=8, extra_body={"temperature": 0})
        assert message.content[0].text == wanted
        assert (await client.messages.count_tokens(**given)).input_tokens == count

    options, images = {"temperature": 0, "num_predict": 8}, [file_of(PICTURE)]
    async with ollama.AsyncClient(rig.url) as client:
        turn = {"role": "user", "content": "What?", "images": images}
        assert (await client.chat("m", [turn], options=options)).message.content == wanted
        generated = await client.generate("m", "What?", images=images, options=options)
        assert generated.response == wanted


@pytest.mark.parametrize("path", [path for path, body in BODIES.items() if PNG in str(body)])
async def test_an_image_in_a_result_is_seen_and_an_odd_one_is_refused(rig, qwen, path):
    await serve(rig, qwen[1])
    kept = "messages", "input", "max_tokens", "max_output_tokens", "options"
    body = {name: value for name, value in BODIES[path].items() if name in kept}
    seen, add = [], rig.engine.scheduler.add
    rig.engine.scheduler.add = lambda request: seen.append(len(request.images)) or add(request)
    async with rig.http.post(path, json=body) as response:
        assert (response.status, seen) == (200, [1]), await response.text()
    holders = [i for i, (parent, key) in enumerate(places(body)) if PNG in str(parent[key])]
    for value in None, 1, "", "data:", "data:;base64,AAAA", "\ud800", [], {}:
        parent, key = places(damaged := copy.deepcopy(body))[holders[-1]]
        parent[key] = value
        assert (await rig.http.post(path, json=damaged)).status == 400


async def test_an_image_is_processed_once_and_only_the_text_before_another_is_shared(
    rig, qwen, monkeypatch
):
    decoded, decode = [], processor.decode
    monkeypatch.setattr(processor, "decode", lambda data: decoded.append(1) or decode(data))
    await serve(rig, qwen[1])
    cached = []
    for picture in PICTURE, OTHER, PICTURE:
        reply = await rig.ask(question("x" * 30, picture, "y" * 30)["content"], 1)
        cached.append(reply.usage.prompt_tokens_details.cached_tokens)
    assert cached == [0, 32, (reply.usage.prompt_tokens - 1) // 16 * 16]
    assert len(decoded) == 2
    # Image tokens in a client's list are plain tokens, and share nothing with an image.
    messages = [question("x" * 30, PICTURE, "y" * 30)]
    listed = await (await rig.http.post("/tokenize", json={"messages": messages})).json()
    bare = await rig.http.post(
        "/v1/completions", json={"prompt": listed["tokens"], "max_tokens": 1}
    )
    assert (await bare.json())["usage"]["prompt_tokens_details"]["cached_tokens"] == 32


async def test_requests_past_a_limit_are_refused_and_hold_nothing(rig, qwen, monkeypatch):
    await serve(rig, qwen[1])

    async def refusal(*messages):
        with pytest.raises(openai.APIStatusError) as raised:
            await text_of(rig.client, list(messages))
        return f"{raised.value.status_code} {raised.value.body['message']}"

    photo = file_of(PICTURE, "JPEG") + bytes(12 << 20)
    assert await text_of(rig.client, [question(photo)])
    assert "413 image 2 is over the limit of 20 MiB" in await refusal(question(OTHER, photo * 2))
    assert "8 MiB without its images" in await refusal(question(PICTURE, "x" * (8 << 20)))
    assert "400 the request has over 100 images" in await refusal(question(*[b"x"] * 101))
    assert "maximum context length" in await refusal(question(*[PICTURE] * 100))
    assert "300 x 1 pixels, which the model's processor" in await refusal(question(noise(300, 1)))
    assert "only a user's message" in await refusal(question(PICTURE, role="system"))
    monkeypatch.setattr(reader, "MAX_HELD_BYTES", 60_000)
    assert "413 the images take over" in await refusal(question(PICTURE, OTHER, noise(50, 30, 2)))
    assert "429 too many images" in await refusal(question(*[PICTURE] * 20))
    for _ in range(12):
        await text_of(rig.client, [question(PICTURE)], 1)


async def assert_an_agent_goes_on(rig):
    response = await rig.http.post(
        "/v1/chat/completions", json={"messages": AGENT, "max_tokens": 1}
    )
    assert (response.status, response.headers[IGNORED_HEADER]) == (200, "messages.image_url")


async def test_a_server_without_its_tower_says_why(rig, qwen):
    await serve(rig, qwen[1], images=False)
    with pytest.raises(openai.BadRequestError, match=r"not served, because .* --no-images"):
        await text_of(rig.client, [question(PICTURE)])
    assert await text_of(rig.client, [question("Hi")]) == reference_text(*qwen, ("Hi",), 8)
    await assert_an_agent_goes_on(rig)
    with pytest.raises(openai.APIStatusError, match="over the limit of 8 MiB; send less"):
        await text_of(rig.client, [question(bytes(7 << 20))])


@pytest.fixture
def bad_tower(qwen, tmp_path):
    folder = shutil.copytree(qwen[1], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "unknown"
    (folder / "config.json").write_text(json.dumps(config))
    return folder


async def test_a_tower_that_its_worker_cannot_load_shows_in_the_status(rig, bad_tower):
    await serve(rig, bad_tower)
    status = await (await rig.http.get("/status")).json()
    assert not status["images"] and "cannot build the vision tower" in status["notes"][0]
    with pytest.raises(openai.BadRequestError, match=r"not served, because .* cannot build"):
        await text_of(rig.client, [question(PICTURE)])
    await assert_an_agent_goes_on(rig)


async def test_a_towers_failure_stands_until_a_later_route_loads_it(rig, bad_tower, monkeypatch):
    await serve(rig, bad_tower)
    may_load, load = threading.Event(), OwnDevice.load
    monkeypatch.setattr(OwnDevice, "load", lambda *given: may_load.wait(60) and load(*given))
    for name in "ab":  # The second restart breaks a route that has never been ready.
        before = rig.pipeline.route
        await rig.stop_worker(name)
        await rig.start_worker(name, OwnDevice(str(bad_tower), None, "cpu"))
        await until(lambda old=before: rig.pipeline.route is not old and rig.pipeline.route.layout)
        status = rig.pipeline.status()
        assert status.recovering and not status.images
        assert "cannot build the vision tower" in status.notes[0]
    monkeypatch.setattr(Stage, "tower_failure", "")
    may_load.set()
    await until(lambda: rig.pipeline.ready)
    assert rig.pipeline.status().images


@pytest.mark.external
def test_no_tower_is_loaded_without_the_processors_settings(qwen, tmp_path):
    folder, api = shutil.copytree(qwen[1], tmp_path / "model"), free_address()
    (folder / "preprocessor_config.json").unlink()
    with running("serve", folder, "--cpu", "--api", api, "--image-host=a.example") as server:
        wait_for(f"http://{api}/ready", server)
        status = wait_for(f"http://{api}/status", server)
    unused, cause = status["notes"]
    assert not status["images"] and "preprocessor_config.json is missing" in cause
    assert "--image-host has no use" in unused


async def generating(rig, tokens):
    await until(lambda: any(r.limit - len(r.tokens) < tokens for r in rig.engine.scheduler.running))


async def test_a_stream_survives_the_death_of_the_worker_with_the_tower(rig, qwen):
    await serve(rig, qwen[1])
    stream = asyncio.create_task(text_of(rig.client, [question(PICTURE, "What?")], 40))
    await generating(rig, 37)
    await rig.stop_worker("a")
    await rig.start_worker("a", OwnDevice(str(qwen[1]), None, "cpu"))
    assert not stream.done()
    assert await stream == reference_text(*qwen, (PICTURE, "What?"), 40)


async def test_a_route_that_loses_its_tower_fails_only_the_streams_with_images(rig, qwen):
    await serve(rig, qwen[1])
    chats = [question(PICTURE)], [question("Hi")]
    seeing, plain = (asyncio.create_task(text_of(rig.client, chat, 40)) for chat in chats)
    await generating(rig, 37)
    await rig.stop_worker("a")
    rig.write_split({"a": "0", "b": "1-3"})  # Its features enter the first three layers.
    await until(lambda: len(rig.pipeline.topology.workers[0].layers[0]) == 1)
    await rig.start_worker("a", OwnDevice(str(qwen[1]), None, "cpu"))
    with pytest.raises(openai.APIError, match="has no vision tower now"):
        await seeing
    assert await plain == reference_text(*qwen, ("Hi",), 40)
    with pytest.raises(openai.BadRequestError, match="the first 3 layers"):
        await text_of(rig.client, chats[0])


async def test_a_gateway_resumes_a_stream_with_an_image(rig, qwen, tmp_path):
    await serve(rig, qwen[1])
    async with Fleet(tmp_path) as fleet:
        link = await fleet.link(rig)
        link.cuts = iter([600])
        gateway = await fleet.gateway(link)
        text = await text_of(gateway.client, [question(PICTURE, "What?")], 40)
    assert (text, link.cut_count) == (reference_text(*qwen, (PICTURE, "What?"), 40), 1)
    assert b'"tokens":"' in b"".join(link.requests)


async def test_a_reply_to_a_tools_image_does_not_go_on_without_it(rig, qwen, tmp_path):
    await serve(rig, qwen[1])
    async with Fleet(tmp_path) as fleet:
        await serve(blind := await fleet.rig(), qwen[1], images=False)
        first, second = await fleet.link(rig), await fleet.link(blind)
        backends = BackendEntry(first.url), BackendEntry(second.url, standby=True)
        gateway = await fleet.gateway(table=RoutingTable((ModelEntry("tested", (), backends),)))
        stream = asyncio.create_task(text_of(gateway.client, AGENT, 200))
        await generating(rig, 190)
        first.kill()
        with pytest.raises(openai.APIError, match="differs in how it reads the images"):
            await stream


async def test_an_image_in_several_chunks_is_sent_once(rig, qwen, monkeypatch):
    sent, submit = [], StageExecutor.submit
    monkeypatch.setattr(
        StageExecutor, "submit", lambda own, b: sent.extend(b.images.values()) or submit(own, b)
    )
    monkeypatch.setattr("cake_runtime.master.scheduler.MIN_PREFILL_TOKENS", 1)
    monkeypatch.setattr("cake_runtime.model.vision.encoder.LRUCache.get", lambda *_: None)
    await serve(rig, qwen[1])
    assert await text_of(rig.client, [question(PICTURE)]) == reference_text(*qwen, (PICTURE,), 8)
    assert len(sent) > 1 and sum(map(bool, sent)) == 1
