"""Real weights behind a gateway, whose connections to the master are cut again and again."""

import random
import re

import pytest
import pytest_asyncio

from cake_planner.model.hub import read_model
from cake_planner.model.memory import workload
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.master.weight_server import WeightServer
from cake_runtime.worker.runner import ModelRunner
from tests.runtime.api.bodies_by_route import BODIES
from tests.runtime.gateway.fleet import Fleet
from tests.runtime.gateway.outputs import output_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHAT = "/v1/chat/completions"
STORY = {"messages": [{"role": "user", "content": "Tell a story of Zürich 🏔."}], "max_tokens": 24}
SAMPLED = STORY | {"seed": 7, "temperature": 1.3}
CITIES = {
    "type": "object",
    "properties": {"cities": {"type": "array", "items": {"type": "string"}, "minItems": 5}},
    "required": ["cities"],
    "additionalProperties": False,
}
CASES = {
    "choices": (CHAT, SAMPLED | {"n": 3, "stream_options": {"include_usage": True}}),
    "penalties": (
        CHAT,
        SAMPLED
        | {"frequency_penalty": 1.5, "presence_penalty": 1, "repetition_penalty": 1.4}
        | {"repeat_last_n": 6, "logit_bias": {"260": 3}},
    ),
    "min_tokens": (CHAT, SAMPLED | {"min_tokens": 20, "logit_bias": {"2": 100}}),
    "logprobs": (
        CHAT,
        SAMPLED | {"logprobs": True, "top_logprobs": 2, "stop": [" the end", "e e"]},
    ),
    "schema": (
        CHAT,
        SAMPLED
        | {"n": 2, "response_format": {"type": "json_schema", "json_schema": {"schema": CITIES}}},
    ),
    "forced call": (
        CHAT,
        SAMPLED
        | {"tools": [{"type": "function", "function": {"name": "visit", "parameters": CITIES}}]}
        | {"tool_choice": "required", "max_tokens": 40},
    ),
    "split characters": (
        "/v1/completions",
        {"prompt": "🏔🌍🏔🌍🏔🌍🏔🌍", "temperature": 0, "max_tokens": 40},
    ),
    "stop string": (
        "/v1/completions",
        {"prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 60, "stop": ["12, 13", "8, 0"]},
    ),
    "scored prompts": (
        "/v1/completions",
        {
            "prompt": ["One two", "Red and"],
            "echo": True,
            "logprobs": 1,
            "seed": 1,
            "max_tokens": 12,
        },
    ),
    "ollama": ("/api/generate", {"prompt": "Hi", "options": {"seed": 3, "num_predict": 24}}),
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served(smollm, tmp_path_factory):
    async with Fleet(tmp_path_factory.mktemp("real")) as fleet:
        rig, checkpoint = await fleet.rig(), read_model(smollm)
        await rig.start_worker("a", ModelRunner(smollm, None, "cpu"))
        shape = rig.runners["a"].shape
        await rig.serve(
            {"a": "0-29"},
            shape=shape,
            tokenizer=Tokenizer(smollm, checkpoint),
            load=workload(shape, context=1024),
            weight_server=WeightServer(smollm, checkpoint),
        )
        master = await fleet.link(rig)
        yield master, await fleet.gateway(master)


def cuts(seed):
    """Most fall among the first tokens. Every fourth lets any reply get further."""
    draw = random.Random(seed)
    while True:
        yield from (draw.randrange(380, 620) for _ in range(3))
        yield draw.randrange(900, 1300)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("case", CASES)
async def test_a_resumed_reply_equals_the_undisturbed_one(served, case, stream):
    master, gateway = served
    path, body = CASES[case][0], CASES[case][1] | {"stream": stream}
    undisturbed = await output_of(master.rig.http, path, body)
    master.cuts, master.cut_count = cuts(f"{case} {stream}"), 0
    assert await output_of(gateway.http, path, body) == undisturbed
    assert master.cut_count >= 2


async def test_the_gateway_picks_a_seed_that_lasts_for_the_request(served):
    master, gateway = served
    body = STORY | {"temperature": 1.5, "ignore_eos": True, "n": 2}
    master.cuts, master.requests = cuts(0), []
    resumed, _ = await output_of(gateway.http, CHAT, body)
    (seed,) = set(re.findall(rb'"resume":\{"seed":(\d+)', b"".join(master.requests)))
    assert resumed == (await output_of(master.rig.http, CHAT, body | {"seed": int(seed)}))[0]
    assert resumed != (await output_of(gateway.http, CHAT, body))[0]


@pytest.mark.parametrize("path", BODIES)
async def test_every_route_answers_as_the_master_does(served, path):
    master, gateway = served
    master.cuts = iter(())
    seeded = {"options": BODIES[path]["options"] | {"seed": 1}} if "/api/" in path else {"seed": 1}
    body = BODIES[path] | seeded | {"unheard_of": 1}
    direct = await output_of(master.rig.http, path, body)
    assert await output_of(gateway.http, path, body) == direct
    assert "unheard_of" in direct[-1]


LONG = [{"role": "user", "content": "word " * 1100}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": LONG}),
        ("/v1/messages", {"messages": LONG, "max_tokens": 1}),
        ("/v1/responses", {"input": LONG}),
        ("/api/chat", {"messages": LONG}),
        (CHAT, STORY | {"temperature": 9}),
        (CHAT, STORY | {"logit_bias": {"999999": 1}}),
        (
            "/v1/responses",
            {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}},
        ),
        ("/v1/completions", {"prompt": [-1]}),
        ("/v1/messages/count_tokens", {"messages": LONG}),
        ("/v1/responses/input_tokens", {"input": "Hi"}),
        ("/tokenize", {"prompt": "Zürich"}),
        ("/detokenize", {"tokens": [99, 999999]}),
        ("/api/show", {"model": "any"}),
        ("/api/embed", {"input": "Hi"}),
    ],
)
async def test_refusals_and_counts_are_the_masters(served, path, body):
    master, gateway = served
    direct = await master.rig.http.post(path, json=body)
    assert await gateway.post(path, body) == (direct.status, await direct.json())


@pytest.mark.parametrize(
    ("resume", "cause"),
    [
        ({"choices": [{"tokens": "49152"}]}, "from 0 to 49151"),
        ({"choices": [{"tokens": "-1"}]}, "from 0 to 49151"),
        ({"choices": [{"tokens": "one"}]}, "from 0 to 49151"),
        ({"choices": [{"tokens": "5 " * 24}]}, "no room"),
        ({"choices": [{"tokens": "260", "characters": 1}]}, "do not follow the schema"),
        ({"choices": [{"tokens": "107", "characters": 7}]}, "reads its tokens differently"),
        ({"choices": [{"finished": True}]}, "one of them unfinished"),
        ({"choices": [{}, {}]}, "progress of 1 choices"),
        ({"fingerprint": {"weights": "others"}}, "weights"),
    ],
)
async def test_a_master_refuses_progress_that_cannot_be_its_own(served, resume, cause):
    params = STORY | {"response_format": {"type": "json_object"}}
    rig = served[0].rig
    response = await rig.http.post("/relay/v1/chat", json={"params": params, "resume": resume})
    assert response.status == 409 and cause in (await response.json())["message"]
