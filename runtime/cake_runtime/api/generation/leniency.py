"""Reads a protocol's body into its typed form, and notes each parameter that is ignored. No I/O."""

import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

import msgspec

from cake_runtime.api.errors import ApiError

Json = dict[str, Any]
_T = TypeVar("_T")
_S = TypeVar("_S", bound=msgspec.Struct)


@dataclass(frozen=True)
class Leniency:
    """What a protocol does with parameters that its type lacks. Nested names have dots."""

    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names for parameters of the type. The type's own name wins."""
    harmless: Collection[str] = ()
    """These never affect a reply, so they pass without a mention."""
    neutral: Mapping[str, list[Any]] = field(default_factory=dict)
    """So do these, with the values that ask for nothing."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Ignoring these would make the answer wrong. Each has the way out."""

    def read(self, given: Json, kind: type[_S], ignored: list[str]) -> _S:
        """Adds the names of all other unknown parameters to `ignored`."""
        return convert(self._known(given, kind, "", ignored), kind)

    def _known(self, given: Json, kind: type[_S], prefix: str, ignored: list[str]) -> Json:
        fields = _nested_types(kind)
        known: Json = {}
        for name, value in given.items():
            path = prefix + name
            if value is None or path in self.harmless or value in self.neutral.get(path, ()):
                continue
            if path in self.refused:
                message = f"this server does not honour {path!r}; {self.refused[path]}"
                raise ApiError(message, path, "unsupported_parameter")
            own_name = self.aliases.get(path, name)
            if own_name not in fields or (own_name != name and given.get(own_name) is not None):
                ignored.append(path)
            elif (nested := fields[own_name]) and isinstance(value, dict):
                known[own_name] = self._known(value, nested, f"{path}.", ignored)
            else:  # JSON has one kind of number, so 40.0 is an integer.
                is_whole = isinstance(value, float) and value.is_integer()
                known[own_name] = int(value) if is_whole else value
        return known


@functools.cache
def _nested_types(kind: type[msgspec.Struct]) -> dict[str, type[msgspec.Struct] | None]:
    """Each field, with its type if that is one optional object of options."""

    def nested(annotation: Any) -> type[msgspec.Struct] | None:
        options = get_args(annotation)
        is_struct = options[1:] == (type(None),) and hasattr(options[0], "__struct_fields__")
        return options[0] if is_struct else None

    return {info.encode_name: nested(info.type) for info in msgspec.structs.fields(kind)}


def convert(given: Any, kind: type[_T], names: Mapping[str, str] | None = None) -> _T:
    """Validates JSON against a type. An error uses the protocol's `names` for top-level fields."""
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        own = names or {}
        message = re.sub(r"`\$\.(\w+)", lambda m: f"`{own.get(m[1]) or m[1]}", str(error))
        where = re.search(r"(?: at `| in `|required field `)([^`]+)`$", message)
        raise ApiError(message[-300:], where and where[1]) from None
