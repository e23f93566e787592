"""A prefilled assistant turn, from which the reply goes on."""

from dataclasses import replace

from cake_runtime.api.errors import ApiError
from cake_runtime.api.text.dialects import ReasoningFormat
from cake_runtime.api.text.output_grammar import OutputGrammar
from cake_runtime.api.text.tools import Message


def with_prefill(
    messages: list[Message], thinking: ReasoningFormat | None
) -> tuple[list[Message], bool]:
    """The messages to render, and whether the last one has anything to go on from."""
    *earlier, last = messages
    if last["role"] != "assistant" or "tool_calls" in last:
        raise ApiError(
            "to go on from the last message, it must be the assistant's and have no tool calls",
            "messages",
        )
    if last["content"]:
        return messages, True
    if thinking and (reasoning := last.get("reasoning_content")):
        gap = "\n" if thinking.opener[-1].isalpha() else ""  # Gemma's opener ends with a word.
        text = f"{thinking.opener}{gap}{reasoning}"
        return [*earlier, {"role": "assistant", "content": text}], True
    return earlier or [{"role": "user", "content": ""}], False


def after_prefill(
    grammar: OutputGrammar, prefill: Message, thinking: ReasoningFormat | None
) -> OutputGrammar:
    """What is left of a reply that began with the prefill."""
    answer = prefill["content"]
    if thinking and isinstance(answer, str) and answer.startswith(thinking.opener):
        _, closer, answer = answer.partition(thinking.closer)
        if not closer:
            return replace(grammar, thinking=thinking, starts_in_reasoning=True)
        answer = answer.strip()
        if thinking.answer and not answer:  # The marker of the answer is still to come.
            return replace(grammar, thinking=thinking, starts_in_reasoning=False)
    tools = grammar.tool_config
    if answer and (grammar.schema is not None or (tools and tools.required)):
        raise ApiError(
            "a reply that must match a schema or call a tool cannot go on from a prefilled answer; "
            "leave out one or the other",
            "messages",
        )
    return replace(grammar, thinking=None, starts_in_reasoning=False)
