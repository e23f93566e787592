"""Extends typer with option groups, help sections and explanations for misplaced flags."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from itertools import takewhile
from typing import Any, TypeVar

from typer.core import TyperCommand

from cake_planner.errors import CakeError

MASTERS = "is a setting of the master; give it to `cake serve` or `cake master`"
WORKERS = "is a setting of a worker; give it to `cake worker`, or to `cake run` without a prompt"
_LISTENERS = "is for `cake serve`; a worker takes --address, and `cake chat` takes --server"

_REASONS = {
    "--api": "is for a server; use `cake serve`",
    "--host": _LISTENERS,
    "--port": _LISTENERS,
    "--address": WORKERS,
    "--name": WORKERS,
}
_Command = TypeVar("_Command", bound=Callable[..., None])


def refusal(flag: str, reason: str) -> CakeError:
    return CakeError(f"{flag} {reason}")


def given(group: Any) -> list[str]:
    """The flags of an option group whose values differ from their defaults."""
    changed = (each.name for each in fields(group) if getattr(group, each.name) != each.default)
    return [f"--{name.replace('_', '-')}" for name in changed]


def as_arguments(group: Any) -> list[str]:
    """The command line that gives another `cake` process this option group."""
    arguments = []
    for flag in given(group):
        value = getattr(group, flag[2:].replace("-", "_"))
        if isinstance(value, bool):
            arguments.append(flag if value else f"--no-{flag[2:]}")
        else:
            arguments += (f"{flag}={v}" for v in (value if isinstance(value, list) else [value]))
    return arguments


def with_groups_of(source: Callable[..., None]) -> Callable[[_Command], _Command]:
    """Declares that a command's `**groups` are the option groups of another command."""
    groups = [each for each in _parameters(source) if is_dataclass(each.annotation)]

    def declare(command: _Command) -> _Command:
        own = [each for each in _parameters(command) if each.kind is not each.VAR_KEYWORD]
        vars(command)["__signature__"] = inspect.Signature([*own, *groups])
        return command

    return declare


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Flattens a command's dataclass parameters into the single signature that typer needs."""
    groups, flat = {}, []
    for parameter in _parameters(command):
        if is_dataclass(kind := parameter.annotation) and isinstance(kind, type):
            groups[parameter.name] = kind
            members = inspect.signature(kind).parameters.values()
            flat += [member.replace(kind=member.KEYWORD_ONLY) for member in members]
        else:
            flat.append(parameter)

    def call(**values: Any) -> None:
        for name, kind in groups.items():
            values[name] = kind(**{each.name: values.pop(each.name) for each in fields(kind)})
        command(**values)

    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call


def _parameters(command: Callable[..., None]) -> list[inspect.Parameter]:
    """Skips the deprecation wrapper, whose signature has the old names of renamed parameters."""
    return list(inspect.signature(inspect.unwrap(command)).parameters.values())


class CakeCompatibleCommand(TyperCommand):
    """Explains a flag that belongs to another command.

    Cake accepts every flag with every command, so its users will pass flags that ours lack.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        reasons = _REASONS
        if self.name == "worker":
            reasons = (
                dict.fromkeys(_flags_of(ctx.parent.command.commands["master"]), MASTERS) | reasons
            )
        own = _flags_of(self)
        for argument in takewhile("--".__ne__, args):
            if (flag := argument.partition("=")[0]) in reasons and flag not in own:
                raise refusal(flag, reasons[flag])
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Prints a section for each help panel. typer does that only in its boxed, rich output."""
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                default = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or default].append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def _flags_of(command: TyperCommand) -> set[str]:
    return {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
