"""Version skew: lets the operator run under a newer CRD, as during an upgrade. Pure."""

from functools import cache
from typing import Any

from msgspec import inspect

from cake_operator.kube.kinds import Object
from cake_planner.schema.spec import ClusterSpec

_type_info = cache(inspect.type_info)


def known_part(spec: Object, root: type = ClusterSpec) -> tuple[Object, list[str]]:
    """Returns the spec without the fields that this version does not know, and their paths."""
    unknown: list[str] = []

    def prune(value: Any, kind: inspect.Type, path: str) -> Any:
        match kind, value:
            case inspect.UnionType(types=[first, *_]), _:
                return prune(value, first, path)
            case inspect.StructType(fields=fields), dict():
                types = {field.encode_name: field.type for field in fields}
                unknown.extend(f"{path}.{key}" for key in value if key not in types)
                return {
                    k: prune(v, types[k], f"{path}.{k}") for k, v in value.items() if k in types
                }
            case inspect.DictType(value_type=each), dict():
                return {k: prune(v, each, f"{path}.{k}") for k, v in value.items()}
            case inspect.CollectionType(item_type=each), list():
                return [prune(item, each, f"{path}[]") for item in value]
        return value

    return prune(spec, _type_info(root), "spec"), sorted(set(unknown))
