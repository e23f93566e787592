"""Rewrites a chat's history into a form that its template renders whole. No I/O.

A rewrite applies only where the template needs it, and depends on the messages around it, so a
growing conversation keeps its prompt's prefix.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from cake_runtime.api.text.templates.call_history import fit_calls, paired
from cake_runtime.api.text.templates.template_traits import (
    THINKING_BLOCK,
    CallRules,
    HistoryRules,
    RoleRules,
)
from cake_runtime.api.text.tools import Message, with_calls_as_text

MAX_CALLS_IN_A_TURN = 64
"""Gemma 4's template searches all the calls of a turn for each result."""
_EMPTY = "(empty)"
_ACKNOWLEDGEMENT = {"role": "assistant", "content": "OK."}


def fit_history(messages: Sequence[Message], rules: HistoryRules) -> list[Message]:
    roles, calls = rules.roles, rules.calls or CallRules()
    if any(len(message.get("tool_calls", ())) > MAX_CALLS_IN_A_TURN for message in messages):
        calls = replace(calls, parallel=False)
    history = paired(_with_systems_placed(messages, roles), calls)
    if rules.calls is None:
        history = with_calls_as_text(history)
    history = fit_calls(_with_repeats_merged(history, roles, calls), calls)
    if not calls.user_after_calls:
        history = list(_with_calls_acknowledged(history))
    history = _with_a_user(history, roles)
    if not roles.system_after_reply:
        history = _with_system_in_last_question(history)
    return [with_reasoning_under(rules.reasoning_key, _filled(m, roles)) for m in history]


def _with_systems_placed(messages: Sequence[Message], rules: RoleRules) -> list[Message]:
    """A later system message stays in its place, because moving it up would change the prefix."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = list(messages[len(leading) :])
    if leading and not rules.several_systems:
        leading = [_merged(leading)]
    if not rules.system:
        leading = [message | {"role": "user"} for message in leading]
    if not rules.later_system:
        rest = [m | {"role": "user"} if m["role"] == "system" else m for m in rest]
    return leading + rest


def _with_repeats_merged(
    messages: Sequence[Message], roles: RoleRules, calls: CallRules
) -> list[Message]:
    def may_follow(previous: Message, message: Message) -> bool:
        if previous["role"] != message["role"] or "tool_calls" in previous:
            return True
        if "tool_calls" in message:
            return calls.text_before_calls
        repeats = {"user": roles.repeated_users, "assistant": roles.repeated_assistants}
        return repeats.get(message["role"], True)

    turns: list[list[Message]] = []
    for message in messages:
        if not turns or may_follow(turns[-1][-1], message):
            turns.append([])
        turns[-1].append(message)
    return [_merged(turn) for turn in turns]


def _merged(turn: Sequence[Message]) -> Message:
    texts = {
        key: "\n\n".join(message[key] for message in turn if message.get(key))
        for key in ("content", "reasoning_content")
    }
    return turn[-1] | {key: text for key, text in texts.items() if text}


def _with_calls_acknowledged(messages: Sequence[Message]) -> Iterator[Message]:
    """Mistral wants an answer between a tool's result and the user's next turn."""
    is_open = False
    for message in messages:
        if is_open and message["role"] == "user":
            yield _ACKNOWLEDGEMENT
        is_open = message["role"] == "tool" or "tool_calls" in message
        yield message


def _with_a_user(messages: list[Message], rules: RoleRules) -> list[Message]:
    start = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    opens_wrongly = start < len(messages) and messages[start]["role"] != "user"
    # Qwen does not count a result that is written as a user's turn.
    asks = (
        m["role"] == "user" and not m["content"].startswith("<tool_response>") for m in messages
    )
    has_room = opens_wrongly or start == len(messages) or rules.repeated_users
    lacks_question = not rules.without_user and not any(asks)
    if (opens_wrongly and not rules.assistant_first) or (lacks_question and has_room):
        return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]
    return messages


def _with_system_in_last_question(messages: list[Message]) -> list[Message]:
    """Puts it where Mistral's template does when the user's turn is the last."""
    system, *rest = messages
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if system["role"] != "system" or not users or users[-1] == len(rest) - 1:
        return messages
    question = rest[users[-1]]
    rest[users[-1]] = question | {"content": f"{system['content']}\n\n{question['content']}"}
    return rest


def _filled(message: Message, rules: RoleRules) -> Message:
    may_be_empty = {"user": rules.empty_user, "assistant": rules.empty_assistant}
    if message["content"] or "tool_calls" in message or may_be_empty.get(message["role"], True):
        return message
    return message | {"content": _EMPTY}


def with_reasoning_under(key: str, message: Message) -> Message:
    if not (reasoning := message.get("reasoning_content")):
        return message
    if key != THINKING_BLOCK:
        return message | {key: reasoning}
    thought = {"type": "thinking", "thinking": reasoning}
    return message | {"content": [thought, {"type": "text", "text": message["content"]}]}
