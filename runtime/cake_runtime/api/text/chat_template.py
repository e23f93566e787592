"""Renders a model's chat template to text."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import jinja2.meta

from cake_runtime.api.errors import ApiError
from cake_runtime.api.text.tools import Message, Schema

_GENERATION_TAG = re.compile(r"\{%-?\s*(?:end)?generation\s*-?%\}")
"""transformers' own extension of Jinja."""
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
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        names = frozenset().union(*map(_undeclared, sources.values()))
        self.variables = names - {*_GIVEN, *tokenizer.special_tokens_map, *arguments}
        """The variables that a request may set."""

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=True,
                tokenize=False,
                **(variables or {}),
            )
        except Exception as error:  # A template is a program, so it can raise anything.
            raise TemplateRefusal(str(error)) from None
        return text


def _undeclared(source: str) -> set[str]:
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        tree = environment.parse(_GENERATION_TAG.sub("", source))
        return jinja2.meta.find_undeclared_variables(tree)
    except jinja2.TemplateError:  # Rendering reports it.
        return set()
