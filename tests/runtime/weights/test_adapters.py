"""Reading peft's adapters, as a master and `cake inspect` do."""

import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

import msgspec
import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from typer.testing import CliRunner

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model import peft_config
from cake_planner.model.adapter_reader import WEIGHTS, read_adapters
from cake_planner.model.hub import read_model
from cake_planner.model.shape import Inspection
from cake_runtime.__main__ import _commands
from cake_runtime.cli.options import MasterOptions
from cake_runtime.link.messages import Assignment, BadFrame, Hop, decode, encode
from cake_runtime.weights import adapters as served
from cake_runtime.weights.origins import ByteRange
from cake_runtime.weights.source import CheckpointWeights
from cake_runtime.worker.adapter_store import AdapterStore
from cake_runtime.worker.open_checkpoint import OpenCheckpoint
from tests.planner import hub
from tests.planner.gguf_files import write_gguf
from tests.planner.samples import TINY
from tests.recipes import toys
from tests.runtime.peft_adapters import edited, merged, save_adapter
from tests.runtime.tiny import BASE, tiny_model

ALL = [LayerRange(0, 3)]
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def base(model, tmp_path_factory):
    return toys.save_model(tmp_path_factory.mktemp("base"), model)


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return save_adapter(model, tmp_path_factory.mktemp("adapter"))


def config_of(base, *sources, **options):
    flags = [f"a{number}={source}" for number, source in enumerate(sources)]
    settings = MasterOptions(adapter=flags, **options)
    return settings.serving_config(read_model(base), None, None, 1, base)


class Master:
    def __init__(self, config):
        layers = (layer for each in config.adapters for layer in each.layers.values())
        self.layers = {layer.described.digest: layer for layer in layers}

    def stream(self, span):
        return self.layers[span.file].stream(span)


def fetched(config):
    store, shares = AdapterStore(), [each.share(ALL) for each in config.adapters]
    store.fetch(shares, Master(config), lambda *_: None)
    return store.adapters(shares)


def check_updates(adapter, before, after, layers="model.layers"):
    changes = {
        name.removesuffix(".weight").replace(layers, "model.layers"): new
        - before.get_parameter(name)
        for name, new in after.named_parameters()
    }
    assert adapter.keys() == {name for name, change in changes.items() if change.any()}
    for name, (a, b) in adapter.items():
        torch.testing.assert_close(b @ a, changes[name], atol=1e-5, rtol=1e-4)


def moved(old, new):
    return lambda tensors: {name.replace(old, new): x for name, x in tensors.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_alpha": 13, "lora_dropout": 0.1, "task_type": "CAUSAL_LM"},
        {"use_rslora": True, "r": 9, "exclude_modules": ["k_proj"]},
        {
            "rank_pattern": {r"^model\.layers\.1\..*": 2, "v_proj": 7, r"\w_proj": 3},
            "alpha_pattern": {r"layers\.[23]\.mlp\.up_proj": 1.5, "up_proj": 40},
        },
        {"velora_config": {"num_groups": 2}},
        {"monteclora_config": {"num_samples": 2}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_worker_gets_the_updates_that_peft_merges(settings, model, base, tmp_path):
    folder = save_adapter(model, tmp_path, **settings)
    check_updates(fetched(config_of(base, folder))[0], model, merged(model, folder))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_arrive_in_pieces(dtype, model, base, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(served, "PIECE_BYTES", 100)
    folder = edited(adapter, tmp_path / "a", lambda own: {n: x.to(dtype) for n, x in own.items()})
    config = config_of(base, folder)
    check_updates(fetched(config)[0], model, merged(model, folder))
    layer = config.adapters[0].layers[2]
    whole, part = (b"".join(layer.stream(ByteRange("", *r))) for r in [(0, 900), (250, 777)])
    assert part == whole[250:777]


def test_every_option_of_peft_is_decided():
    decided = peft_config.HARMLESS, peft_config.NOT_IMPLEMENTED
    known = [*decided[0], *decided[1], *peft_config.LoraSettings.__struct_fields__]
    assert sorted(known) == sorted(field.name for field in dataclasses.fields(LoraConfig))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *((field, {"set": 1}) for field in (*peft_config.NOT_IMPLEMENTED, "of_a_later_peft")),
        *(("init_lora_weights", way) for way in ("pissa_niter_4", "OLoRA", "loftq", "lora_ga")),
        ("bias", "lora_only"),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("lora_alpha", None),
        ("lora_alpha", float("nan")),
    ],
)
def test_an_option_that_changes_the_result_is_refused_by_name(
    field, value, base, adapter, tmp_path
):
    with pytest.raises(CakeError, match=f"the adapter a0 .*{field}"):
        config_of(base, edited(adapter, tmp_path / "a", **{field: value}))


def test_the_digest_follows_the_result_and_not_the_description(base, adapter, tmp_path):
    same = edited(adapter, tmp_path / "same", of_a_later_peft=None, init_lora_weights="eva")
    path = Path(same, peft_config.CONFIG)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    scaled = edited(adapter, tmp_path / "scaled", lora_alpha=9)
    trained = edited(adapter, tmp_path / "trained", lambda own: {n: -x for n, x in own.items()})
    digests = [each.digest for each in config_of(base, adapter, same, scaled, trained).adapters]
    assert digests[0] == digests[1] and len(set(digests)) == 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"r": 8}, "the rank 8, but"),
        ({"r": 513}, "the limit is 512"),
        ({"rank_pattern": {"(": 4}}, "malformed"),
        ({"tensors": moved("layers.3", "layers.4")}, "layers.4.*the model lacks"),
        ({"tensors": moved("0.self_attn.q_proj", "0.mlp.gate")}, "routers"),
        ({"tensors": moved("model.layers.0.self_attn.q_proj", "lm_head")}, "changes lm_head"),
        ({"tensors": moved(f"{Q}.lora_B", f"{Q}x.lora_B")}, "only one of"),
        ({"tensors": moved(f"{Q}.lora_B", f"{Q}.lora_embedding_B")}, "lora_embedding_B"),
        ({"tensors": lambda own: own | {f"{Q}.lora_B.weight": torch.ones(8, 4)}}, r"\[8, 64\]"),
        ({"tensors": lambda own: {n: x.double() for n, x in own.items()}}, "as F64"),
        ({"tensors": lambda own: {n: x / 0 for n, x in own.items()}}, "not finite"),
        ({"tensors": lambda _: {}}, "no layer"),
    ],
)
def test_weights_that_do_not_suit_the_base_are_refused(changes, cause, base, adapter, tmp_path):
    with pytest.raises(CakeError, match=cause):
        config_of(base, edited(adapter, tmp_path / "a", **changes))


def test_mistaken_flags_and_files_say_what_to_do(base, adapter, tmp_path):
    pickled, cut = (shutil.copytree(adapter, tmp_path / name) for name in ("pickled", "cut"))
    (pickled / WEIGHTS).rename(pickled / "adapter_model.bin")
    (cut / WEIGHTS).write_bytes((cut / WEIGHTS).read_bytes()[:-1])
    for flags, cause in [
        ([adapter], "is not NAME=PATH"),
        ([f"a b={adapter}"], "is not NAME=PATH"),
        ([f"a={adapter}"] * 2, "two adapters have the name a"),
        ([f"a{n}={adapter}" for n in range(33)], "at most 32"),
        (["a=./missing"], "does not exist"),
        ([f"a={adapter}/{WEIGHTS}"], "name the folder"),
        ([f"a={base}"], "has no adapter_config.json"),
        ([f"a={pickled}"], "is pickled"),
        ([f"a={cut}"], "cut short"),
    ]:
        with pytest.raises(CakeError, match=cause):
            read_adapters(flags, read_model(base))
    with pytest.raises(CakeError, match="has the model's name"):
        config_of(base, adapter, served_name="a0")
    with pytest.raises(CakeError, match=f"--adapter NAME={adapter}"):
        read_model(adapter)


def test_a_mistyped_folder_that_looks_like_a_hub_id_is_named(base, tmp_path, monkeypatch):
    (tmp_path / "adapters").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CakeError, match="there is no folder adapters/sqll, so it was taken for"):
        config_of(base, "adapters/sqll")


def test_an_adapter_beside_the_weights_is_served_or_noted(base, adapter, tmp_path):
    both = str(shutil.copytree(adapter, shutil.copytree(base, tmp_path / "m"), dirs_exist_ok=True))
    assert f"--adapter NAME={both}" in config_of(both, adapter).notes[0]
    assert config_of(both, f"{both}/.").notes == config_of(base).notes == ()


def test_an_adapter_from_the_hub_is_pinned_and_cached(base, adapter, tmp_path, monkeypatch):
    both = shutil.copytree(adapter, shutil.copytree(base, tmp_path / "m"), dirs_exist_ok=True)
    with hub.serving(both, tmp_path, monkeypatch) as server:
        assert read_adapters([f"a={hub.REPO}"], read_model(base))[0].shape.revision == hub.COMMIT
        assert config_of(base, hub.REPO).adapters == config_of(base, adapter).adapters
        assert f"NAME={hub.REPO}" in config_of(hub.REPO).notes[0]
        server.requests.clear()
        pinned = config_of(base, f"{hub.REPO}@{hub.COMMIT}")
        assert not server.requests
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert config_of(base, hub.REPO).adapters == pinned.adapters


def test_a_multimodal_adapter_is_served_unless_it_changes_the_tower_in_use(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    sizes = {"text_config": BASE | {"head_dim": 16}, "vision_config": tower}
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model("gemma3", **sizes, mm_tokens_per_image=4)
    )
    model.save_pretrained(base := str(tmp_path / "base"))
    both = save_adapter(model, tmp_path / "both", target_modules=["q_proj"])
    with pytest.raises(CakeError, match=r"changes the vision tower.*--no-images"):
        config_of(base, both)
    assert config_of(base, both, images=False).adapters

    def untrained(own):
        return {n: x * (not ("vision" in n and "lora_B" in n)) for n, x in own.items()}

    text = edited(both, tmp_path / "text", untrained)
    (updates,) = fetched(config_of(base, text))
    check_updates(updates, model, merged(model, text), "model.language_model.layers")


def test_a_gguf_base_takes_the_adapter_of_its_original(adapter, tmp_path):
    original = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY))
    own, file = save_adapter(original, tmp_path / "a"), str(write_gguf(tmp_path / "tiny.gguf"))
    check_updates(fetched(config_of(file, own))[0], original, merged(original, own))
    with pytest.raises(CakeError, match=r"down_proj of \[64, 96\], but the model's is \[64, 128\]"):
        config_of(file, adapter)


def test_the_memory_that_is_set_aside_holds_the_padded_stacks(model, base, tmp_path):
    wide = save_adapter(model, tmp_path / "wide", r=32, target_modules=["v_proj"])
    narrow = save_adapter(model, tmp_path / "narrow", r=16, target_modules=["q_proj", "up_proj"])
    config, checkpoint = config_of(base, wide, narrow), read_model(base)
    opened = OpenCheckpoint(checkpoint, CheckpointWeights(base, checkpoint))
    opened.weights.fetch(config.shape.parts(ALL))
    assign = Assignment((0, 0), [], config.workload, 4, eager=False)
    stage = opened.open_stage(assign, torch.device("cpu"))
    stage.hold(ALL, 4)
    loras = stage.backend.with_adapters(stage._parts, fetched(config))["model.layers.0"].loras
    numbers = sum(lora.a.numel() + lora.b.numel() for lora in (loras.qkv, loras.up))
    assert config.workload.adapter_weights == numbers


def test_a_worker_keeps_its_copy_on_disk_until_it_is_dropped(base, adapter, tmp_path, monkeypatch):
    def files():
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    config = config_of(base, adapter)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    held = fetched(config)
    assert (files(), list(tmp_path.iterdir())) == (4, [])
    del held
    assert files() == 0


def test_a_worker_without_a_temporary_folder_keeps_its_copy_in_memory(
    model, base, adapter, tmp_path, monkeypatch, caplog
):
    config, wanted = config_of(base, adapter), merged(model, adapter)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    check_updates(*fetched(config), model, wanted)
    assert caplog.text.count("set TMPDIR") == 1


def test_a_worker_refuses_adapters_that_differ_from_their_description(base, adapter):
    config = config_of(base, adapter)
    share = config.adapters[0].share(ALL)
    assign = Assignment((0, 0), [Hop(ALL[0], "")], config.workload, 8, False, adapters=[share])
    assert decode(encode(assign)) == assign
    frame = msgspec.msgpack.decode(encode(assign))
    frame["workload"]["adapter_weights"] = 100
    with pytest.raises(BadFrame, match="larger than the memory"):
        decode(msgspec.msgpack.encode(frame))
    reordered = msgspec.structs.replace(share[0], modules=share[0].modules[::-1])
    with pytest.raises(CakeError, match="the digest"):
        AdapterStore().fetch([[reordered]], Master(config), lambda *_: None)


def test_inspect_reports_what_a_master_sets_aside(base, adapter, tmp_path):
    def report(*flags, **variables):
        CliRunner().invoke(
            _commands(), ["inspect", base, f"--report={path}", *flags], env=variables
        )
        return Inspection.decode(path.read_bytes())

    path = tmp_path / "report"
    found = report(CAKE_ADAPTERS=f"a={adapter}\nb={adapter}\n")
    assert found == report(f"--adapter=a={adapter}", f"--adapter=b={adapter}")
    assert [(each.name, each.rank) for each in found.adapters] == [("a", 4), ("b", 4)]
    assert found.adapter_weights == config_of(base, adapter, adapter).workload.adapter_weights
    diverged = edited(adapter, tmp_path / "nan", lambda own: {n: x / 0 for n, x in own.items()})
    assert report(f"--adapter=a={diverged}").reason == "InvalidAdapter"
    dora = edited(adapter, tmp_path / "dora", use_dora=True)
    assert report(f"--adapter=a={dora}").reason == "UnsupportedAdapter"
