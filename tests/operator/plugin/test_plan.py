"""`kubectl cake plan`, run as a user runs it."""

import json
import os
import subprocess
import sys

import pytest
import yaml
from msgspec import structs
from rich.console import Console

from cake_operator.plugin.render import show_plan
from cake_planner.layers import LayerRange
from cake_planner.model.kv_cache import KVCacheSpec
from cake_planner.model.shape import PoolingShape
from cake_planner.placement.cluster import plan_cluster
from cake_planner.schema.manifest import Manifest
from cake_planner.schema.spec import parse_spec
from tests.planner.gguf_files import write_gguf
from tests.planner.inventory.dra_samples import card, resource_slice
from tests.planner.samples import (
    LLAMA_1B,
    LLAMA_70B,
    mixed_fleet,
    node,
    shape_of,
    write_model,
    write_shard,
)

MANIFEST = """\
apiVersion: cakecluster.io/v1alpha1
kind: CakeCluster
metadata: {name: chat}
spec:
  model: {volume: {hostPath: {path: /models/70b}}}
"""
OFFLINE = ("--nodes", "nodes.yaml", "--model", "70b")


def save_nodes(folder, nodes):
    (folder / "nodes.yaml").write_text(yaml.safe_dump({"kind": "List", "items": nodes}))


@pytest.fixture
def plan(tmp_path):
    write_model(tmp_path / "70b", LLAMA_70B, shards=30)
    (tmp_path / "chat.yaml").write_text(MANIFEST)
    save_nodes(tmp_path, mixed_fleet())

    def run(*arguments, manifest="chat.yaml", stdin=""):
        done = subprocess.run(
            [sys.executable, "-m", "cake_operator.plugin", "plan", "-f", manifest, *arguments],
            cwd=tmp_path,
            env=os.environ | {"KUBECONFIG": "kubeconfig", "HF_HUB_OFFLINE": "1", "COLUMNS": "100"},
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr
        return done

    return run


def test_a_gguf_file_is_planned(plan, tmp_path):
    write_gguf(tmp_path / "tiny-Q8_0.gguf")
    result = plan("--nodes", "nodes.yaml", "--model", "tiny-Q8_0.gguf", "-o", "json")
    assert [stage["layers"] for stage in json.loads(result.stdout)["stages"]] == ["0-3"]


def test_adapters_are_counted_and_one_on_a_volume_needs_a_copy(plan, tmp_path):
    (tmp_path / "chat.yaml").write_text(MANIFEST + "  adapters: [{name: sql, subPath: sql}]\n")
    (folder := tmp_path / "sql").mkdir()
    config = {"peft_type": "LORA", "r": 512, "lora_alpha": 512}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    module = "base_model.model.model.layers.0.self_attn.o_proj"
    shapes = {f"{module}.lora_A.weight": (512, 8192), f"{module}.lora_B.weight": (8192, 512)}
    write_shard(folder / "adapter_model.safetensors", shapes)
    assert "give a copy with --adapter sql=DIR" in plan(*OFFLINE).stderr
    assert "has no adapter 'law'" in plan(*OFFLINE, "--adapter", "law=sql").stderr
    assert "adapters 1.25 GiB" in plan(*OFFLINE, "--adapter", "sql=sql").stdout


def test_an_encoder_is_promised_no_tokens(capsys):
    pooling = PoolingShape("embed", 2048, encoder=True)
    shape = structs.replace(shape_of(LLAMA_1B), caches=(KVCacheSpec(),), pooling=pooling)
    cluster = Manifest("embed", None, parse_spec({"model": {"id": "a/b"}, "context": 512}))
    planned = plan_cluster(cluster.spec, shape, mixed_fleet(), name=cluster.name)
    show_plan(Console(), cluster, shape, planned)
    shown = capsys.readouterr().out
    assert "for each input. It has no KV cache." in shown and "tokens/s" not in shown


def test_a_70b_model_over_a_mixed_fleet(plan):
    result = json.loads(plan(*OFFLINE, "-o", "json").stdout)
    stages = result["stages"]
    ranges = [LayerRange.parse(stage["layers"]) for stage in stages]
    assert [index for layers in ranges for index in layers.indices] == list(range(80))
    assert sorted(stage["node"] for stage in stages) == ["a100", "l40s", "twins", "twins"]
    assert max(stages, key=lambda s: len(LayerRange.parse(s["layers"])))["node"] == "a100"
    assert all(stage["usedBytes"] <= 0.95 * stage["memoryBytes"] for stage in stages)
    assert sum(stage["usedBytes"] for stage in stages) > 141 * 10**9
    assert [entry["node"] for entry in result["skipped"]] == ["drained", "control"]

    table = plan(*OFFLINE, manifest="-", stdin=MANIFEST)
    rows = [line.split()[:3] for line in table.stdout.splitlines()]
    assert all([stage["node"], stage["product"], stage["layers"]] in rows for stage in stages)
    assert "Skipped drained: cordoned" in table.stdout
    assert table.returncode == 0
    assert "tokens/s, estimated" in table.stdout
    bars = {row[0]: row[1] for row in rows if len(row) == 2 and "█" in row[1]}
    assert (len(bars["a100"]), len(bars["twins"])) == (60, 18)
    assert bars["l40s"].count("█") > bars["l40s"].count("░") > bars["l40s"].count("▓") > 0


GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 36,
    **dict.fromkeys(("hidden_size", "intermediate_size"), 2880),
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
}


@pytest.mark.external
def test_gpt_oss_120b_fits_four_cards_or_one_with_its_experts_on_the_host(plan, tmp_path):
    from benchmarks.sparse_checkpoint import write_sparse_checkpoint

    (folder := tmp_path / "120b").mkdir()
    write_sparse_checkpoint(GPT_OSS_120B, folder)
    assert 65e9 < sum(file.stat().st_size for file in folder.iterdir()) < 66e9

    def planned(cards, more=""):
        card = "NVIDIA-GeForce-RTX-4090", 24564
        save_nodes(
            tmp_path, [node(f"n{n}", *card, offers={"memory": "96Gi"}) for n in range(cards)]
        )
        arguments = "--nodes", "nodes.yaml", "--model", "120b", "-o", "json"
        return json.loads(plan(*arguments, manifest="-", stdin=MANIFEST + more).stdout)

    assert 3 <= len(planned(4)["stages"]) <= 4
    assert "would fit with expertOffload" in planned(1)["message"]
    (stage,) = planned(1, "  placement: {expertOffload: true}\n")["stages"]
    assert 35 << 30 < stage["hostBytes"] < 45 << 30


def test_a_fleet_that_is_too_small(plan, tmp_path):
    save_nodes(tmp_path, mixed_fleet()[1:])
    done = plan(*OFFLINE)
    assert done.returncode == 1
    assert "weights 131.4 GiB" in done.stderr
    assert "102.6 GiB is usable on 4 devices" in done.stderr
    assert "Skipped drained: cordoned" in done.stdout

    done = plan(*OFFLINE, "-o", "json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["stages"], result["reason"]) == (1, [], "NoFit")


def test_users_text_is_neither_markup_nor_an_escape(plan, tmp_path):
    save_nodes(tmp_path, [node("[/b]:cake:", "[red]x", 200000), node("[/i]\x1b[2J")])
    shown = plan(*OFFLINE).stdout
    assert all(text in shown for text in ["[/b]:cake:", "[red]x", r"[/i]\x1b[2J"])
    assert "cannot read [/b].yaml" in plan(*OFFLINE, manifest="[/b].yaml").stderr


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        (["--nodes", "nodes.yaml"], "--model DIR"),
        (["--nodes", "chat.yaml"], "but holds 'CakeCluster'"),
        (["--nodes", "70b"], "Is a directory"),
        (["--nodes", "nodes.yaml", "--model", "absent"], "a GGUF file, or a folder"),
        (["--nodes", "nodes.yaml", "--context", "lab"], "leave out"),
        (["--model", "70b"], "--nodes FILE"),
    ],
)
def test_bad_input(plan, arguments, cure):
    done = plan(*arguments)
    assert done.returncode == 1
    assert cure in done.stderr


def test_a_node_with_a_misspelt_kind_is_not_left_out_silently(plan, tmp_path):
    save_nodes(tmp_path, [*mixed_fleet(), node("typo") | {"kind": "node"}])
    assert "holds 'Node', 'node'" in plan(*OFFLINE).stderr


def test_a_broken_kubeconfig_is_not_quoted(plan, tmp_path):
    (tmp_path / "kubeconfig").write_text("users: [{token: s3cret: x")
    done = plan("--model", "70b")
    assert "cannot use the kubeconfig" in done.stderr
    assert "s3cret" not in done.stderr


def test_a_live_cluster_gives_the_plan_of_its_saved_nodes(plan, plane, tmp_path):
    nodes = mixed_fleet()[:4]
    (tmp_path / "chat.yaml").write_text(MANIFEST + "  placement: {nodeSelector: {test: plugin}}\n")
    try:
        for each in nodes:
            each["metadata"]["labels"]["test"] = "plugin"
            plane.must("POST", "api/v1/nodes", each)
            path = f"api/v1/nodes/{each['metadata']['name']}"
            plane.must("PATCH", path, {"spec": {"taints": None}})
        (tmp_path / "nodes.yaml").write_text(plane.kubectl("get", "nodes", "-o", "yaml").stdout)
        live = plan("--model", "70b", "--kubeconfig", plane.kubeconfig, "-o", "json")
        assert live.returncode == 0, live.stderr
        assert live.stdout == plan(*OFFLINE, "-o", "json").stdout
    finally:
        plane.kubectl("delete", "nodes", "-l", "test=plugin")

    stranger = plane.write_kubeconfig("stranger", "wrong")
    assert "401" in plan("--model", "70b", "--kubeconfig", stranger).stderr


def test_a_saved_list_may_hold_resource_slices(plan, tmp_path):
    gpus = resource_slice("a", card("gpu-0", "NVIDIA B200", "183359Mi"))
    save_nodes(tmp_path, [node("a"), gpus])
    (stage,) = json.loads(plan(*OFFLINE, "-o", "json").stdout)["stages"]
    assert stage["resource"] == "gpu.nvidia.com/GPU-gpu-0"


def test_a_plan_shows_its_draft_its_ranks_and_what_would_be_faster(plan, tmp_path):
    write_model(tmp_path / "1b", LLAMA_1B)
    save_nodes(tmp_path, [node("dgx", "NVIDIA-A100-SXM4-80GB", 81920, 8)])
    manifest = MANIFEST + "  draft: {subPath: 1b}\n  placement: {tensorParallel: 2}\n"
    (tmp_path / "chat.yaml").write_text(manifest)
    assert "give a copy with --draft DIR" in plan(*OFFLINE).stderr
    shown = plan(*OFFLINE, "--draft", "1b").stdout
    assert "2 x NVIDIA-A100-SXM4-80GB" in shown
    assert "GiB on dgx, beside layers" in shown
    assert "as fast with placement.tensorParallel: 4" in shown
