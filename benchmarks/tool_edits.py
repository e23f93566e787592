"""Editing tasks as a coding agent sends them: with tools, and with earlier turns."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Edit:
    """One replacement in two files. The chat has the first as done, and asks for the second.

    A model of 360M parameters needs that example, and fails under most other wordings.
    """

    old: str
    new: str
    done: str
    todo: str

    def request(self, strict: bool) -> dict:
        """With `strict`, the answer must be a call of `write_file`. Otherwise no grammar runs."""
        example = self._edited(self.done)
        tools = [
            _tool("read_file", "Read a file.", "path"),
            _tool("run_command", "Run a shell command.", "command"),
            _tool("write_file", "Replace the content of a file.", "path", "content", strict=strict),
        ]
        answer = _call(example) if strict else [{"role": "assistant", "content": example}]
        messages = [self._question(self.done), *answer, self._question(self.todo)]
        forced = {"type": "function", "function": {"name": "write_file"}}
        return {"messages": messages, "tools": tools, "tool_choice": forced if strict else "auto"}

    def is_made_in(self, reply: str) -> bool:
        edited = self._edited(self.todo)
        return edited in reply or json.dumps(edited) in reply

    def _edited(self, text: str) -> str:
        return text.replace(self.old, self.new)

    def _question(self, text: str) -> dict:
        task = f"Edit this file, and write all of it:\n{text}\n\n"
        return {"role": "user", "content": f"{task}Replace `{self.old}` with `{self.new}`."}


EDITS = [
    Edit(
        "price",
        "checkout",
        "def price(values):\n    total = 0\n    for value in values:\n"
        "        if value is not None:\n            total += value\n    if total < 0:\n"
        "        total = 0\n    return total / len(values)",
        "def price(items, tax):\n    total = 0\n    for item in items:\n"
        "        if item.discounted:\n            total += item.cost * (1 - item.discount)\n"
        "        else:\n            total += item.cost\n    if total > 100:\n"
        "        total -= 5\n    return round(total * (1 + tax), 2)",
    ),
    Edit(
        "bakery",
        "shop",
        "The bakery stands beside the harbour, and the ferry stops at its door. In winter the "
        "bakery closes early, because the few passengers stay on board and drink tea.",
        "The bakery opens at six in the morning, when the first loaves come out of the oven. By "
        "seven the queue reaches the corner, and the smell of bread fills the street. The baker "
        "knows most of her customers by name, and she keeps a basket of broken biscuits for the "
        "children who pass on their way to school.",
    ),
]


def _tool(name: str, description: str, *arguments: str, strict: bool = False) -> dict:
    parameters = {
        "type": "object",
        "properties": {argument: {"type": "string"} for argument in arguments},
        "required": arguments,
        "additionalProperties": False,
    }
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def _call(content: str) -> list[dict]:
    arguments = json.dumps({"path": "first.txt", "content": content})
    function = {"name": "write_file", "arguments": arguments}
    call = {"id": "1", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Saved."},
    ]
