"""Real tokenizers with a vocabulary of single bytes, for tests of chat templates."""

import tempfile
from dataclasses import replace
from functools import cache

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel
from transformers import PreTrainedTokenizerFast

from cake_planner.model.checkpoint import Checkpoint
from cake_runtime.api.generation.chat_prompt import prepare_chat
from cake_runtime.api.generation.request import (
    CalledFunction,
    ChatMessage,
    ChatRequest,
    Function,
    Tool,
    ToolCall,
)
from cake_runtime.api.text.dialects import HERMES
from cake_runtime.api.text.tokenizer import Tokenizer


def byte_backend():
    vocabulary = {byte: index for index, byte in enumerate(sorted(ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def tokenizer_with(template=None, special=(), added=(), backend=None):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend or byte_backend(), bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(added))
    tokenizer.chat_template = template
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return Tokenizer(folder, Checkpoint({"vocab_size": len(tokenizer)}, {}))


TOOL = Tool(Function("look"))


def template(
    check="",
    text="{{ m.content }}",
    call="{{ c.function.name }}{{ c.function.arguments }}",
    calls="m.tool_calls",
    tools="[{{ tools | map(attribute='function.name') | join }}]",
    opening="",
):
    """Renders `u:Hi|a:Yes|a:`. `check` runs before each message, and may `continue` or raise."""
    return (
        f"{{% if tools %}}{tools}{{% endif %}}{{% set ns = namespace(turns=0, called=none) %}}"
        f"{{% for m in messages %}}{check}{{{{ m.role[0] }}}}:{text}"
        f"{{% for c in {calls} or [] %}}({call}){{% endfor %}}|{{% endfor %}}"
        f"{{% if add_generation_prompt %}}a:{opening}{{% endif %}}"
    )


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


def drop(condition):
    return f"{{% if {condition} %}}{{% continue %}}{{% endif %}}"


def alternate(counted):
    wrong = refuse("(m.role == 'user') != (ns.turns % 2 == 0)")
    return f"{{% if {counted} %}}{wrong}{{% set ns.turns = ns.turns + 1 %}}{{% endif %}}"


_LATER_SYSTEM = "m.role == 'system' and not loop.first"
_FIRST_SYSTEM = "(m.role == 'system' and loop.first)"
_ANSWERS = (
    "messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls')"
)
_NO_TEXT_WITH_CALLS = "{{ m.content if not m.tool_calls }}"

# Each template has the rules of the family that it is named after.
FAMILIES = {
    "lenient": template(),
    "qwen3.5": template(
        refuse(_LATER_SYSTEM)
        + refuse("loop.first and 'user' not in messages | map(attribute='role')")
    ),
    "smollm3": template(drop(_LATER_SYSTEM), calls="[]"),
    "gemma2": template(refuse("m.role in ['system', 'tool']") + alternate("true"), calls="[]"),
    "gemma3": template(refuse("m.role == 'tool'") + alternate(f"not {_FIRST_SYSTEM}"), calls="[]"),
    "llama": template(refuse("m.tool_calls | length > 1"), _NO_TEXT_WITH_CALLS),
    "mistral": template(
        refuse(_LATER_SYSTEM)
        + drop("m.role == 'system' and messages[-1].role != 'user'")
        + alternate("m.role in ['user', 'assistant'] and not m.tool_calls")
        + refuse("m.role == 'assistant' and not m.content and not m.tool_calls")
        + refuse("m.role == 'tool' and m.tool_call_id | length != 9"),
        "{{ '#' + m.tool_call_id + ' ' if m.role == 'tool' }}" + _NO_TEXT_WITH_CALLS,
        refuse("c.id | length != 9")
        + "#{{ c.id }} {{ c.function.name }}{{ c.function.arguments }}",
    ),
    "gpt-oss": template(
        drop(_LATER_SYSTEM)
        + refuse("m.tool_calls and m.content and m.thinking")
        + refuse("m.role == 'tool' and not ns.called")
        + "{% if m.role == 'assistant' %}{% set ns.called = m.tool_calls %}{% endif %}",
        "{{ ns.called[0].function.name + '=' if m.role == 'tool' }}"
        f"{{% if not m.tool_calls %}}{{{{ m.content }}}}{{% elif not {_ANSWERS} | list %}}"
        "{{ m.content or m.thinking }}{% endif %}",
        calls="(m.tool_calls or [])[:1]",
    ),
    "deepseek": template(
        text="{{ m.content if not (m.tool_calls and ns.called) }}",
        call="{{ c.function.name + c.function.arguments }}{% set ns.called = true %}",
    ),
    "kimi": template(call="{{ c.id }}{{ c.function.arguments }}"),
}


@cache
def native(source, *special):
    """A tokenizer whose template gets tools and calls, as it would with a known call format."""
    tokenizer = tokenizer_with(source, special)
    tokenizer.dialect = replace(tokenizer.dialect, calls=HERMES, writes_calls=True)
    return tokenizer


def message(role, content="", **fields):
    made = ChatMessage("assistant", content)
    for name, value in {"role": role, **fields}.items():
        setattr(made, name, value)
    return made


def call(name, call_id=None, arguments="{}"):
    return ToolCall(name if call_id is None else call_id, CalledFunction(name, arguments))


def prepared(tokenizer, messages, **settings):
    prompt, grammar = prepare_chat(ChatRequest(messages=messages, **settings), tokenizer, 1 << 20)
    return tokenizer.decode(prompt, skip_special_tokens=False), grammar


def rendered(tokenizer, messages, **settings):
    return prepared(tokenizer, messages, **settings)[0]
