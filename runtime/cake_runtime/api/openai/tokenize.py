"""POST /tokenize and /detokenize, in the forms of both vLLM and llama.cpp."""

from functools import partial
from typing import Annotated

import msgspec
from aiohttp import web

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json, Leniency
from cake_runtime.api.generation.model_service import FromPrompt, ModelService
from cake_runtime.api.generation.sampling import check_tokens
from cake_runtime.api.generation.service import MAX_COUNTED_TOKENS
from cake_runtime.api.openai.request import translate_chat
from cake_runtime.api.text.tokenizer import Tokenizer

_BYTES_PER_TOKEN = 4
"""About what text takes. Encoding needs some hundred bytes for each token, so text has a limit."""
_LENIENCY = Leniency(
    aliases={"content": "prompt", "add_special": "add_special_tokens"},
    harmless={"model"},
    neutral={"parse_special": [True]},
)


class _Text(msgspec.Struct):
    prompt: str
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    with_pieces: bool = False


class _Tokens(msgspec.Struct):
    tokens: list[Annotated[int, msgspec.Meta(ge=0)]]


def routes(service: ModelService) -> list[web.RouteDef]:
    return [
        web.post("/tokenize", service.answering(partial(_tokenize, service))),
        web.post("/detokenize", service.answering(partial(_detokenize, service))),
    ]


def _tokenize(service: ModelService, given: Json, ignored: list[str]) -> Json | FromPrompt:
    if "messages" in given:
        own = {name: given.pop(name, None) for name in ("return_token_strs", "with_pieces")}
        options = _LENIENCY.read(own | {"prompt": ""}, _Text, ignored)
        return FromPrompt(translate_chat(given), partial(_listing, service, options))
    options = _LENIENCY.read(given, _Text, ignored)
    limit = _BYTES_PER_TOKEN * max(service.context, MAX_COUNTED_TOKENS)
    if len(options.prompt.encode()) > limit:
        raise ApiError(f"the text is over {limit:,} bytes; send it in parts", status=413)
    # vLLM, which takes `prompt`, adds special tokens by default. llama.cpp does not.
    add = options.add_special_tokens
    tokens = service.tokenizer.encode(options.prompt, "prompt" in given if add is None else add)
    return _listing(service, options, tokens)


def _listing(service: ModelService, options: _Text, tokens: list[int]) -> Json:
    spelt = options.with_pieces or options.return_token_strs
    pieces = _pieces(service.tokenizer, tokens) if spelt else {}
    entries = {token: {"id": token, "piece": piece} for token, piece in pieces.items()}
    return {
        "count": len(tokens),
        "max_model_len": service.context,
        "tokens": [entries[token] for token in tokens] if options.with_pieces else tokens,
        "token_strs": [pieces[token] for token in tokens] if options.return_token_strs else None,
    }


def _pieces(tokenizer: Tokenizer, tokens: list[int]) -> dict[int, str]:
    """Decodes each token after another, because SentencePiece drops a text's first space."""
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    lead = tokenizer.encode("a", add_special_tokens=False)
    start = len(decode(lead))
    return {token: decode([*lead, token])[start:] for token in set(tokens)}


def _detokenize(service: ModelService, given: Json, ignored: list[str]) -> Json:
    tokenizer, tokens = service.tokenizer, _LENIENCY.read(given, _Tokens, ignored).tokens
    check_tokens(tokens, tokenizer, "tokens")
    text = tokenizer.decode(tokens, skip_special_tokens=False)
    return {"prompt": text, "content": text}
