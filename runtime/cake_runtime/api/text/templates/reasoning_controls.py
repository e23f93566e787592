"""Maps the hints `think` and `reasoning_effort` to a chat template's own variables."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

EFFORT = "reasoning_effort"
_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_LEVELS = ("low", "medium", "high")
_NO_LEVEL = "no-such-level"
_SWITCHES = ("enable_thinking", "thinking", "enable_reasoning", "reasoning")


@dataclass(frozen=True)
class ReasoningControls:
    switches: tuple[str, ...] = ()
    """The variables that turn reasoning on and off."""
    levels: tuple[str, ...] = ()
    """The values that `reasoning_effort` takes, from the lowest."""
    raises: bool = False
    """Whether the template raises on a level that it does not know."""

    @classmethod
    def probe(
        cls, render: Callable[[dict[str, Any]], str | None], names: Collection[str], source: str
    ) -> "ReasoningControls":
        """`render` gives a prompt with these variables, or None if the template raises."""
        switches = tuple(
            name
            for name in _SWITCHES
            if name in names and len({render({name: on}) for on in (True, False)} - {None}) == 2
        )
        if EFFORT not in names:
            return cls(switches)
        on = dict.fromkeys(switches, True)
        prompts = {level: render(on | {EFFORT: level}) for level in (*_LEVELS, _NO_LEVEL)}
        if len(set(prompts.values())) == 1:
            return cls(switches)
        levels = [level for level in _LEVELS if prompts[level] is not None]
        if _NO_LEVEL in (prompts[_NO_LEVEL] or ""):
            # The template prints any word, but the model was trained on only a few.
            quoted = source.replace("'", '"')
            levels = [level for level in levels if level in _USUAL_LEVELS or f'"{level}"' in quoted]
        return cls(switches, tuple(levels), raises=prompts[_NO_LEVEL] is None)

    def variables(self, think: bool | None, effort: str | None) -> dict[str, Any]:
        """If the two hints disagree, `think` wins."""
        if effort not in _LEVELS or think is False or (think and effort == "none"):
            effort = None if think is None else "medium" if think else "none"
            if think and self.switches:  # The template's default level applies.
                return dict.fromkeys(self.switches, True)
        if effort is None:
            return {}
        switches: dict[str, Any] = dict.fromkeys(self.switches, effort != "none")
        if not self.levels or (switches and effort == "none" and effort not in self.levels):
            return switches
        return switches | {EFFORT: self.nearest(effort)}

    def accepts(self, effort: Any) -> bool:
        return effort in self.levels or (isinstance(effort, str) and not self.raises)

    def nearest(self, effort: Any) -> str | None:
        """The closest level that the template takes, and the higher one in a tie."""
        if effort not in _LEVELS:
            return None
        # A request for a little reasoning is not one for none.
        levels = [level for level in self.levels if level != "none" or effort == "none"]
        rank = _LEVELS.index(effort)
        return min(levels[::-1], key=lambda level: abs(_LEVELS.index(level) - rank), default=None)
