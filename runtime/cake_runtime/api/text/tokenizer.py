"""The parts of a model that the master loads: tokenizer, chat template and generation config."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jinja2
import msgspec
import tokenizers

from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.families import text_config
from cake_runtime.api.errors import ApiError
from cake_runtime.api.text.dialects import Dialect
from cake_runtime.api.text.grammar import GrammarCompiler
from cake_runtime.api.text.grammar_client import GrammarClient
from cake_runtime.api.text.grammar_messages import Vocabulary
from cake_runtime.api.text.response_template import usable_template
from cake_runtime.api.text.tokenizer_loader import GenerationConfig as GenerationConfig
from cake_runtime.api.text.tokenizer_loader import load_tokenizer

_THINKING = ("<think>", "</think>")
"""Chat templates search earlier replies for these tags, so they must not be escaped."""
_PIECE_CHARACTERS = 8192
_TOKENS_PER_CUT = 8
"""More than the tokens that cutting a text in the middle of a word adds to its count."""


class Tokenizer:
    """Wraps a Hugging Face tokenizer: renders chat templates, encodes prompts, decodes tokens."""

    def __init__(self, model: str, checkpoint: Checkpoint) -> None:
        self._tokenizer, self.defaults = load_tokenizer(model, checkpoint)
        self._tokenizer.chat_control_tokens = [
            token
            for token in self._tokenizer.get_added_vocab()
            if token.strip()
            and token in str(self._tokenizer.chat_template)
            and token not in _THINKING
        ]
        self._control = {*self._tokenizer.chat_control_tokens, *self._tokenizer.all_special_tokens}
        self._added = self._tokenizer.get_added_vocab()
        self._variables = _variables(self._tokenizer)
        self.dialect = Dialect.of(
            self._tokenizer.chat_template or "", usable_template(self._tokenizer.response_template)
        )
        self._decoder = _decoder(self._tokenizer, self.dialect.markup)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        config = text_config(checkpoint.config)
        self.vocab_size: int = config["vocab_size"]
        ends = (
            self.defaults.eos_token_id,
            config.get("eos_token_id"),
            checkpoint.config.get("eos_token_id"),
            self._tokenizer.eos_token_id,
        )
        listed = (end if isinstance(end, list) else [end] for end in ends if end is not None)
        self.end_tokens = frozenset(token for tokens in listed for token in tokens)
        self._vocabulary = partial(
            _vocabulary, self._decoder, self._added, self.vocab_size, self.end_tokens
        )
        self.grammars = GrammarClient(self._vocabulary)

    def decode(self, tokens: list[int]) -> str:
        text: str = self._decoder.decode(tokens, skip_special_tokens=True)
        return text

    def warm_up(self) -> None:
        """Starts the grammar server, which needs seconds, before a request has to wait for it."""
        self.grammars.start()

    @cached_property
    def grammar_compiler(self) -> GrammarCompiler:
        """A compiler in this process, which a schema can crash. The API uses `grammars`."""
        return GrammarCompiler(*msgspec.structs.astuple(self._vocabulary()))

    def prompt(
        self,
        messages: Sequence[dict[str, Any]],
        context: int,
        tools: Sequence[dict[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Renders and encodes a chat, and checks that the context leaves room for a reply.

        Control tokens inside messages are encoded as plain text.
        """
        if not self._tokenizer.chat_template:
            raise ApiError(
                "this model has no chat template; use /v1/completions, or serve its Instruct or "
                "Chat variant"
            )
        variables = variables or {}
        for name in variables:
            self._check_variable(name)
        given = [messages, tools, variables]
        if _text_length(given) > context * self._longest_token:
            raise _too_long(f"more than {context}", context, "messages")
        # transformers escapes control tokens in dict values, but not in keys.
        keys = "\n".join(set(_keys(given)))
        if token := next((token for token in self._control if token in keys), None):
            raise ApiError(f"a key holds the control token {token}; rename it")
        render = partial(
            self._tokenizer.apply_chat_template,
            messages,
            tools=list(tools) or None,
            add_generation_prompt=True,
            **variables,
        )
        try:
            self._refuse_if_far_too_long(render(tokenize=False), context, "messages")
            tokens: list[int] = render(sanitize_control_tokens=True, return_dict=False)
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise ApiError(f"the model's chat template refuses this: {error}", "messages") from None
        return self._checked(tokens, context, "messages")

    def raw_prompt(self, prompt: str | list[int], context: int) -> list[int]:
        """Encodes a completion prompt. Control tokens in the text are encoded as control tokens."""
        if isinstance(prompt, list):
            return self._checked(prompt, context, "prompt")
        self._refuse_if_far_too_long(prompt, context, "prompt")
        bos = self._tokenizer.bos_token
        has_bos = bool(bos) and prompt.startswith(bos)
        tokens = self._tokenizer.encode(prompt, add_special_tokens=not has_bos, verbose=False)
        return self._checked(tokens, context, "prompt")

    def _refuse_if_far_too_long(self, text: str, context: int, param: str) -> None:
        """Counts piece by piece, so that a refusal costs no more than a prompt that fits.

        Encoding a whole text takes some hundred bytes of memory for each token.
        """
        if len(text.encode()) <= 2 * context:
            return
        least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            tokens = self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
            least += len(tokens) - _TOKENS_PER_CUT
            if least > context or len(text) > context * self._longest_token:
                raise _too_long(f"more than {context}", context, param)

    def _checked(self, tokens: list[int], context: int, param: str) -> list[int]:
        if len(tokens) >= context:
            raise _too_long(str(len(tokens)), context, param)
        if not tokens or min(tokens) < 0 or max(tokens) >= self.vocab_size:
            raise ApiError("the prompt has no tokens, or some that the model lacks", param)
        return tokens

    def _check_variable(self, name: str) -> None:
        if name not in self._variables:
            raise ApiError(
                f"the model's chat template does not take {name[:64]!r}; leave it out",
                name if name == "reasoning_effort" else "chat_template_kwargs",
                "unsupported_parameter",
            )


def _variables(tokenizer: Any) -> set[str]:
    """The template variables that a request may set, excluding transformers' own arguments."""
    code = re.findall(r"\{[{%].*?[%}]\}", str(tokenizer.chat_template), re.DOTALL)
    reserved = {"self", "messages", "conversations", *tokenizer.special_tokens_map}
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters
    return set(re.findall(r"\w+", " ".join(code))) - reserved - set(arguments)


def _decoder(tokenizer: Any, markup: str) -> tokenizers.Tokenizer:
    """A copy of the tokenizer for decoding, since prompts are encoded on another thread.

    It keeps the special tokens in `markup`, which the output parser needs.
    """
    description = msgspec.json.decode(tokenizer.backend_tokenizer.to_str())
    for token in description["added_tokens"]:
        token["special"] = token["special"] and token["content"] not in markup
    return tokenizers.Tokenizer.from_str(msgspec.json.encode(description).decode())


def _vocabulary(
    decoder: tokenizers.Tokenizer, added: dict[str, int], size: int, end_tokens: frozenset[int]
) -> Vocabulary:
    return Vocabulary(decoder.to_str(), added, size, sorted(end_tokens))


def _text_length(value: Any) -> int:
    """The total length of all the strings in a JSON value."""
    if isinstance(value, dict):
        return sum(len(key) + _text_length(item) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(_text_length, value))
    return len(value) if isinstance(value, str) else 0


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys(item)


def _too_long(tokens: str, context: int, param: str) -> ApiError:
    return ApiError(
        f"the prompt takes {tokens} tokens, which leaves no room for a reply in the context of "
        f"{context}; shorten it, or serve the model with a larger context",
        param,
        "context_length_exceeded",
    )
