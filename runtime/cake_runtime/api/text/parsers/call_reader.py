"""Reads tool calls as models write them, in any format that dialects.py describes."""

import re

from cake_runtime.api.text.dialects import ARGUMENT_KEYS, ENVELOPE_KEYS, NAME_KEYS, ToolCallFormat
from cake_runtime.api.text.literals import as_string, escaped, read_value, string_in
from cake_runtime.api.text.parsers.parts import MAX_NAME_CHARACTERS, PartCollector
from cake_runtime.api.text.scanner import Emit, Scanner, Step
from cake_runtime.api.text.tools import ToolDefinition

_NAME = re.compile(r"[\w./-]*")
_ID = re.compile(r"[A-Za-z0-9]*")
_KEY = re.compile(r"""[^"'\n]*""")


class CallReader:
    """Reads the calls that follow one opener."""

    def __init__(self, scanner: Scanner, call_format: ToolCallFormat, parts: PartCollector) -> None:
        self._scanner, self._format, self._parts = scanner, call_format, parts
        words = f"{call_format.tail} {call_format.closer}".split()
        self._closers = [word for word in words if word not in ("}", "]")]
        self._closers += [f"</{opener[1:]}" for opener in call_format.other_openers]
        self._stops = [*self._closers, *call_format.openers]
        self._accepted: bool | None = None
        """Whether the request allows the call that is being read. None until it has a name."""
        self._unused: list[str] = []

    def read(self) -> Step[str]:
        """Returns the text that it consumed and that belongs to no call."""
        scanner, call_format = self._scanner, self._format
        start = scanner.mark()
        opened = yield from scanner.skip(*call_format.openers)
        fenced = yield from scanner.skip_words("```json")
        listed = bool(opened) and (yield from scanner.skip_words("["))
        call_start, any_accepted = scanner.mark(), False
        if not (yield from self._call(marked=bool(opened))):
            return scanner.since(start)
        while True:
            any_accepted = any_accepted or bool(self._accepted)
            if not self._accepted:
                self._unused.append(scanner.since(call_start))
            call_start = scanner.mark()
            if not (yield from self._next_call(listed)):
                scanner.rewind(call_start)
                break
        for word in ["]"] * listed + ["```"] * fenced + self._closers:
            yield from scanner.skip_words(word)
        return "".join(self._unused) if any_accepted else scanner.since(start)

    def _next_call(self, listed: bool) -> Step[bool]:
        scanner = self._scanner
        if not (yield from scanner.skip_words(",")):
            yield from scanner.skip_words(";")
        yield from scanner.space()
        if self._format.shares_opener or (yield from scanner.ahead("{")):
            return (yield from self._call(marked=listed))
        return False

    def _call(self, marked: bool) -> Step[bool]:
        """Returns whether there is a call. Without a marker before it, JSON may be an answer."""
        self._accepted = None
        yield from self._scanner.space()
        # Models of every format fall back on a JSON object at times.
        if (yield from self._scanner.skip("{")):
            yield from self._envelope(marked)
        elif not self._format.enveloped:
            yield from self._named_call(marked or not self._format.head_opens)
        return self._accepted is not None

    def _envelope(self, marked: bool) -> Step[None]:
        """Reads an object with a name and arguments, in either order."""
        scanner, parts = self._scanner, self._parts
        name, arguments, others = "", list[str](), list[str]()
        while key := (yield from self._key()):
            if not marked and self._accepted is None and key not in ENVELOPE_KEYS:
                return
            if key == "function" and (yield from scanner.skip_words("{")):
                continue
            if key in ARGUMENT_KEYS and name and self._accepted is None:
                yield from scanner.space()
                if not (marked or name in parts.tools or (yield from scanner.ahead("{"))):
                    return
                self._accepted = parts.call(name)
                yield from self._object(parts.arguments)
            elif key in ARGUMENT_KEYS and not name:
                yield from self._object(arguments.append)
            else:
                pieces: list[str] = []
                yield from read_value(scanner, pieces.append, self._stops)
                word = string_in("".join(pieces)) or ""
                word = word if len(word.removeprefix("functions.")) <= MAX_NAME_CHARACTERS else ""
                if word and key in NAME_KEYS and not name:
                    name = word
                elif not (word and key in ("type", "id")):
                    others.append(f"{as_string(key)}: {''.join(pieces)}")
            yield from scanner.skip_words(",")
        closed = yield from scanner.skip_words("}")
        while closed and (yield from scanner.skip_words("}")):
            pass
        if self._accepted is None and name and (marked or arguments or name in parts.tools):
            self._accepted = parts.call(name)
            if arguments:
                parts.arguments("".join(arguments))
            else:  # Some models put the arguments beside the name.
                parts.arguments("{" + ", ".join(others) + "}" * closed)
                others = []
            if not closed and not arguments:
                yield from scanner.until(self._stops, parts.arguments)
        if self._accepted:
            self._unused.append(", ".join(others))

    def _key(self) -> Step[str]:
        """Consumes a quoted key with its colon, or else nothing."""
        scanner = self._scanner
        start = scanner.mark()
        yield from scanner.space()
        if quote := (yield from scanner.skip('"', "'")):
            key = yield from scanner.run(_KEY, MAX_NAME_CHARACTERS)
            if key and (yield from scanner.skip_words(f"{quote} :")):
                return key
        scanner.rewind(start)
        return ""

    def _object(self, emit: Emit) -> Step[None]:
        """Reads the arguments in an envelope, which may be a string of JSON, or null."""
        yield from self._scanner.space()
        if (yield from self._scanner.ahead("{")):
            yield from read_value(self._scanner, emit, self._stops)
            return
        pieces: list[str] = []
        yield from read_value(self._scanner, pieces.append, self._stops)
        text = "".join(pieces)
        emit("{}" if text in ("null", '""') else string_in(text) or text)

    def _named_call(self, opened: bool) -> Step[None]:
        """Without its opener, a header that no arguments follow is only mentioned."""
        scanner, call_format, parts = self._scanner, self._format, self._parts
        if not (yield from scanner.skip_words(call_format.head)):
            return
        yield from scanner.space()
        name = yield from scanner.run(_NAME, len(call_format.namespace) + MAX_NAME_CHARACTERS)
        if (yield from scanner.skip(call_format.id_prefix)):
            yield from scanner.run(_ID)
        middle = (yield from scanner.skip_words(call_format.middle)) and call_format.middle.strip()
        yield from scanner.space()
        first = call_format.tags.opener.split()[0] if call_format.tagged else "("
        closers = (word for word in self._closers if word not in call_format.middle)
        if not name or not (
            (opened and middle) or (yield from scanner.ahead("{", first, *closers))
        ):
            return
        self._accepted = parts.call(name)
        if call_format.tagged and not (yield from scanner.ahead("{")):
            yield from self._tagged_arguments(parts.tool(name))
        else:
            yield from read_arguments(scanner, parts.arguments, self._stops)
        for word in call_format.tail.split() * call_format.shares_opener:
            yield from scanner.skip_words(word)

    def _tagged_arguments(self, tool: ToolDefinition) -> Step[None]:
        scanner, tags, emit = self._scanner, self._format.tags, self._parts.arguments
        emit("{")
        separator = ""
        while (yield from scanner.skip_words(tags.opener)):
            pieces: list[str] = []
            yield from scanner.until([tags.middle.split()[0], "\n"], pieces.append)
            key = "".join(pieces).strip()
            emit(f"{separator}{as_string(key)}: ")
            separator = ", "
            is_string = bool(tags.string_middle) and (
                yield from scanner.skip_words(tags.string_middle)
            )
            if not (is_string or (yield from scanner.skip_words(tags.middle))):
                break
            yield from scanner.skip(tags.padding)
            if not (yield from self._tagged_value(tool, key, is_string)):
                return
        yield from scanner.space()
        # Arguments that are cut short or hold stray text stay invalid, so no client runs them.
        if (yield from scanner.ahead(*self._stops)):
            emit("}")
        else:
            yield from scanner.until(self._stops, emit)

    def _tagged_value(self, tool: ToolDefinition, key: str, is_string: bool) -> Step[bool]:
        """Returns whether the value is whole. Only a string can be sent before its end."""
        emit = self._parts.arguments
        free = tool.is_unquoted(key) and "null" not in tool.types(key) and not tool.choices(key)
        if is_string or free:
            emit('"')
            whole = yield from self._value_text(tool, lambda text: emit(escaped(text)))
            emit('"' * whole)
            return whole
        pieces: list[str] = []
        whole = yield from self._value_text(tool, pieces.append)
        emit(tool.as_json(key, "".join(pieces)))
        return whole

    def _value_text(self, tool: ToolDefinition, emit: Emit) -> Step[bool]:
        """A closer counts only if markup follows, since a value may be a text about such tags."""
        scanner, tags = self._scanner, self._format.tags
        closers = [tags.padding + tags.closer, tags.closer]
        # Without a grammar, a model may forget the closer and go on at the start of a line.
        unclosed = [] if tool.strict else [f"\n{tags.opener}", f"\n{self._format.tail}"]
        while marker := (yield from scanner.until([*closers, *unclosed], emit)):
            start = scanner.mark()
            scanner.take(len(marker))
            if marker in closers:
                yield from scanner.space()
                if not (yield from scanner.peek()):
                    return True
                if (yield from scanner.ahead(tags.opener.split()[0], *self._stops)):
                    return True
            elif marker == unclosed[1] or (yield from self._key_ahead(tool)):
                scanner.rewind(start)
                return True
            emit(scanner.since(start))
        return False

    def _key_ahead(self, tool: ToolDefinition) -> Step[bool]:
        end = self._format.tags.middle.split()[0]
        return bool((yield from self._scanner.ahead(*(key + end for key in tool.properties))))


def read_arguments(scanner: Scanner, emit: Emit, stops: list[str]) -> Step[None]:
    """Reads the arguments after a call's header. A text that is no object is passed on as it is."""
    yield from scanner.space()
    if (yield from scanner.ahead("{", "(")):
        yield from read_value(scanner, emit, stops)
    elif (yield from scanner.ahead(*stops)):
        emit("{}")
    else:
        yield from scanner.until(stops, emit)
