import json

import agents
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from cake_runtime.api import byte_cache, sse
from cake_runtime.api.byte_cache import ByteCache
from cake_runtime.api.generation.adapter import Generation
from cake_runtime.api.generation.updates import ReplyUpdate
from cake_runtime.api.responses import store
from cake_runtime.api.responses.request import translate
from cake_runtime.api.text.dialects import THINK
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.parsers.output_parser import OutputParser
from cake_runtime.batch import TokenLogprobs
from tests.runtime.api.agent_model import IGNORED, WEATHER, AgentModel, call

PATH = "/v1/responses"
TOOL = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}
EVENTS = pydantic.TypeAdapter(ResponseStreamEvent)
ROUND_TRIP = [
    ("system", "Be brief."),
    ("user", "Weather?"),
    ("assistant", "Looking.", "Hm.", ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})),
    ("tool", "Oslo: sun"),
    ("tool", "Rome: sun"),
]
CALLS = f"<think>Hm.</think>Looking.{call(city='Oslo')}\n{call(city='Rome')}"


async def create(rig, **body):
    return await rig.client.responses.create(model="any", **body)


async def events_of(rig, **body):
    """Checks each event against the client's own types, which the client does not enforce."""
    response = await rig.http.post(PATH, json=body | {"stream": True})
    events = []
    for frame in (await response.text()).strip().split("\n\n"):
        name, data = frame.split("\n")
        events.append(EVENTS.validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


def results_for(response):
    return [
        {
            "type": "function_call_output",
            "call_id": item.call_id,
            "output": f"{json.loads(item.arguments)['city']}: sun",
        }
        for item in response.output
        if item.type == "function_call"
    ]


@pytest.mark.parametrize("history", ["items", "previous_response_id", "references"])
async def test_the_openai_client_finishes_a_streamed_tool_round_trip(rig, model, history):
    model.scripts = [CALLS, "Sunny."]
    common = {"model": "any", "instructions": "Be brief.", "tools": [TOOL]}
    question = {"role": "user", "content": "Weather?"}
    async with rig.client.responses.stream(input=[question], **common) as stream:
        first = await stream.get_final_response()
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    follow_up = {
        "items": {"input": [question, *first.output, *results_for(first)]},
        "previous_response_id": {"input": results_for(first), "previous_response_id": first.id},
        "references": {"input": [question, *references, *results_for(first)]},
    }
    async with rig.client.responses.stream(**follow_up[history], **common) as stream:
        second = await stream.get_final_response()
    assert (second.output_text, second.status) == ("Sunny.", "completed")
    assert model.turns == ROUND_TRIP and model.results_match_calls()


async def test_openai_agents_finishes_a_streamed_tool_round_trip(rig, model):
    @agents.function_tool(strict_mode=False)
    def weather(city: str) -> str:
        return f"{city}: sun"

    model.scripts = [CALLS, "Sunny."]
    served = agents.OpenAIResponsesModel("any", rig.client)
    agent = agents.Agent(name="a", instructions="Be brief.", tools=[weather], model=served)
    config = agents.RunConfig(tracing_disabled=True)
    result = agents.Runner.run_streamed(agent, "Weather?", run_config=config)
    events = [event async for event in result.stream_events() if hasattr(event, "data")]
    deltas = [e.data.delta for e in events if e.data.type == "response.output_text.delta"]
    assert ("".join(deltas), result.final_output) == ("Looking.Sunny.", "Sunny.")
    assert model.turns == ROUND_TRIP and model.results_match_calls()


async def test_a_streams_events_add_up_to_the_response_that_is_not_streamed(rig, model):
    model.scripts = [CALLS]
    body = {"input": "Hi", "tools": [TOOL], "reasoning": {"summary": "auto"}}
    events, whole = await events_of(rig, **body), await create(rig, **body)
    assert [events[0].type, events[-1].type] == ["response.created", "response.completed"]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output

    def anonymous(items):
        return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in items]

    assert anonymous(done) == anonymous(whole.output)
    for name, text in [
        ("reasoning_text", "Hm."),
        ("reasoning_summary_text", "Hm."),
        ("output_text", "Looking."),
        ("function_call_arguments", '{"city": "Oslo"}{"city": "Rome"}'),
    ]:
        assert "".join(e.delta for e in events if e.type == f"response.{name}.delta") == text
    usage = whole.usage
    assert (usage.input_tokens, usage.output_tokens) == (3, len(CALLS) + 1)
    assert usage.output_tokens_details.reasoning_tokens == len("<think>Hm.")


async def test_namespaces_and_custom_tools_are_called_and_hosted_tools_are_left_out(rig, model):
    tools = [
        {"type": "namespace", "name": "sky", "description": "About it.", "tools": [TOOL]},
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]
    model.scripts = [call("sky__weather", city="A") + call(city="B") + call("patch", input="+x\n")]
    raw = await rig.client.responses.with_raw_response.create(model="m", input="Hi", tools=tools)
    output = raw.parse().output
    assert raw.headers[IGNORED] == "tools.web_search"
    offered = [(tool.function.name, tool.function.description) for tool in model.chats[0].tools]
    assert offered == [("sky__weather", "About it."), ("patch", "")]
    assert [(item.namespace, item.name) for item in output[:2]] == [("sky", "weather")] * 2
    assert (output[2].type, output[2].input) == ("custom_tool_call", "+x\n")
    await events_of(rig, input=[item.to_dict() for item in output], tools=tools)
    assert model.turns[0][2::2] == (("sky__weather", {"city": "A"}), ("patch", {"input": "+x\n"}))


def test_an_allowed_namespace_is_expanded_once_and_hosted_tools_allow_no_call():
    def choice(*tools):
        offered = [sky | {"tools": [TOOL, TOOL | {"name": "wind"}]}, TOOL | {"name": "tide"}]
        body = {"input": "Hi", "tools": offered, "tool_choice": allowed("auto", *tools)}
        return translate(store.ResponseStore(ByteCache()), body).params.tool_choice

    sky = {"type": "namespace", "name": "sky"}
    names = [tool.function.name for tool in choice(*[sky] * 2000).allowed_tools.tools]
    assert names == ["sky__weather", "sky__wind"]
    assert choice({"type": "web_search"}) == "none"


async def test_items_may_list_a_hosted_tools_functions_and_add_a_tool_again(rig, model):
    listing = {"type": "mcp_list_tools", "tools": [{"name": "find", "input_schema": {}}]}
    added = {"type": "additional_tools", "role": "developer", "tools": [TOOL]}
    update = {"type": "configuration_update", "tools": {"add": []}}
    items = [listing, added, update, {"role": "user", "content": "Hi"}]
    await create(rig, input=items, previous_response_id=(await create(rig, input=items)).id)
    assert [tool.function.name for tool in model.chats[-1].tools] == ["weather"]


@pytest.mark.parametrize("per_update", [1, 3, 99])
@pytest.mark.parametrize(
    ("before", "text"),
    [([], ["<", "th", "ud", "> a"]), (["<think>", "i", "s", "</think>", "\n"], ["i", "s", " it"])],
)
def test_logprobs_are_those_of_the_text_however_its_tokens_arrive(before, text, per_update):
    pieces, parser = before + text, OutputParser(OutputGrammar(THINK))
    translation = translate(store.ResponseStore(ByteCache()), {"input": "Hi", "stream": True})
    writer = translation.writer(
        Generation(translation.params, "m", [], lambda token: pieces[token].encode())
    )
    frames = b""
    for start in range(0, len(pieces), per_update):
        tokens = range(len(pieces))[start : start + per_update]
        parts = [part for token in tokens for part in parser.push(pieces[token])]
        frames += writer.push(ReplyUpdate(0, parts, [(t, TokenLogprobs(-t, ())) for t in tokens]))
    events = [json.loads(line[6:]) for line in frames.splitlines() if line.startswith(b"data: ")]
    scored = [(e["token"], -e["logprob"]) for event in events for e in event.get("logprobs", ())]
    assert scored == [(piece, token) for token, piece in enumerate(text, len(before))]


async def test_a_cut_reply_is_incomplete(rig, model):
    last = (await events_of(rig, input="Hi", max_output_tokens=3))[-1]
    assert (last.type, last.response.output_text) == ("response.incomplete", "Hel")
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert last.response.output[0].status == "incomplete"


async def test_a_silent_stream_gets_events_and_a_broken_one_fails(rig, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_SECONDS", 0.01)
    await rig.serve({"a": "0-11"}, delay=0.2)
    names = [event.type for event in await events_of(rig, input="Hi", max_output_tokens=1)]
    assert names[0] == "response.created" and names.count("response.in_progress") > 1
    rig.runners["a"].faults.append(MemoryError())
    last = (await events_of(rig, input="Hi"))[-1]
    assert last.type == "response.failed" and "out of memory" in last.response.error.message


async def test_instructions_do_not_carry_over_and_a_response_can_be_read_and_deleted(rig, model):
    first = await create(rig, input="One", instructions="Old.")
    second = await create(rig, input="Two", previous_response_id=first.id)
    assert await rig.client.responses.retrieve(first.id) == first
    await rig.client.responses.delete(first.id)
    await create(rig, input="Three", previous_response_id=second.id)
    assert [text for _, text in model.turns] == ["One", "Hello.", "Two", "Hello.", "Three"]
    with pytest.raises(openai.NotFoundError):
        await rig.client.responses.retrieve(first.id)
    with pytest.raises(openai.BadRequestError, match="item is not stored"):
        await create(rig, input=[{"id": first.output[0].id}])


async def test_the_store_is_bounded_and_keeps_nothing_without_store(rig, monkeypatch):
    monkeypatch.setattr(byte_cache, "MAX_STORED_BYTES", 20_000)
    await AgentModel.serve(rig, monkeypatch)
    responses = [await create(rig, input="x" * 1000) for _ in range(10)]
    await create(rig, input="Hi", previous_response_id=responses[-1].id)
    for gone in (responses[0], await create(rig, input="Hi", store=False)):
        with pytest.raises(openai.BadRequestError, match="send the whole conversation") as caught:
            await create(rig, input="Hi", previous_response_id=gone.id)
        assert caught.value.code == "previous_response_not_found"


async def test_references_cannot_make_a_conversation_larger_than_a_body(rig, model):
    model.scripts = ["x" * 1000]
    reference = {"id": (await create(rig, input="Hi")).output[0].id}
    assert (await rig.http.post(PATH, json={"input": [reference] * 9000})).status == 413


async def test_a_tools_image_is_left_out_but_a_users_is_refused(rig, model):
    parts = [{"type": "input_text", "text": "See."}, {"type": "input_image", "image_url": "x"}]
    result = {"type": "function_call_output", "call_id": "a", "output": parts}
    response = await rig.http.post(PATH, json={"input": [result]})
    assert response.headers[IGNORED] == "input.input_image"
    assert model.turns[0][1].startswith("See.\n[The tool's input_image is left out")
    with pytest.raises(openai.BadRequestError, match="reads only text"):
        await create(rig, input=[{"role": "user", "content": parts}])


async def test_a_refusal_names_the_parameter_as_this_protocol_does(rig, model):
    for body, param in [
        ({"input": []}, "input"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "namespace", "name": "a" * 129, "tools": [TOOL]}]}, "tools[0].name"),
        ({"tool_choice": allowed("required", {"type": "web_search"})}, "tool_choice"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input"),
        ({"input": [{"type": "input_text", "text": "Hi"}]}, "input"),
        ({"input": [{"type": "input_image", "image_url": "x"}]}, "input"),
    ]:
        response = await rig.http.post(PATH, json={"input": "Hi"} | body)
        assert (response.status, (await response.json())["error"]["param"]) == (400, param)


async def test_input_tokens_are_counted_without_running(rig, model):
    counted = await rig.client.responses.input_tokens.count(model="m", input="Hi there")
    assert counted.input_tokens == (await create(rig, input="Hi there")).usage.input_tokens
