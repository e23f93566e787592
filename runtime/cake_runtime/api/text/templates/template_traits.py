"""What a chat template can do. The defaults describe one that takes every history."""

from dataclasses import dataclass, field, fields
from typing import Literal

from cake_runtime.api.text.templates.reasoning_controls import ReasoningControls

CallIds = Literal["any", "nine", "named"]
"""Mistral wants nine letters or digits. Kimi shows the id in place of the function's name."""
THINKING_BLOCK = "content"
"""The reasoning key of a template that takes reasoning as a block of the content."""


@dataclass(frozen=True)
class RoleRules:
    """The orders of roles that a template renders whole."""

    system: bool = True
    system_after_reply: bool = True
    """Whether the system message stays when the last message is not the user's."""
    several_systems: bool = True
    later_system: bool = True
    repeated_users: bool = True
    repeated_assistants: bool = True
    assistant_first: bool = True
    without_user: bool = True
    empty_user: bool = True
    empty_assistant: bool = True


@dataclass(frozen=True)
class CallRules:
    """The forms of tool calls and results that a template renders whole."""

    ids: CallIds = "any"
    arguments_as_text: bool = False
    names_on_results: bool = False
    links_results: bool = False
    """Whether the prompt shows which call a result answers, other than by their order."""
    parallel: bool = True
    stray_results: bool = True
    """Whether a result may stand anywhere but behind its call."""
    missing_results: bool = True
    user_after_calls: bool = True
    text_with_calls: bool = True
    earlier_text_with_calls: bool = True
    """Whether that text stays after the assistant has answered."""
    text_with_later_calls: bool = True
    """Whether it is also shown in turns of calls after the first."""
    text_and_reasoning_with_calls: bool = True
    text_before_calls: bool = True
    """Whether a turn of calls may follow an assistant's turn of text."""


@dataclass(frozen=True)
class HistoryRules:
    roles: RoleRules = field(default_factory=RoleRules)
    calls: CallRules | None = field(default_factory=CallRules)
    """None if the template cannot render calls and results."""
    reasoning_key: str = "reasoning_content"


STRICTEST = HistoryRules(RoleRules(*(False for _ in fields(RoleRules))), calls=None)
"""Plain turns of the user and the assistant in alternation, which any template takes."""


@dataclass(frozen=True)
class TemplateTraits:
    variables: frozenset[str] = frozenset()
    reasoning: ReasoningControls = field(default_factory=ReasoningControls)
    without_tools: HistoryRules = field(default_factory=HistoryRules)
    with_tools: HistoryRules = field(default_factory=HistoryRules)
    """A model may have a second template for tools, or a second branch in its one template."""
    lists_tools: bool | None = None
    """None if that is not known."""
    whole_schemas: bool = True
    """Whether the list of tools shows what is behind `$ref` and `anyOf`."""
    switches_with_system: bool = True
    """Whether the reasoning's switches still work beside a system message. Granite's do not."""
    switches_with_tools: bool = True
