"""A fake model behind a real master, for the tests of each protocol. A token is a character."""

import json

from cake_runtime.api.generation import reply_builder
from cake_runtime.api.text.dialects import HERMES, THINK, Dialect
from tests.runtime import fakes
from tests.runtime.api.scripted_fake import END

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
IGNORED = "X-Cake-Ignored-Parameters"


def call(name="weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class AgentModel(fakes.FakeTokenizer):
    """`scripts` are its next replies. The last one repeats."""

    end_tokens = frozenset({END})
    dialect = Dialect(THINK, HERMES, writes_calls=True)

    def __init__(self, rig):
        self.rig, self.scripts, self.chats = rig, ["Hello."], []

    @classmethod
    async def serve(cls, rig, monkeypatch, **master):
        self, prepare = cls(rig), reply_builder.prepare_chat

        def recording(chat, *rest):
            self.chats.append(chat)
            self._script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
            return prepare(chat, *rest)

        monkeypatch.setattr(reply_builder, "prepare_chat", recording)
        monkeypatch.setattr(fakes, "next_token", self._next_token)
        await rig.serve({"a": "0-11"}, tokenizer=self, **master)
        return self

    def prompt(self, messages, *rest, **named):
        return [*super().prompt(messages, *rest, **named), END]

    def raw_prompt(self, prompt, context):
        self._script = self.scripts[0]
        return [*super().raw_prompt(prompt, context), END]

    def decode(self, tokens, skip_special_tokens=True):
        return super().decode([token for token in tokens if token != END])

    def _next_token(self, history):
        history = list(history)
        done = len(history) - 1 - history.index(END, 1) if END in history[1:] else 0
        return ord(self._script[done]) if done < len(self._script) else END

    @property
    def turns(self):
        """The last chat's messages: each one's role and text, and any reasoning and calls."""

        def turn(message):
            content = message.content or ""
            text = content if isinstance(content, str) else "\n".join(p.text for p in content)
            calls = [
                (c.function.name, json.loads(c.function.arguments or "{}"))
                for c in message.tool_calls or []
            ]
            return (message.role, text, *filter(None, [message.reasoning_content]), *calls)

        return list(map(turn, self.chats[-1].messages))

    def results_match_calls(self):
        messages = self.chats[-1].messages
        calls = [c.id for message in messages for c in message.tool_calls or []]
        return calls == [m.tool_call_id for m in messages if m.role == "tool"] and all(calls)
