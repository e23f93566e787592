"""Rewrites the tool calls and results of a history for a chat template. No I/O."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby

from cake_runtime.api.text.templates.template_traits import CallIds, CallRules
from cake_runtime.api.text.tools import Message, with_calls_as_text

_NO_RESULT = "(no result)"


@dataclass(eq=False)
class _Turn:
    message: Message
    results: dict[int, Message] = field(default_factory=dict)
    """By the index of their call, in the order in which they came."""
    strays: list[Message] = field(default_factory=list)
    """The other results that follow the message."""

    @property
    def calls(self) -> list[Message]:
        calls: list[Message] = self.message.get("tool_calls", [])
        return calls


_Call = tuple[_Turn, int]


def paired(messages: Sequence[Message], rules: CallRules) -> list[Message]:
    """Puts each result behind its call, and gives both an id that the template takes."""
    history, numbers = [], count()
    for turn in _turns(messages, rules):
        ids: dict[str, None] = {}
        for call in turn.calls:
            number = next(numbers)
            call_id = spelled_id(call["id"], call["function"]["name"], number, rules.ids)
            while not call_id or call_id in ids:
                call_id = spelled_id(f"call_{number}_{call_id}", "", number, rules.ids)
            ids[call_id] = None
        calls = [call | {"id": call_id} for call, call_id in zip(turn.calls, ids, strict=True)]
        if turn.message:
            history.append(turn.message | {"tool_calls": calls} if calls else turn.message)
        history += _results(turn, calls, rules)
        if rules.stray_results:
            history += (_stray(result, rules) for result in turn.strays)
        else:
            history += with_calls_as_text(turn.strays)
    return history


def _turns(messages: Sequence[Message], rules: CallRules) -> list[_Turn]:
    matcher = _Matcher(may_stray=rules.stray_results and rules.missing_results)
    for kind, run in groupby(messages, lambda m: "calls" if "tool_calls" in m else m["role"]):
        if kind == "tool":
            matcher.add_results(run)
        else:
            matcher.add_turns([_Turn(message) for message in run])
    return matcher.turns


class _Matcher:
    """Finds the call that each result answers."""

    def __init__(self, may_stray: bool) -> None:
        self.turns = [_Turn({})]
        self._may_stray = may_stray
        self._latest: list[_Call] = []
        self._by_id: dict[str, list[_Call]] = defaultdict(list)
        """Clients repeat ids. The last call of each list is the next to be answered."""

    def add_turns(self, turns: list[_Turn]) -> None:
        self.turns += turns
        calls = [(turn, index) for turn in turns for index in range(len(turn.calls))]
        self._latest = calls or self._latest
        for turn, index in reversed(calls):
            self._by_id[turn.calls[index]["id"]].append((turn, index))

    def add_results(self, results: Iterable[Message]) -> None:
        last = self.turns[-1]
        unmatched = [result for result in results if not self._match_by_id(result)]
        # A result whose id names no call answers the first call before it that has none.
        free = deque(filter(_is_unanswered, self._latest) if last.calls else ())
        for result in unmatched:
            if free:
                turn, index = free.popleft()
                turn.results[index] = result
            else:
                last.strays.append(result)

    def _match_by_id(self, result: Message) -> bool:
        calls = self._by_id[result.get("tool_call_id", "")]
        while calls and not _is_unanswered(calls[-1]):
            calls.pop()
        if not calls:
            return False
        turn, index = call = calls.pop()
        # A late result keeps its place if it cannot be taken for that of another call.
        if self._may_stray and turn is not self.turns[-1] and self._latest == [call]:
            self.turns[-1].strays.append(result)
        else:
            turn.results[index] = result
        return True


def _is_unanswered(call: _Call) -> bool:
    turn, index = call
    return index not in turn.results


def _results(turn: _Turn, calls: list[Message], rules: CallRules) -> Iterator[Message]:
    if not rules.missing_results:
        indices = list(range(len(calls)))
    elif rules.links_results and rules.parallel:
        indices = list(turn.results)
    else:  # Only the order tells which call a result answers, so a gap has to be filled.
        indices = list(range(max(turn.results, default=-1) + 1))
    for index in indices:
        result = turn.results.get(index, {"role": "tool", "content": _NO_RESULT})
        name = {"name": calls[index]["function"]["name"]} if rules.names_on_results else {}
        yield result | name | {"tool_call_id": calls[index]["id"]}


def _stray(result: Message, rules: CallRules) -> Message:
    name = result.get("name", "unknown")
    call_id = result.get("tool_call_id") or "unknown"
    if rules.ids == "nine":
        call_id = spelled_id(call_id, name, 0, rules.ids)
    return result | {"tool_call_id": call_id} | ({"name": name} if rules.names_on_results else {})


def spelled_id(call_id: str, name: str, number: int, style: CallIds) -> str:
    if style == "named":
        return f"functions.{name}:{number}"
    if style == "nine" and call_id and not re.fullmatch(r"[A-Za-z0-9]{9}", call_id):
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]
    return call_id


def fit_calls(messages: Sequence[Message], rules: CallRules) -> list[Message]:
    """Takes a history in which the results are paired with their calls."""
    turns: list[list[Message]] = []
    for message in messages:
        if message["role"] != "tool" or not turns:
            turns.append([])
        turns[-1].append(message)
    answers = (
        index
        for index, (message, *_) in enumerate(turns)
        if message["role"] == "assistant" and "tool_calls" not in message
    )
    last_answer = max(answers, default=-1)
    first_call = next((i for i, turn in enumerate(turns) if "tool_calls" in turn[0]), 0)
    history: list[Message] = []
    for index, (message, *results) in enumerate(turns):
        if "tool_calls" not in message:
            history += [message, *results]
            continue
        keeps_text = rules.earlier_text_with_calls if index < last_answer else rules.text_with_calls
        keeps_text &= index == first_call or rules.text_with_later_calls
        if (text := message["content"]) and not keeps_text:
            message = message | {"content": ""}
            if rules.text_before_calls:
                history.append({"role": "assistant", "content": text})
            else:
                results = _with_note(text, message["tool_calls"][0], results, rules)
        history += _split(_with_text_fitted(message, rules), results, rules)
    return history


def _with_note(text: str, call: Message, results: list[Message], rules: CallRules) -> list[Message]:
    """Mistral has no place for the assistant's text beside its calls, so a result carries it."""
    empty = {"role": "tool", "content": _NO_RESULT, "tool_call_id": call["id"]}
    first, *rest = results or [_stray(empty | {"name": call["function"]["name"]}, rules)]
    note = f"[The assistant wrote with this call: {text}]"
    return [first | {"content": f"{note}\n\n{first['content']}"}, *rest]


def _with_text_fitted(message: Message, rules: CallRules) -> Message:
    message = dict(message)
    if message["content"] and not rules.text_and_reasoning_with_calls:
        texts = message.pop("reasoning_content", ""), message["content"]
        message["content"] = "\n\n".join(filter(None, texts))
    if rules.arguments_as_text:
        message["tool_calls"] = [with_arguments_as_text(call) for call in message["tool_calls"]]
    return message


def with_arguments_as_text(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _split(message: Message, results: list[Message], rules: CallRules) -> Iterator[Message]:
    """Gives each call a turn of its own, followed by its result, if the template needs that."""
    calls = message["tool_calls"]
    if rules.parallel:
        yield from (message, *results)
        return
    for index, call in enumerate(calls):
        yield ({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}
        yield from results[index : index + 1]
    yield from results[len(calls) :]
