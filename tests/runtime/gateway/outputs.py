"""Reduces a response of any protocol to what must be equal however it was cut into events."""

import json
from collections import defaultdict

_VARYING = {
    *("id", "call_id", "item_id", "signature", "sequence_number"),
    *("created", "created_at", "completed_at", "total_duration"),
    *("prompt_eval_duration", "eval_duration"),
    *("cached_tokens", "cache_read_input_tokens", "input_tokens"),  # The prefix cache warms up.
}
_JOINED = {
    *("content", "reasoning_content", "reasoning", "thinking", "response", "text", "delta"),
    *("arguments", "partial_json", "tokens", "token_logprobs", "top_logprobs", "text_offset"),
    *("logprobs", "tool_calls"),
}


async def output_of(http, path, body):
    response = await http.post(path, json=body)
    text = await response.text()
    assert response.status == 200, text
    ignored = response.headers.get("X-Cake-Ignored-Parameters")
    if response.content_type == "application/json":
        return _steady(json.loads(text)), ignored
    # `splitlines` would also cut at U+0085 and U+2028, which JSON does not escape.
    lines = [line.removeprefix("data: ") for line in text.split("\n")]
    joined, distinct = defaultdict(list), set()
    for event in (_steady(json.loads(line)) for line in lines if line.startswith("{")):
        assert "error" not in event or not event["error"], event
        if event.get("type") != "ping":  # Anthropic's keep-alive.
            _collect(event, (event.get("type"), event.get("output_index")), joined, distinct)
    return {str(place): pieces for place, pieces in _whole(joined)}, sorted(distinct), ignored


def _steady(value):
    if isinstance(value, dict):
        return {key: _steady(item) for key, item in value.items() if key not in _VARYING}
    return list(map(_steady, value)) if isinstance(value, list) else value


def _collect(value, place, joined, distinct):
    if isinstance(value, dict):
        for key, item in value.items():
            _collect(item, (*place, value.get("index"), key), joined, distinct)
    elif isinstance(value, list) and (place[-1] not in _JOINED or _is_indexed(value)):
        for item in value:
            _collect(item, place, joined, distinct)
    elif place[-1] in _JOINED and isinstance(value, str | list):
        joined[place] += value
    elif value is not None:
        distinct.add(f"{place}: {value}")


def _is_indexed(items):
    return any(isinstance(item, dict) and "index" in item for item in items)


def _whole(joined):
    for place, pieces in joined.items():
        if pieces:
            yield place, "".join(pieces) if all(isinstance(p, str) for p in pieces) else pieces
