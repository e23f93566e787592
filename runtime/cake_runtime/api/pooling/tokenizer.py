"""Turns a request's texts into inputs, with prompts and truncation as in sentence-transformers."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import tokenizers
from tokenizers.normalizers import Lowercase
from tokenizers.normalizers import Sequence as Normalizers

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.pooling import pooling_settings
from cake_runtime.api.errors import ApiError
from cake_runtime.api.pooling.request import PoolingRequest
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.master.pooling_job import PoolingInput

MAX_REQUEST_TOKENS = 1 << 22
MAX_READ_CHARACTERS = 1 << 20
"""The most of one text that is tokenized, which takes some hundred bytes for each character."""
_GROUP_CHARACTERS = 1 << 16
"""Texts are tokenized in groups of about this size."""
_CHARACTERS_PER_TOKEN = 8
"""More than most text takes. A text with more than that for each token allowed is read in part."""
_TOKENS_PER_CUT = 64
"""More than the tokens that change when a text is cut in the middle of a word."""
_ROLE_PROMPTS = {"query": ["query"], "document": ["document", "passage", "corpus"]}

_S = TypeVar("_S", str, list[int])


class _Template(NamedTuple):
    """The special tokens around a text, or around a pair of texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_segment: int | None
    """How many tokens after the first text the token type becomes 1, if it does."""

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class PoolingTokenizer(Tokenizer):
    """It adds special tokens and truncates by itself, since the library's settings for that would
    be shared by all threads. A query is thereby also tokenized only once."""

    def __init__(self, model: str, checkpoint: Checkpoint) -> None:
        super().__init__(model, checkpoint)
        settings = pooling_settings(checkpoint.config)
        assert settings
        self.settings = settings
        self._backend: tokenizers.Tokenizer = self._tokenizer.backend_tokenizer
        if settings.lower_case:
            own = self._backend.normalizer
            self._backend.normalizer = Normalizers([Lowercase(), own]) if own else Lowercase()
        has_types = "token_type_ids" in self._tokenizer.model_input_names
        self._frame = _template(self._backend, settings.task == "rerank", has_types)

    def inputs(self, request: PoolingRequest, context: int) -> list[PoolingInput]:
        inputs, total = list[PoolingInput](), 0
        for each in self._inputs(request, self._limit(request, context)):
            if not each.tokens:
                raise ApiError(f"{request.param}[{len(inputs)}] has no tokens", request.param)
            if (total := total + len(each.tokens)) > MAX_REQUEST_TOKENS:
                message = f"the request has over {MAX_REQUEST_TOKENS:,} tokens; send several"
                raise ApiError(message, request.param, status=413)
            inputs.append(each)
        return inputs

    def _limit(self, request: PoolingRequest, context: int) -> int:
        if (wanted := request.options.truncate_prompt_tokens) in (None, -1):
            return context
        least = self._frame.size + 1 + (request.query is not None)
        if wanted is None or not least <= wanted <= context:
            message = f"truncate_prompt_tokens must be from {least} to {context}, or -1"
            raise ApiError(f"{message} for the model's context", "truncate_prompt_tokens")
        return wanted

    def _inputs(self, request: PoolingRequest, limit: int) -> Iterator[PoolingInput]:
        options, frame, prompt = request.options, self._frame, self._prompt(request)
        texts = [each for each in request.inputs if isinstance(each, str)]
        if not texts:
            yield from self._given_tokens(request, limit)
            return
        query: list[int] = []
        if request.query is not None:
            query, prompt = next(self._encoded([prompt + request.query], limit, request)), ""
        room = max(limit - frame.size, 0)
        for index, text in enumerate(self._encoded([prompt + t for t in texts], limit, request)):
            first, second = (text, []) if request.query is None else (query, text)
            second = _cut(second, request.input_tokens or len(second), options.keeps_end)
            if len(first) + len(second) > room:
                if not options.truncates:
                    raise _too_long(request, index, len(first) + len(second) + frame.size, limit)
                kept = _longest_first(len(first), len(second), room)
                first = _cut(first, kept[0], options.keeps_end)
                second = _cut(second, kept[1], options.keeps_end)
            tokens = array("i", [*frame.before, *first, *frame.between, *second, *frame.after])
            while len(tokens) > 1 and tokens[-1] == self.settings.pad_token:
                tokens.pop()
            self._check_range(tokens, request, index)
            offset = frame.second_segment
            boundary = 0 if offset is None else len(frame.before) + len(first) + offset
            yield PoolingInput(tokens, boundary if boundary < len(tokens) else 0)

    def _given_tokens(self, request: PoolingRequest, limit: int) -> Iterator[PoolingInput]:
        """They get no prompt and no special tokens. Truncation spares those that they have."""
        options, frame = request.options, self._frame
        for index, tokens in enumerate(request.inputs):
            assert isinstance(tokens, list)
            if options.prompt_name is not None or request.role:
                name = "input_type" if request.role else "prompt_name"
                raise ApiError(f"tokens get no prompt; send texts, or leave out {name}", name)
            self._check_range(tokens, request, index)
            if len(tokens) > limit:
                if not options.truncates:
                    raise _too_long(request, index, len(tokens), limit)
                if options.keeps_end:
                    kept = frame.before if tokens[: len(frame.before)] == frame.before else []
                    tokens = kept + _cut(tokens, limit - len(kept), True)
                else:
                    kept = (
                        frame.after if _cut(tokens, len(frame.after), True) == frame.after else []
                    )
                    tokens = tokens[: limit - len(kept)] + kept
            yield PoolingInput(array("i", tokens))

    def _check_range(self, tokens: Sequence[int], request: PoolingRequest, index: int) -> None:
        if tokens and not (min(tokens) >= 0 and max(tokens) < self.vocab_size):
            raise ApiError(
                f"{request.param}[{index}] has a token that is not from 0 to "
                f"{self.vocab_size - 1}; a client that tokenizes for another model, as LangChain "
                "does without check_embedding_ctx_length=False, must send texts instead",
                request.param,
            )

    def _prompt(self, request: PoolingRequest) -> str:
        prompts, name = self.settings.prompts, request.options.prompt_name
        if name is None and request.role:
            # sentence-transformers always has these two prompts, which may be empty.
            return next((prompts[n] for n in _ROLE_PROMPTS[request.role] if n in prompts), "")
        if name is None:
            return prompts.get(self.settings.default_prompt_name or "", "")
        if name not in prompts and name not in _ROLE_PROMPTS:
            names = ", ".join(dict.fromkeys([*_ROLE_PROMPTS, *prompts]))
            raise ApiError(f"the model has no prompt {name[:64]!r}; use {names}", "prompt_name")
        return prompts.get(name, "")

    def _encoded(
        self, texts: Sequence[str], limit: int, request: PoolingRequest
    ) -> Iterator[list[int]]:
        """Each text's tokens. Of one that has many more than `limit`, only enough are given."""
        enough = limit + _TOKENS_PER_CUT
        size = min(enough * _CHARACTERS_PER_TOKEN, MAX_READ_CHARACTERS)
        keeps_end = request.options.keeps_end
        for group in _groups(texts, size):
            parts = [_cut(text, size, keeps_end) for text in group]
            for text, tokens in zip(group, self._ids(parts), strict=True):
                read = size
                while read < len(text) and len(tokens) < enough:
                    if read >= MAX_READ_CHARACTERS:
                        message = f"a text has over {MAX_READ_CHARACTERS:,} characters; split it"
                        raise ApiError(message, request.param, status=413)
                    read = min(4 * read, MAX_READ_CHARACTERS)
                    [tokens] = self._ids([_cut(text, read, keeps_end)])
                yield tokens

    def _ids(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]


def _template(backend: tokenizers.Tokenizer, is_pair: bool, has_types: bool) -> _Template:
    """Reads where the tokenizer puts its special tokens from an example."""
    example = backend.encode("a", "a" if is_pair else None)
    ids, size = example.ids, len(backend.encode("a", add_special_tokens=False).ids)
    own = [n for n, is_special in enumerate(example.special_tokens_mask) if not is_special]
    if not size or len(own) != size * (1 + is_pair):
        raise CakeError("the model's tokenizer gives no token for the letter a", "InvalidModel")
    first_end = own[size - 1] + 1
    between = ids[first_end : own[size]] if is_pair else []
    has_second = is_pair and has_types and 1 in example.type_ids
    second = example.type_ids.index(1) - first_end if has_second else None
    return _Template(ids[: own[0]], between, ids[own[-1] + 1 :], second)


def _groups(texts: Sequence[str], most: int) -> Iterator[Sequence[str]]:
    """Only the first `most` characters of a text count."""
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += min(len(text), most)
        if size >= _GROUP_CHARACTERS or end == len(texts):
            yield texts[start:end]
            start, size = end, 0


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that two texts keep. The shorter stays whole if it takes at most half."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _cut(items: _S, length: int, keeps_end: bool) -> _S:
    return items[max(len(items) - length, 0) :] if keeps_end else items[:length]


def _too_long(request: PoolingRequest, index: int, tokens: int, context: int) -> ApiError:
    # LiteLLM and other clients recognise an overflow by the first words.
    with_query = " with the query" * (request.query is not None)
    count = tokens if tokens < context + _TOKENS_PER_CUT else f"over {context}"
    return ApiError(
        f"this model's maximum context length is {context} tokens, and {request.param}[{index}] "
        f'takes {count} tokens{with_query}; shorten it, or send "truncate": true',
        request.param,
        "context_length_exceeded",
    )
