"""Describes the structure of a reply, and writes the Lark grammar that enforces it. No I/O."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cake_runtime.api.text.dialects import (
    CHANNEL,
    CHANNELS,
    CONSTRAIN,
    END,
    ENVELOPE_KEYS,
    HARMONY,
    MESSAGE,
    ReasoningFormat,
)
from cake_runtime.api.text.grammars.calls_grammar import (
    arguments_by_name,
    calls_after,
    mentions,
    object_start,
)
from cake_runtime.api.text.grammars.lark import GAP, SPACE, LarkRules, one_of
from cake_runtime.api.text.tools import Schema, ToolConfig, ToolDefinition


@dataclass(frozen=True)
class OutputGrammar:
    """What a reply may contain: reasoning, tool calls, and text that may have to match a schema."""

    thinking: ReasoningFormat | None = None
    starts_in_reasoning: bool = False
    """Whether the prompt has opened the reasoning, and not closed it."""
    tool_config: ToolConfig | None = None
    schema: Schema | None = None
    """The JSON schema that the answer must match."""
    prefilled: bool = False
    """Whether the prompt ends in the middle of the reasoning's text, or else of the answer's."""
    response_template: dict[str, Any] | None = None
    """If set, this reads the reply, starting with `prompt_tail`."""
    prompt_tail: str = ""

    @property
    def constrained(self) -> bool:
        """Whether a grammar must run. Otherwise the reply is only parsed."""
        return self.schema is not None or bool(self.tool_config and self.tool_config.constrained)

    @property
    def uses_hints(self) -> bool:
        """Whether the grammar follows the schema of a tool that is not strict."""
        config = self.tool_config
        return bool(config and config.required and not all(tool.strict for tool in config.tools))

    def with_tools(self, change: Callable[[ToolDefinition], ToolDefinition]) -> "OutputGrammar":
        if not (config := self.tool_config):
            return self
        return replace(self, tool_config=replace(config, tools=list(map(change, config.tools))))


def to_lark(output_grammar: OutputGrammar, special: Mapping[str, int]) -> str:
    """The grammar in llguidance's Lark syntax. `special` tokens match by id."""
    rules = LarkRules(special)
    if output_grammar.thinking == CHANNELS:
        return rules.grammar(_messages(rules, output_grammar))
    return rules.grammar(_ReplyWriter(rules, output_grammar).reply())


class _ReplyWriter:
    def __init__(self, rules: LarkRules, output_grammar: OutputGrammar) -> None:
        self._rules, self._grammar = rules, output_grammar
        self._config = config = output_grammar.tool_config
        self._calls: list[str] = []
        self._calls_after_text: list[str] = []
        self._mentions: list[str] = []
        for call_format in config.formats if config else []:
            assert config
            self._mentions += mentions(rules, call_format)
            prefix = call_format.optional_prefix
            prefix = f"{rules.literal(prefix)}?" if prefix in rules.special else ""
            for marker, rest in calls_after(rules, config, call_format).items():
                self._calls.append(f"{prefix} {rules.literal(marker)} {rest}")
                if call_format.after_text:
                    self._calls_after_text.append(f"{rules.text_through(marker)} {rest}")

    def reply(self) -> str:
        rules, grammar, answer = self._rules, self._grammar, self._rules.rule(self._answer())
        thinking = grammar.thinking
        if thinking and thinking.answer_closer:
            opener, closer = rules.literal(thinking.answer), rules.literal(thinking.answer_closer)
            answer = one_of(answer, f"{SPACE} {opener} {answer} ({SPACE} {closer})?")
        if not thinking or (grammar.prefilled and not grammar.starts_in_reasoning):
            return answer
        reasoned = f"{rules.text_through(thinking.closer)} {answer}"
        if self._calls_after_text:
            # The parser accepts calls that end the reasoning, so these too must fit their schemas.
            closer = f"({rules.literal(thinking.closer)} {GAP})?"
            last = f"{one_of(*self._calls_after_text)} {GAP} {closer}"
            earlier = one_of(*self._calls_after_text, *self._mentions)
            reasoned = f"{earlier}* {one_of(reasoned, last)}"
        if grammar.starts_in_reasoning:
            return reasoned
        return one_of(f"{SPACE} {rules.literal(thinking.opener)} {reasoned}", answer)

    def _answer(self) -> str:
        config, endings = self._config, []
        if config:
            calls = self._rules.rule(f"{one_of(*self._calls)} {GAP}")
            repeats = config.parallel and config.call_format.separator is not None
            endings.append(f"{SPACE} {calls}{'+' * repeats}")
        if config and config.required:
            return endings[0]
        if self._grammar.schema is not None:
            value = self._rules.json(self._grammar.schema, strict=True)
            return one_of(*endings, f"{SPACE} {value}" if self._grammar.thinking else value)
        if not config:
            return "TEXT"
        if calls_after_text := self._calls_after_text:
            if config.parallel:
                return f"{one_of(*calls_after_text, *self._mentions)}* TEXT"
            earlier = f"{one_of(*self._mentions)}*" if self._mentions else ""
            return f"{earlier} ({one_of(*calls_after_text)} {GAP} | TEXT)"
        # Text is what starts neither like a call nor like reasoning.
        starts = [object_start(ENVELOPE_KEYS), *map(self._rules.plain, config.call_format.openers)]
        if self._grammar.thinking:
            starts.append(self._rules.plain(self._grammar.thinking.opener))
        return one_of(*endings, self._rules.terminal(rf"TEXT & ~(/\s*/ {one_of(*starts)} TEXT)"))


def _messages(rules: LarkRules, output_grammar: OutputGrammar) -> str:
    """gpt-oss's reply: any reasoning and preambles, and then an answer or one call."""
    config, schema = output_grammar.tool_config, output_grammar.schema
    channel, message = rules.literal(CHANNEL), rules.literal(MESSAGE)
    constrain = f"{SPACE} {rules.literal(CONSTRAIN)} {SPACE}"
    content_type = rules.rule(f'(({constrain} | SPACE) ("json" | "code"))? {SPACE}')
    aside = f'{channel} ("analysis" | "commentary")'
    rest = f"{rules.text_through(END)} {rules.literal(CHANNELS.closer.removeprefix(END))}"
    # A preamble is content, which has to match the schema if there is one.
    note = aside if schema is None else f'{channel} "analysis"'
    endings = []
    if config:
        for name, arguments in arguments_by_name(rules, config, HARMONY).items():
            recipient = f"{SPACE} {rules.plain(f'to=functions.{name}')}"
            header = one_of(f"{recipient} {SPACE} {aside}", f"{aside} {recipient}")
            endings.append(f"{header} {content_type} {message} {SPACE} {arguments}")
    free = schema is None and not (config and config.required)
    if free:
        endings.append(f'{channel} ("final" | "commentary") {content_type} {message} TEXT')
    elif schema is not None and not (config and config.required):
        value = rules.json(schema, strict=True)
        endings.append(f'{channel} "final" {content_type} {message} {value}')
    reply = f"({note} {message} {rest})* {one_of(*endings)}"
    if output_grammar.starts_in_reasoning:
        return f"{rest} {reply}"
    if output_grammar.prefilled:
        return one_of(f"{rest} {reply}", *["TEXT"] * free)
    return reply
