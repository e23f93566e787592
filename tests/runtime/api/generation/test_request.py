from hypothesis import given, settings

from cake_runtime.api.bodies import parse_object
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.request import ChatRequest
from cake_runtime.api.openai.request import translate_chat
from tests.runtime.fuzz import mutations

CHAT = (
    b'{"messages":[{"role":"user","content":[{"type":"text","text":"hi"}]}],"stream":true,'
    b'"stream_options":{"include_usage":true},"stop":["a"],"seed":1,"top_p":0.5,"n":1}'
)


@settings(max_examples=1000)
@given(mutations(CHAT))
def test_a_fuzzed_body_parses_or_gets_400(body):
    try:
        assert isinstance(translate_chat(parse_object(body)).params, ChatRequest)
    except ApiError as error:
        assert error.status == 400
