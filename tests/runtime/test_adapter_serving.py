"""LoRA adapters from their files to the openai client, against peft's merged models."""

import asyncio
import json
import shutil
import threading
from functools import partial

import openai
import pytest
import tokenizers
import torch
from transformers import AutoModelForCausalLM

from cake_planner.layers import LayerRange
from cake_planner.model.hub import read_model
from cake_recipes import dpo
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.batch import Chunk
from cake_runtime.cli.options import MasterOptions
from cake_runtime.link.messages import Assignment, Forward, Hop, Loaded, Sampled
from cake_runtime.master.weight_server import WeightServer
from cake_runtime.model import stage
from cake_runtime.weights.adapters import StoredLayer
from tests.recipes import toys
from tests.runtime.cli.test_commands import free_address, running, wait_for
from tests.runtime.peft_adapters import merged, save_adapter
from tests.runtime.rig import OwnDevice, until
from tests.runtime.tiny import greedy
from tests.runtime.worker import test_card_processes as cards

PROMPT = " ".join(toys.TOPICS * 6)
ONLY_WORDS = dict.fromkeys("0123", -100)
SPLIT = {"a": "0", "b": "1"}

model, worker = cards.model, cards.worker


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = toys.save_llama(tmp_path_factory.mktemp("base"), initializer_range=0.1)
    words = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    words.decoder = tokenizers.decoders.ByteLevel()  # Log-probabilities need each token's bytes.
    words.save(f"{folder}/tokenizer.json")
    return folder


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("adapters"), AutoModelForCausalLM.from_pretrained(base)
    rows = toys.save_rows(folder / "train.jsonl", toys.preferences(32))
    settings = {"lora_rank": 8, "use_cpu": True, "learning_rate": "2e-2", "max_steps": 4}
    dpo.command.run(toys.flags(model=base, dataset=rows, output_dir=folder / "dpo", **settings))
    patterns = {"rank_pattern": {"layers.1.mlp.up_proj": 20}, "alpha_pattern": {"v_proj": 3}}
    return {
        "dpo": str(folder / "dpo/adapter"),
        "uneven": save_adapter(
            model,
            folder / "uneven",
            target_modules=["v_proj", "up_proj", "down_proj"],
            use_rslora=True,
            **patterns,
        ),
        "last": save_adapter(
            model, folder / "last", target_modules=["o_proj"], layers_to_transform=[1]
        ),
    }


@pytest.fixture(scope="module")
def references(base, adapters):
    models = {name: merged(base, folder) for name, folder in adapters.items()}
    return models | {"tested": AutoModelForCausalLM.from_pretrained(base)}


@pytest.fixture
def serve(rig, base, adapters):
    async def start(*names, folders=adapters):
        for name in SPLIT.keys() - rig.runners.keys():
            await rig.start_worker(name, OwnDevice(base, None, "cpu"))
        checkpoint, flags = read_model(base), [f"{name}={folders[name]}" for name in names]
        config = MasterOptions(adapter=flags, context=256).serving_config(checkpoint, None, None, 1)
        rig.write_split(SPLIT)
        await rig.start_master(
            config.shape,
            Tokenizer(base, checkpoint),
            config.workload,
            weight_server=WeightServer(base, checkpoint),
            adapters=config.adapters,
        )
        await until(lambda: rig.pipeline.ready)

    return start


def ask(client, model, tokens=12, **more):
    return client.chat.completions.create(
        model=model,
        messages=toys.said("user", PROMPT),
        max_tokens=tokens,
        temperature=0,
        logit_bias=ONLY_WORDS,
        logprobs=True,
        **more,
    )


def largest_error(scores, model):
    """Compares each token's log-probability, and checks that it was the likeliest word."""
    prompt = ["user", *PROMPT.split(), "</s>", "assistant"]
    tokens = [toys.WORDS.index(word) for word in (*prompt, *(s.token.strip() for s in scores))]
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    likeliest = expected[:, len(ONLY_WORDS) :].amax(-1)
    return (likeliest - torch.tensor([score.logprob for score in scores])).abs().max()


def check(reply, references):
    scores = reply.choices[0].logprobs.content
    errors = {name: largest_error(scores, model) for name, model in references.items()}
    assert errors.pop(reply.model) < 1e-3 < 0.02 < min(errors.values())


async def test_the_base_and_its_adapters_answer_together_as_merged_models_do(
    rig, serve, references
):
    await serve("dpo", "uneven", "last")
    names = [*references] * 2
    replies = await asyncio.gather(*(ask(rig.client, name) for name in names))
    assert [reply.model for reply in replies] == names
    for reply in replies:
        check(reply, references)
    cards = [(card.id, getattr(card, "parent", None)) async for card in rig.client.models.list()]
    assert cards == [("tested", None), *((name, "tested") for name in ("dpo", "uneven", "last"))]
    assert (await rig.client.models.retrieve("uneven")).parent == "tested"


async def test_the_prefix_cache_keeps_adapters_apart(rig, serve, references):
    await serve("dpo", "uneven")
    for cached in 0, 32:
        for name in "tested", "dpo", "uneven":
            check(reply := await ask(rig.client, name), references)
            assert reply.usage.prompt_tokens_details.cached_tokens == cached


async def test_a_stream_keeps_its_adapter_through_a_failover_though_its_files_have_changed(
    rig, serve, adapters, references, tmp_path, monkeypatch
):
    monkeypatch.setenv("CAKE_CACHE", str(tmp_path))
    copy = shutil.copytree(adapters["uneven"], tmp_path / "copy")
    await serve("dpo", "uneven", folders=adapters | {"uneven": copy})
    shutil.copytree(adapters["last"], copy, dirs_exist_ok=True)
    scores = []
    async for chunk in await ask(rig.client, "uneven", 200, stream=True):
        if (own := chunk.choices[0].logprobs) and own.content:
            if not scores:
                await rig.stop_worker("b")
                await rig.start_worker("b", OwnDevice(None, None, "cpu"))
            scores += own.content
    assert (len(scores), rig.pipeline.failovers) == (200, 1)
    assert largest_error(scores, references["uneven"]) < 1e-3


@pytest.mark.parametrize("event", ["a new split", "a lost worker", "a new master"])
async def test_a_load_that_is_interrupted_inside_an_adapter_begins_again(
    rig, serve, base, references, monkeypatch, event
):
    stalled, go_on, stream = threading.Event(), threading.Event(), StoredLayer.stream

    def stalling(layer, span):
        if not stalled.is_set():
            stalled.set()
            go_on.wait(60)
        return stream(layer, span)

    monkeypatch.setattr(StoredLayer, "stream", stalling)
    starting = asyncio.create_task(serve("dpo", "uneven"))
    try:
        await until(stalled.is_set)
        if event == "a new split":
            rig.write_split({"b": "0", "a": "1"})
        elif event == "a lost worker":
            await rig.stop_worker("b")
            await rig.start_worker("b", OwnDevice(base, None, "cpu"))
        else:
            starting.cancel()
            await rig.stop_master()
            starting = serve("uneven", "dpo")
        await starting
    finally:
        go_on.set()
    for name in "dpo", "uneven", "tested":
        check(await ask(rig.client, name), references)


async def test_a_new_master_adds_an_adapter_and_nothing_else_is_loaded(
    rig, serve, references, monkeypatch
):
    await serve("dpo")
    before = rig.pipeline.fingerprint()
    await rig.stop_master()
    sent, loaded, stream, load_parts = [], [], StoredLayer.stream, stage.load_parts
    monkeypatch.setattr(
        StoredLayer, "stream", lambda own, span: sent.append(own.described) or stream(own, span)
    )
    monkeypatch.setattr(
        stage, "load_parts", lambda *given: loaded.extend(given[1]) or load_parts(*given)
    )
    await serve("last", "dpo")
    assert [[module.name for module in layer.modules] for layer in sent] == [
        ["model.layers.1.self_attn.o_proj"]
    ]
    assert not loaded
    assert rig.pipeline.fingerprint().items() - before.items() == {
        ("adapter last", rig.pipeline.serving_config.adapters[0].digest)
    }
    for name in "dpo", "last", "tested":
        check(await ask(rig.client, name), references)


def test_a_manifest_serves_an_adapter_beside_the_weights_on_two_processes(
    base, adapters, references, tmp_path
):
    shutil.copytree(adapters["dpo"], shutil.copytree(base, tmp_path / "model"), dirs_exist_ok=True)
    spec = {
        "model": {"volume": {"hostPath": {"path": str(tmp_path)}, "subPath": "model"}},
        "adapters": [{"name": "dpo", "subPath": "model"}],
    }
    head = {"apiVersion": "cakecluster.io/v1alpha1", "kind": "CakeCluster"}
    manifest, api = tmp_path / "cluster.yaml", free_address()
    manifest.write_text(json.dumps(head | {"metadata": {"name": "toy"}, "spec": spec}))
    flags = "--cpu", "--stages=2", "--served-name=tested", "--api", api
    with running("serve", "-f", manifest, *flags) as server:
        wait_for(f"http://{api}/ready", server)
        with openai.OpenAI(base_url=f"http://{api}/v1", api_key="none", max_retries=0) as client:
            for name in "dpo", "tested":
                check(ask(client, name), references)


@pytest.mark.parametrize("worker", [["--device=cpu,cpu"]], indirect=True)
async def test_a_card_in_a_child_process_fetches_its_adapter(worker, model, tmp_path):
    folder = save_adapter(model, tmp_path / "adapter", lora_alpha=32)
    settings = MasterOptions(adapter=[f"a={folder}"], context=64)
    config = settings.serving_config(read_model(str(tmp_path / "model")), None, None, 1)
    worker._weights.session = partial(worker._weights.session, adapters=config.adapters)
    layers, chunk = LayerRange(0, 3), Chunk(cards.PROMPT, 0, [0], samples=1, adapter=1)
    shares = [config.adapters[0].share([layers])]
    async with worker.master("/1") as card:
        hops = [Hop(layers, "")]
        card.link.send(Assignment((1, 1), hops, config.workload, 4, True, adapters=shares))
        await card.next(Loaded)
        card.link.send(Forward((1, 1), 0, 0, [chunk]))
        tokens = (await card.next(Sampled)).tokens
    plain, adapted = (greedy(m, cards.PROMPT, 1)[0] for m in (model, merged(model, folder)))
    assert tokens == adapted != plain
