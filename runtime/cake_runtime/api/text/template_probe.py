"""Finds what a chat template can do, by rendering small histories with it."""

from typing import Any

from cake_runtime.api.text.chat_template import ChatTemplate, TemplateRefusal
from cake_runtime.api.text.reasoning_controls import ReasoningControls
from cake_runtime.api.text.template_traits import TemplateTraits


def probe(template: ChatTemplate) -> TemplateTraits:
    def render(variables: dict[str, Any]) -> str | None:
        try:
            return template.render([{"role": "user", "content": "Hi"}], (), variables)
        except TemplateRefusal:
            return None

    reasoning = ReasoningControls.probe(render, template.variables, template.source)
    return TemplateTraits(template.variables, reasoning)
