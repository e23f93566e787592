"""Reads the Jinja source of a chat template."""

import re
from collections.abc import Iterator

import jinja2
import jinja2.meta
from jinja2 import nodes

_GENERATION_TAG = re.compile(r"\{%-?[ \t]*(?:end)?generation[ \t]*-?%\}")
"""transformers' own extension of Jinja."""
_LONE_FOR_TAG = re.compile(r"\s*\{%-? for [^%]*-%\}\s*")


def undeclared_variables(source: str) -> set[str]:
    try:
        return jinja2.meta.find_undeclared_variables(_parse(source))
    except jinja2.TemplateError:  # Rendering reports it.
        return set()


def with_early_exits(source: str) -> str:
    """Adds a `break` to each loop that only idles once it has set a flag. The output is the same.

    Gemma 4 scans the rest of the history in this way for each message, which takes quadratic time.
    """
    try:
        loops = list(_parse(source).find_all(nodes.For))
    except jinja2.TemplateError:
        return source
    lines = re.split(r"\r\n|\r|\n", source)
    for loop in loops:
        if (flag := _idle_flag(loop)) and _LONE_FOR_TAG.fullmatch(lines[loop.lineno - 1]):
            lines[loop.lineno - 1] += f"{{%- if {flag} -%}}{{%- break -%}}{{%- endif -%}}"
    return "\n".join(lines)


def _idle_flag(loop: nodes.For) -> str | None:
    """The attribute which, once true, makes the loop's whole body do nothing."""
    match loop.body:
        case [nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[])]:
            pass
        case [nodes.If(test=flag, body=[])]:
            pass
        case _:
            return None
    match flag:
        case nodes.Getattr(node=nodes.Name(name=name), attr=attribute):
            is_constant = name not in {"loop", *_names(loop.target)}
            return f"{name}.{attribute}" if is_constant and not loop.else_ else None
    return None


def _names(target: nodes.Node) -> Iterator[str]:
    for node in (target, *target.find_all(nodes.Name)):
        if isinstance(node, nodes.Name):
            yield node.name


def _parse(source: str) -> nodes.Template:
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    return environment.parse(_GENERATION_TAG.sub("", source))
