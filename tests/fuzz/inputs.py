"""Seeded generators of JSON schemas, regular expressions and request bodies."""

import copy
import json

from cake_runtime.api.relay.messages import PREFIX
from tests.runtime.api.bodies_by_route import BODIES, POOLING_BODIES
from tests.runtime.api.costly import ref_chain

ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 2**31, 2**63, -(2**63), 10**40, 0.5, 1e308, -1e-308),
    *("", " ", "\0", "\ud800", "<|im_end|>", "語" * 50, "{{ 1 }}", [], {}, [[]], {"": {}}),
]
COUNTS = [0, 1, 2, 3, 7, 30, 300, 1000, 100_000, 2**32]
ATOMS = ["a", "b", ".", r"\d", r"\w", r"\S", r"\p{L}", "[a-z]", "[^a]", "語", "(?i)k", r"\b", "$"]
FORMATS = ["date-time", "email", "uuid", "uri", "ipv6", "duration", "hostname", "unknown"]
RELAY_PATHS = {"/v1/chat/completions": f"{PREFIX}chat", "/v1/completions": f"{PREFIX}completion"}
TOKEN_TEXTS = {"107": "{", "260": " the", "81": "a"}
"""Some of SmolLM2's tokens. A master goes on only if it is told the length of their text."""
ODD_TOKENS = ["0", "1", "2", "190", "49151", "49152", "-1", "+5", "1_0", "٣", "1.5", "9" * 5000]


def pattern(random, depth=4):
    if not depth:
        return random.choice(ATOMS)
    inner, other = (pattern(random, random.randrange(depth)) for _ in range(2))
    low, high = sorted(random.choices(COUNTS, k=2))
    return random.choice(
        [
            *(inner + other, f"({inner}|{other})", f"({inner})*", f"({inner})+?", f"^{inner}$"),
            *(f"({inner}){{{high}}}", f"({inner}){{{low},{high}}}", f"(({inner}){{300}}){{300}}"),
            *(f"(a|b)*a(a|b){{{low}}}", f"(?={inner})", f"({inner}", "(" * 200 + inner + ")" * 200),
        ]
    )


def schema(random, depth=4):
    def some():
        return [schema(random, random.randrange(depth)) for _ in range(random.randint(1, 4))]

    def bounds(*names):
        return {name: random.choice(COUNTS) for name in names if random.random() < 0.5}

    leaves = [
        lambda: {"type": "string", "pattern": pattern(random), **bounds("maxLength")},
        lambda: {"type": "string", **bounds("minLength", "maxLength")},
        lambda: {"type": "string", "format": random.choice(FORMATS)},
        lambda: {"type": "integer", **bounds("minimum", "maximum", "multipleOf")},
        lambda: {"type": "number", "minimum": random.choice(ODD_VALUES[:13]), "multipleOf": 0.001},
        lambda: {"enum": [f"{n:x}" * 3 for n in range(random.choice(COUNTS[:8]))]},
        lambda: {"const": copy.deepcopy(random.choice(ODD_VALUES))},
        lambda: {"$ref": random.choice(["#", "#/$defs/0", "#/properties/k0", "#/nowhere"])},
        lambda: {"type": random.choice(["boolean", "null", "object", "array", ["string", "null"]])},
    ]
    branches = [
        lambda: {random.choice(["anyOf", "oneOf", "allOf"]): some()},
        lambda: {"type": "array", "items": some()[0], **bounds("minItems", "maxItems")},
        lambda: {"type": "array", "prefixItems": some()},
        lambda: {"patternProperties": {pattern(random): some()[0]}, **bounds("minProperties")},
        lambda: {"$defs": {"0": some()[0]}, **some()[0]},
        lambda: _object(some()),
        lambda: _object(some()),
    ]
    return random.choice(leaves + branches * 2 * bool(depth))()


def _object(values):
    properties = {f"k{index}": value for index, value in enumerate(values)}
    return {"type": "object", "properties": properties, "required": list(properties)[::2]}


def _large_schema(random):
    """A small text that expands to much more: a long chain, or a product of alternatives."""
    length = random.choice([10, 40, 300, 1000, 3000])
    link = random.choice(
        [
            lambda ref: _object([ref]),
            lambda ref: {"type": "array", "items": ref},
            lambda ref: {"anyOf": [ref, ref]},
            lambda ref: {"allOf": [ref, {"anyOf": [{"minLength": 1}, {"maxLength": 9}]}]},
            lambda ref: ref,
        ]
    )
    return ref_chain(length, link)


def request(random):
    """Returns a path and a body, which is valid about half of the time."""
    shape = _large_schema(random) if random.random() < 0.1 else schema(random)
    text = random.choice(["Hello", "word ", "語", " ", "<|im_start|>", "\n", "🙂"])
    text *= random.choices([1, 50, 2000, 400_000], [20, 5, 2, 1])[0]
    function = {"name": "f", "parameters": _object([shape]), "strict": random.random() < 0.5}
    function["parameters"]["$defs"] = shape.get("$defs", {})
    options = [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": shape}}},
        {"n": random.choice([2, 16, 128])},
        {"stream": True},
        {"min_tokens": 1, "ignore_eos": random.random() < 0.5},
        {"stop": ["a", text[:300]]},
        {"logit_bias": {str(random.randrange(50_000)): random.choice([-100, 100])}},
        {"temperature": random.choice([0, 1e-30, 2]), "top_p": random.choice([0, 1e-30, 1])},
        {"frequency_penalty": 2, "repetition_penalty": random.choice([0.01, 100])},
    ]
    if random.random() < 0.8:
        path, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}
        tools = [{"type": "function", "function": function}]
        options.append({"tools": tools, "tool_choice": random.choice(["auto", "required"])})
        options.append({"logprobs": True, "top_logprobs": 20})
    else:
        path, body = "/v1/completions", {"prompt": random.choice([text, [text, "a"], [1, 2]])}
        options += [{"logprobs": 20}, {"echo": True}, {"suffix": text}]
    for index, option in enumerate(options):
        if random.random() < (0.25 if index else 0.6):
            body |= option
    if random.random() < 0.25:
        return RELAY_PATHS[path], _encoded(random, _relay_body(random, body))
    if random.random() < 0.3:
        path, body = copy.deepcopy(random.choice(list(BODIES.items())))
        body["stream"] = random.random() < 0.5
        _replace_a_value(random, body)
    elif random.random() < 0.2:
        _replace_a_value(random, body)
    return path, _encoded(random, body | {"max_tokens": random.choice([1, 8, 40])})


def pooling_request(random):
    """Like `request`, for an embedder or a reranker."""
    path, body = copy.deepcopy(random.choice(list(POOLING_BODIES.items())))
    text = random.choice(["w1 ", "語", " ", "[SEP] ", "\0"])
    text *= random.choices([1, 300, 400_000], [20, 5, 1])[0]
    for name in body.keys() & {"input", "documents", "texts"} if random.random() < 0.5 else ():
        body[name] = [text] * random.choice([1, 3, 3, 9000 if len(text) < 9 else 2])
    if random.random() < 0.5:
        _replace_a_value(random, body)
    return path, _encoded(random, body)


def _relay_body(random, params):
    """What a gateway sends to a master, often with the progress of replies to go on with."""
    prompts = 2 if isinstance(params.get("prompt"), list) and "a" in params["prompt"] else 1
    choices = [_progress(random) for _ in range(prompts * params.get("n", 1))]
    if random.random() < 0.5:  # Among many choices, one would nearly always be wrong.
        choices = [dict(choices[0]) for _ in choices]
    resume = {"seed": random.getrandbits(63), "fingerprint": {}, "choices": choices}
    body = {
        "params": params | {"max_tokens": random.choice([1, 8, 40, 40])},
        "resume": resume,
        "ignored": [random.choice(["user", "a\r\nb: c", "語", "x" * 10_000])],
        "names": {"messages": "input", "prompt": "", "think": "a\nb"},
    }
    if random.random() < 0.4:
        _replace_a_value(random, random.choice([body, resume, choices[0]]))
    return body


def _progress(random):
    count = random.choices([0, 1, 7, 39, 5000], [3, 6, 6, 2, 1])[0]
    tokens = random.choices([*TOKEN_TEXTS], k=count)
    characters = sum(len(TOKEN_TEXTS[token]) for token in tokens)
    if random.random() < 0.15:
        tokens.insert(random.randint(0, count), random.choice(ODD_TOKENS))
    flags = {"begun": random.random() < 0.7, "finished": random.random() < 0.1}
    return {"tokens": " ".join(tokens), "characters": characters, **flags}


def _encoded(random, body):
    data = json.dumps(body).encode()
    if random.random() < 0.1:
        at = random.randrange(len(data))
        insert = random.choice([b"", b"\xff", b"[" * 5000, b'"', b"1e999", b"\\u"])
        data = data[:at] + insert + data[at + random.choice([0, 1, len(data)]) :]
    return data


def _replace_a_value(random, value):
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if value[key] and isinstance(value[key], dict | list) and random.random() < 0.7:
        _replace_a_value(random, value[key])
    else:
        value[key] = copy.deepcopy(random.choice(ODD_VALUES))
