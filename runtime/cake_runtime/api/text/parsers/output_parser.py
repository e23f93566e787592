"""The streaming tool call parser and reasoning parser.

It splits a reply's text into reasoning, content and tool calls as the text arrives, in the formats
that dialects.py defines. The result does not depend on how the text is cut. It does no I/O.
"""

from cake_runtime.api.text.dialects import CHANNELS, ReasoningFormat
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.literals import is_json
from cake_runtime.api.text.parsers.call_reader import CallReader
from cake_runtime.api.text.parsers.harmony import read_messages
from cake_runtime.api.text.parsers.parts import OutputPart as OutputPart
from cake_runtime.api.text.parsers.parts import PartCollector
from cake_runtime.api.text.parsers.parts import PartKind as PartKind
from cake_runtime.api.text.parsers.response_template import TemplateReader
from cake_runtime.api.text.scanner import MAX_HELD_CHARACTERS as MAX_HELD_CHARACTERS
from cake_runtime.api.text.scanner import Scanner, Step, finish


class OutputParser:
    """Parses reasoning and tool calls incrementally. Each `push` resumes one generator."""

    def __init__(self, output_grammar: OutputGrammar) -> None:
        self._grammar, self._scanner = output_grammar, Scanner()
        self._parts = PartCollector(output_grammar.tool_config)
        self._formats = output_grammar.tool_config.formats if output_grammar.tool_config else []
        self._triggers = {t: each for each in self._formats for t in each.triggers}
        self._steps = self._read()

    def push(self, piece: str) -> list[OutputPart]:
        self._scanner.feed(piece)
        next(self._steps, None)
        return self._parts.drain()

    def flush(self) -> list[OutputPart]:
        """Ends the reply. The last parts may hold a whole call."""
        self._scanner.end()
        finish(self._steps)
        self._parts.close()
        return self._parts.drain()

    def _read(self) -> Step[None]:
        grammar, scanner, parts = self._grammar, self._scanner, self._parts
        thinking = grammar.thinking
        if grammar.starts_in_reasoning and not grammar.prefilled:
            parts.markup()
        if grammar.response_template:
            reader = TemplateReader(grammar, parts, self._parse_markup)
            yield from scanner.until((), reader.push)
            reader.flush()
        elif thinking == CHANNELS:
            unfinished = parts.content if grammar.prefilled else None
            yield from read_messages(
                scanner, parts, parts.reasoning if grammar.starts_in_reasoning else unfinished
            )
        else:
            opened = thinking and not grammar.prefilled and (yield from self._skip(thinking.opener))
            if thinking and (opened or grammar.starts_in_reasoning):
                yield from self._reasoning(thinking)
            yield from self._answer(thinking)

    def _skip(self, marker: str) -> Step[bool]:
        if found := bool(marker) and (yield from self._scanner.skip_words(marker)):
            self._parts.markup()
        return found

    def _reasoning(self, thinking: ReasoningFormat) -> Step[None]:
        # A scanner of its own keeps an unfinished call from running past the end of the reasoning.
        scanner, parts, thoughts = self._scanner, self._parts, Scanner()
        steps = self._thoughts(thoughts)

        def forward(text: str) -> None:
            thoughts.feed(text)
            next(steps)

        closer = yield from scanner.until([thinking.closer], forward)
        scanner.take(len(closer))
        thoughts.end()
        text, calls = finish(steps)
        if calls and (yield from self._stand(calls)):
            _replay(calls, parts)
        else:
            parts.reasoning(text)
        if closer:
            parts.markup()

    def _thoughts(self, scanner: Scanner) -> Step[tuple[str, list[OutputPart]]]:
        """Emits the reasoning, except for calls at its end. Returns their text and their parts."""
        emit = self._parts.reasoning
        while trigger := (yield from scanner.until(list(self._triggers), emit)):
            start, drafts = scanner.mark(), PartCollector(self._grammar.tool_config)
            while trigger:
                stray = yield from CallReader(scanner, self._triggers[trigger], drafts).read()
                if stray:
                    break
                yield from scanner.space()
                if not (yield from scanner.peek()):
                    return scanner.since(start), drafts.drain()
                trigger = yield from scanner.ahead(*self._triggers)
            emit(scanner.since(start))
        return "", []

    def _stand(self, calls: list[OutputPart]) -> Step[bool]:
        """Whether calls that end the reasoning are meant, and are not a draft for the answer."""
        yield from self._scanner.space()
        if not (yield from self._scanner.peek()):
            return True
        arguments = "".join(part.text if part.kind == "arguments" else "," for part in calls)
        valid = is_json(f"[null{arguments}]")
        return valid and not (yield from self._scanner.ahead(*self._triggers))

    def _answer(self, thinking: ReasoningFormat | None) -> Step[None]:
        scanner, parts = self._scanner, self._parts
        closer = ""
        if thinking and (self._grammar.prefilled or (yield from self._skip(thinking.answer))):
            closer = thinking.answer_closer
        if self._formats and not self._grammar.prefilled:
            parts.content((yield from scanner.space()))
        for each in self._formats:
            if not each.after_text and (yield from scanner.ahead(each.opener or "{")):
                parts.content((yield from CallReader(scanner, each, parts).read()))
        triggers = {text: each for text, each in self._triggers.items() if each.after_text}
        # The strings of a JSON answer may hold anything.
        if self._grammar.schema is not None and not (yield from scanner.ahead(*triggers)):
            triggers = {}
        while marker := (yield from scanner.until([*triggers, closer], parts.content)):
            if marker in triggers:
                parts.content((yield from CallReader(scanner, triggers[marker], parts).read()))
                continue
            text = scanner.take(len(marker)) + (yield from scanner.space())
            if (yield from scanner.peek()) and not (yield from scanner.ahead(*triggers)):
                parts.content(text)

    def _parse_markup(self, text: str) -> None:
        """Reads the markup of a call that the checkpoint's response template has rejected."""
        parser = OutputParser(OutputGrammar(tool_config=self._grammar.tool_config))
        _replay(parser.push(text) + parser.flush(), self._parts)


def _replay(found: list[OutputPart], parts: PartCollector) -> None:
    for kind, text in found:
        if kind == "name":
            parts.call(text)
        else:
            (parts.arguments if kind == "arguments" else parts.content)(text)
