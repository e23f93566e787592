"""The typed specs and statuses agree with the CRDs, which are written by hand in crds/."""

from pathlib import Path

import msgspec
import pytest
import yaml
from msgspec import inspect

from cake_planner.schema.gateway_spec import GatewaySpec
from cake_planner.schema.job_spec import JobSpec
from cake_planner.schema.spec import ClusterSpec
from cake_planner.schema.status import (
    CakeGatewayStatus,
    ClusterStatus,
    JobStatus,
    StageStatus,
    read_status,
)

ROOT = Path(__file__).parents[3]
JSON_TYPES = {
    inspect.StrType: "string",
    inspect.IntType: "integer",
    inspect.BoolType: "boolean",
    inspect.StructType: "object",
    inspect.DictType: "object",
    inspect.ListType: "array",
    inspect.VarTupleType: "array",
}


def check_agrees(kind, schema, path):
    """Compares fields, types, defaults and enums, at every depth that the type spells out."""
    parts = [p for p in getattr(kind, "types", [kind]) if not isinstance(p, inspect.NoneType)]
    if len(parts) > 1:
        assert schema.get("x-kubernetes-int-or-string"), path
        return
    match kind := parts[0]:
        case inspect.AnyType():
            return
        case inspect.LiteralType():
            assert set(kind.values) == set(schema["enum"]), path
            return
        case inspect.StructType():
            assert {field.encode_name for field in kind.fields} == set(schema["properties"]), path
            required = {field.encode_name for field in kind.fields if field.required}
            assert required == set(schema.get("required", [])), path
            for field in kind.fields:
                inner, where = (
                    schema["properties"][field.encode_name],
                    f"{path}.{field.encode_name}",
                )
                # An empty default, such as "" or 0, may stand for an absent field.
                if inner.get("default", {}) != {} or field.default not in (
                    msgspec.NODEFAULT,
                    None,
                    "",
                    0,
                    (),
                ):
                    assert field.default == inner.get("default"), where
                check_agrees(field.type, inner, where)
        case inspect.DictType(key_type=inspect.LiteralType(values=keys)):
            assert set(keys) == set(schema["properties"]), path
            for key in keys:
                check_agrees(kind.value_type, schema["properties"][key], f"{path}.{key}")
        case inspect.DictType():
            check_agrees(kind.value_type, schema.get("additionalProperties"), f"{path}.*")
        case inspect.CollectionType():
            check_agrees(kind.item_type, schema["items"], f"{path}[]")
    assert schema["type"] == JSON_TYPES[type(kind)], path


@pytest.mark.parametrize(
    ("plural", "section", "kind"),
    [
        ("cakeclusters", "spec", ClusterSpec),
        ("cakeclusters", "status", ClusterStatus),
        ("cakegateways", "spec", GatewaySpec),
        ("cakegateways", "status", CakeGatewayStatus),
        ("cakejobs", "spec", JobSpec),
        ("cakejobs", "status", JobStatus),
    ],
)
def test_a_type_agrees_with_its_crd(plural, section, kind):
    (version,) = yaml.safe_load((ROOT / f"crds/{plural}.yaml").read_text())["spec"]["versions"]
    schema = version["schema"]["openAPIV3Schema"]["properties"][section]
    check_agrees(inspect.type_info(kind), schema, section)


def test_a_partial_status_with_unknown_fields_parses():
    status = read_status(
        {"status": {"stages": [{"node": "a", "zone": 1}], "new": 1}}, ClusterStatus
    )
    assert status == ClusterStatus(stages=[StageStatus(node="a")])
    assert read_status({}, JobStatus) == JobStatus()


def test_zeros_that_have_a_meaning_are_written():
    stage = StageStatus("w", 0, "a", "", "", "0-1", 2, 1)
    assert msgspec.to_builtins(ClusterStatus(ready_replicas=0, stages=[stage])) == {
        "readyReplicas": 0,
        "stages": [
            {
                "name": "w",
                "pipeline": 0,
                "node": "a",
                "product": "",
                "layers": "0-1",
                "memoryBytes": 2,
                "usedBytes": 1,
                "ready": False,
            }
        ],
    }
    assert msgspec.to_builtins(JobStatus(exit_code=0)) == {"exitCode": 0}
