"""Finds what a chat template can do, by rendering small histories with it.

A history is spelled with a letter for each message:

    S, U, A   a system message, a user's turn and an assistant's turn
    u, a      the same without text
    C, P      a call, and two parallel calls
    X, Y      a call with text, and one with text and reasoning
    T         the result of the first call that has none
"""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count, product
from typing import Any, get_args

from cake_runtime.api.text.templates.call_history import spelled_id, with_arguments_as_text
from cake_runtime.api.text.templates.chat_template import ChatTemplate, TemplateRefusal
from cake_runtime.api.text.templates.history import with_reasoning_under
from cake_runtime.api.text.templates.reasoning_controls import ReasoningControls
from cake_runtime.api.text.templates.template_traits import (
    THINKING_BLOCK,
    CallIds,
    CallRules,
    HistoryRules,
    RoleRules,
    TemplateTraits,
)
from cake_runtime.api.text.tools import Message, Schema

_ROLES = {"S": "system", "U": "user", "T": "tool"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thought", "tool_plan", THINKING_BLOCK)
"""transformers itself copies `reasoning_content` to `thinking`."""
_TOOL_NAME, _DETAIL, _THOUGHT = "probe_tool", "probe_detail", "probe_thought"
_WORD = {"type": "string", "description": "A word."}


def probe(template: ChatTemplate) -> TemplateTraits:
    bare, armed = _Probe(template), _Probe(template, [_tool(_WORD)])
    hello = bare.history("U")[0]
    detail = {"type": "string", "description": _DETAIL}
    indirect = [
        _tool({"$ref": "#/$defs/word"}, {"$defs": {"word": detail}}),
        _tool({"anyOf": [detail, {"type": "null"}]}),
    ]
    listing = armed.render(hello)
    lists_tools = None if listing is None else _TOOL_NAME in listing
    reasoning = ReasoningControls.probe(
        lambda variables: bare.render(hello, variables), template.variables, template.source
    )
    return TemplateTraits(
        template.variables,
        reasoning,
        bare.rules(),
        armed.rules(),
        lists_tools,
        whole_schemas=not lists_tools
        or all(_DETAIL in (_Probe(template, [tool]).render(hello) or "") for tool in indirect),
        switches_with_system=not bare.ignores(reasoning.switches, "SU"),
        switches_with_tools=not armed.ignores(reasoning.switches, "U"),
    )


def _tool(argument: Schema, more: Schema | None = None) -> Schema:
    parameters = {"type": "object", "properties": {"word": argument}, "required": ["word"]}
    function = {
        "name": _TOOL_NAME,
        "description": "Tests.",
        "parameters": parameters | (more or {}),
    }
    return {"type": "function", "function": function}


@dataclass(frozen=True)
class _Probe:
    template: ChatTemplate
    tools: Sequence[Schema] = ()
    spelling: CallRules = field(default_factory=CallRules)
    checks_calls: bool = True

    def rules(self) -> HistoryRules:
        if not self.whole("UAU"):  # Nothing can be learned about a template that fails this.
            return HistoryRules()
        caller = self._caller()
        return HistoryRules(
            self._role_rules(caller),
            caller._call_rules() if caller else None,
            next(filter((caller or self)._reads_reasoning, _REASONING_KEYS), _REASONING_KEYS[0]),
        )

    def _role_rules(self, caller: "_Probe | None") -> RoleRules:
        return RoleRules(
            system=self.whole("SU", "SUAU"),
            system_after_reply=self.whole("SUA"),
            several_systems=self.whole("SSU"),
            later_system=self.whole("SUASU", "UASU", "SUSAU", "SUS"),
            repeated_users=self.whole("UU", "UUAU"),
            repeated_assistants=self.whole("UAAU"),
            assistant_first=self.whole("AU", "SAU") and (not caller or caller.whole("CTAU")),
            without_user=self.whole("S"),
            empty_user=self.whole("u"),
            empty_assistant=self.whole("UaU"),
        )

    def _caller(self) -> "_Probe | None":
        """A probe that spells calls as the template wants them, if it renders calls at all."""
        for ids, as_text, names in product(get_args(CallIds), (False, True), (False, True)):
            spelling = CallRules(ids, arguments_as_text=as_text, names_on_results=names)
            if (caller := replace(self, spelling=spelling)).whole("UCT", "UCTAU"):
                return caller
        # A template may read calls, yet show parts of them other than those that are checked.
        caller = replace(self, checks_calls=False)
        user, call, result = caller.history("UCT")[0]
        blank = caller.render([user, call | {"tool_calls": [{}]}, result])
        return (
            caller if caller.whole("UCT") and caller.render([user, call, result]) != blank else None
        )

    def _call_rules(self) -> CallRules:
        return replace(
            self.spelling,
            links_results=self._links_results(),
            parallel=self.whole("UPTT"),
            stray_results=self.whole("UT", "UATAU", "UCTT"),
            missing_results=self.whole("UC", "UCAU"),
            user_after_calls=self.whole("UCTU"),
            text_with_calls=self.whole("UXT"),
            earlier_text_with_calls=self.whole("UXTAU"),
            text_with_later_calls=self.whole("UCTXT"),
            text_and_reasoning_with_calls=self.whole("UYT") or not self.whole("UXT"),
            text_before_calls=self.whole("UACTAU"),
        )

    def _links_results(self) -> bool:
        """Whether it matters which ids the calls have, and which ids the results have."""
        user, turn, first, second = history = self.history("UPTT")[0]
        one, other = turn["tool_calls"]
        calls = [one | {"id": other["id"]}, other | {"id": one["id"]}]
        results = [first | {"tool_call_id": other["id"]}, second | {"tool_call_id": one["id"]}]
        swapped = [user, turn | {"tool_calls": calls}, first, second], [user, turn, *results]
        return self.render(history) not in map(self.render, swapped)

    def _reads_reasoning(self, key: str) -> bool:
        for letters in ("UCT", "UA"):
            history = self.history(letters)[0]
            history[1] = with_reasoning_under(key, history[1] | {"reasoning_content": _THOUGHT})
            text = self.render(history) or ""
            # In quotes, it is part of a list of blocks that the template printed as it is.
            if _THOUGHT in text and repr(_THOUGHT) not in text and json.dumps(_THOUGHT) not in text:
                return True
        return False

    def ignores(self, switches: Sequence[str], letters: str) -> bool:
        history = self.history(letters)[0]
        on, off = (self.render(history, dict.fromkeys(switches, each)) for each in (True, False))
        return on is not None and on == off

    def whole(self, *histories: str) -> bool:
        """Whether every text of each history is in its prompt, and the tools are listed once."""
        listed = (self.render(self.history("U")[0]) or "").count(_TOOL_NAME)
        for letters in histories:
            history, texts = self.history(letters)
            prompt = self.render(history)
            if prompt is None or prompt.count(_TOOL_NAME) != listed:
                return False
            if not all(text in prompt for text in texts):
                return False
        return True

    def render(
        self, history: Sequence[Message], variables: dict[str, Any] | None = None
    ) -> str | None:
        try:
            return self.template.render(history, self.tools, variables)
        except TemplateRefusal:
            return None

    def history(self, letters: str) -> tuple[list[Message], list[str]]:
        """The messages, and the texts that a whole prompt has."""
        history, texts, numbers = [], [], count()
        waiting: deque[Message] = deque()
        for letter in letters:
            message: Message = {"role": _ROLES.get(letter.upper(), "assistant"), "content": ""}
            if letter not in "uaCP":
                message["content"] = f"text{next(numbers)}x"
                texts.append(message["content"])
            if letter == "Y":
                message["reasoning_content"] = _THOUGHT
            if letter in "CPXY":
                marks = [f"{next(numbers)}x" for _ in range(2 if letter == "P" else 1)]
                message["tool_calls"] = [self._call(mark) for mark in marks]
                waiting += message["tool_calls"]
                if self.checks_calls:
                    texts += (f"{part}{mark}" for mark in marks for part in ("name", "value"))
            if letter == "T":
                call = waiting.popleft() if waiting else self._call("99x")
                message["tool_call_id"] = call["id"]
                if self.spelling.names_on_results:
                    message["name"] = "result"
            history.append(message)
        return history, texts

    def _call(self, mark: str) -> Message:
        name = f"name{mark}"
        call = {
            "id": spelled_id(f"call_foreign_{mark}", name, 0, self.spelling.ids),
            "type": "function",
            "function": {"name": name, "arguments": {"word": f"value{mark}"}},
        }
        return with_arguments_as_text(call) if self.spelling.arguments_as_text else call
