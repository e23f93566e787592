"""Renders a model's chat template to text."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from cake_runtime.api.errors import ApiError
from cake_runtime.api.text.dialects import ReasoningFormat
from cake_runtime.api.text.templates.template_source import undeclared_variables, with_early_exits
from cake_runtime.api.text.tools import Message, Schema

_CUT = "PrefillGoesHere"
_QUESTION = "QuestionGoesHere"
_GIVEN = {"self", "messages", "conversations", "raise_exception", "strftime_now"}


class TemplateRefusal(ApiError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the model's chat template refuses this: {reason[:300]}", "messages")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        given = tokenizer.chat_template or ""
        sources: dict[str, str] = given if isinstance(given, dict) else {"default": given}
        self.source = sources.get("default") or next(iter(sources.values()))
        self._faster = {source: with_early_exits(source) for source in sources.values()}
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        names = frozenset().union(*map(undeclared_variables, sources.values()))
        self.variables = names - {*_GIVEN, *tokenizer.special_tokens_map, *arguments}
        """The variables that a request may set."""
        self._no_tools: list[Schema] | None = None
        self._needs_parts = False
        """Whether it reads even a plain text only as a list of parts, as SmolVLM's does."""
        if self._question() is None:  # A template for tools may loop over them regardless.
            self._no_tools = []
            self._no_tools = None if self._question() is None else []
        if _QUESTION not in (self._question() or ""):
            self._needs_parts = True
            self._needs_parts = _QUESTION in (self._question() or "")

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        listed = list(tools) or self._no_tools
        try:
            source = self._tokenizer.get_chat_template(tools=listed)
            text: str = self._tokenizer.apply_chat_template(
                list(map(_in_parts, messages) if self._needs_parts else messages),
                tools=listed,
                chat_template=self._faster[source],
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **(variables or {}),
            )
        except Exception as error:  # A template is a program, so it can raise anything.
            raise TemplateRefusal(str(error)) from None
        return text

    def render_prefill(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema],
        variables: Mapping[str, Any],
        thinking: ReasoningFormat | None,
    ) -> str:
        """A prompt that ends with the last message's text, even if the template trims it."""
        *earlier, last = messages
        text = last["content"]
        stand_in: Any = _CUT
        if isinstance(text, list):
            text, stand_in = text[-1]["text"], [*text[:-1], {"type": "text", "text": _CUT}]
        if thinking and earlier and text.startswith(thinking.opener):
            return _with_reasoning(self.render(earlier, tools, variables), text, thinking)
        whole = self.render([*earlier, last | {"content": stand_in}], tools, variables, False)
        start, found, _ = whole.rpartition(_CUT)
        return (start if found else self.render(earlier, tools, variables)) + str(text)

    def _question(self) -> str | None:
        try:
            return self.render([{"role": "user", "content": _QUESTION}])
        except TemplateRefusal:
            return None


def _in_parts(message: Message) -> Message:
    text = message.get("content")
    return (
        message | {"content": [{"type": "text", "text": text}]}
        if isinstance(text, str)
        else message
    )


def _with_reasoning(prompt: str, text: str, thinking: ReasoningFormat) -> str:
    """Appends a text that opens the reasoning, which the prompt may have opened or closed too."""
    opener, end = thinking.opener.rstrip(), prompt.rstrip()
    if end.endswith(opener):
        rest = text.removeprefix(opener)
        return prompt + (rest if end == prompt else rest.lstrip("\n"))
    if end.endswith(thinking.closer) and not thinking.answer:
        prompt = end.removesuffix(thinking.closer).rstrip().removesuffix(opener)
    return prompt + text
