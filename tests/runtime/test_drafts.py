"""Drafts change no text. Real stages on the C forward pass, over real sockets."""

import asyncio

import pytest

from cake_planner.model.hub import read_model
from cake_planner.model.memory import workload
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.master.draft_pipeline import DraftConfig, DraftPipeline
from cake_runtime.master.speculation import SpeculationPolicy
from cake_runtime.master.step_costs import StepCosts
from tests.runtime.api.costly import formatted
from tests.runtime.drafts import always_draft, save_draft
from tests.runtime.rig import KEY, OwnDevice, credentials, until

THREE = {"a": "0", "b": "1-2", "c": "3"}
PROMPT, TOKENS = "The baker rose before dawn. " * 4, 60
SCHEMA = {"type": "array", "items": {"type": "integer", "maximum": 99}, "minItems": 40}
TOOL = {
    "name": "f",
    "parameters": {"type": "object", "properties": {"a": SCHEMA}, "required": ["a"]},
}
FEW = dict.fromkeys(map(str, range(300, 304)), 30)
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.3, "extra_body": {"top_k": 5}},
    {"temperature": 0, "logit_bias": FEW, "frequency_penalty": 0.3, "presence_penalty": 1},
    {"temperature": 0, "extra_body": {"repetition_penalty": 1.3}},
    {"temperature": 0, **formatted(SCHEMA)},
    {"temperature": 0.3, **formatted(SCHEMA)},
    {
        "temperature": 0,
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": "required",
    },
]


@pytest.fixture(scope="module", params=["llama", "gemma3_text"])
def folders(request, tiny_checkpoint, tmp_path_factory):
    model, folder = tiny_checkpoint(request.param)
    return folder, save_draft(model, folder, tmp_path_factory.mktemp("draft"))


async def serve(rig, folder, split, **sizes):
    for name in split:
        await rig.start_worker(name, OwnDevice(folder, None, "cpu"))
    shape, tokenizer = rig.runners["a"].shape, Tokenizer(folder, read_model(folder))
    await rig.serve(split, shape=shape, tokenizer=tokenizer, load=workload(shape, **sizes))


async def add_draft(rig, folder):
    await rig.start_worker("draft", runner := OwnDevice(folder, None, "cpu"))
    config = DraftConfig.of("draft", runner.shape, rig.pipeline.serving_config)
    worker = WorkerEntry("draft", rig.hosts["draft"], ())
    draft = DraftPipeline(config, rig.pipeline, rig.engine, lambda: worker, credentials(KEY))
    rig.callback(asyncio.create_task(draft.run()).cancel)
    await until(lambda: draft.pipeline.ready)


async def output(rig, options):
    message = (await rig.ask(PROMPT, TOKENS, seed=1, **options)).choices[0].message
    return message.content, [call.function.arguments for call in message.tool_calls or ()]


async def undrafted(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SpeculationPolicy, "spare_rows", 0)
        outputs = await asyncio.gather(*(output(rig, options) for options in SETTINGS))
    assert not any(rig.engine.scheduler.speculation.outcomes.values())
    always_draft(monkeypatch.setattr)
    # A row's measured cost follows the machine's load, and decides when a poor draft is given up.
    free = property(lambda costs: 0, lambda costs, seconds: None)
    monkeypatch.setattr(StepCosts, "row", free, raising=False)
    return outputs


def all_blocks_free(rig):
    draft = rig.pipeline.status().draft
    return rig.all_blocks_free() and draft.free_kv_blocks == draft.kv_blocks > 0


@pytest.mark.parametrize("split", [{"a": "0-3"}, THREE])
async def test_each_kind_of_request_gets_drafts_and_keeps_its_text(
    rig, folders, split, monkeypatch
):
    await serve(rig, folders[0], split, context=512)
    wanted, outcomes = await undrafted(rig, monkeypatch), rig.engine.scheduler.speculation.outcomes
    await add_draft(rig, folders[1])
    for options, text in zip(SETTINGS, wanted, strict=True):
        accepted = outcomes["accepted"]
        assert await output(rig, options) == text
        assert outcomes["accepted"] > accepted, options
    assert outcomes["rejected"]
    await until(lambda: all_blocks_free(rig))


async def test_preemption_a_failover_and_a_lost_draft_change_no_text(rig, folders, monkeypatch):
    await serve(rig, folders[0], THREE, context=320, concurrency=1)
    wanted, scheduler = await undrafted(rig, monkeypatch), rig.engine.scheduler
    await add_draft(rig, folders[1])
    preempted, preempt = [], scheduler._preempt
    monkeypatch.setattr(scheduler, "_preempt", lambda r: preempted.append(r) or preempt(r))

    async def break_things():
        await until(lambda: preempted and scheduler.speculation.outcomes["accepted"])
        for name, folder in ("draft", folders[1]), ("b", folders[0]):
            await until(lambda: scheduler.waiting and scheduler.running)
            await rig.stop_worker(name)
            await rig.start_worker(name, OwnDevice(folder, None, "cpu"))

    faults = asyncio.create_task(break_things())
    while not faults.done():
        assert await asyncio.gather(*(output(rig, each) for each in SETTINGS * 3)) == wanted * 3
    await faults
    assert rig.pipeline.failovers == rig.pipeline.draft.failovers == 1
    await until(lambda: all_blocks_free(rig))
