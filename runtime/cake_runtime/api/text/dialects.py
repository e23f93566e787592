"""The reasoning and tool call formats of each model family, detected from its chat template."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeVar

_T = TypeVar("_T")


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning."""

    opener: str
    closer: str
    answer: str = ""
    """The marker before the final answer, if the format has one."""
    answer_closer: str = ""


@dataclass(frozen=True)
class ParameterTags:
    """The markup of one tagged argument: opener KEY middle padding VALUE padding closer."""

    opener: str
    middle: str
    closer: str
    padding: str = ""
    string_middle: str = ""
    """Replaces `middle` before a string, if the format marks strings."""


RAW_QUOTE = '<|"|>'
"""Gemma 4's string delimiter. Nothing is escaped between two of them."""
NAME_KEYS = ("name", "tool_name", "function")
ARGUMENT_KEYS = ("arguments", "parameters")
ENVELOPE_KEYS = (*NAME_KEYS, *ARGUMENT_KEYS, "type")
"""The keys by which a JSON object is known as a call."""


@dataclass(frozen=True)
class ToolCallFormat:
    """The markup of a model's tool calls. Any whitespace in it is optional.

    The layout is: opener lead head NAME middle ARGUMENTS tail (separator head ...)* closer.
    """

    opener: str
    head: str
    middle: str
    tail: str
    separator: str | None = None
    """None if the format has no parallel tool calls."""
    closer: str = ""
    after_text: bool = True
    """Whether a call may follow text. If not, it counts only at the start of an answer."""
    tagged: bool = False
    """Whether the arguments are written one by one in `tags`, instead of as an object."""
    optional_prefix: str = ""
    """A special token that may come before the opener."""
    lead: str = ""
    with_id: bool = False
    """Whether an "id" may follow the arguments. The server drops it and generates its own."""
    tags: ParameterTags = ParameterTags("<parameter=", ">", "</parameter>", padding="\n")
    notation: Literal["json", "python", "gemma"] = "json"
    """How arguments that are not tagged are written: {"a": "b"}, (a="b") or {a:<|"|>b<|"|>}."""
    other_openers: tuple[str, ...] = ()
    head_opens: bool = False
    """Whether the model may leave out the opener, and the last word of the tail with it."""
    namespace: str = ""
    """Comes before NAME."""
    id_prefix: str = ""
    """Starts an optional id after NAME, which is dropped too."""

    @property
    def enveloped(self) -> bool:
        """Whether a call is one JSON object that holds the name and the arguments."""
        return self.head.lstrip().startswith("{")

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, *self.other_openers)))

    @property
    def triggers(self) -> tuple[str, ...]:
        """The markers that start calls."""
        return (*self.openers, self.head.strip()) if self.head_opens else self.openers

    @property
    def shares_opener(self) -> bool:
        """Whether parallel calls follow one opener, instead of having one each."""
        return self.separator is not None and self.opener not in self.separator


THINK = ReasoningFormat("<think>", "</think>")
THINK_RESPONSE = ReasoningFormat("<think>", "</think>", "<response>", "</response>")
BRACKETS = ReasoningFormat("[THINK]", "[/THINK]")
THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>")
START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"
CHANNELS = ReasoningFormat(
    f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant", f"{CHANNEL}final{MESSAGE}"
)
"""gpt-oss writes a series of messages with headers, which harmony.py reads."""

_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
HERMES = ToolCallFormat("<tool_call>", f"\n{_NAME}", _ARGUMENTS, "}\n</tool_call>", "\n<tool_call>")
LLAMA = ToolCallFormat(
    "", _NAME, '", "parameters": ', "}", after_text=False, optional_prefix="<|python_tag|>"
)
LLAMA_4 = replace(LLAMA, optional_prefix="<|python_start|>")
MISTRAL_LIST = ToolCallFormat(
    "[TOOL_CALLS]", _NAME, _ARGUMENTS, "}", ", ", "]", lead=" [", with_id=True
)
GRANITE = ToolCallFormat(
    "<|tool_call|>", _NAME, _ARGUMENTS, "}", ", ", "]", lead="[", other_openers=("<tool_call>",)
)
"""The templates ask for the token <|tool_call|>, but Granite 3.1 writes the text <tool_call>."""
NEMOTRON = ToolCallFormat("<TOOLCALL>", _NAME, _ARGUMENTS, "}", ", ", "] </TOOLCALL>", lead="[")
COMMAND_R = ToolCallFormat(
    "Action:", '{"tool_name": "', '", "parameters": ', "}", ", ", "] ```", lead=" ```json ["
)
MISTRAL = ToolCallFormat("[TOOL_CALLS]", "", "[ARGS]", "", "[TOOL_CALLS]", id_prefix="[CALL_ID]")
DEEPSEEK_V3_1 = ToolCallFormat(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    separator="",
    closer="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    head="<｜tool▁call▁begin｜> function <｜tool▁sep｜>",
    middle=" ```json ",
    tail=" ``` <｜tool▁call▁end｜>",
)
KIMI = ToolCallFormat(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|> ",
    " <|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    separator="",
    closer="<|tool_calls_section_end|>",
    namespace="functions.",
    id_prefix=":",
)
OLMO = ToolCallFormat("<function_calls>", "", "", "", "\n", "</function_calls>", notation="python")
GEMMA = ToolCallFormat(
    "<|tool_call>", "call:", "", "<tool_call|>", "<|tool_call>", notation="gemma"
)
QWEN_XML = ToolCallFormat(
    "<tool_call>",
    "\n<function=",
    ">\n",
    "</function>\n</tool_call>",
    "\n<tool_call>",
    tagged=True,
    head_opens=True,
)
GLM = ToolCallFormat(
    "<tool_call>",
    "",
    "\n",
    "</tool_call>",
    "\n<tool_call>",
    tagged=True,
    tags=ParameterTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
)
MINIMAX = ToolCallFormat(
    "<minimax:tool_call>",
    '<invoke name="',
    '">',
    "</invoke>",
    separator="\n",
    closer="</minimax:tool_call>",
    tagged=True,
    tags=ParameterTags('<parameter name="', '">', "</parameter>"),
)
DEEPSEEK_V3_2 = ToolCallFormat(
    "<｜DSML｜function_calls>",
    '<｜DSML｜invoke name="',
    '">',
    "</｜DSML｜invoke>",
    separator="\n",
    closer="</｜DSML｜function_calls>",
    tagged=True,
    tags=ParameterTags(
        '<｜DSML｜parameter name="',
        '" string="false">',
        "</｜DSML｜parameter>",
        string_middle='" string="true">',
    ),
)
HARMONY = ToolCallFormat(
    "<|channel|>commentary to=functions.", "", " <|constrain|>json<|message|>", "", after_text=False
)
DECLARED = replace(HERMES)
"""Stands for a format that only the checkpoint's response template knows. It has no grammar."""

_REASONING_BY_MARKERS = {
    ("<|channel|>",): CHANNELS,
    ("<|channel>thought",): THOUGHT,
    ("<minimax:",): THINK,  # Its <response> tags hold tool results.
    ("<think>", "<response>"): THINK_RESPONSE,
    ("<think>",): THINK,
    ("</think>",): THINK,
    ("[THINK]",): BRACKETS,
    ("[/THINK]",): BRACKETS,
}
_CALLS_BY_MARKERS = {
    ("<|channel|>", "functions."): HARMONY,
    ("<|tool_call>", "call:"): GEMMA,
    ("<minimax:tool_call>",): MINIMAX,
    ("｜DSML｜", "function_calls>"): DEEPSEEK_V3_2,
    ("<｜tool▁calls▁begin｜>", "```json"): DEEPSEEK_V3,
    ("<｜tool▁calls▁begin｜>",): DEEPSEEK_V3_1,
    ("<|tool_calls_section_begin|>",): KIMI,
    ("<tool_call>", "<function=", "<parameter="): QWEN_XML,
    ("<tool_call>", "<arg_key>"): GLM,
    ("<tool_call>", "arguments"): HERMES,
    ("<TOOLCALL>",): NEMOTRON,
    ("<function_calls>", "<functions>"): OLMO,
    ("[TOOL_CALLS]", "[ARGS]"): MISTRAL,
    ("[TOOL_CALLS]",): MISTRAL_LIST,
    ("<|start_of_role|>", "<|tool_call|>"): GRANITE,
    ("Action:", "tool_name"): COMMAND_R,
    ("<|start_header_id|>", "ipython"): LLAMA,
    ("<|header_start|>", "Respond in the format"): LLAMA_4,
}
"""In both tables, the first entry whose markers all occur in a chat template gives its format."""


@dataclass(frozen=True)
class Dialect:
    """The reasoning format and the tool call format of one model."""

    thinking: ReasoningFormat | None = None
    calls: ToolCallFormat | None = None
    """None if the template cannot describe tools, or uses an unknown format."""
    writes_calls: bool = False
    """Whether the template can also render the tool calls of earlier turns."""
    unprompted_calls: ToolCallFormat | None = None
    """The model's own format where `calls` is None. It may use it whatever the prompt asks for."""
    response_template: dict[str, Any] | None = None
    """The checkpoint's own description of its replies, for transformers' response parser."""

    @classmethod
    def of(
        cls, template: str | Mapping[str, str], response_template: dict[str, Any] | None = None
    ) -> "Dialect":
        """`template` is one chat template, or several by name."""
        text = template if isinstance(template, str) else "\n".join(template.values())
        own = _first_match(_CALLS_BY_MARKERS, text)
        if not own and response_template and "tool_calls" in response_template["fields"]:
            own = DECLARED
        # Command R's template for tools demands a call in every reply, so a chat could never end.
        avoided = own is COMMAND_R and not isinstance(template, str)
        calls = own if re.search(r"\btools\b", text) and not avoided else None
        return cls(
            _first_match(_REASONING_BY_MARKERS, text),
            calls,
            writes_calls=calls is not None and "tool_calls" in text,
            unprompted_calls=None if calls or own is DECLARED else own,
            response_template=response_template,
        )

    @property
    def markup(self) -> str:
        """The markers that the output parser looks for. Decoding must keep their special tokens."""
        formats = filter(None, (self.calls or HERMES, self.unprompted_calls))
        described = [
            asdict(self.thinking or THINK),
            *(asdict(replace(calls, optional_prefix="")) for calls in formats),
            self.response_template,
            RAW_QUOTE,
        ]
        # Backslashes escape the quotes of JSON, and the patterns of a response template.
        return json.dumps(described, ensure_ascii=False).replace("\\", "")


def _first_match(table: Mapping[tuple[str, ...], _T], template: str) -> _T | None:
    matches = (found for markers, found in table.items() if all(s in template for s in markers))
    return next(matches, None)
