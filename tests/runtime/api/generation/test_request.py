"""In every protocol, a damaged body gives a request or a refusal."""

import copy
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake_runtime.api.anthropic import request as anthropic
from cake_runtime.api.byte_cache import ByteCache
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.request import CommonParameters
from cake_runtime.api.ollama import request as ollama
from cake_runtime.api.openai import request as openai
from cake_runtime.api.responses import request as responses
from cake_runtime.api.responses.store import ResponseStore
from tests.runtime.api.bodies_by_route import BODIES, places

TRANSLATORS = {
    "/v1/chat/completions": openai.translate_chat,
    "/v1/completions": openai.translate_completion,
    "/v1/responses": partial(responses.translate, ResponseStore(ByteCache())),
    "/v1/messages": anthropic.translate,
    "/api/chat": ollama.translate_chat,
    "/api/generate": ollama.translate_generate,
}
ODD_VALUES = [None, True, -1, 10**30, 0.5, "", "x", [], [None], [1], [[]], [{}], {}, {"type": []}]


def check(path, body):
    try:
        assert isinstance(TRANSLATORS[path](body).params, CommonParameters)
    except ApiError as error:
        assert error.status == 400


@pytest.mark.parametrize("path", BODIES)
def test_an_odd_value_in_any_place_is_translated_or_refused(path):
    assert TRANSLATORS[path](copy.deepcopy(BODIES[path]))
    for index in range(len(places(BODIES[path]))):
        for value in ODD_VALUES:
            parent, key = places(body := copy.deepcopy(BODIES[path]))[index]
            parent[key] = value
            check(path, body)


@settings(max_examples=600)
@given(st.sampled_from(list(BODIES)), st.randoms(use_true_random=True))
def test_values_moved_about_are_translated_or_refused(path, random):
    body, donors = copy.deepcopy(BODIES[path]), places(copy.deepcopy(BODIES))
    for _ in range(2):
        (parent, key), (donor, name) = random.choice(places(body)), random.choice(donors)
        own_name = isinstance(parent, dict) and isinstance(name, str) and random.random() < 0.5
        parent[name if own_name else key] = copy.deepcopy(donor[name])
    check(path, body)
