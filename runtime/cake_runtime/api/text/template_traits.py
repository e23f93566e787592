"""What a chat template can do."""

from dataclasses import dataclass, field

from cake_runtime.api.text.reasoning_controls import ReasoningControls


@dataclass(frozen=True)
class TemplateTraits:
    variables: frozenset[str] = frozenset()
    reasoning: ReasoningControls = field(default_factory=ReasoningControls)
