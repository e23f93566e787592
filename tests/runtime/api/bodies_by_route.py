"""A valid body for each route that runs a model, with most of its protocol's features."""

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "f", "description": "Does.", "parameters": SCHEMA}
TEXT = {"type": "text", "text": "Hi"}
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
PNG += "DUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
"""The images are in tools' results, which a model without vision takes too."""
URL = f"data:image/png;base64,{PNG}"
SOURCE = {"type": "base64", "media_type": "image/png", "data": PNG}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
TURNS = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "reasoning": "Hm", "thinking": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "content": "2", "tool_call_id": "1"},
]
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "system", "content": [TEXT], "prefix": False},
            *TURNS[:2],
            TURNS[2] | {"content": [TEXT, {"type": "image_url", "image_url": {"url": URL}}]},
        ],
        "functions": [FUNCTION],
        "function_call": {"name": "f"},
        "thinking": {"type": "enabled"},
        "reasoning": {"effort": "low"},
        "stream_options": {"include_usage": True},
        "structured_outputs": {"json": SCHEMA},
        "chat_template_kwargs": {"x": 1},
        "add_generation_prompt": True,
        "max_tokens": 8,
    },
    "/v1/completions": {
        "prompt": ["a", [1, 2]],
        "echo": True,
        "logprobs": 1,
        "min_tokens": 2,
        "stop": ["z"],
        "stop_token_ids": [5],
        "response_format": {"type": "json_object", "schema": SCHEMA},
        "max_tokens": 8,
    },
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "reasoning", "id": "r", "summary": [TEXT]},
            {"type": "message", "role": "assistant", "content": "So"},
            {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f"},
            {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "x"},
            {
                "type": "function_call_output",
                "call_id": "1",
                "output": [TEXT, {"type": "input_image", "image_url": URL}],
            },
            {"type": "additional_tools", "tools": [{"type": "custom", "name": "c"}]},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION | {"type": "function"}]}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "n"}]},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"summary": "auto"},
        "include": ["message.output_text.logprobs"],
        "stream": True,
        "max_output_tokens": 8,
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {
                "role": "user",
                "content": [{"type": "document", "source": {"type": "content", "content": [TEXT]}}],
            },
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "1",
                        "content": [TEXT, {"type": "image", "source": SOURCE}],
                    }
                ],
            },
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, TEXT]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto", "name": "f"},
        "output_config": {"effort": "low"},
        "stop_sequences": ["z"],
        "max_tokens": 8,
    },
    "/api/chat": {
        "messages": [*TURNS[:2], TURNS[2] | {"images": [PNG]}],
        "tools": [{"type": "function", "function": FUNCTION}],
        "think": "low",
        "options": {"num_predict": 8, "repeat_last_n": -1},
    },
    "/api/generate": {
        "prompt": "Hi",
        "system": "Be brief.",
        "suffix": "",
        "raw": False,
        "context": [],
        "images": [],
        "format": SCHEMA,
        "logprobs": True,
        "options": {"num_predict": 8},
    },
}
POOLING_BODIES = {
    "/v1/embeddings": {
        "input": ["Hi", "there"],
        "encoding_format": "base64",
        "dimensions": 8,
        "input_type": "query",
        "truncate_prompt_tokens": 16,
        "truncation_direction": "Left",
    },
    "/embeddings": {"input": [[1, 2], [3]], "truncate": "END", "normalize": False},
    "/api/embed": {"input": ["Hi"], "truncate": False, "options": {"num_ctx": 8}},
    "/api/embeddings": {"prompt": "Hi", "keep_alive": "5m"},
    "/v1/rerank": {
        "query": "Hi",
        "documents": ["a", {"text": "b", "title": "c"}],
        "rank_fields": ["title", "text"],
        "top_n": 1,
        "return_documents": True,
        "max_tokens_per_doc": 4,
    },
    "/rerank": {"query": "Hi", "texts": ["a"], "raw_scores": True, "return_text": True},
}


def places(value):
    """Every container inside a JSON value, once with each of its keys."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    return [place for key in keys for place in [(value, key), *places(value[key])]]
