"""The parts of a model that the master loads: tokenizer, chat template and generation config."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import msgspec
import tokenizers
from transformers.utils.chat_template_utils import encode_marked_chat

from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.families import text_config
from cake_runtime.api.errors import ApiError, ContextOverflow
from cake_runtime.api.text.dialects import Dialect
from cake_runtime.api.text.grammars.grammar import GrammarCompiler
from cake_runtime.api.text.grammars.grammar_client import GrammarClient
from cake_runtime.api.text.grammars.grammar_messages import Vocabulary
from cake_runtime.api.text.parsers.response_template import usable_template
from cake_runtime.api.text.templates.chat_template import ChatTemplate
from cake_runtime.api.text.templates.control_tokens import ControlTokens, Escaped
from cake_runtime.api.text.templates.infill import InfillFormat
from cake_runtime.api.text.templates.template_probe import probe
from cake_runtime.api.text.tokenizer_loader import GenerationConfig as GenerationConfig
from cake_runtime.api.text.tokenizer_loader import load_tokenizer, tokenizer_folder

_PIECE_CHARACTERS = 8192
_TOKENS_PER_CUT = 8
"""More than the tokens that cutting a text in the middle of a word adds to its count."""


class Tokenizer:
    """Wraps a Hugging Face tokenizer: renders chat templates, encodes prompts, decodes tokens."""

    def __init__(self, model: str, checkpoint: Checkpoint) -> None:
        self._tokenizer, self.defaults = load_tokenizer(model, checkpoint)
        # The first `encode` would clear these settings, and so change the digest.
        self._tokenizer.backend_tokenizer.no_truncation()
        self._tokenizer.backend_tokenizer.no_padding()
        vocabulary = self._tokenizer.get_vocab()
        self._infill = InfillFormat.of(vocabulary)
        self.can_infill = self._infill is not None
        self.infill_end_tokens = frozenset(self._infill.ends.values() if self._infill else ())
        self.model_config = checkpoint.config
        self.folder = partial(tokenizer_folder, model, checkpoint)
        # A tokenizer need not mark the image token as special, yet no client's text may yield it.
        image = checkpoint.config.get("image_token_id", checkpoint.config.get("image_token_index"))
        more = [text for text, token in vocabulary.items() if token == image]
        self._control = ControlTokens(
            self._tokenizer, [*more, *(self._infill.ends if self._infill else ())]
        )
        self.template = ChatTemplate(self._tokenizer)
        self.chat_template = self.template.source
        self.traits = probe(self.template)
        self._added = self._tokenizer.get_added_vocab()
        self.dialect = Dialect.of(
            self._tokenizer.chat_template or "", usable_template(self._tokenizer.response_template)
        )
        self._decoder = _decoder(self._tokenizer, self.dialect.markup)
        self._longest_token = max(map(len, vocabulary))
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

    @property
    def wrapped(self) -> Any:
        return self._tokenizer

    @cached_property
    def digest(self) -> str:
        """Equal for tokenizers that give a request the same prompt, sampling and end tokens."""
        settings = self._tokenizer.chat_template, self.defaults, sorted(self.end_tokens)
        rules = self._tokenizer.backend_tokenizer.to_str().encode()
        return hashlib.sha256(rules + msgspec.json.encode(settings)).hexdigest()[:16]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Control tokens in the text are encoded as control tokens. There is never a second BOS."""
        bos = self._tokenizer.bos_token
        add = add_special_tokens and not (bos and text.startswith(bos))
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=add, verbose=False)
        return tokens

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        try:
            text: str = self._decoder.decode(tokens, skip_special_tokens=skip_special_tokens)
        except OverflowError:
            raise ApiError(f"token ids go from 0 to {self.vocab_size - 1}", "tokens") from None
        return text

    def warm_up(self) -> None:
        """Starts the grammar server, which needs seconds, before a request has to wait for it."""
        self.grammars.start()

    @cached_property
    def grammar_compiler(self) -> GrammarCompiler:
        """A compiler in this process, which a schema can crash. The API uses `grammars`."""
        return GrammarCompiler(*msgspec.structs.astuple(self._vocabulary()))

    def escape(self, value: Any) -> Any:
        """Marks the control tokens in a JSON value, so that `prompt` encodes them as plain text."""
        return self._control.escape(value)

    def prompt(
        self,
        messages: Sequence[dict[str, Any]],
        context: int,
        tools: Sequence[dict[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        expand: Callable[[str], str] = str,
    ) -> list[int]:
        """Renders and encodes a chat, and checks that the context leaves room for a reply.

        Control tokens inside messages are encoded as plain text. `expand` replaces the images'
        placeholders.
        """
        if not self.chat_template:
            raise ApiError(
                "this model has no chat template; use /v1/completions, or serve its Instruct or "
                "Chat variant"
            )
        variables = variables or {}
        for name in variables:
            self._check_variable(name)
        self._refuse_by_length(_text_length([messages, tools, variables]), context, "messages")
        if token := self._control.in_keys([tools, variables]):
            raise ApiError(f"a key holds the control token {token}; rename it")
        marked = messages if isinstance(messages, Escaped) else self.escape(messages)
        tools, settings = self.escape([tools, variables])
        if continue_final_message:
            text = self.template.render_prefill(marked, tools, settings, self.dialect.thinking)
        else:
            text = self.template.render(marked, tools, settings)
        text = expand(self._control.restore_marks(text))
        return self._checked(self._encode_marked(text, context, "messages"), context, "messages")

    def raw_prompt(self, prompt: str | list[int], context: int) -> list[int]:
        """Encodes a completion prompt. Control tokens in the text are encoded as control tokens."""
        if isinstance(prompt, list):
            return self._checked(prompt, context, "prompt")
        self._refuse_if_far_too_long(prompt, context, "prompt")
        return self._checked(self.encode(prompt), context, "prompt")

    def infill_prompt(self, prefix: str, suffix: str, context: int) -> list[int]:
        """Asks for the text between the two. Control tokens in them are encoded as plain text."""
        if self._infill is None:
            raise ApiError(
                "this model has no tokens for filling in the middle of a text; leave out suffix, "
                "or serve a code model such as Qwen2.5-Coder",
                "suffix",
                "unsupported_parameter",
            )
        self._refuse_by_length(len(prefix) + len(suffix), context, "prompt")
        prefix, suffix = self.escape([prefix, suffix])
        before = self._encode_marked(prefix, context, "prompt")
        after = self._encode_marked(suffix, context, "prompt")
        newline = self.encode("\n", add_special_tokens=False)
        # SentencePiece puts a space before a text, which a suffix must not get.
        if len(newline) > 1:
            longer = self._encode_marked(f"\n{suffix}", context, "prompt")
            after = longer[len(newline) :] if longer[: len(newline)] == newline else after
        framed = self.encode("\n")
        start = framed[: framed.index(newline[0])] if newline else []
        return self._checked(start + self._infill.prompt(before, after), context, "prompt")

    def _encode_marked(self, text: str, context: int, param: str) -> list[int]:
        self._refuse_if_far_too_long(text, context, param)
        try:
            return encode_marked_chat(self._tokenizer, text)
        except ValueError as error:
            raise ApiError(f"this text cannot be encoded: {error}", param) from None

    def _refuse_by_length(self, characters: int, context: int, param: str) -> None:
        if characters > context * self._longest_token:
            raise ContextOverflow(characters // self._longest_token, context, param, exact=False)

    def _refuse_if_far_too_long(self, text: str, context: int, param: str) -> None:
        """Counts piece by piece, so that a refusal costs no more than a prompt that fits.

        Encoding a whole text takes some hundred bytes of memory for each token.
        """
        if len(text.encode()) <= 2 * context:
            return
        self._refuse_by_length(len(text), context, param)
        least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            tokens = self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
            least += len(tokens) - _TOKENS_PER_CUT
            if least > context:
                raise ContextOverflow(least, context, param, exact=False)

    def _checked(self, tokens: list[int], context: int, param: str) -> list[int]:
        if len(tokens) >= context:
            raise ContextOverflow(len(tokens), context, param)
        if not tokens or min(tokens) < 0 or max(tokens) >= self.vocab_size:
            raise ApiError("the prompt has no tokens, or some that the model lacks", param)
        return tokens

    def _check_variable(self, name: str) -> None:
        if name not in self.template.variables:
            raise ApiError(
                f"the model's chat template does not take {name[:64]!r}; leave it out",
                name if name == "reasoning_effort" else "chat_template_kwargs",
                "unsupported_parameter",
            )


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
